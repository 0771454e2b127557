"""Pipelines: functions of NumPy calls, which a scheduler records instead of running."""

import functools
import inspect
import operator
import pkgutil
import types
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from ..errors import ValidationError
from .ir.dataflow import Call
from .tracing import NotRecordable, record
from .tracing.tracers.runner import RunnerSource

__all__ = ["OWN_CALL", "NotRecordable", "Pipeline", "Recordable", "pipeline"]

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

_DEEPEST_WRAPPER = 3
_EMPTY_CELL = types.CellType()

#: `Recordable.function` for work that is itself the callable. Storing the bound method would make a
#: reference cycle, which keeps the work's weights alive until a garbage collection.
OWN_CALL: Any = property(operator.attrgetter("__call__"))


class Recordable:
    """Work that can be turned into a `Call`: a pipeline, a graph, or a user's workload."""

    name: str
    #: The same work as a plain function of arrays: for arguments that can have no tracer.
    function: Callable[..., Any]
    #: Whether `record` reads some arguments' data, and so must wait for the jobs that write it.
    reads_values = False
    #: For work with a body of the user's, which may break: equal where that is the same code.
    identity: Hashable | None = None

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Records a call, from the shapes and dtypes of its arrays.

        Raises `NotRecordable` if only `function` can do the work.
        """
        raise NotImplementedError  # not an ABC, whose `isinstance` every job would pay for

    def record_for(self, job: RunnerSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """As `record`, but a body may break: `job` runs all its segments but the last."""
        return self.record(args, kwargs)


class Pipeline(Recordable, Generic[P, R]):
    """A function of NumPy calls. Called directly, it is that function."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.identity = _identity(function, _DEEPEST_WRAPPER)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return record(self.function, args, kwargs)

    def record_for(self, job: RunnerSource, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return record(self.function, args, kwargs, job)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Pipeline[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Pipeline[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not isinstance(self.function, types.FunctionType):
            return self
        return Pipeline(types.MethodType(self.function, instance))

    def __reduce__(self) -> str | tuple[Any, ...]:
        # The decorated function's name now refers to this object, so pickle can't look it up.
        qualified_name = getattr(self, "__qualname__", "")
        try:
            named = pkgutil.resolve_name(f"{self.__module__}:{qualified_name}")
        except (ImportError, AttributeError, ValueError):
            named = None
        if named is not self:
            return type(self), (self.function,)
        if self.__module__ == "__main__" and isinstance(self.function, types.FunctionType):
            return type(self), (self._findable,), {"__qualname__": qualified_name}
        return qualified_name

    @functools.cached_property
    def _findable(self) -> Callable[..., Any]:
        """A copy of the function, named so that pickle finds it and cloudpickle sends it whole."""
        old: Any = self.function
        new = types.FunctionType(
            old.__code__, old.__globals__, None, old.__defaults__, old.__closure__
        )
        functools.update_wrapper(new, old)
        del new.__dict__["__wrapped__"]
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, f"{old.__qualname__}._findable"
        return new

    def __repr__(self) -> str:
        return f"<pipeline {self.name}>"


def _identity(function: Any, depth: int) -> int:
    """A hash of a function's code, and that of the functions and flags which it closes over."""
    if type(function) is functools.partial:
        parts = [function.func, *function.args, *function.keywords.values()]  # pyright: ignore
        return hash(tuple([_identity(each, depth - 1) for each in parts]))  # pyright: ignore
    if type(function) in (bool, str):
        return hash(function)
    if type(function) is Pipeline:
        return hash(function.identity)
    if (code := getattr(function, "__code__", None) if callable(function) else None) is None:
        return id(type(function))  # pyright: ignore[reportUnknownArgumentType]
    cells = (depth and getattr(function, "__closure__", None)) or ()
    closed = [_identity(cell.cell_contents, depth - 1) for cell in cells if cell != _EMPTY_CELL]
    return hash((id(code), getattr(code, "co_firstlineno", 0), *closed))


def pipeline(function: Callable[P, R]) -> Pipeline[P, R]:
    """Marks a function of NumPy calls, so that a scheduler fuses it and runs it on any device.

    It returns an array, or a tuple or dict of them. Its body runs once for every job, on tracers
    for the array arguments. Where it needs their values, what is recorded so far runs first.
    """
    if not callable(function):
        raise ValidationError(f"td.pipeline decorates a function, not {function!r}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ValidationError("a pipeline returns arrays, so it can't be async or a generator")
    return Pipeline(function)
