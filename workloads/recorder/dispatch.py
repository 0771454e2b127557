"""The table from NumPy's functions to the handlers that record them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...memory.info import Array, Shape
from ..dataflow import Node
from .recording import active
from .refusals import MISTAKES, as_validation_error
from .spellings import misfit, respell
from .tracer import Tracer, as_tracer, refuse_stranger

Handler: TypeAlias = Callable[..., Any]
H = TypeVar("H", bound=Handler)

#: Keyed by the function, or by `(ufunc, method)`. Filled at import.
HANDLERS: dict[Hashable, Handler] = {}
#: For calls with rare options, which the function's usual handler doesn't take.
VARIANTS: dict[Hashable, Handler] = {}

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
        if misfit(handler, args, kwargs) is None:
            raise as_validation_error(name_of(function), error) from None
    try:
        return _dispatch_respelled(tracer, function, *respell(function, args, kwargs))
    except MISTAKES as error:
        raise as_validation_error(name_of(function), error) from None


def _dispatch_respelled(
    tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    target, handler = kwargs.pop("out", None), HANDLERS[function]
    if misfit(handler, args, kwargs):
        handler = VARIANTS.get(function, handler)
    if reason := misfit(handler, args, kwargs):
        tracer.recording.refuse(f"this form of {name_of(function)} is not recorded: {reason}")
    if target is None:
        return handler(*args, **kwargs)
    if not isinstance(target, Tracer):
        tracer.recording.refuse("it writes into an ordinary array")
    result = handler(*args, **kwargs)
    # With another dtype, NumPy would also compute in another.
    if result.node.info != target.node.info:
        tracer.recording.refuse(f"out is {target.node.info}, but the result {result.node.info}")
    as_tracer(target).write(result.node)
    return target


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
    def recall(x: Any, *args: Any, **kwargs: Any) -> Tracer:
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
