"""The sizes of a matrix product's blocks: in registers, in private memory, and in a tile."""

import math
from typing import NamedTuple

from ......workloads.ir.steps.fused_step import TINY
from ......workloads.ir.steps.geometry import ceil_divide
from ......workloads.ir.steps.product_step import Product
from ....target import Target
from ...points import power_of_two
from ..simd.tiles import even_step
from ..simd.vectors import register_lanes

#: The private arrays: a block of the right factor, and the sums so far.
PANEL_BYTES, SUMS_BYTES = 128 << 10, 96 << 10
#: So much stays in the first-level cache; and a run of so much is as quick to read as any longer.
_NEAR_BYTES, _RUN_BYTES = 32 << 10, 2 << 10
#: Each row of a microkernel has a pointer, and x86-64 has registers for no more.
_MOST_ROWS = 8
#: Over so many rows copying a panel costs little, and over such a depth storing the sums does.
_TALL, _DEEP = 128, 128
#: A cycle, and how long a tile should take at the least and at the most, in seconds.
_CYCLE, _SHORTEST, _LONGEST = 0.3e-9, 3e-6, 250e-6


class Microkernel(NamedTuple):
    """The block of sums that registers hold."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def offsets(self) -> range:
        """The first column of each vector."""
        return range(0, self.columns, self.lanes)

    def cycles(self, rows: int, columns: int) -> float:
        """For one step along the inner axis, over so many rows and columns."""
        sums, loads = self.rows * self.vectors, self.rows + self.vectors
        # Two multiplications and two loads start in a cycle, and a sum is ready after four.
        each = max(sums / 2, loads / 2, 4) + (loads + self.vectors) / 12
        return each * ceil_divide(rows, self.rows) * ceil_divide(columns, self.columns)


class ProductBlocks(NamedTuple):
    micro: Microkernel
    #: A tile's rows and columns, which are multiples of the microkernel's.
    height: int
    width: int
    #: How much of the inner axis a tile sums, and how much of that a panel holds.
    depth: int
    span: int
    #: Whether a launch before makes all the panels, rather than each tile its own.
    shares_panels: bool
    #: Whether results are so quickly made, and so many, that storing them would wait for memory.
    fetches_results: bool
    seconds: float


def choose_tiling(product: Product, target: Target) -> ProductBlocks:
    (*batch, rows, columns), depth, size = product.shape, product.depth, product.dtype.itemsize
    micro = min(_microkernels(product, target), key=lambda each: each.cycles(rows, columns))
    seconds = _seconds(product, micro, target)
    # For each matrix: the tiles that give every core one, and those that let them end together.
    needed, wanted = (
        max(min(tiles, seconds / _SHORTEST), seconds / _LONGEST) / math.prod(batch)
        for tiles in (target.compute_units, 4 * target.compute_units - 3)
    )
    narrowest, widest, room = _panel_limits(product, micro)

    # Tiles one above another repeat a copy, so a small result is rather cut along the inner axis.
    bands = ceil_divide(rows, _TALL)
    natural = bands * ceil_divide(columns, narrowest)
    most_parts = depth // (_DEEP if rows <= TINY else 4 * _DEEP)
    if 2 * natural <= needed and most_parts >= 3:
        parts = min(math.ceil(wanted / natural), most_parts)
        depth, wanted = _split(depth, parts, micro.lanes), wanted / parts

    across = min(math.ceil(wanted / bands), ceil_divide(columns, narrowest))
    width = even_step(columns, min(widest, _split(columns, across, micro.columns)), micro.columns)
    deepest = room // (width * size)
    # A transposed panel is copied a square at a time.
    span = even_step(depth, deepest, min(deepest, micro.lanes))
    height = _split(rows, math.ceil(wanted / ceil_divide(columns, width)), micro.rows)
    if span < depth:
        height = even_step(rows, min(height, SUMS_BYTES // (width * size)), micro.rows)

    shares = depth == product.depth >= _DEEP and 4 * height <= rows and height < 2 * _TALL
    fetches = depth < _DEEP and math.prod(product.shape) * size > 1 << 20
    return ProductBlocks(micro, height, width, depth, span, shares, fetches, seconds)


def _microkernels(product: Product, target: Target) -> list[Microkernel]:
    """The tallest of each width that leaves registers for the factors."""
    *_, rows, columns = product.shape
    lanes = min(register_lanes(target, product.dtype), power_of_two(max(columns, TINY)))
    spare = target.vector_registers - 1 - (not target.has_fma)
    widths = range(min(4, spare // 5), 0, -1)
    tallest = power_of_two(rows) if rows <= TINY else _MOST_ROWS
    return [Microkernel(min(tallest, spare // n - 1), n, lanes) for n in widths]


def _panel_limits(product: Product, micro: Microkernel) -> tuple[int, int, int]:
    """The fewest and the most columns in a tile, and the bytes of its panel."""
    rows, size = product.shape[-2], product.dtype.itemsize
    run = _RUN_BYTES // size
    if product.right.strides[-1] != 1 or rows > 2 * micro.rows:
        return micro.columns, min(run, PANEL_BYTES // (product.depth * size)), PANEL_BYTES
    # With few rows, reading the right factor is most of the work: a few long runs are quickest.
    if rows > TINY:
        return micro.columns, run, _NEAR_BYTES
    return 2 * run, 2 * run, _NEAR_BYTES


def _seconds(product: Product, micro: Microkernel, target: Target) -> float:
    (*batch, rows, columns), depth = product.shape, product.depth
    slowness = 1 if product.dtype.itemsize == 4 or product.dtype.kind == "f" else 3
    multiplying = micro.cycles(rows, columns) * (depth * slowness + 8) * (2 - target.has_fma)
    copying = depth * columns / micro.lanes * (1 if product.right.strides[-1] == 1 else 3)
    cycles = math.prod(batch) * (multiplying + copying + 30)
    cycles += product.epilogue.arithmetic / micro.lanes
    return max(_CYCLE * cycles, product.traffic / (80e9 if product.traffic < 24 << 20 else 25e9))


def _split(length: int, parts: int, multiple: int) -> int:
    """The least `multiple` of which so many `parts` cover a length."""
    return multiple * ceil_divide(length, multiple * parts)
