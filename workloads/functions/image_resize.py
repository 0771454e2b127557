"""Resizing of images."""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from ...memory.info import FLOAT_DTYPES, Array
from .coercion import array_function, as_array, as_float
from .conv_and_pool import Pair, pair
from .conversions import cast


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


@array_function
def resize(
    x: ArrayLike,
    size: Pair,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    axes: tuple[int, int] = (-2, -1),
) -> Array:
    """Resamples two axes to `size`, keeping the dtype. For `(height, width, 3)`, use `axes=(0, 1)`.

    Pixel centres are at half-integers, edges are repeated, and there is no antialiasing: this is
    PyTorch's `align_corners=False`, and its `nearest-exact`. Integers are rounded, ties to even.
    """
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"mode must be 'bilinear' or 'nearest', not {mode!r}")
    result = image = as_array(x)
    chosen = normalize_axis_tuple(axes, image.ndim, "axes")
    if len(chosen) != 2 or any(image.shape[axis] == 0 for axis in chosen):
        raise ValueError(f"axes must be two axes of {image.shape} that aren't empty, not {axes}")
    for axis, length in zip(chosen, pair("size", size), strict=True):
        if length != image.shape[axis]:
            result = (_linear if mode == "bilinear" else _nearest)(result, axis, length)
    if image.dtype not in FLOAT_DTYPES and result.dtype in FLOAT_DTYPES:
        result = np.rint(result)
    return cast(result, image.dtype)
