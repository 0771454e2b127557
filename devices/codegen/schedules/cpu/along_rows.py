"""Reductions whose vectors run along each row.

A pass reduces each row of a block to one vector. Then the lanes of those are combined for many
rows at once, which leaves a row to a lane, for all that is computed or stored once a row.
"""

import functools

from .....workloads.geometry import ceil_divide
from ... import ir, operations
from ...ir import Value
from ...recipe import Launch
from ..points import Layouts
from ..reductions import Accumulator, Reducer
from ..space import Pass
from .caches import Caches
from .passes import Passes, looping
from .runs import Run
from .shuffles import reduce_groups, split
from .tiles import Block, Tiling, block_points, even_step
from .vectors import VectorPoint, register_lanes, write

#: A float sum adds so many values in each lane before it compensates.
RUN_LENGTH = 16
_MOST_ROWS = 64
#: The lanes that a row is reduced to: many if it is short, or else few, for less code.
_MANY_LANES, _FEW_LANES = 16, 4
#: The rows of a block that has several passes stay in the first-level cache.
_CACHED_BYTES = 32 << 10


def schedule_along_rows(layouts: Layouts) -> Launch:
    space = layouts.space
    passes = Passes(layouts, _MOST_ROWS, fewest_rows=1)
    pitch = 16 * ceil_divide(space.fused.row_length, 16)
    height = min(_MOST_ROWS // space.size(space.unrolled), block_points(layouts))
    if len(space.passes) > 1:
        height = min(height, _CACHED_BYTES * space.size(space.leading) // space.fused.traffic)
    if passes.keeps_elements:
        height = min(height, passes.room // pitch)
    lines = space.shape[space.leading[-1]] if space.leading else 1
    height = even_step(lines, height, 16 if height >= 16 else 1)
    tiling, is_late = Tiling(layouts, height, 1), len(space.passes) > 1 and not space.reduced
    caches = Caches(layouts, space.shape[space.along], height if is_late else 1, is_late=is_late)
    # The second pass has the time for it, while the first would wait for the next rows.
    fetching = space.passes[is_late]
    with tiling.blocks() as block:
        for pass_ in space.passes:
            _Pass(block, passes, pass_, caches, pass_ is fetching).write(
                layouts.size("pitch", pitch)
            )
    caches.fence()
    return tiling.launch()


class _Pass:
    def __init__(
        self, block: Block, passes: Passes, pass_: Pass, caches: Caches, fetches: bool
    ) -> None:
        self._caches, self._fetches = caches, fetches
        self._block, self._passes, self._pass = block, passes, pass_
        self._kernel, self._space = block.corner.kernel, block.corner.space
        self._run: Run = passes.start(pass_)
        #: With the number of the unrolled row that each is for.
        self._reducers = [
            (index, passes.reducers[index], number)
            for index in pass_.reductions
            for number in range(len(block.corner.rows()))
        ]
        self._lanes = min(self._run.narrow, _MANY_LANES if self._run.is_single else _FEW_LANES)
        capacity = (_MOST_ROWS // self._space.size(self._space.unrolled) + 16) * self._lanes
        dtypes = [ir.stored(reducer.dtype) for _, reducer, _ in self._reducers]
        self._partials = [self._kernel.array(dtype, capacity) for dtype in dtypes]

    def write(self, pitch: Value) -> None:
        kernel = self._kernel
        with kernel.loop(0, self._block.height) as down:
            totals = self._sweep(self._block.line(down), down, pitch)
            for (_, reducer, _), array, total in zip(
                self._reducers, self._partials, totals, strict=True
            ):
                partial = reducer.combine(*split(total, self._lanes))
                kernel.store(
                    array + down * self._lanes, operations.to_store(partial, reducer.dtype)
                )
        if self._reducers:
            self._finish()

    def _sweep(self, line: VectorPoint, down: Value, pitch: Value) -> list[Value]:
        """For each reducer, a vector whose lanes together are the row's."""
        kernel, space, run = self._kernel, self._space, self._run
        rows, length = line.rows(), line.layouts.length(space.along, line)
        self._passes.restore_rows(rows, down)
        stretch = functools.partial(self._stretch, line, rows, down * pitch)
        if run.is_single and not space.reduced:
            return stretch({}, kernel.as_index(0), length)
        totals = [Accumulator(reducer, run.narrow) for _, reducer, _ in self._reducers]
        is_summing = any(reducer.is_float_sum for _, reducer, _ in self._reducers)
        most = kernel.as_index(RUN_LENGTH * run.wide) if is_summing else length
        with looping(line, space.reduced) as outer, kernel.loop(0, length, most) as start:
            found = stretch(outer, start, ir.lesser(most, length - start))
            for total, value in zip(totals, found, strict=True):
                total.add(value)
        return [total.total() for total in totals]

    def _stretch(
        self,
        line: VectorPoint,
        rows: list[VectorPoint],
        kept_at: Value,
        outer: dict[int, Value],
        start: Value,
        length: Value,
    ) -> list[Value]:
        kernel, run, stores = self._kernel, self._run, self._pass.stores
        totals = [
            {lanes: kernel.variable(reducer.identity(lanes)) for lanes in (run.narrow, run.wide)}
            for _, reducer, _ in self._reducers
        ]
        # Which lane an element is added to must not depend on its address.
        head = (
            None
            if totals
            else self._caches.distance_to_line(line.at(outer), start, length, stores[0])
        )
        for step in run.steps(start, length, head):
            points = [step.of(row.at(outer)) for row in rows]
            self._passes.share_elements(points, kept_at + start + step.offset)
            elements = [point.elements() for point in points]
            self._caches.fetch(elements[0][0], self._fetches, bool(stores))
            for (_, reducer, number), by_lanes in zip(self._reducers, totals, strict=True):
                value = reducer.combine(*map(reducer.operand, elements[number]))
                value, total = points[0].existing(value, reducer.identity()), by_lanes[step.lanes]
                is_whole = run.is_single and not reducer.is_float_sum  # No sum is -0, as in NumPy.
                total.set(value if is_whole else reducer.combine(total.get(), value))
            write(
                [(p, store) for each in elements for p in each for store in stores],
                self._caches.bypasses,
            )
        return [
            reducer.combine(
                *[p for each in by_lanes.values() for p in split(each.get(), run.narrow)]
            )
            for (_, reducer, _), by_lanes in zip(self._reducers, totals, strict=True)
        ]

    def _finish(self) -> None:
        kernel, space, block = self._kernel, self._space, self._block
        fitting = [register_lanes(kernel.target, reducer.dtype) for _, reducer, _ in self._reducers]
        lanes = min(_MANY_LANES, *fitting) if space.leading else 1
        with kernel.loop(0, block.height, lanes) as down:
            point = block.line(down)
            if space.leading:
                point = point.spread(lanes, block.height - down, space.leading[-1])
            rows = point.rows()
            for (index, reducer, number), array in zip(self._reducers, self._partials, strict=True):
                total = self._combined(reducer, array + down * self._lanes, lanes)
                rows[number].known[index] = reducer.result(
                    point.existing(total, reducer.identity())
                )
            self._passes.finish_rows(self._pass, rows, down)

    def _combined(self, reducer: Reducer, partials: Value, lanes: int) -> Value:
        vectors = [self._kernel.load(partials + n * lanes, lanes) for n in range(self._lanes)]
        return reduce_groups(
            [operations.loaded(v, reducer.dtype) for v in vectors], reducer.combine
        )
