"""Convolution and pooling, over any number of spatial axes."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from ....errors import UnsupportedError
from ....workloads.functions.coercion import as_float
from ....workloads.functions.sliding_windows import Sliding, convolve, lowest
from .arithmetic import where
from .movement import numbered, positions
from .pairs import paired_convolution
from .table import Data, OutputCount, operator

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Ints: TypeAlias = Sequence[int]


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _sliding(
    x: Any, size: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> Sliding:
    rank = len(size)
    if x.ndim != rank + 2:
        raise ValueError(f"a window of {list(size)} doesn't fit an input of shape {x.shape}")
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    margins = list(zip(pads[:rank], pads[rank:], strict=True))
    sliding = Sliding(size, strides or [1] * rank, dilations or [1] * rank, margins)
    if auto_pad.startswith("SAME"):
        for axis, (span, stride) in enumerate(zip(sliding.spans, sliding.strides, strict=True)):
            last_start_to_end = (x.shape[2 + axis] - 1) % stride + 1
            margins[axis] = _halves(max(span - last_start_to_end, 0), auto_pad)
    return sliding


def _rounded_up(sliding: Sliding, x: Any) -> Sliding:
    """With margin for one more window where elements are left over, if it starts among them."""
    margins: list[tuple[int, int]] = []
    for length, span, stride, (before, after) in zip(
        x.shape[2:], sliding.spans, sliding.strides, sliding.margins, strict=True
    ):
        extra = -(before + length + after - span) % stride
        starts_inside = after + extra < span
        margins.append((before, after + extra if starts_inside else after))
    return sliding._replace(margins=margins)


@operator("Conv")
def convolution(
    x: Data,
    weight: Data,
    bias: Data = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    is_paired: bool = False,
) -> Any:
    if is_paired:  # the channels come last
        planes = np.moveaxis(x, -1, 1)
        sliding = _sliding(planes, weight.shape[:-2], strides, dilations, pads, auto_pad)
        return paired_convolution(x, weight, bias, sliding)
    sliding = _sliding(x, weight.shape[2:], strides, dilations, pads, auto_pad)
    return convolve(x, weight, bias, sliding, group)


@operator("ConvTranspose")
def transposed_convolution(
    x: Data,
    weight: Data,
    bias: Data = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    """A convolution, with the filters flipped, of the input spread out with zeros."""
    channels, count, *size = weight.shape
    given, rank = _sliding(x, size, strides, dilations, pads, "NOTSET"), len(size)
    for axis, (span, stride) in enumerate(zip(given.spans, given.strides, strict=True)):
        length, extra = x.shape[2 + axis], output_padding[axis] if output_padding else 0
        before, after = given.margins[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else length * stride
            before, after = _halves(stride * (length - 1) + extra + span - wanted, auto_pad)
            before, after = max(before, 0), after + min(before, 0)
        first, end = before + 1 - span, stride * (length - 1) + extra + span - after
        places = first + positions(end - first)
        is_element = (places % stride == 0) & (places >= 0) & (places < stride * length)
        spread = np.take(x, np.where(is_element, places // stride, 0), 2 + axis)
        x = np.where(is_element.reshape(-1, *[1] * (rank - axis - 1)), spread, x.dtype.type(0))
    filters = weight.reshape(group, channels // group, count, *size).swapaxes(1, 2)
    filters = np.flip(filters.reshape(group * count, -1, *size), tuple(range(2, 2 + rank)))
    return convolution(x, filters, bias, dilations=dilations, group=group)


@operator("MaxPool")
def max_pool(
    x: Data,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    count: OutputCount,
) -> Any:
    sliding = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad)
    sliding = _rounded_up(sliding, x) if ceil_mode and auto_pad == "NOTSET" else sliding
    windows = sliding.windows(x, lowest(x.dtype))
    peaks = windows.max(sliding.axes, keepdims=True)
    if count == 1:
        return np.squeeze(peaks, sliding.axes)
    places = numbered(x)
    first = where(windows == peaks, sliding.windows(places, x.size), x.size).min(sliding.axes)
    if storage_order:
        by_column = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        by_column = by_column.transpose(0, 1, *range(x.ndim - 1, 1, -1))
        first = np.take(np.zeros_like(x, np.int64) + by_column, first, mode="clip")
    return np.squeeze(peaks, sliding.axes), first


@operator("AveragePool")
def average_pool(
    x: Data,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    given = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad)
    sliding = _rounded_up(given, x) if ceil_mode and auto_pad == "NOTSET" else given
    # As in PyTorch and ONNX Runtime, the margin that rounding up adds never counts.
    if count_include_pad and sliding != given and max(given.dilations) > 1:
        raise UnsupportedError("ONNX's tests and ONNX Runtime disagree on these windows' size")
    wide, dtype = as_float(x)
    ones = np.ones(x.shape[2:], wide.dtype)
    counted = np.pad(ones, given.margins, constant_values=count_include_pad)
    beyond = [(0, a[1] - b[1]) for a, b in zip(sliding.margins, given.margins, strict=True)]
    counts = sliding._replace(margins=beyond).sums(counted)
    return (sliding.sums(wide) / counts).astype(dtype)


@operator("LpPool")
def norm_pool(
    x: Data,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    sliding = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad)
    sliding = _rounded_up(sliding, x) if ceil_mode and auto_pad == "NOTSET" else sliding
    wide, dtype = as_float(x)
    return (sliding.sums(abs(wide) ** p) ** (1 / p)).astype(dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Data) -> Any:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Data) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_norm_pool(x: Data, *, p: int = 2) -> Any:
    return norm_pool(x, kernel_shape=x.shape[2:], p=p)
