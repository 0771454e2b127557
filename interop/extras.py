"""Optional dependencies, and what to say when one is missing."""

import importlib
from types import ModuleType

from ..errors import TreadleError


class MissingExtraError(TreadleError, ImportError):
    """A feature needs a package that a plain install leaves out."""


def require(module: str, extra: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'this needs {module}: run `pip install ".[{extra}]"` in a clone of Treadle ({error})'
        ) from error
