"""Functions, called like ufuncs, for the parts of a kernel that are not elementwise operations."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...memory.info import Array
from ...workloads.reference.axis_reduction import reduce_axes
from ...workloads.reference.elementwise import Operation
from .tiling import SHORT
from .views import Flat

Function: TypeAlias = Callable[..., Any]

_CACHE_LINE = 64
#: How many rows are transposed at a time.
STRIP = 256
#: Even contiguous rows are best copied column by column when they are shorter than this.
_TINY = 5


def may_overwrite(function: Function) -> Function:
    """Marks a function whose `out` may be one of its operands, as a ufunc's may."""
    vars(function)["may_overwrite"] = True
    return function


def works_in_place(function: Function) -> bool:
    return isinstance(function, np.ufunc) or hasattr(function, "may_overwrite")


def copy(source: Array, *, out: Array) -> None:
    """`np.copyto`, which loops in the order of `out`, kept from short loops and cache conflicts."""
    if out.ndim < 2 or out.size < STRIP * SHORT or source.size == 1:
        out[...] = source
        return
    inner, theirs = _fastest_axis(out), _fastest_axis(source)
    if out.shape[inner] < (_TINY if inner == theirs else SHORT):
        planes = np.broadcast_to(source, out.shape).swapaxes(0, inner)
        for plane, target in zip(planes, out.swapaxes(0, inner), strict=True):
            copy(plane, out=target)
    elif inner != theirs and source.shape == out.shape and source.shape[theirs] >= SHORT:
        order = sorted(range(out.ndim), key=lambda axis: (axis != inner, axis == theirs))
        _transpose(source.transpose(order), out.transpose(order))
    else:
        out[...] = source


def _fastest_axis(array: Array) -> int:
    moving = [axis for axis, length in enumerate(array.shape) if length > 1 and array.strides[axis]]
    return min(moving, key=lambda axis: abs(array.strides[axis]), default=0)


def _transpose(source: Array, out: Array) -> None:
    """Copies to an array whose first axis is its fastest, by way of padded rows.

    Rows that are a power of two apart share a few cache sets, so a column of them doesn't stay.
    """
    height, width = min(STRIP, len(source)), source[0].size
    padded = np.empty((height, width + _CACHE_LINE // source.itemsize), source.dtype)
    rows = padded[:, :width].reshape(height, *source.shape[1:])
    for start in range(0, len(source), height):
        strip = source[start : start + height]
        rows[: len(strip)] = strip
        out[start : start + height] = rows[: len(strip)]


def gather(source: Flat, positions: Array, *, out: Array) -> None:
    # The default mode would write to a copy of `out` first.
    source.elements.take(source.places(positions), out=out, mode="clip")


def run_gatherer(stride: int) -> Function:
    """A gather of whole runs along the innermost loop, given where each run starts."""

    def run(source: Flat, starts: Array, window: tuple[slice, ...], *, out: Array) -> None:
        length, skipped = out.shape[-1], window[-1].start * stride
        count = source.elements.size - skipped - (length - 1) * stride
        runs = source.view((count, length), skipped - source.origin, (1, stride))
        out[...] = runs[source.places(starts).reshape(-1)].reshape(out.shape)

    return run


def provide(provider: Callable[[Array], object], *, out: Array) -> None:
    provider(out)


def folder(operation: Operation, axes: tuple[int, ...]) -> Function:
    def run(operand: Array, shape: tuple[int, ...], *, out: Array) -> None:
        # An operand that doesn't vary along a folded axis still counts once for each point.
        if operand.shape != shape:
            lengths = operand.shape or (1,) * len(shape)
            full = [shape[axis] if axis in axes else n for axis, n in enumerate(lengths)]
            operand = np.broadcast_to(operand, full)
        out[...] = reduce_axes(operation, operand, axes).reshape(out.shape)

    return run


def counter(offset: int, strides: tuple[int, ...]) -> Function:
    def run(window: tuple[slice, ...], *, out: Array) -> None:
        total: Any = offset
        for axis, (span, stride) in enumerate(zip(window, strides, strict=True)):
            if stride:
                steps = np.arange(span.start, span.stop, dtype=np.int64) * stride
                total = total + steps.reshape(-1, *[1] * (len(window) - axis - 1))
        out[...] = total

    return run
