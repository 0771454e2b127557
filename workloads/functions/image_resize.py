"""Resizing of images."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from ...memory.info import FLOAT_DTYPES, Array, DType
from ...runtime.pytree import kind_of
from ..ir.dataflow import Constant
from ..ir.steps.fused_step import TINY
from ..reference.dtypes import widened
from ..tracing import lift
from .coercion import array_function, as_array, as_float
from .conv_and_pool import Pair, pair
from .conversions import cast

#: Pillow's weights for uint8 are whole multiples of two to the minus this.
_FRACTION_BITS = 22


def _nearest(x: Any, axis: int, length: int) -> Any:
    # In integers, so that a centre on the border of two pixels always goes the same way.
    return np.take(x, (2 * np.arange(length) + 1) * x.shape[axis] // (2 * length), axis)


def _linear(x: Any, axis: int, length: int) -> Any:
    last = x.shape[axis] - 1
    centres = np.clip((np.arange(length) + 0.5) * (x.shape[axis] / length) - 0.5, 0, last)
    before = centres.astype(np.int64)
    low, _ = as_float(np.take(x, before, axis))
    high, _ = as_float(np.take(x, np.minimum(before + 1, last), axis))
    share = (centres - before).astype(low.dtype).reshape((length,) + (1,) * (x.ndim - axis - 1))
    return low + (high - low) * share


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Array) -> Array:
    """Keys's filter with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


#: For each mode, its filter and the distance at which that ends.
_FILTERS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "bilinear": (_triangle, 1),
    "bicubic": (_cubic, 2),
}


@functools.lru_cache(maxsize=32)
def _taps(
    mode: str, antialias: bool, old: int, new: int, dtype: DType
) -> tuple[Constant, Constant]:
    """For each new pixel, the old ones that it is made of and their weights, as `(new, taps)`."""
    weigh, radius = _FILTERS[mode]
    stretch = max(old / new, 1) if antialias else 1
    centres = (np.arange(new)[:, None] + 0.5) * (old / new)
    first = np.maximum(centres - radius * stretch + 0.5, 0).astype(np.int64)
    stop = np.minimum(centres + radius * stretch + 0.5, old).astype(np.int64)
    # A tiny count would be compiled in, and so need a build of its own.
    sources = first + np.arange(max(int((stop - first).max()), TINY + 1))
    weights = weigh(abs(sources - centres + 0.5) / stretch) * (sources < stop)
    weights /= weights.sum(1, keepdims=True)
    if dtype.kind == "i":
        weights = weights * 2**_FRACTION_BITS + np.copysign(0.5, weights)
    return Constant(np.minimum(sources, stop - 1), False), Constant(weights.astype(dtype), False)


def _filtered(x: Any, axis: int, length: int, mode: str, antialias: bool) -> Any:
    """One pass of Pillow's resampling, which rounds an integer image after each."""
    is_fixed_point = x.dtype == np.uint8
    dtype = np.dtype(np.int32) if is_fixed_point else np.result_type(widened(x.dtype), np.float32)
    taps = _taps(mode, antialias, x.shape[axis], length, dtype)
    sources, weights = map(lift, taps) if kind_of(x) is not np.ndarray else (t.array for t in taps)
    # With the axis first, a tap is a whole run of pixels. Rotating axes is a 2-D transposition.
    order = [*range(axis, x.ndim), *range(axis)]
    lines: Any = x.transpose(order)
    others, weights = lines.shape[1:], weights[..., None]
    lines = lines.reshape(len(lines), math.prod(others))
    terms = lines.take(sources, 0, mode="clip").astype(dtype) * weights
    if is_fixed_point:
        total = (terms.sum(1, dtype) + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
        total = cast(total, x.dtype, saturate=True)
    elif x.dtype in FLOAT_DTYPES:
        total = np.sum(np.where(weights == 0, 0, terms), 1)  # 0 * inf is NaN
    else:
        total = cast(np.floor(terms.sum(1) + 0.5), x.dtype)
    return total.reshape(length, *others).transpose(np.argsort(order).tolist())


@array_function
def resize(
    x: ArrayLike,
    size: Pair,
    mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
    axes: tuple[int, int] = (-2, -1),
    *,
    antialias: bool = False,
) -> Array:
    """Resamples two axes to `size`, keeping the dtype. For `(height, width, 3)`, use `axes=(0, 1)`.

    Pixel centres are at half-integers. With `antialias`, "bilinear" and "bicubic" are Pillow's,
    whose filters widen as an image shrinks. Without, "bicubic" keeps its filter's width, and the
    others are PyTorch's `align_corners=False` and `nearest-exact`. Integers are rounded.
    """
    if mode not in (*_FILTERS, "nearest"):
        raise ValueError(f"mode must be 'bilinear', 'bicubic' or 'nearest', not {mode!r}")
    result = image = as_array(x)
    chosen = normalize_axis_tuple(axes, image.ndim, "axes")
    if len(chosen) != 2 or any(image.shape[axis] == 0 for axis in chosen):
        raise ValueError(f"axes must be two axes of {image.shape} that aren't empty, not {axes}")
    passes = list(zip(chosen, pair("size", size), strict=True))
    resample: Callable[[Any, int, int], Any] = _linear if mode == "bilinear" else _nearest
    if mode == "bicubic" or (mode == "bilinear" and antialias):
        resample = functools.partial(_filtered, mode=mode, antialias=bool(antialias))
        # The order is Pillow 13's. It shows where the first pass rounds or overshoots.
        lost_rows, lost_columns = (image.shape[axis] - length for axis, length in passes)
        if lost_rows <= max(2 * lost_columns, 0):
            passes.reverse()
    for axis, length in passes:
        if length != image.shape[axis]:
            result = resample(result, axis, length)
    if image.dtype not in FLOAT_DTYPES and result.dtype in FLOAT_DTYPES:
        result = np.rint(result)
    return cast(result, image.dtype)
