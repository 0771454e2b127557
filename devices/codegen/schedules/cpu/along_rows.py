"""Reductions whose vectors run along each row.

A pass reduces each row of a block to one vector. Then the lanes of those are combined for many
rows at once, which leaves a row to a lane, for all that is computed or stored once a row.
"""

import contextlib

from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir, operations, symbolic
from ...ir import Value
from ...recipe import KernelRun
from ..points import Layouts
from ..reductions import Accumulator
from ..space import Space
from .passes import RUN_LENGTH, Passes, Sweep, looping
from .simd.caches import Caches
from .simd.shuffles import reduce_groups, split
from .simd.tiles import Rectangle, SpaceTiles, even_step
from .simd.vectors import VectorPoint, register_lanes

_MOST_ROWS = 64
#: The lanes that a row is reduced to: many if it is short, or else few, for less code.
_MANY_LANES, _FEW_LANES = 16, 4
#: The rows of a block that has several passes stay in the first-level cache.
_CACHED_BYTES = 16 << 10
#: A shorter row has a loop less.
_LONG_ROW = 1024


def schedule_along_rows(layouts: Layouts) -> KernelRun:
    space, tiling = layouts.space, SpaceTiles(layouts)
    passes = Passes(layouts, _MOST_ROWS, fewest_rows=1)
    pitch = 16 * ceil_divide(space.fused.row_length, 16)
    height = symbolic.least(_most_rows(space), tiling.points)
    if len(space.passes) > 1:
        height = symbolic.least(
            height, _CACHED_BYTES * space.size(space.leading) // space.fused.traffic
        )
    if passes.costly:
        height = symbolic.least(height, passes.room // pitch)
    height = _even_height(tiling.lines, height)
    # The second pass has the time to fetch the next rows, while the first would wait for them.
    is_late = len(space.passes) > 1 and not space.reduced
    caches = Caches(layouts, space.shape[space.along], height if is_late else 1, is_late=is_late)
    with tiling.blocks(height, 1) as block:
        for sweep in passes.sweeps(caches, fetching=is_late):
            _write_pass(sweep, block, layouts.size("pitch", pitch))
    caches.fence()
    return tiling.launch()


@symbolic.one_step
def _even_height(lines: int, most: int) -> int:
    return even_step(lines, most, _MANY_LANES if most >= _MANY_LANES else 1)


def _most_rows(space: Space) -> int:
    """Fewer if there are many reductions, whose vectors for each row are on the stack."""
    return _MOST_ROWS if len(space.reductions) * space.size(space.unrolled) <= 4 else _MANY_LANES


def _write_pass(sweep: Sweep, block: Rectangle, pitch: Value) -> None:
    kernel, leading = sweep.kernel, sweep.space.leading
    reducers = [each.reducer for each in sweep.reductions]
    each = min(sweep.run.narrow, _MANY_LANES if sweep.run.is_single else _FEW_LANES)
    partials = [
        (r, kernel.array(ir.stored(r.dtype), _most_rows(sweep.space) * each)) for r in reducers
    ]
    with kernel.loop(0, block.height) as down:
        totals = _reduce_row(sweep, sweep.rows(block.line(down), down), down * pitch)
        for (reducer, array), total in zip(partials, totals, strict=True):
            partial = reducer.combine(*split(total, each))
            kernel.store(array + down * each, operations.to_store(partial, reducer.dtype))
    if not reducers:
        return
    fitting = [register_lanes(kernel.target, reducer.dtype) for reducer in reducers]
    lanes = min(_MANY_LANES, *fitting) if leading else 1
    with kernel.loop(0, block.height, lanes) as down:
        point = block.line(down).spread(lanes, block.height - down, *leading[-1:])
        totals: list[Value] = []
        for reducer, array in partials:
            vectors = [kernel.load(array + down * each + n * lanes, lanes) for n in range(each)]
            vectors = [operations.loaded(vector, reducer.dtype) for vector in vectors]
            totals.append(
                point.existing(reduce_groups(vectors, reducer.combine), reducer.identity())
            )
        sweep.finish(point, down, totals)


def _reduce_row(sweep: Sweep, rows: list[VectorPoint], kept_at: Value) -> list[Value]:
    """For each reduction, a vector whose lanes together are the row's."""
    kernel, space, run, layouts = sweep.kernel, sweep.space, sweep.run, rows[0].layouts
    length, zero = layouts.length(space.along, rows[0]), kernel.as_index(0)
    # A gather's lines of the cache serve again in the next runs, if only a step is done in each.
    is_squared = bool(space.reduced) and run.gathers > 0
    most = run.wide * (1 if is_squared else RUN_LENGTH)
    is_short = space.shape[space.along] < min(most, _LONG_ROW)
    is_short &= not space.cut and not space.fused.joins_parts
    is_short |= not is_squared and not any(each.reducer.is_float_sum for each in sweep.reductions)
    if is_short and not space.reduced:
        return _reduce_stretch(sweep, rows, kept_at, zero, length)
    totals = [Accumulator(each.reducer, run.narrow) for each in sweep.reductions]
    with contextlib.ExitStack() as loops:
        outer = loops.enter_context(looping(rows[0], space.reduced[:-1]))
        rows, start, band = [row.at(outer) for row in rows], zero, None
        if space.reduced:  # Several short runs are added before compensating.
            steps = 1 if is_squared else ceil_divide(space.shape[space.along], run.narrow)
            height = kernel.size(symbolic.most(1, RUN_LENGTH // steps))
            end = layouts.length(space.reduced[-1], rows[0])
            first = loops.enter_context(kernel.loop(0, end, height))
            band = first, ir.lesser(first + height, end)
        if not is_short:
            start = loops.enter_context(kernel.loop(0, length, most))
            length = ir.lesser(most, length - start)
        found = _reduce_stretch(sweep, rows, kept_at, start, length, band)
        for total, value in zip(totals, found, strict=True):
            total.add(value)
    return [total.total() for total in totals]


def _reduce_stretch(
    sweep: Sweep,
    rows: list[VectorPoint],
    kept_at: Value,
    start: Value,
    length: Value,
    band: tuple[Value, Value] | None = None,
) -> list[Value]:
    """A stretch of the vector axis, by a `band` of the next reduced axis if there is one."""
    kernel, run, reducers = sweep.kernel, sweep.run, [each.reducer for each in sweep.reductions]
    widths = dict.fromkeys((run.narrow, run.wide))
    totals = [{n: kernel.variable(reducer.identity(n)) for n in widths} for reducer in reducers]
    with kernel.loop(*band) if band else contextlib.nullcontext() as at:
        rows = rows if at is None else [row.at({sweep.space.reduced[-1]: at}) for row in rows]
        head = None  # Which lane an element is added to must not depend on its address.
        if not reducers:
            head = sweep.caches.distance_to_line(rows[0], start, length, sweep.stores[0])
        for step in run.steps(start, length, head):
            points = [step.of(row) for row in rows]
            operands = sweep.visit(points, kept_at + start + step.offset)
            for reducer, by_lanes, operand in zip(reducers, totals, operands, strict=True):
                total = by_lanes[step.lanes]
                is_first = run.is_single and not band and not reducer.is_float_sum  # Not -0.
                combined = operand if is_first else reducer.combine(total.get(), operand)
                total.set(points[0].existing(combined, total.get()))
    return [
        reducer.combine(*[p for each in by_lanes.values() for p in split(each.get(), run.narrow)])
        for reducer, by_lanes in zip(reducers, totals, strict=True)
    ]
