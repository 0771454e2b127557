"""Running sums and products on a CPU.

A long axis is cut into parts. One launch finds each part's total, and a second scans each part
from the totals before it.
"""

import math
from typing import NamedTuple

import numpy as np

from .....workloads.ir.steps.fused_step import TINY
from .....workloads.ir.steps.geometry import ceil_divide
from .....workloads.ir.steps.scan_step import Scan
from .....workloads.reference.dtypes import widened
from ... import ir, operations
from ...ir import Value
from ...recipe import KernelFunction, KernelRun, Recipe
from ...target import Target
from .simd.vectors import register_lanes

_INPUT, _OUTPUT, _SCRATCH = range(3)
#: The bytes that a tile usually reads; the fewest worth a second launch; and the most in any tile.
_TILE_BYTES, _SPLIT_BYTES, _MOST_BYTES = 32 << 10, 256 << 10, 4 << 20
#: The narrowest and the widest strip of columns that a tile runs down, in bytes.
_NARROWEST, _WIDEST = 1 << 10, 16 << 10


class _Tiling(NamedTuple):
    lanes: int
    #: How many positions on the scanned axis one vector holds.
    steps: int
    #: A tile's lengths along the three axes. It has several `rows` only if it has all the rest.
    rows: int
    span: int
    width: int


def schedule(scan: Scan, target: Target) -> Recipe:
    outer, length, inner = scan.shape
    tiling = _tiling(scan, target)
    launch = _Writer(scan, tiling, target, finds_totals=False).launch()
    if tiling.span == length:
        return Recipe((launch,))
    totals = _Writer(scan, tiling, target, finds_totals=True).launch()
    slots = outer * ceil_divide(length, tiling.span) * max(inner, tiling.lanes)
    return Recipe((totals, launch), slots * scan.dtype.itemsize)


def _is_ordered(scan: Scan) -> bool:
    """Whether terms must be taken one after another.

    A 16-bit float is rounded at each, and a product of floats might overflow in another order.
    """
    is_product = scan.operation.function is np.multiply
    return widened(scan.dtype) != scan.dtype or (is_product and scan.dtype.kind == "f")


def _tiling(scan: Scan, target: Target) -> _Tiling:
    (outer, length, inner), size, cores = scan.shape, scan.dtype.itemsize, target.compute_units
    lanes = register_lanes(target, widened(scan.dtype))
    if _is_ordered(scan) and inner == 1:
        lanes = 1
    elif length * inner <= TINY:
        lanes = min(lanes, TINY)
    steps = max(1, lanes // inner) if inner <= TINY and not _is_ordered(scan) else 1

    share = ceil_divide(inner * size, ceil_divide(cores, outer))
    strips = ceil_divide(inner * size, min(max(share, _NARROWEST), _WIDEST))
    width = min(inner, lanes * ceil_divide(inner, strips * lanes))
    nbytes = length * width * size
    # Two launches do nearly twice the work, so they need three times the cores to be quicker.
    is_long = nbytes > (_SPLIT_BYTES if 3 * outer * strips <= cores else _MOST_BYTES)
    if is_long and not _is_ordered(scan):
        # Each part adds up the totals before it, so they must be far fewer than its elements.
        parts = min(nbytes // _TILE_BYTES, max(math.isqrt(length // steps) // 4, 2))
        return _Tiling(lanes, steps, 1, steps * ceil_divide(length, parts * steps), width)
    return _Tiling(lanes, steps, max(1, _TILE_BYTES // nbytes) if strips == 1 else 1, length, width)


class _Tile(NamedTuple):
    row: Value
    part: Value
    column: Value
    #: The position of its first element.
    start: Value
    steps: Value


class _Writer:
    def __init__(self, scan: Scan, tiling: _Tiling, target: Target, finds_totals: bool) -> None:
        self.scan, self.tiling, self.finds_totals = scan, tiling, finds_totals
        self.kernel = kernel = KernelFunction(target, math.prod(scan.shape))
        outer, length, inner = scan.shape
        self.lanes, self.reads_totals = tiling.lanes, tiling.span < length and not finds_totals
        self.outer, self.length, self.span = map(kernel.size, (outer, length, tiling.span))
        self.inner = kernel.as_index(inner) if inner <= TINY else kernel.size(inner)
        self.source = kernel.pointer(_INPUT, scan.dtype)
        self.parts = kernel.size(ceil_divide(length, tiling.span))

        # Adding -0 changes nothing, not even -0.
        neutral = np.array(1 if scan.operation.function is np.multiply else -0.0).astype(scan.dtype)
        stored = ir.stored(scan.dtype)
        bits = kernel.constant(neutral.view(stored).item(), ir.Type(stored, self.lanes))
        self.neutral = operations.loaded(bits, scan.dtype)

    def launch(self) -> KernelRun:
        kernel, tiling, (outer, length, inner) = self.kernel, self.tiling, self.scan.shape
        # No part starts from the total of the last.
        parts = ceil_divide(length, tiling.span) - self.finds_totals
        strips = ceil_divide(inner, tiling.width)
        with kernel.loop(*kernel.tile_range()) as number:
            across, along = kernel.size(strips), kernel.size(parts)
            row, part = number // across // along, number // across % along
            column = number % across * (width := kernel.size(tiling.width))
            first = row * (rows := kernel.size(tiling.rows))
            last = ir.lesser(first + rows, self.outer)
            steps = ir.lesser(self.span, self.length - part * self.span)
            offset = part * self.span * self.inner + column
            with kernel.loop(first, last) as row:
                tile = _Tile(row, part, column, row * self.length * self.inner + offset, steps)
                if inner > self.lanes:
                    self._down_columns(tile, ir.lesser(width, self.inner - column))
                else:
                    self._along_row(tile, ((last - 1) * self.length + steps) * self.inner + offset)
        vectors = outer * ceil_divide(length, tiling.steps) * ceil_divide(inner, self.lanes)
        each = 4e-9 if widened(self.scan.dtype) != self.scan.dtype else 1.5e-9
        seconds = max(vectors * each, self.scan.traffic / 60e9) / (1 + self.finds_totals)
        return KernelRun(kernel, ceil_divide(outer, tiling.rows) * parts * strips, seconds=seconds)

    def _along_row(self, tile: _Tile, end: Value) -> None:
        """Scans a run of memory with the total so far in a register.

        A vector may spill over into elements that the tile writes later, as far as its `end`.
        """
        kernel, lanes, steps, inner = self.kernel, self.lanes, self.tiling.steps, self.scan.shape[2]
        carry, place = kernel.variable(self.neutral), kernel.variable(self.neutral)
        if self.reads_totals:
            with kernel.loop(0, tile.part) as part:
                carry.set(self._combine(carry.get(), self._load(self._totals(tile, part))))

        def last_step(vector: Value) -> Value:
            if steps == 1:
                return vector
            return ir.shuffle([(steps - 1) * inner + i % inner for i in range(lanes)], vector)

        stop = tile.start + tile.steps * self.inner
        with kernel.loop(tile.start, stop, steps * self.inner) as at:
            with kernel.when(fits := at + lanes <= end):
                place.set(self._load(self.source + at))
            with kernel.otherwise():
                place.set(self._load(self.source + at, end - at))
            before = carry.get()
            if self.finds_totals:
                carry.set(self._combine(before, place.get()))
            else:
                sums = self._prefix(place.get())
                carry.set(self._combine(before, last_step(sums)))
                sums, result = self._combine(before, sums), self._result + at
                with kernel.when(fits):
                    self._store(result, sums)
                with kernel.otherwise():
                    self._store(result, sums, end - at)
        if self.finds_totals:
            self._store(self._totals(tile, tile.part), last_step(self._prefix(carry.get())))

    def _prefix(self, vector: Value) -> Value:
        """The scan of the steps within a vector."""
        lanes, inner = self.lanes, self.scan.shape[2]
        for level in range((self.tiling.steps - 1).bit_length()):
            shift = inner << level
            earlier = ir.shuffle(range(lanes - shift, 2 * lanes - shift), self.neutral, vector)
            vector = self._combine(earlier, vector)
        return vector

    def _down_columns(self, tile: _Tile, width: Value) -> None:
        """Adds each line of a strip to the totals so far, which are in a private array."""
        kernel, lanes, dtype = self.kernel, self.lanes, self.scan.dtype
        running = kernel.array(ir.stored(dtype), _WIDEST // dtype.itemsize)
        whole = width // lanes * lanes

        def add_line(line: Value | None, result: Value | None) -> None:
            def add_vector(column: Value, count: Value | None) -> None:
                sums = self._load(running + column)
                if line is not None:
                    sums = self._combine(sums, self._load(line + column, count))
                    self._store(running + column, sums)
                if result is not None:
                    self._store(result + column, sums, count)

            with kernel.loop(0, whole, lanes) as column:
                add_vector(column, None)
            with kernel.when(whole < width):
                add_vector(whole, width - whole)

        with kernel.loop(0, width, lanes) as column:
            self._store(running + column, self.neutral)
        if self.reads_totals:
            with kernel.loop(0, tile.part) as part:
                add_line(self._totals(tile, part), None)
        with kernel.loop(0, tile.steps) as step:
            at = tile.start + step * self.inner
            add_line(self.source + at, None if self.finds_totals else self._result + at)
        if self.finds_totals:
            add_line(None, self._totals(tile, tile.part))

    def _totals(self, tile: _Tile, part: Value) -> Value:
        slot = (tile.row * self.parts + part) * ir.greater(self.inner, self.lanes)
        return self.kernel.pointer(_SCRATCH, self.scan.dtype) + (slot + tile.column)

    @property
    def _result(self) -> Value:
        return self.kernel.pointer(_OUTPUT, self.scan.dtype)

    def _combine(self, first: Value, second: Value) -> Value:
        dtype = self.scan.dtype
        return operations.apply(self.scan.operation, [first, second], dtype, dtype)

    def _load(self, pointer: Value, count: Value | None = None) -> Value:
        return operations.loaded(self.kernel.load(pointer, self.lanes, count), self.scan.dtype)

    def _store(self, pointer: Value, vector: Value, count: Value | None = None) -> None:
        self.kernel.store(pointer, operations.to_store(vector, self.scan.dtype), count)
