"""The errors of tracing: `NotRecordable` for valid code, and `ValidationError` for mistakes."""

import inspect
from pathlib import Path
from types import FrameType

import numpy as np

from ...errors import ValidationError

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(np.__file__).parent))


class NotRecordable(Exception):
    """The body can't be recorded faithfully, and must run as a plain function."""

    def __init__(self, reason: str, filename: str, lineno: int) -> None:
        super().__init__(reason, filename, lineno)
        self.reason = reason
        self.filename = filename
        self.lineno = lineno

    def __str__(self) -> str:
        return f"{self.reason} ({self.filename}:{self.lineno})"


def definition_line(function: object) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def users_line(lines: list[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost of a stack's lines that is in the user's code and not in a library."""
    theirs = [line for line in lines if not line[0].startswith(_LIBRARIES)]
    return next((line for line in theirs if "-packages" not in line[0]), next(iter(theirs), None))


def running_lines(outermost: object) -> list[tuple[str, int]]:
    """The lines being run inside a frame of the code object `outermost`, innermost first."""
    lines: list[tuple[str, int]] = []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return [] if frame is None else lines


class BadAxis(ValidationError, np.exceptions.AxisError):
    pass


class BadIndex(ValidationError, IndexError):
    pass


class BadType(ValidationError, TypeError):
    pass


class BadNumber(ValidationError, OverflowError):
    pass


_COUNTERPARTS: dict[type[Exception], type[ValidationError]] = {
    np.exceptions.AxisError: BadAxis,
    IndexError: BadIndex,
    TypeError: BadType,
    OverflowError: BadNumber,
    ValueError: ValidationError,
}
#: What NumPy raises for bad shapes, dtypes, axes and numbers.
MISTAKES = tuple(_COUNTERPARTS)


def as_validation_error(name: str, error: Exception) -> Exception:
    """Converts one of `MISTAKES` to a `ValidationError` that is also of NumPy's error type."""
    if isinstance(error, ValidationError):
        return error
    ours = next(ours for theirs, ours in _COUNTERPARTS.items() if isinstance(error, theirs))
    return ours(f"{name}: {error}")
