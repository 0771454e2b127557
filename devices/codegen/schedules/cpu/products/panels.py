"""Copying a block of a product's right factor into the order in which a microkernel reads it."""

import math
from typing import NamedTuple

from ......memory.info import Shape
from ......workloads.ir.steps.geometry import ceil_divide
from ......workloads.ir.steps.product_step import Product
from .... import ir
from ....ir import Value
from ....recipe import KernelFunction, KernelRun
from ....target import Target
from ...points import unravel
from ..simd.shuffles import transpose
from ..simd.vectors import can_mask
from .block_sizes import Microkernel

#: The lines that a tile of `pack_all` copies: where memory runs along them, and where across.
_SHALLOW, _DEEP = 32, 512


class Factor(NamedTuple):
    """A matrix in memory."""

    corner: Value
    #: Its strides along the axis that the product keeps, and along the one that it sums over.
    outer: Value
    inner: Value

    def at(self, outer: ir.Operand, inner: ir.Operand) -> Value:
        return self.corner + self.outer * outer + self.inner * inner

    def moved(self, outer: ir.Operand, inner: ir.Operand) -> "Factor":
        return self._replace(corner=self.at(outer, inner))


def locate(kernel: KernelFunction, product: Product, batch: list[Value], is_left: bool) -> Factor:
    """One of the two factors at a point of the batch. Only a stride of 1 goes in the text."""
    access = product.left if is_left else product.right
    offset = kernel.size(access.offset)
    for at, stride in zip(batch, access.strides, strict=False):
        offset += at * kernel.size(stride)
    steps = access.strides[-2:] if is_left else access.strides[:-3:-1]
    outer, inner = (kernel.as_index(1) if step == 1 else kernel.size(step) for step in steps)
    return Factor(kernel.pointer(access.buffer, product.dtype) + offset, outer, inner)


def pack(factor: Factor, panel: Value, columns: Value, depth: Value, micro: Microkernel) -> None:
    """Fills `depth` lines of a panel. Beyond `columns` it holds zeros, or the last column again."""
    kernel, lanes = panel.function, micro.lanes
    done = kernel.as_index(0)
    if factor.inner.known == 1 and factor.outer.known != 1:
        masks = can_mask(kernel.target, panel.dtype)
        done = depth if masks else depth - depth % lanes
        with kernel.loop(0, micro.columns, lanes) as j, kernel.loop(0, done, lanes) as k:
            runs = [factor.at(ir.lesser(j + i, columns - 1), k) for i in range(lanes)]
            lines = transpose(
                [kernel.load(run, lanes, depth - k if masks else None) for run in runs]
            )
            # Lines beyond the end go where the last will overwrite them.
            for i in reversed(range(lanes)):
                at = ir.lesser(k + i, depth - 1) if masks else k + i
                kernel.store(panel + j + at * micro.columns, lines[i], is_aligned=True)
        if masks:
            return
    with kernel.loop(done, depth) as k, kernel.loop(0, micro.columns, lanes) as j:
        if factor.outer.known == 1:
            line = kernel.load(factor.at(j, k), lanes, columns - j)
        else:
            chosen = ir.lesser(kernel.lane_numbers(kernel.index.with_lanes(lanes)) + j, columns - 1)
            line = kernel.gather(factor.at(0, k), chosen * factor.outer)
        kernel.store(panel + (k * micro.columns + j), line, is_aligned=True)


def packed_shape(product: Product, micro: Microkernel) -> Shape:
    """Of the whole right factor as panels: `(*batch, panels, depth, columns of one)`."""
    *batch, _, columns = product.shape
    matrices = [n if stride else 1 for n, stride in zip(batch, product.right.strides, strict=False)]
    return (*matrices, ceil_divide(columns, micro.columns), product.depth, micro.columns)


def pack_all(product: Product, micro: Microkernel, scratch: int, target: Target) -> KernelRun:
    """Copies the whole right factor into the operand `scratch`, in its `packed_shape`."""
    kernel, (*matrices, panels, depth, _) = (
        KernelFunction(target, reach=0),
        packed_shape(product, micro),
    )
    # Neighbouring tiles read neighbouring memory.
    span = _SHALLOW if product.right.strides[-1] == 1 else _DEEP
    counts = [math.prod(matrices), ceil_divide(depth, span), panels]
    with kernel.loop(*kernel.tile_range()) as number:
        lengths, lines = list(map(kernel.size, counts)), kernel.size(depth)
        matrix, part, panel = unravel(number, lengths)
        batch = unravel(matrix, list(map(kernel.size, matrices)))
        start, front = panel * micro.columns, part * span
        right = locate(kernel, product, batch, is_left=False).moved(start, front)
        offset = ((matrix * lengths[2] + panel) * lines + front) * micro.columns
        columns = ir.lesser(kernel.size(product.shape[-1]) - start, micro.columns)
        place = kernel.pointer(scratch, product.dtype) + offset
        pack(right, place, columns, ir.lesser(span, lines - front), micro)
    nbytes = math.prod(packed_shape(product, micro)) * product.dtype.itemsize
    return KernelRun(kernel, math.prod(counts), seconds=nbytes / 20e9)
