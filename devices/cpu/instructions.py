"""Functions, called like ufuncs, for the parts of a kernel that are not elementwise operations."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...memory.info import Array
from ...workloads.elementwise import Operation
from ...workloads.folding import fold
from .tiling import SHORT
from .views import Flat

Function: TypeAlias = Callable[..., Any]


def copy(source: Array, *, out: Array) -> None:
    """`np.copyto`, which always loops in the order of `out`, kept out of very short loops."""
    if out.ndim > 1 and out.shape[-1] >= SHORT and abs(out.strides[-1]) > out.itemsize:
        for axis, length in enumerate(out.shape[:-1]):
            if 1 < length < SHORT and abs(out.strides[axis]) < abs(out.strides[-1]):
                planes = np.broadcast_to(source, out.shape).swapaxes(0, axis)
                for plane, target in zip(planes, out.swapaxes(0, axis), strict=True):
                    copy(plane, out=target)
                return
    out[...] = source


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
        out[...] = fold(operation, operand, axes).reshape(out.shape)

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
