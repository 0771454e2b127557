"""The functions that the rows of the elementwise table are written in."""
# ruff: noqa: F401, F403

import functools
from typing import Any

from .. import ir
from ..ir import copysign, fabs, greater, lesser, select, sqrt
from .floats import *
from .integers import *


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name == "casts":
        raise AttributeError(name)
    return functools.partial(ir.library, name)
