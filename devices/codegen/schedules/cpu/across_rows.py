"""Reductions whose vectors run across neighbouring rows, as in the sums of a matrix's columns.

A pass reduces a band of each row's elements in registers, and adds that to totals in an array.
"""

from ... import ir, operations
from ...ir import Value
from ...recipe import KernelRun
from ..points import Layouts
from ..reductions import Reducer, settle, two_sum
from ..space import Space
from .passes import RUN_LENGTH, Passes, Sweep, looping
from .simd.caches import Caches
from .simd.staging import SLACK
from .simd.tiles import Rectangle, SpaceTiles, even_step
from .simd.vectors import LINE_BYTES, VectorPoint

#: The totals of a block take about so much, and so stay in the first-level cache.
_TOTALS_BYTES = 16 << 10
#: The rows of a block that has several passes stay in the second-level cache.
_CACHED_BYTES = 128 << 10
_LONG_RUN = 256


def most_rows(space: Space) -> int:
    """How many neighbouring rows a block can have."""
    size = sum(max(4, each.dtype.itemsize) for each in space.reductions.values())
    # Each pass hands on further values of the rows.
    size = max(4, size) * space.size(space.unrolled) * len(space.passes)
    return max(1, _TOTALS_BYTES // (size * LINE_BYTES)) * LINE_BYTES


def schedule_across_rows(layouts: Layouts) -> KernelRun:
    kernel, space, tiling = layouts.kernel, layouts.space, SpaceTiles(layouts)
    length, points = space.shape[space.along], tiling.points
    passes = Passes(layouts, most_rows(space), fewest_rows=LINE_BYTES)
    # The parts of split rows are tiles enough, and memory is quickest in long runs.
    width = most_rows(space) if space.cut else min(most_rows(space), points)
    if len(space.passes) > 1:
        rows = space.size(space.leading) * length
        width = min(width, _CACHED_BYTES * rows // space.fused.traffic)
    if passes.costly:
        width = min(width, passes.room // space.fused.row_length)
    width = even_step(length, width, LINE_BYTES)
    height = even_step(tiling.lines, points // min(width, length))
    # Long runs are read quickest a few at once, and short ones need more to pay for their totals.
    is_long = min(width, length) >= _LONG_RUN and space.fused.row_length > 2 * RUN_LENGTH
    band = RUN_LENGTH // 2 if is_long else RUN_LENGTH
    caches = Caches(layouts, min(width, length), band)
    pitch, depth = kernel.size(width), kernel.size(band)
    with tiling.blocks(height, width) as block, kernel.loop(0, block.height) as down:
        for sweep in passes.sweeps(caches):
            _write_pass(sweep, block, block.line(down), pitch, depth)
    caches.fence()
    return tiling.launch()


def _write_pass(
    sweep: Sweep, block: Rectangle, line: VectorPoint, pitch: Value, depth: Value
) -> None:
    """Bands are `depth` elements of each row, and kept elements are `pitch` apart."""
    kernel, space, lanes = sweep.kernel, sweep.space, sweep.run.narrow
    totals = [_Totals(each.reducer, most_rows(space)) for each in sweep.reductions]
    with kernel.loop(0, block.width, lanes) as offset:
        for each in totals:
            each.clear(offset, lanes)
    *others, axis = space.reduced
    length = line.layouts.length(axis, line)
    with looping(line, others) as outer, kernel.loop(0, length, depth) as first:
        for step in sweep.run.steps(block.left, block.width):
            rows = sweep.rows(step.of(line.at(outer)), step.offset)
            bands = [kernel.variable(each.reducer.identity(step.lanes)) for each in totals]
            with kernel.loop(first, ir.lesser(first + depth, length)) as at:
                points = [row.at({axis: at}) for row in rows]
                operands = sweep.visit(points, at * pitch + step.offset)
                for each, band, operand in zip(totals, bands, operands, strict=True):
                    band.set(each.reducer.combine(band.get(), operand))
            for each, band in zip(totals, bands, strict=True):
                each.add(step.offset, band.get())
    if totals:
        with kernel.loop(0, block.width, lanes) as offset:
            point = line.at({space.along: block.left + offset}).spread(lanes, block.width - offset)
            sweep.finish(point, offset, [each.total(offset, lanes) for each in totals])


class _Totals:
    """One reduction's running totals. Those of a float sum keep what they round away."""

    def __init__(self, reducer: Reducer, length: int) -> None:
        self.reducer, self._kernel, dtype = reducer, reducer.kernel, ir.stored(reducer.dtype)
        self._arrays = [
            self._kernel.array(dtype, length + SLACK) for _ in range(1 + reducer.is_float_sum)
        ]

    def clear(self, offset: Value, lanes: int) -> None:
        self._store(offset, [self.reducer.identity(lanes)] * len(self._arrays))

    def add(self, offset: Value, value: Value) -> None:
        total, *errors = self._load(offset, value.lanes)
        if errors:
            total, error = two_sum(total, value)
            self._store(offset, [total, errors[0] + error])
        else:
            self._store(offset, [self.reducer.combine(total, value)])

    def total(self, offset: Value, lanes: int) -> Value:
        total, *errors = self._load(offset, lanes)
        return settle(total, *errors) if errors else total

    def _load(self, offset: Value, lanes: int) -> list[Value]:
        elements = [self._kernel.load(array + offset, lanes) for array in self._arrays]
        return [operations.loaded(each, self.reducer.dtype) for each in elements]

    def _store(self, offset: Value, values: list[Value]) -> None:
        for array, value in zip(self._arrays, values, strict=True):
            self._kernel.store(array + offset, operations.to_store(value, self.reducer.dtype))
