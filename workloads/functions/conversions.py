"""Casts that clamp, and quantisation."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike

from ...memory.info import FLOAT_DTYPES, Array
from ..reference.dtypes import widened
from ..reference.elementwise import CAST, SATURATE
from .coercion import array_function, as_array, as_float, computable, elementwise


@array_function
def cast(x: ArrayLike, dtype: DTypeLike, saturate: bool = False) -> Array:
    """`x.astype(dtype)`, but a float beyond an integer's range is clamped, and NaN gives 0.

    With `saturate`, integers are clamped too, instead of wrapping.
    """
    array, dtype = as_array(x), computable(dtype)
    if array.dtype == dtype:
        return array.copy()
    clamps = saturate and array.dtype.kind in "iu" and dtype.kind in "iu"
    return elementwise(SATURATE if clamps else CAST, array, dtype)


def _per_axis(name: str, value: ArrayLike, x: Any, axis: int | None) -> Any:
    """A quantisation parameter as a scalar, or as a vector that broadcasts along `axis` of `x`."""
    array = as_array(value)
    if array.size == 1:
        return array.reshape(())
    if axis is None:
        raise ValueError(f"{name} has shape {array.shape}: give the axis= that it runs along")
    axis = normalize_axis_index(axis, x.ndim)
    if array.shape != (x.shape[axis],):
        raise ValueError(f"{name} has shape {array.shape}, but axis {axis} has {x.shape[axis]}")
    return array.reshape((x.shape[axis],) + (1,) * (x.ndim - axis - 1))


@array_function
def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = np.int8,
    axis: int | None = None,
) -> Array:
    """`round(x / scale) + zero_point`, with ties to even, clamped to the integer `dtype`.

    `scale` and `zero_point` are numbers, or vectors along `axis`.
    """
    (array, _), dtype = as_float(x), computable(dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"dtype must be an integer type, not {dtype}")
    steps = np.rint(array / _per_axis("scale", scale, array, axis).astype(array.dtype))
    exact = array.dtype if dtype.itemsize <= 2 else np.float64
    offset = _per_axis("zero_point", zero_point, array, axis)
    return cast(steps.astype(exact) + offset.astype(exact), dtype)


@array_function
def dequantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0,
    dtype: DTypeLike = np.float32,
    axis: int | None = None,
) -> Array:
    """`(x - zero_point) * scale` as the float `dtype`: the inverse of `quantize`."""
    array, dtype = as_array(x), computable(dtype)
    if array.dtype.kind not in "iu" or dtype not in FLOAT_DTYPES:
        raise TypeError(f"x must be integers and dtype a float, not {array.dtype} and {dtype}")
    exact = np.int32 if array.dtype.itemsize <= 2 else np.int64
    steps = array.astype(exact) - _per_axis("zero_point", zero_point, array, axis).astype(exact)
    factor = _per_axis("scale", scale, array, axis).astype(widened(dtype))
    return (steps.astype(widened(dtype)) * factor).astype(dtype, copy=False)
