"""Convolution and pooling over the last two axes, by multiplying or folding sliding views."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from ...memory.info import FLOAT_DTYPES, Array
from ..recorder.reductions import widened
from .operands import array_function, as_array, as_float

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


def _windows(x: Any, size: Pair, stride: Pair, padding: Padding, dilation: Pair, fill: Any) -> Any:
    """A view of shape `(..., rows, columns, window height, window width)`."""
    if x.ndim < 2:
        raise ValueError(f"x must end in a height and a width, but has shape {x.shape}")
    sides = padding if isinstance(padding, tuple | list) else (padding, padding)
    if len(sides) != 2:
        raise ValueError(f"padding must have an entry for the height and the width: {padding!r}")
    margins = [pair("padding", side, least=0) for side in sides]
    if any(map(any, margins)):
        x = np.pad(x, [(0, 0)] * (x.ndim - 2) + margins, constant_values=fill)
    (down, across), gaps = pair("stride", stride), pair("dilation", dilation)
    span = tuple((n - 1) * gap + 1 for n, gap in zip(pair("size", size), gaps, strict=True))
    if span[0] > x.shape[-2] or span[1] > x.shape[-1]:
        raise ValueError(f"a window spans {span}, but the padded image is only {x.shape[-2:]}")
    windows: Any = sliding_window_view(x, span, (-2, -1))
    return windows[..., ::down, ::across, :: gaps[0], :: gaps[1]]


@array_function
def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlates `(batch, channels, height, width)` with zero padding, as PyTorch does.

    `weight` is `(filters, channels // groups, height, width)`, and `bias` is `(filters,)`.
    """
    images, filters = as_array(x), as_array(weight)
    if images.ndim != 4 or filters.ndim != 4:
        raise ValueError(f"x and weight must have 4 axes, not {images.shape} and {filters.shape}")
    (batch, channels, *_), (count, depth, *size) = images.shape, filters.shape
    if groups < 1 or channels != depth * groups or count % groups:
        raise ValueError(f"weight {filters.shape} doesn't fit {channels} channels in {groups=}")
    dtype = np.result_type(images.dtype, filters.dtype)
    wide = widened(dtype) if dtype in FLOAT_DTYPES else np.result_type(dtype, np.int32)
    images, filters = images.astype(wide, copy=False), filters.astype(wide, copy=False)

    windows = _windows(images, tuple(size), stride, padding, dilation, 0)
    rows, columns = windows.shape[2:4]
    if depth == 1 and count == groups:
        # With one filter a channel there is no matrix to speak of, and this way no copy.
        result = (windows * filters.reshape(count, 1, 1, *size)).sum((-2, -1), wide)
    else:
        inner = depth * math.prod(size)
        patches = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, groups, inner, rows * columns)
        result = filters.reshape(groups, count // groups, inner) @ patches
        result = result.reshape(batch, count, rows, columns)
    if bias is not None:
        offsets = as_array(bias)
        if offsets.shape != (count,):
            raise ValueError(f"bias must have shape {(count,)}, not {offsets.shape}")
        result = result + offsets.astype(wide, casting="same_kind").reshape(count, 1, 1)
    return result.astype(dtype, copy=False) if dtype in FLOAT_DTYPES else result


@array_function
def max_pool2d(
    x: ArrayLike, size: Pair, stride: Pair | None = None, padding: Padding = 0, dilation: Pair = 1
) -> Array:
    """The maximum of each window over the last two axes. `stride` defaults to `size`."""
    array = as_array(x)
    dtype = array.dtype
    lowest = -np.inf if dtype in FLOAT_DTYPES else np.iinfo(dtype).min if dtype.kind == "i" else 0
    stride = size if stride is None else stride
    return _windows(array, size, stride, padding, dilation, lowest).max((-2, -1))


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

    def sums(array: Any) -> Any:
        step = size if stride is None else stride
        return _windows(array, size, step, padding, dilation, 0).sum((-2, -1))

    if count_include_pad:
        counts = math.prod(pair("size", size))
    else:
        counts = sums(np.ones_like(wide, shape=wide.shape[-2:]))
    return (sums(wide) / counts).astype(dtype, copy=False)
