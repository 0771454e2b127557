"""Matrix products on a CPU, with their epilogues applied before anything is stored.

The right factor is copied into panels. A microkernel then keeps a few rows of sums in registers,
and adds to them each line of a panel times an element of the left factor, read where it lies.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ......workloads.ir.steps.fused_step import AffineAccess, Fused, Load, Store
from ......workloads.ir.steps.geometry import ceil_divide, counting
from ......workloads.ir.steps.product_step import Product
from .... import ir
from ....ir import Value
from ....recipe import KernelFunction, KernelRun, Recipe
from ....target import Target
from ...points import Layouts, unravel
from ...space import Operands, Space
from .. import fused
from ..simd.vectors import LINE_BYTES, VectorPoint, write
from .block_sizes import PANEL_BYTES, SUMS_BYTES, ProductBlocks, choose_tiling
from .panels import Factor, locate, pack, pack_all, packed_shape
from .sums import as_sum, is_thin, sum_of_parts


def schedule(product: Product, target: Target) -> Recipe:
    epilogue, size = product.epilogue, product.dtype.itemsize
    operands = Operands.in_order(len(epilogue.inputs) - 1, len(epilogue.outputs))
    if is_thin(product) and not product.is_paired:
        return fused.schedule(as_sum(product), operands, target)
    tiling = choose_tiling(product, target)
    if tiling.depth < product.depth:
        return _in_parts(product, tiling, operands, target)
    launch = _Writer(product, tiling, epilogue, operands, target).launch()
    if not tiling.shares_panels:
        return Recipe((launch,))
    packing = pack_all(product, tiling.micro, _scratch(product), target)
    return Recipe((packing, launch), math.prod(packed_shape(product, tiling.micro)) * size)


def _in_parts(
    product: Product, tiling: ProductBlocks, operands: Operands, target: Target
) -> Recipe:
    """Each part of the inner axis leaves its sums in scratch memory, for a second launch to add."""
    dtype, parts = product.dtype, ceil_divide(product.depth, tiling.depth)
    shape, scratch = (parts, *product.shape), (_scratch(product),)
    dense = AffineAccess(0, 0, counting(shape, range(len(shape))))
    copy = Fused(shape, 0, (Load(dtype, dense),), (Store(0, dense),), (dtype,), (dtype,))
    first = _Writer(product, tiling, copy, Operands((), scratch), target).launch()
    operands = Operands(operands.inputs + scratch, operands.outputs)
    (second,) = fused.schedule(sum_of_parts(product, parts), operands, target).launches
    return Recipe((first, second), math.prod(shape) * dtype.itemsize)


def _scratch(product: Product) -> int:
    return len(product.epilogue.inputs) - 1 + len(product.epilogue.outputs)


class _Tile(NamedTuple):
    batch: list[Value]
    top: Value
    start: Value
    height: Value
    width: Value


class _Block(NamedTuple):
    """What one run of the microkernel works on."""

    #: A pointer into the left factor for each row, and their stride along the inner axis.
    rows: list[Value]
    step: Value
    depth: Value
    sums: Value
    #: Whether `sums` holds those of earlier blocks.
    continues: Value
    #: How many runs have had the same panel before.
    turn: Value


class _Writer:
    def __init__(
        self,
        product: Product,
        tiling: ProductBlocks,
        epilogue: Fused,
        operands: Operands,
        target: Target,
    ) -> None:
        """If the inner axis is cut, the `epilogue` has a first axis that counts the parts."""
        self.product, self.tiling, self.micro = product, tiling, tiling.micro
        self.kernel = kernel = KernelFunction(target, reach=0)
        self.space = Space(epilogue, operands, along=len(epilogue.shape) - 1)
        self.layouts = Layouts(kernel, self.space)
        #: The distance between rows of sums.
        self.pitch = kernel.size(tiling.width)

    def launch(self) -> KernelRun:
        kernel, tiling, (*batch, rows, columns) = self.kernel, self.tiling, self.space.shape
        counts = [*batch, ceil_divide(rows, tiling.height), ceil_divide(columns, tiling.width)]
        with kernel.loop(*kernel.tile_range()) as number:
            *point, down, across = unravel(number, list(map(kernel.size, counts)))
            top, start = down * (height := kernel.size(tiling.height)), across * self.pitch
            height = ir.lesser(height, kernel.size(rows) - top)
            width = ir.lesser(self.pitch, kernel.size(columns) - start)
            self._tile(_Tile(point, top, start, height, width))
        return KernelRun(kernel, math.prod(counts), seconds=tiling.seconds)

    def _tile(self, tile: _Tile) -> None:
        kernel, product, tiling, micro = self.kernel, self.product, self.tiling, self.micro
        depth, span = kernel.size(tiling.depth), kernel.size(tiling.span)
        batch, front = tile.batch, 0
        if tiling.depth < product.depth:
            batch, front = batch[1:], batch[0] * depth
            depth = ir.lesser(depth, kernel.size(product.depth) - front)
        left = locate(kernel, product, batch, is_left=True).moved(tile.top, front)
        sums = kernel.array(product.dtype, SUMS_BYTES // product.dtype.itemsize)
        # Sums that are finished in one go all pass through the same few rows.
        kept_pitch = kernel.size(tiling.width * (tiling.span < tiling.depth))

        with kernel.loop(0, depth, span) as base, kernel.loop(0, tile.height, micro.rows) as row:
            # Rows beyond the edge repeat the last.
            rows = [left.at(ir.lesser(row + i, tile.height - 1), base) for i in range(micro.rows)]
            held, count = sums + row * kept_pitch, ir.lesser(span, depth - base)
            with kernel.loop(0, tile.width, micro.columns) as column:
                self._fetch_results(tile._replace(top=tile.top + row, start=tile.start + column))
                block = _Block(rows, left.inner, count, held + column, base > 0, row // micro.rows)
                if tiling.shares_panels:
                    panel = self._shared_panel(batch, tile.start + column) + base * micro.columns
                    lines = Factor(panel, kernel.as_index(1), kernel.as_index(micro.columns))
                    self._from_panel(block, panel, lines.moved(0, span))
                else:
                    right = locate(kernel, product, batch, is_left=False)
                    right = right.moved(tile.start + column, front + base)
                    panel = kernel.array(product.dtype, PANEL_BYTES // product.dtype.itemsize)
                    self._with_own_panel(block, right, tile.width - column, panel + column * span)
            with kernel.when(base + span >= depth):
                height = ir.lesser(micro.rows, tile.height - row)
                self._finish(tile._replace(top=tile.top + row, height=height), held)

    def _shared_panel(self, batch: list[Value], column: Value) -> Value:
        kernel, product, shape = self.kernel, self.product, packed_shape(self.product, self.micro)
        offset = column * kernel.size(product.depth)
        for axis, at in enumerate(batch):
            offset += at * kernel.size(math.prod(shape[axis + 1 :]) * (shape[axis] > 1))
        return kernel.pointer(_scratch(product), product.dtype) + offset

    def _with_own_panel(self, block: _Block, right: Factor, columns: Value, panel: Value) -> None:
        """Runs the microkernel, and fills the panel if these are the tile's first rows."""
        kernel, micro = self.kernel, self.micro

        def copy_line(k: Value) -> list[Value]:
            line = [kernel.load(right.at(0, k) + j, micro.lanes) for j in micro.offsets]
            if self.tiling.height > micro.rows:
                for j, vector in zip(micro.offsets, line, strict=True):
                    kernel.store(panel + k * micro.columns + j, vector, is_aligned=True)
            return line

        def pack_and_multiply(ahead: Factor | None) -> None:
            with kernel.when(block.turn == 0):
                pack(right, panel, ir.lesser(columns, micro.columns), block.depth, micro)
            self._from_panel(block, panel, ahead)

        if right.outer.known != 1:
            pack_and_multiply(None)
            return
        # Whole lines are copied on the way, where the arithmetic hides the wait for them.
        with kernel.when((block.turn == 0) & (columns >= micro.columns)):
            self._microkernel(block, copy_line)
        with kernel.otherwise():
            pack_and_multiply(right.moved(0, block.depth))

    def _from_panel(self, block: _Block, panel: Value, ahead: Factor | None) -> None:
        """Runs the microkernel. The turns share out fetching the lines that are needed next."""
        kernel, micro = self.kernel, self.micro

        def read_line(k: Value) -> list[Value]:
            if ahead is not None:
                kernel.prefetch(ahead.at(block.turn % micro.vectors * micro.lanes, k))
            line = panel + k * micro.columns
            return [kernel.load(line + j, micro.lanes, is_aligned=True) for j in micro.offsets]

        self._microkernel(block, read_line)

    def _microkernel(self, block: _Block, line_at: Callable[[Value], list[Value]]) -> None:
        kernel, micro = self.kernel, self.micro
        add = _add_dot_product if self.product.is_paired else _add_product
        zero = kernel.constant(0, ir.Type(self.product.dtype, micro.lanes))
        held = {(i, j): kernel.variable(zero) for i in range(micro.rows) for j in micro.offsets}
        with kernel.loop(0, block.depth) as k:
            line = line_at(k)
            for i, row in enumerate(block.rows):
                element = kernel.load(row + k * block.step).splat(micro.lanes)
                for j, vector in zip(micro.offsets, line, strict=True):
                    held[i, j].set(add(held[i, j].get(), element, vector))

        places = {(i, j): block.sums + i * self.pitch + j for i, j in held}
        with kernel.when(block.continues):
            for cell, sum_ in held.items():
                sum_.set(sum_.get() + kernel.load(places[cell], micro.lanes, is_aligned=True))
        for cell, sum_ in held.items():
            kernel.store(places[cell], sum_.get(), is_aligned=True)

    def _fetch_results(self, tile: _Tile) -> None:
        """Prefetches what will be stored for a run of the microkernel, if the tiling says so."""
        kernel, micro = self.kernel, self.micro
        with kernel.loop(0, kernel.size(micro.rows * self.tiling.fetches_results)) as row:
            point = self._point(tile, row, kernel.as_index(0))
            for store in self.space.fused.stores:
                line = LINE_BYTES // self.space.values[store.value].dtype.itemsize
                for column in range(0, micro.columns, line):
                    kernel.prefetch(point.pointer(store) + column)

    def _point(self, tile: _Tile, row: Value, column: Value) -> VectorPoint:
        coordinates = [*tile.batch, tile.top + row, tile.start + column]
        return VectorPoint(self.layouts).at(dict(enumerate(coordinates)))

    def _finish(self, tile: _Tile, sums: Value) -> None:
        """Applies the epilogue to finished sums."""
        kernel, space, lanes = self.kernel, self.space, self.micro.lanes

        def finish_vector(row: Value, column: Value, count: Value | None) -> None:
            point = self._point(tile, row, column).spread(lanes, count)
            vector = kernel.load(sums + row * self.pitch + column, lanes, is_aligned=True)
            for index, load in space.loads.items():
                if load.access.buffer == len(space.operands.inputs):
                    point.take(index, vector)
            write([(point, store) for store in space.fused.stores])

        # A store with a `count` is slower than a whole one even where the target can mask.
        whole = tile.width - tile.width % lanes
        with kernel.loop(0, tile.height) as row:
            with kernel.loop(0, whole, lanes) as column:
                finish_vector(row, column, None)
            with kernel.when(whole < tile.width):
                finish_vector(row, whole, tile.width - whole)


def _add_product(total: Value, a: Value, b: Value) -> Value:
    return ir.multiply_add(a, b, total) if total.dtype.kind == "f" else a * b + total


def _add_dot_product(total: Value, a: Value, b: Value) -> Value:
    if total.function.target.has_bfloat16_dot:
        return ir.dot_pairs(a, b, total)
    # A model that was loaded on a processor with the instruction, and pickled.
    x, y = a.bitcast(ir.U32), b.bitcast(ir.U32)
    for left, right in (x << 16, y << 16), (x & 0xFFFF0000, y & 0xFFFF0000):
        total = ir.multiply_add(left.bitcast(ir.F32), right.bitcast(ir.F32), total)
    return total
