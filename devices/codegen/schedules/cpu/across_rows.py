"""Reductions whose vectors run across neighbouring rows, as in the sums of a matrix's columns.

A pass reduces a band of each row's elements in registers, and adds that to totals in an array.
"""

from .....workloads.fused import Store
from ... import ir, operations
from ...ir import Value
from ...recipe import Launch
from ..points import Layouts
from ..reductions import Reducer, settle, two_sum
from ..space import Pass, Space
from .along_rows import RUN_LENGTH
from .caches import Caches
from .passes import Passes, looping
from .runs import Run
from .staging import SLACK
from .tiles import Block, Tiling, block_points, even_step
from .vectors import LINE_BYTES, VectorPoint, write

#: The totals of a block take about so much, and so stay in the first-level cache.
_TOTALS_BYTES = 16 << 10
#: The rows of a block that has several passes stay in the second-level cache.
_CACHED_BYTES = 128 << 10


def most_rows(space: Space) -> int:
    """How many neighbouring rows a block can have."""
    size = sum(max(4, each.dtype.itemsize) for each in space.reductions.values())
    return max(1, _TOTALS_BYTES // (size * space.size(space.unrolled) * LINE_BYTES)) * LINE_BYTES


def schedule_across_rows(layouts: Layouts) -> Launch:
    kernel, space = layouts.kernel, layouts.space
    length, points = space.shape[space.along], block_points(layouts)
    passes = Passes(layouts, most_rows(space), fewest_rows=LINE_BYTES)
    # The parts of split rows are tiles enough, and memory is quickest in long runs.
    width = most_rows(space) if space.cut else min(most_rows(space), points)
    if len(space.passes) > 1:
        width = min(
            width, _CACHED_BYTES * space.size(space.leading) * length // space.fused.traffic
        )
    if passes.keeps_elements:
        width = min(width, passes.room // space.fused.row_length)
    width = even_step(length, width, LINE_BYTES)
    lines = space.shape[space.leading[-1]] if space.leading else 1
    tiling = Tiling(layouts, even_step(lines, points // min(width, length)), width)
    caches = Caches(layouts, min(width, length), RUN_LENGTH)
    with tiling.blocks() as block, kernel.loop(0, block.height) as down:
        for pass_ in space.passes:
            _Pass(block, block.line(down), passes, pass_, caches, pass_ is space.passes[0]).write(
                layouts.size("pitch", width)
            )
    caches.fence()
    return tiling.launch()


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

    def result(self, offset: Value, lanes: int) -> Value:
        total, *errors = self._load(offset, lanes)
        return self.reducer.result(settle(total, *errors) if errors else total)

    def _load(self, offset: Value, lanes: int) -> list[Value]:
        elements = [self._kernel.load(array + offset, lanes) for array in self._arrays]
        return [operations.loaded(each, self.reducer.dtype) for each in elements]

    def _store(self, offset: Value, values: list[Value]) -> None:
        for array, value in zip(self._arrays, values, strict=True):
            self._kernel.store(array + offset, operations.to_store(value, self.reducer.dtype))


class _Pass:
    def __init__(
        self,
        block: Block,
        line: VectorPoint,
        passes: Passes,
        pass_: Pass,
        caches: Caches,
        fetches: bool,
    ) -> None:
        self._caches, self._fetches = caches, fetches
        self._block, self._line, self._passes, self._pass = block, line, passes, pass_
        self._kernel, self._space = line.kernel, line.space
        self._run: Run = passes.start(pass_)
        #: With the number of the unrolled row that each is for.
        self._totals = [
            (index, _Totals(passes.reducers[index], most_rows(line.space)), number)
            for index in pass_.reductions
            for number in range(len(line.rows()))
        ]

    def write(self, pitch: Value) -> None:
        kernel, line, lanes = self._kernel, self._line, self._run.narrow
        with kernel.loop(0, self._block.width, lanes) as offset:
            for _, totals, _ in self._totals:
                totals.clear(offset, lanes)
        *others, axis = self._space.reduced
        length = line.layouts.length(axis, line)
        with looping(line, others) as outer, kernel.loop(0, length, RUN_LENGTH) as first:
            self._band(line.at(outer), first, ir.lesser(first + RUN_LENGTH, length), pitch)
        if self._totals:
            self._finish()

    def _band(self, line: VectorPoint, first: Value, end: Value, pitch: Value) -> None:
        kernel, block, axis = self._kernel, self._block, self._space.reduced[-1]
        stores: tuple[Store, ...] = self._pass.stores
        for step in self._run.steps(block.left, block.width):
            rows = step.of(line).rows()
            self._passes.restore_rows(rows, step.offset)
            running = [
                kernel.variable(each.reducer.identity(step.lanes)) for _, each, _ in self._totals
            ]
            with kernel.loop(first, end) as at:
                points = [row.at({axis: at}) for row in rows]
                self._passes.share_elements(points, at * pitch + step.offset)
                elements = [point.elements() for point in points]
                self._caches.fetch(elements[0][0], self._fetches, bool(stores))
                for (_, totals, number), total in zip(self._totals, running, strict=True):
                    value = totals.reducer.combine(*map(totals.reducer.operand, elements[number]))
                    total.set(totals.reducer.combine(total.get(), value))
                write(
                    [(p, s) for each in elements for p in each for s in stores],
                    self._caches.bypasses,
                )
            for (_, totals, _), total in zip(self._totals, running, strict=True):
                totals.add(step.offset, total.get())

    def _finish(self) -> None:
        block, lanes = self._block, self._run.narrow
        with self._kernel.loop(0, block.width, lanes) as offset:
            point = self._line.at({self._space.along: block.left + offset})
            rows = point.spread(lanes, block.width - offset).rows()
            for index, totals, number in self._totals:
                rows[number].known[index] = totals.result(offset, lanes)
            self._passes.finish_rows(self._pass, rows, offset)
