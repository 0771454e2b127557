"""Convolution and pooling over the last two axes, as products and reductions of sliding windows."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ...memory.info import Array
from .coercion import array_function, as_array, as_float
from .sliding_windows import Sliding, convolve, lowest

#: One number for both axes, or `(height, width)`.
Pair: TypeAlias = int | tuple[int, int]
#: A pair for both sides, or `((top, bottom), (left, right))`.
Padding: TypeAlias = Pair | tuple[tuple[int, int], tuple[int, int]]


def pair(name: str, value: Any, least: int = 1) -> tuple[int, int]:
    numbers = np.asarray(value)
    if numbers.shape not in ((), (2,)) or numbers.dtype.kind not in "iu" or numbers.min() < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    first, second = np.broadcast_to(numbers, 2).tolist()
    return first, second


def _sliding(size: Pair, stride: Pair | None, padding: Padding, dilation: Pair) -> Sliding:
    sides = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(sides) != 2:
        raise ValueError(f"padding must have an entry for the height and the width: {padding!r}")
    margins = [pair("padding", side, least=0) for side in sides]
    lengths = pair("size", size)
    strides = lengths if stride is None else pair("stride", stride)
    return Sliding(lengths, strides, pair("dilation", dilation), margins)


def _named_padding(name: str, sliding: Sliding) -> Padding:
    if name == "valid":
        return 0
    if name != "same" or max(sliding.strides) > 1:
        raise ValueError(f"padding by name is 'valid', or 'same' with a stride of 1, not {name!r}")
    height, width = (((span - 1) // 2, span // 2) for span in sliding.spans)
    return height, width


@array_function
def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Padding | Literal["same", "valid"] = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates `(batch, channels, height, width)` with zero padding, as PyTorch does.

    `weight` is `(filters, channels // groups, height, width)`, and `bias` is `(filters,)`.
    """
    images, filters = as_array(x), as_array(weight)
    if images.ndim != 4 or filters.ndim != 4:
        raise ValueError(f"x and weight must have 4 axes, not {images.shape} and {filters.shape}")
    if isinstance(padding, str):
        padding = _named_padding(padding, _sliding(filters.shape[2:], stride, 0, dilation))
    sliding = _sliding(filters.shape[2:], stride, padding, dilation)
    return convolve(images, filters, None if bias is None else as_array(bias), sliding, groups)


@array_function
def max_pool2d(
    x: ArrayLike, size: Pair, stride: Pair | None = None, padding: Padding = 0, dilation: Pair = 1
) -> Array:
    """The maximum of each window over the last two axes. `stride` defaults to `size`."""
    array = as_array(x)
    windows = _sliding(size, stride, padding, dilation).windows(array, lowest(array.dtype))
    return windows.max((-2, -1))


@array_function
def avg_pool2d(
    x: ArrayLike,
    size: Pair,
    stride: Pair | None = None,
    padding: Padding = 0,
    dilation: Pair = 1,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window over the last two axes. `stride` defaults to `size`.

    Padding counts as zeros, or with `count_include_pad=False` not at all.
    """
    wide, dtype = as_float(x)
    sliding = _sliding(size, stride, padding, dilation)
    if count_include_pad:
        counts = math.prod(sliding.size)
    else:
        counts = sliding.sums(np.ones_like(wide, shape=wide.shape[-2:]))
    return (sliding.sums(wide) / counts).astype(dtype, copy=False)
