"""The table from NumPy's functions to the handlers that record them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...memory.info import Array, Shape
from ..dataflow import Node
from .recording import active
from .refusals import MISTAKES, as_validation_error
from .tracer import Tracer, as_tracer, refuse_stranger

Handler: TypeAlias = Callable[..., Any]
H = TypeVar("H", bound=Handler)

#: Keyed by the function, or by `(ufunc, method)`. Filled at import.
HANDLERS: dict[Hashable, Handler] = {}

_MAX_REMEMBERED = 4096
_WEIGHTLESS = np.dtype([])


def implements(*functions: Hashable) -> Callable[[H], H]:
    """Registers a handler. A call that doesn't fit its signature can't be recorded."""

    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def dispatch(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Records a call of `function`, in which `tracer` takes part."""
    if tracer.recording is not active.get():
        refuse_stranger(tracer)
    handler = HANDLERS.get(function)
    if handler is None:
        tracer.recording.refuse(f"{name_of(function)} is not an operation that Treadle records")
    try:
        return handler(*args, **kwargs)
    except MISTAKES as error:
        try:
            inspect.signature(handler).bind(*args, **kwargs)
        except TypeError as misfit:
            tracer.recording.refuse(f"this form of {name_of(function)} is not recorded: {misfit}")
        raise as_validation_error(name_of(function), error) from None


def name_of(function: Any) -> str:
    match function:
        case (np.ufunc() as ufunc, str() as method):
            return f"{ufunc.__name__}.{method}"
        case _:
            return getattr(function, "__name__", str(function))


def remembered(handler: Callable[..., Tracer]) -> Callable[..., Any]:
    """Memoises a handler of one array and options, whose result shares no memory with it.

    Options that are equal must mean the same, and the handler may add nothing but scalars.
    """
    # Any thread may fill or clear this: a lost entry is only worked out again.
    results: dict[Hashable, tuple[Node, list[Any]]] = {}

    @functools.wraps(handler)
    def recall(x: Any, /, *args: Any, **kwargs: Any) -> Tracer:
        x = as_tracer(x)
        scalars = x.recording.scalars
        known = len(scalars)
        key = (x.node, known, args, *kwargs.items())
        try:
            found = results.get(key)
        except TypeError:
            return Tracer(x.recording, handler(x, *args, **kwargs).node)
        if found is None:
            if len(results) >= _MAX_REMEMBERED:
                results.clear()
            found = results[key] = handler(x, *args, **kwargs).node, scalars[known:]
        else:
            scalars += found[1]
        return Tracer(x.recording, found[0])

    return recall


def ghost(shape: Shape) -> Array:
    """An array of this shape that takes no memory, to ask NumPy about shapes and their errors."""
    return np.empty(shape, _WEIGHTLESS)
