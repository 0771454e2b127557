"""Argument conversions that let one function serve both ordinary arrays and tracers."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from ...memory.info import COMPUTE_DTYPES, FLOAT_DTYPES, Array, DType, Tensor
from ..ir.dataflow import Constant, apply
from ..ir.primitives import Elementwise
from ..reference.dtypes import native, widened
from ..reference.elementwise import Operation
from ..tracing import Tracer, lift
from ..tracing.memo import recall
from ..tracing.tracers.recording import active
from ..tracing.tracers.refusals import MISTAKES, as_validation_error
from ..tracing.tracers.tracer import fresh, node_of

P = ParamSpec("P")


def array_function(function: Callable[P, Any]) -> Callable[P, Array]:
    """Decorates a `td` function: bad arguments raise `ValidationError`, and floats never warn."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        context = contextvars.copy_context()
        context.run(active.set, None)
        return context.run(_call_quietly, function, args, kwargs)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Array:
        if recording := active.get():
            return recall(recording, _call_quietly, function, args, kwargs, plain)
        return _call_quietly(function, args, kwargs)

    return checked


def _call_quietly(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)
    except MISTAKES as error:
        raise as_validation_error(function.__name__, error) from None


def as_array(value: Any) -> Any:
    """Converts an argument to a tracer, or else to an ordinary array in native byte order."""
    if isinstance(value, Tracer | Constant):
        computable((lifted := lift(value)).dtype)
        return lifted
    if isinstance(value, Tensor):
        raise ValueError(f"a {type(value).__name__} must be an argument of a pipeline")
    array = np.asarray(value)
    return array.astype(computable(native(array.dtype)), copy=False)


def computable(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    if dtype not in COMPUTE_DTYPES:
        raise TypeError(f"dtype must be bool, an integer or a float, not {dtype}")
    return dtype


def as_float(value: Any) -> tuple[Any, DType]:
    """The array in float32 or float64, and the dtype to round a result to."""
    x = as_array(value)
    dtype = x.dtype if x.dtype in FLOAT_DTYPES else np.result_type(x.dtype, np.float32)
    return x.astype(widened(dtype), copy=False), dtype


def elementwise(operation: Operation, x: Any, dtype: DType) -> Any:
    """Applies an operation of the elementwise table that is not a ufunc."""
    workload = Elementwise(operation, dtype)
    return fresh(apply(workload, node_of(x))) if isinstance(x, Tracer) else workload.evaluate(x)
