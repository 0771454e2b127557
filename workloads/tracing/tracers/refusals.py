"""The errors of tracing: `NotRecordable` for valid code, and `ValidationError` for mistakes."""

import dis
import functools
import inspect
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np

from ....errors import UnsupportedError, ValidationError

_LIBRARIES = (str(Path(__file__).parents[2]), str(Path(np.__file__).parent))
_STANDARD_LIBRARY = str(Path(inspect.__file__).parent)


class NotRecordable(Exception):
    """Why an operation can't be recorded faithfully, and on which line of the user's."""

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


def is_users_file(filename: str) -> bool:
    return "-packages" not in filename and not filename.startswith((*_LIBRARIES, _STANDARD_LIBRARY))


def may_be_caught(outermost: object) -> bool:
    """Whether a `try` or `with` inside a frame of the code object `outermost` is under way."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and (code := frame.f_code) is not outermost:
        has_handlers = code.co_exceptiontable and not code.co_filename.startswith(_LIBRARIES)
        if has_handlers and _is_guarded(code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _is_guarded(code: CodeType, offset: int) -> bool:
    """Python's own handlers, as for a generator, don't begin by pushing the exception."""
    entries: list[Any] = vars(dis.Bytecode(code))["exception_entries"]
    targets: list[int] = [x.target for x in entries if offset in range(x.start, x.end)]
    return any(dis.opname[code.co_code[target]] == "PUSH_EXC_INFO" for target in targets)


def require_no_shuffle(caller: FrameType) -> None:
    """For `x[i] = x[j]` on rows. NumPy's `shuffle` swaps those of a stand-in so, and loses one."""
    code = caller.f_code
    is_call = "CALL" in dis.opname[code.co_code[caller.f_lasti]]
    if is_call and {"setitem", "__setitem__"}.isdisjoint(code.co_names):
        raise UnsupportedError(
            f"compiled code moves the rows of a pipeline's array ({code.co_filename}:"
            f"{caller.f_lineno}), as a shuffle does, and would lose some: pass np.asarray(x)"
        )


def read_only_argument(described: object) -> ValidationError:
    return ValidationError(
        f"a pipeline writes into its argument of {described}, which is read-only:"
        " name it in writes=[...], or write into a copy"
    )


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
