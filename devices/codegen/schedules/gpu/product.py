"""Matrix products on a GPU, with their epilogues applied before anything is stored.

A work-group takes a tile. While one slab of the inner axis is multiplied out of local memory, the
next is on its way.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .....memory.info import DType
from .....workloads.ir.steps.fused_step import AffineAccess
from .....workloads.ir.steps.geometry import ceil_divide
from .....workloads.ir.steps.product_step import Product
from ... import ir
from ...ir import Value
from ...recipe import KernelFunction, KernelRun, Recipe
from ...target import Target
from ..points import Layouts, unravel, write
from ..space import Operands, Space, farthest
from .indices import split
from .teams import group_size
from .work_items import ItemPoint


class Tile(NamedTuple):
    #: Of a work-item's sums. There are no fewer rows than columns.
    rows: int
    columns: int
    #: How much of the inner axis is in local memory at a time, for 4-byte elements.
    depth: int
    #: Relative speed where the device is full, as measured on an H100.
    rate: float
    #: A slice of so many work-items square covers it. A group's slices share the inner axis.
    side: int = 16
    #: Whether the next slab's loads precede the barrier, so that a compiler can't put them off.
    #: That costs a tile which has a compute unit to itself more than it saves.
    fetches_early: bool = True

    @property
    def height(self) -> int:
        return self.side * self.rows

    @property
    def width(self) -> int:
        return self.side * self.columns

    @property
    def run(self) -> int:
        """How many of a work-item's rows, or columns, lie together in local memory."""
        return min(self.columns, 4)


TILES = (
    Tile(16, 8, 8, 1.2, fetches_early=False),
    Tile(8, 8, 8, 1),
    Tile(4, 4, 16, 0.76),
    Tile(4, 2, 64, 0.5, side=8),
    Tile(2, 2, 64, 0.3, side=8),
)


def fitting_tiles(dtype: DType, target: Target) -> list[Tile]:
    return [
        tile
        for tile in TILES
        if tile.side**2 <= group_size(target)
        and (dtype.itemsize == 4 or tile.rows * tile.columns <= 16)
        and 8 * tile.depth * (tile.height + tile.width + 2 * tile.run) <= target.local_memory
    ]


def schedule(product: Product, target: Target) -> Recipe:
    def duration(tile: Tile) -> float:
        rounds = ceil_divide(math.prod(_counts(product, tile)), target.compute_units)
        return rounds * tile.height * tile.width / tile.rate

    tile = min(fitting_tiles(product.dtype, target), key=duration)
    kernel = _Writer(product, target, tile).write()
    return Recipe((KernelRun(kernel, math.prod(_counts(product, tile)), group_size(target)),))


def _counts(product: Product, tile: Tile) -> list[int]:
    *batch, rows, columns = product.shape
    return [*batch, ceil_divide(rows, tile.height), ceil_divide(columns, tile.width)]


class _Factor:
    """A tile's lines of one factor: the rows of the left one, or the columns of the right."""

    def __init__(
        self, writer: "_Writer", access: AffineAccess, block: Value, is_left: bool
    ) -> None:
        self._writer, self._is_left = writer, is_left
        kernel, tile, product = writer.kernel, writer.tile, writer.product
        outer, inner = access.strides[-2:] if is_left else access.strides[:-3:-1]
        self._each = tile.rows if is_left else tile.columns
        lines = tile.side * self._each
        self.first = block * lines
        #: Of the lines, those that exist.
        self.count = ir.lesser(lines, kernel.size(product.shape[-1 - is_left]) - self.first)
        self._outer, self._inner = kernel.size(outer), 1 if inner == 1 else kernel.size(inner)
        steps = [at * kernel.size(by) for at, by in zip(writer.batch, access.strides, strict=False)]
        offset = sum(steps, kernel.size(access.offset)) + self.first * self._outer
        self._source = kernel.pointer(access.buffer, product.dtype) + offset
        self._pitch = lines + tile.run
        self.slabs = kernel.array(product.dtype, 2 * writer.depth * self._pitch, "local")

        # The line and the step of each element that this work-item fetches. Neighbours fetch along
        # whichever axis is contiguous.
        runs_in = abs(inner) == 1 if is_left else abs(outer) != 1
        near_length, far_length = (writer.depth, lines) if runs_in else (lines, writer.depth)
        far, near = split(kernel.local_id(), near_length)
        fars = [far + more for more in range(0, far_length, writer.group // near_length)]
        self._fetched = [(far, near) if runs_in else (near, far) for far in fars]

    def fetch(self, base: Value, stop: Value | None) -> list[Value]:
        """This work-item's share of the slab from `base`, with zeros from `stop` on."""
        elements: list[Value] = []
        for line, step in self._fetched:
            at = ir.lesser(line, self.count - 1) * self._outer + (base + step) * self._inner
            exists = None if stop is None else base + step < stop
            elements.append(self._writer.kernel.load(self._source + at, 1, exists))
        return elements

    def share(self, slab: Value, elements: Sequence[Value]) -> None:
        for (line, step), element in zip(self._fetched, elements, strict=True):
            # A work-item's real columns are a side apart, so that its stores are coalesced.
            number, owner = split(line, self._writer.tile.side)
            spot = line if self._is_left else self.spot(owner, number)
            self._writer.kernel.store(self._line(slab, step) + spot, element)

    def read(self, slab: Value, step: Value, owner: Value) -> list[Value]:
        """A work-item's elements at one step of the inner axis."""
        kernel, (run, side) = self._writer.kernel, (self._writer.tile.run, self._writer.tile.side)
        start = self._line(slab, step) + owner * run
        places = [start + number * side for number in range(0, self._each, run)]
        runs = [kernel.load(place, run, is_aligned=True) for place in places]
        return [each.lane(position) for each in runs for position in range(run)]

    def spot(self, owner: Value, number: Value) -> Value:
        """Where a work-item's line is in local memory."""
        tile = self._writer.tile
        run, within = split(number, tile.run)
        return (run * tile.side + owner) * tile.run + within

    def _line(self, slab: Value, step: Value) -> Value:
        return self.slabs + slab * (self._writer.depth * self._pitch) + step * self._pitch


class _Writer:
    def __init__(self, product: Product, target: Target, tile: Tile) -> None:
        self.product, self.tile, self.group = product, tile, group_size(target)
        self.depth = tile.depth * 4 // product.dtype.itemsize
        epilogue = product.epilogue
        operands = Operands.in_order(len(epilogue.inputs) - 1, len(epilogue.outputs))
        self._space = Space(epilogue, operands)
        left = farthest(product.left_shape, product.left)
        right = farthest(product.right_shape, product.right)
        self.kernel = kernel = KernelFunction(target, 2 * max(self._space.reach, left, right))
        counts = list(map(kernel.size, _counts(product, tile)))
        *self.batch, down, across = unravel(kernel.group_id(), counts)
        self._left = _Factor(self, product.left, down, is_left=True)
        self._right = _Factor(self, product.right, across, is_left=False)

        self._slices, item = self.group // tile.side**2, kernel.local_id()
        self._slice, self._mate = split(item, tile.side**2)
        self._down, self._across = split(self._mate, tile.side)
        if self._slices == 1:
            self._slice = kernel.as_index(0)
        if tile.side == 16:  # Each 32 work-items are 4 by 8, which reads the least local memory.
            self._down = (item >> 3 & 3) + (item >> 6) * 4
            self._across = (item & 7) + (item >> 5 & 1) * 8
        self._sums = kernel.array(product.dtype, tile.rows * tile.columns)

    def write(self) -> KernelFunction:
        kernel, factors = self.kernel, (self._left, self._right)
        for number in range(self.tile.rows * self.tile.columns):
            kernel.store(self._sums + number, kernel.constant(0, ir.Type(self.product.dtype)))

        def share(slab: Value, fetched: list[list[Value]]) -> None:
            for factor, elements in zip(factors, fetched, strict=True):
                factor.share(slab, elements)

        # The last slab may be ragged. It goes first, so that the loop checks no bounds.
        depth, slab = kernel.size(self.product.depth), kernel.variable(kernel.as_index(0))
        last = depth - 1 & -self.depth
        share(kernel.as_index(0), [factor.fetch(last, depth) for factor in factors])
        with kernel.loop(0, last, self.depth) as base:
            if not self.tile.fetches_early:
                kernel.barrier()
            fetched = [factor.fetch(base, None) for factor in factors]
            if self.tile.fetches_early:
                kernel.barrier()
            self._multiply(current := slab.get())
            slab.set(current ^ 1)
            share(current ^ 1, fetched)
        kernel.barrier()
        self._multiply(slab.get())
        if self._slices > 1:
            self._join_slices()
        self._finish()
        return kernel

    def _multiply(self, slab: Value) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, self.depth, self._slices, unroll=self.depth) as step:
            rows = self._left.read(slab, step + self._slice, self._down)
            columns = self._right.read(slab, step + self._slice, self._across)
            for i, turn in itertools.product(range(tile.rows), range(tile.columns)):
                # Every other row goes backwards: each product shares a register with the last.
                j = tile.columns - 1 - turn if i % 2 else turn
                place = self._sums + (i * tile.columns + j)
                a, b, total = rows[i], columns[j], kernel.load(place)
                kernel.store(place, ir.fma(a, b, total) if a.dtype.kind == "f" else a * b + total)

    def _join_slices(self) -> None:
        """The first slice adds up the others' sums, which take the place of the slabs."""
        kernel, each, mates = self.kernel, self.tile.rows * self.tile.columns, self.tile.side**2
        shares = self._left.slabs + self._mate
        kernel.barrier()
        with kernel.when(self._slice != 0):
            for number in range(each):
                place = shares + (self._slice - 1) * (each * mates) + number * mates
                kernel.store(place, kernel.load(self._sums + number))
        kernel.barrier()
        with kernel.when(self._slice != 0):
            kernel.return_()
        for number in range((self._slices - 1) * each):
            place = self._sums + number % each
            kernel.store(place, kernel.load(place) + kernel.load(shares + number * mates))

    def _finish(self) -> None:
        kernel, tile, space = self.kernel, self.tile, self._space
        with (
            kernel.loop(0, tile.rows, unroll=tile.rows) as i,
            kernel.loop(0, tile.columns, unroll=tile.columns) as j,
        ):
            row, column = self._left.spot(self._down, i), self._across + tile.side * j
            with kernel.when((row < self._left.count) & (column < self._right.count)):
                place = [*self.batch, self._left.first + row, self._right.first + column]
                point = ItemPoint(Layouts(kernel, space)).at(dict(enumerate(place)))
                for index, load in space.loads.items():
                    if load.access.buffer == len(space.operands.inputs):
                        point.take(index, kernel.load(self._sums + (i * tile.columns + j)))
                write([(point, store) for store in space.fused.stores])
