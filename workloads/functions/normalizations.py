"""Normalisations along axes. 16-bit floats are computed in float32 and rounded once."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ...memory.info import Array
from .coercion import array_function, as_array, as_float

Axes: TypeAlias = int | tuple[int, ...] | None


def _below_peak(x: Any, axis: Axes) -> Any:
    return x - x.max(axis, keepdims=True) if x.size else x


def log_of_total(shifted: Any, axis: Axes) -> Any:
    """`log(sum(exp(shifted)))` where the maximum is 0, with `log1p` so small terms aren't lost."""
    is_peak = shifted == 0
    rest = np.where(is_peak, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return np.log1p(rest + (is_peak.astype(shifted.dtype).sum(axis, keepdims=True) - 1))


def _affine(x: Any, weight: ArrayLike | None, bias: ArrayLike | None) -> Any:
    for name, value, combine in (("weight", weight, np.multiply), ("bias", bias, np.add)):
        if value is not None:
            term = as_array(value)
            if np.broadcast_shapes(x.shape, term.shape) != x.shape:
                raise ValueError(f"{name} of shape {term.shape} doesn't broadcast to {x.shape}")
            x = combine(x, term.astype(x.dtype, copy=False))
    return x


def _unit_power(x: Any, axis: Axes, eps: float) -> Any:
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + float(eps))


@array_function
def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow."""
    wide, dtype = as_float(x)
    powers = np.exp(_below_peak(wide, axis))
    return (powers / powers.sum(axis, keepdims=True)).astype(dtype, copy=False)


@array_function
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`log(softmax(x))`, without underflow."""
    wide, dtype = as_float(x)
    shifted = _below_peak(wide, axis)
    return (shifted - log_of_total(shifted, axis)).astype(dtype, copy=False)


@array_function
def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with statistics along `axis`."""
    wide, dtype = as_float(x)
    centred = wide - wide.mean(axis, keepdims=True)
    return _affine(_unit_power(centred, axis, eps), weight, bias).astype(dtype, copy=False)


@array_function
def rms_norm(
    x: ArrayLike, weight: ArrayLike | None = None, axis: Axes = -1, eps: float = 1e-5
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * weight`, with the mean along `axis`."""
    wide, dtype = as_float(x)
    return _affine(_unit_power(wide, axis, eps), weight, None).astype(dtype, copy=False)
