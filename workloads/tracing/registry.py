"""The table from NumPy's functions to the handlers that record them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...memory.info import Array, Shape
from ...runtime.pytree import kind_of
from .call_forms import misfit, respell
from .memo import recall
from .tracers.recording import Recording, current
from .tracers.refusals import MISTAKES, as_validation_error
from .tracers.tracer import Tracer, as_tracer

Handler: TypeAlias = Callable[..., Any]
H = TypeVar("H", bound=Handler)

#: The handlers, keyed by the function or by `(ufunc, method)`. Filled at import.
HANDLERS: dict[Hashable, Handler] = {}
#: Fallback handlers, for calls with rare options that the usual handler doesn't take.
VARIANTS: dict[Hashable, Handler] = {}
#: The functions whose handlers are right for complex operands too.
TAKES_COMPLEX: set[Hashable] = set()

_ZERO_SIZED = np.dtype([])
#: The functions with an `out` whose first argument is not an array.
_TAKE_NO_ARRAY_FIRST: tuple[Any, ...] = (np.concatenate, np.stack, np.einsum)


def implements(*functions: Hashable) -> Callable[[H], H]:
    """Registers a handler. A call that doesn't fit its signature can't be recorded."""

    def register(handler: H) -> H:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def dispatch(
    recording: Recording,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    plain: Callable[..., Any] | None = None,
) -> Any:
    """Records a call of `function`. At a break, that is called instead, or else `plain` is."""
    return recall(recording, _handle, function, args, kwargs, plain or function)


def _handle(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(function)
    if handler is None:
        current().refuse(f"{name_of(function)} is not an operation that Treadle records")
    if function not in TAKES_COMPLEX and any(map(is_complex, (*args, *kwargs.values()))):
        current().refuse(f"{name_of(function)} is not recorded for complex numbers")
    try:
        return handler(*args, **kwargs)
    except MISTAKES as error:
        if misfit(handler, args, kwargs) is None:
            raise as_validation_error(name_of(function), error) from None
    try:
        return _handle_respelled(function, *respell(function, args, kwargs))
    except MISTAKES as error:
        raise as_validation_error(name_of(function), error) from None


def _handle_respelled(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    target, handler = kwargs.pop("out", None), HANDLERS[function]
    if misfit(handler, args, kwargs):
        handler = VARIANTS.get(function, handler)
    if reason := misfit(handler, args, kwargs):
        current().refuse(f"this form of {name_of(function)} is not recorded: {reason}")
    if target is None:
        return handler(*args, **kwargs)
    if not isinstance(target, Tracer):
        current().refuse("it writes into an ordinary array")
    if function not in _TAKE_NO_ARRAY_FIRST:  # `out` may be the call's only tracer.
        args = [as_tracer(args[0]), *args[1:]]
    result = handler(*args, **kwargs)
    # Given an `out` of another dtype, NumPy would compute in another dtype too.
    if result.node.info != target.node.info:
        current().refuse(f"out is {target.node.info}, but the result {result.node.info}")
    as_tracer(target).write(result.node)
    return target


def is_complex(value: Any) -> bool:
    """Whether an argument is a complex number or array, or a sequence that holds one."""
    kind = kind_of(value)
    if kind is list or kind is tuple:
        return any(map(is_complex, value))
    if issubclass(kind, Tracer | np.ndarray | np.generic):
        return value.dtype.kind == "c"
    return kind is complex


def name_of(function: Any) -> str:
    match function:
        case (np.ufunc() as ufunc, str() as method):
            return f"{ufunc.__name__}.{method}"
        case _:
            return getattr(function, "__name__", str(function))


def shape_only(shape: Shape) -> Array:
    """An array of this shape that takes no memory, to ask NumPy about shapes and their errors."""
    return np.empty(shape, _ZERO_SIZED)
