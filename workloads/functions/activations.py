"""Activation functions. 16-bit floats are computed in float32 and rounded once."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...memory.info import Array
from ..reference.elementwise import ERF
from .coercion import array_function, as_array, as_float, elementwise


def _logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _below_zero(x: Array, instead: Array) -> Array:
    return np.where(x < 0, instead, x)


def _ramp(x: Any, alpha: float, beta: float) -> Any:
    return np.clip(x * float(alpha) + float(beta), 0, 1)


@array_function
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, in `x`'s dtype."""
    array = as_array(x)
    return np.maximum(array, array.dtype.type(0))


@array_function
def leaky_relu(x: ArrayLike, alpha: float = 0.01) -> Array:
    """`x`, or `alpha * x` where that is negative."""
    wide, dtype = as_float(x)
    return _below_zero(wide, wide * float(alpha)).astype(dtype, copy=False)


@array_function
def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x`, or `alpha * (exp(x) - 1)` where that is negative."""
    wide, dtype = as_float(x)
    return _below_zero(wide, np.expm1(wide) * float(alpha)).astype(dtype, copy=False)


@array_function
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    wide, dtype = as_float(x)
    return _logistic(wide).astype(dtype, copy=False)


@array_function
def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also known as swish."""
    wide, dtype = as_float(x)
    return (wide / (1 + np.exp(-wide))).astype(dtype, copy=False)


@array_function
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    wide, dtype = as_float(x)
    return (np.maximum(wide, 0) + np.log1p(np.exp(-abs(wide)))).astype(dtype, copy=False)


@array_function
def hard_sigmoid(x: ArrayLike, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """`clip(alpha * x + beta, 0, 1)`."""
    wide, dtype = as_float(x)
    return _ramp(wide, alpha, beta).astype(dtype, copy=False)


@array_function
def hard_swish(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`."""
    wide, dtype = as_float(x)
    return (wide * _ramp(wide, 1 / 6, 0.5)).astype(dtype, copy=False)


@array_function
def erf(x: ArrayLike) -> Array:
    """The error function."""
    wide, dtype = as_float(x)
    return elementwise(ERF, wide, wide.dtype).astype(dtype, copy=False)


@array_function
def gelu(x: ArrayLike, approximate: bool = False) -> Array:
    """`x` times the standard normal distribution function, or with `approximate` its tanh form."""
    if type(approximate) is not bool:
        raise TypeError(f"approximate must be True or False, not {approximate!r}")
    wide, dtype = as_float(x)
    if approximate:
        # (1 + tanh(t)) / 2 is the logistic function of 2t, which doesn't cancel.
        share = _logistic(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        share = 0.5 * (1 + erf(wide * math.sqrt(0.5)))
    # Below -9 the true result is negligible, but x would magnify the rounding error of `share`.
    return (np.maximum(wide, -9) * share).astype(dtype, copy=False)
