"""The schedule for CPU devices: each work-item takes some tiles, in long vector loops.

The loops are scalar C, which Clang is told to vectorise, so channels, strides and tails all come
from one spelling. A tile is a stretch of the vector axis by a stretch of the next axis out.
"""

import contextlib
import math
from collections.abc import Generator, Mapping, Sequence

from ....workloads.fused import Compute, Fused, Load
from .code import Scope, Term, ceil_divide, unravel
from .folds import Folder, unrolled_writes
from .kernel import Kernel, ctype
from .points import Layouts, Point, write
from .recipe import Launch, Recipe, Target
from .space import Operands, Pass, Space, needed
from .splitting import in_two_stages
from .vectors import Vectors

# What one core does in a microsecond, roughly.
_BYTES_PER_MICROSECOND = 12_000
_ADDITIONS_PER_MICROSECOND = 40_000
_ITEM_MICROSECONDS = 40
_LAUNCH_MICROSECONDS = 2000
#: Rows are split in parts if a tile would take longer.
_LONGEST_TILE_MICROSECONDS = 250

#: A lane adds so many floats before its sum joins a compensated total, as in NumPy's pairwise sum.
_RUN = 16
_COPIES = 2
_COLUMN_BYTES = 16 << 10
_SECOND_LEVEL_CACHE_BYTES = 256 << 10
_TRANSPOSED_WIDTH, _TRANSPOSED_HEIGHT = 128, 128
#: A later pass recomputes a value that costs fewer additions, or whose row is longer.
_WORTH_KEEPING, _LONGEST_KEPT_ROW, _MOST_KEPT = 8, 1 << 15, 4


def microseconds(traffic: float, arithmetic: float) -> float:
    return traffic / _BYTES_PER_MICROSECOND + arithmetic / _ADDITIONS_PER_MICROSECOND


def share_out(kernel: Kernel, units: int, duration: float) -> tuple[Launch, ...]:
    """Divides work that would take one core `duration` microseconds into items and launches."""
    cores = kernel.target.compute_units
    per_item = max(1, min(int(units * _ITEM_MICROSECONDS / duration), units // (4 * cores)))
    launches = math.ceil(duration / (_LAUNCH_MICROSECONDS * cores))
    per_round = per_item * cores
    return kernel.launches(units, per_item, per_round * ceil_divide(units, launches * per_round))


def generate(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.has_sweeps and len(space.passes) == 1 and space.folds:
        tiles = space.size(space.leading)
        if not space.along_row:
            tiles *= ceil_divide(space.shape[space.along], _widest_columns(space))
        tile = microseconds(fused.traffic, fused.arithmetic) / tiles
        idle_cores = tiles < 4 * target.compute_units and tile > 2 * _ITEM_MICROSECONDS
        if idle_cores or tile > _LONGEST_TILE_MICROSECONDS:
            parts = max(32, 4 * target.compute_units, int(tile / _LONGEST_TILE_MICROSECONDS * 2))
            return in_two_stages(space, parts, lambda stage: schedule(stage, target))
    return Recipe((schedule(space, target),))


def schedule(space: Space, target: Target) -> tuple[Launch, ...]:
    return _Writer(space, target).launches()


def _widest_columns(space: Space) -> int:
    """How many neighbouring rows are folded at once, with their sums in the first-level cache."""
    rows = space.size(axis for axis in space.unrolled if axis < space.first_reduced)
    sums = rows * sum(fold.dtype.itemsize for fold in space.folds.values())
    return max(64, _COLUMN_BYTES // max(sums, 4) // 64 * 64)


class _Writer:
    def __init__(self, space: Space, target: Target) -> None:
        self.space = space
        self.kernel = Kernel(target, space.reach)
        self.layouts = Layouts(self.kernel, space)
        self.duration = microseconds(space.fused.traffic, space.fused.arithmetic)
        self.vectors = Vectors(self.kernel, space)

    def launches(self) -> tuple[Launch, ...]:
        space, kernel = self.space, self.kernel
        steps = self._tile_steps()
        axes = [*space.leading, *[space.along] * (not space.along_row)]
        counts = [ceil_divide(space.shape[axis], steps.get(axis, 1)) for axis in axes]
        with kernel.body.loop("first", "last") as unit, contextlib.ExitStack() as loops:
            scope, point = unit.scope, Point(self.layouts)
            spans: dict[int, tuple[Term, Term]] = {}
            for axis, at in zip(axes, unravel(unit, list(map(kernel.size, counts))), strict=True):
                if axis in steps:
                    spans[axis] = self._span(scope, axis, at, kernel.size(steps[axis]))
                else:
                    point = point.at({axis: at})
            tiles = self._transpose(scope, point, spans)
            down = None
            if space.leading:
                start, count = spans[space.leading[-1]]
                down = loops.enter_context(scope.loop(0, count))
                scope = down.scope
                point = point.at({space.leading[-1]: scope.define("Index", f"{start} + {down}")})
            if space.along_row:
                self._fold_rows(scope, point.rows())
            elif space.has_sweeps:
                self._fold_columns(scope, point.rows(), *spans[space.along])
            else:
                lines = {
                    index: f"{tile}[{down} * {_TRANSPOSED_WIDTH + 16} + "
                    for index, tile in tiles.items()
                }
                self._map(scope, point.rows(), *spans[space.along], lines)
        return share_out(kernel, math.prod(counts), self.duration)

    def _tile_steps(self) -> dict[int, int]:
        space = self.space
        if space.across is not None:
            return {space.along: _TRANSPOSED_WIDTH, space.across: _TRANSPOSED_HEIGHT}
        length = 1 if space.along_row else space.shape[space.along]
        count = space.size(space.leading) * length
        tiles = max(self.duration / _ITEM_MICROSECONDS, 4 * self.kernel.target.compute_units)
        rows = math.ceil(count / tiles)
        width = max(1024, 64 * ceil_divide(rows, 64))
        if space.has_sweeps:
            width = _widest_columns(space)
            if len(space.passes) > 1:
                fitting = _SECOND_LEVEL_CACHE_BYTES * count // space.fused.traffic
                width = min(width, max(64, min(fitting, rows) // 64 * 64))
        even_width = min(width, 64 * ceil_divide(length, 64 * ceil_divide(length, width)))
        steps = {} if space.along_row else {space.along: even_width}
        return steps | {axis: max(1, rows // length) for axis in space.leading[-1:]}

    def _span(self, scope: Scope, axis: int, number: Term, step: str) -> tuple[Term, Term]:
        start = scope.define("Index", f"{number} * {step}", "start")
        rest = f"{self.layouts.length(axis)} - {start}"
        return start, scope.define("Index", f"LESSER({step}, {rest})", "count")

    def _transpose(
        self, scope: Scope, point: Point, spans: Mapping[int, tuple[Term, Term]]
    ) -> dict[int, str]:
        """Copies far-flung loads into tiles, where they lie along the vector axis."""
        space, tiles, pitch = self.space, dict[int, str](), _TRANSPOSED_WIDTH + 16
        for index, load in list(space.transposed_loads.items())[:_MOST_KEPT]:
            corner = point.at({axis: start for axis, (start, _) in spans.items()})
            tiles[index] = scope.array(ctype(load.dtype), _TRANSPOSED_HEIGHT * pitch, "tile")
            stride = self.kernel.size(load.access.strides[space.along])
            counts = [spans[axis][1] for axis in (space.along, space.leading[-1])]
            arguments = [f"&{corner.element(load)}", stride, *counts, tiles[index], pitch]
            scope.add(self.kernel.call(f"transpose_{ctype(load.dtype)}", *arguments) + ";")
        return tiles

    def _vector_loop(
        self, scope: Scope, start: object, stop: object, copies: int = 1
    ) -> contextlib.AbstractContextManager[Term]:
        return scope.loop(start, stop, hint=self.vectors.hint(copies))

    @contextlib.contextmanager
    def _lanes(
        self, scope: Scope, rows: Sequence[Point], start: Term, count: Term
    ) -> Generator[tuple[Term, list[Point]]]:
        """A vector loop over neighbouring rows: the lane, and `rows` there."""
        with self._vector_loop(scope, 0, count) as lane:
            at = lane.scope.define("Index", f"{start} + {lane}", "x")
            yield lane, [row.at({self.space.along: at}) for row in rows]

    def _map(
        self, scope: Scope, rows: list[Point], start: Term, count: Term, lines: Mapping[int, str]
    ) -> None:
        with self._lanes(scope, rows, start, count) as (lane, rows):
            for index, line in lines.items():
                rows[0].take(index, f"{line}{lane}]", lane.scope)
            write(lane.scope, [w for row in rows for w in unrolled_writes(row, row.elements())])

    def _enter_loops(
        self, loops: contextlib.ExitStack, scope: Scope, axes: Sequence[int], rows: list[Point]
    ) -> tuple[Scope, list[Point]]:
        for axis in axes:
            at = loops.enter_context(scope.loop(0, self.layouts.length(axis, rows[0])))
            scope, rows = at.scope, [row.at({axis: at}) for row in rows]
        return scope, rows

    def _fold_rows(self, scope: Scope, rows: list[Point]) -> None:
        """Vectors run along a row, and are combined at its end."""
        space = self.space
        kept = {
            index: [
                scope.array(ctype(space.values[index].dtype), _LONGEST_KEPT_ROW, "kept")
                for _ in rows
            ]
            for index in self._worth_keeping()
        }
        ready: set[int] = set()
        for pass_ in space.passes:
            self._sweep_rows(scope, rows, pass_, kept, ready)
        write(scope, [(row, store) for row in rows for store in space.row_stores])

    def _sweep_rows(
        self,
        scope: Scope,
        rows: list[Point],
        pass_: Pass,
        kept: Mapping[int, list[str]],
        ready: set[int],
    ) -> None:
        space = self.space
        folders = {i: Folder(self.kernel, space.folds[i], ranked=True) for i in pass_.folds}
        sums = {
            (number, index): folder.declare(scope)
            for number in range(len(rows))
            for index, folder in folders.items()
        }
        with contextlib.ExitStack() as loops:
            outer, placed = self._enter_loops(loops, scope, space.reduced, rows)
            start, stop = 0, self.layouts.length(space.along, rows[0])
            copies = _COPIES if folders else 1
            if any(folder.is_float_sum for folder in folders.values()):
                block = f"{_RUN} * {self.vectors.sums(copies)}"
                start = loops.enter_context(outer.loop(0, stop, block))
                outer = start.scope
                stop = outer.define("Index", f"LESSER({start} + {block}, {stop})", "stop")
            runs = {
                (number, index): outer.variable(
                    folders[index].ctype, folders[index].identity, "run"
                )
                for number, index in sums
            }
            with self._vector_loop(outer, start, stop, copies) as at:
                elements = [row.at({space.along: at}).elements() for row in placed]
                for index, arrays in kept.items():
                    for array, (point,) in zip(arrays, elements, strict=True):
                        if index in ready:
                            point.take(index, f"{array}[{at}]", at.scope)
                for (number, index), run in runs.items():
                    operands = map(folders[index].operand, elements[number])
                    added = folders[index].combine(*operands)
                    at.scope.add(f"{run} = {folders[index].combine(run, added)};")
                write(at.scope, [(p, s) for each in elements for p in each for s in pass_.stores])
                for index in sorted((kept.keys() - ready) & elements[0][0].known.keys()):
                    ready.add(index)
                    for array, (point,) in zip(kept[index], elements, strict=True):
                        at.scope.add(f"{array}[{at}] = {point.value(index)};")
            for key, run in runs.items():
                outer.add(folders[key[1]].accumulate(*sums[key], run))
        for (number, index), sum_ in sums.items():
            folder = folders[index]
            rows[number].known[index] = scope.define(*folder.result(folder.settle(*sum_)))

    def _worth_keeping(self) -> list[int]:
        """Costly values that one pass computes and a later one needs."""
        space, varying = self.space, self.space.fused.varying
        if space.shape[space.along] != space.fused.row_length:
            return []
        if space.fused.row_length > _LONGEST_KEPT_ROW:
            return []
        kept: list[int] = []
        seen: set[int] = set()
        for pass_ in space.passes:
            roots = space.roots(pass_)
            for index in reversed(needed(space.values, roots, space.folds)):
                if index in seen and index in needed(space.values, roots, [*space.folds, *kept]):
                    steps = needed(space.values, [index], [*space.folds, *kept])
                    values = [space.values[i] for i in steps if space.along in varying[i]]
                    cost = sum(v.operation.cost for v in values if isinstance(v, Compute))
                    if cost >= _WORTH_KEEPING and len(kept) < _MOST_KEPT:
                        kept.append(index)
            seen.update(needed(space.values, roots, [*space.folds, *kept]))
        return kept

    def _fold_columns(self, scope: Scope, rows: list[Point], start: Term, count: Term) -> None:
        """Each lane has a row of its own, and the rows' sums are arrays."""
        space, width = self.space, _widest_columns(self.space)
        folders = {index: Folder(self.kernel, fold) for index, fold in space.folds.items()}
        results: dict[tuple[int, int], str] = {}

        @contextlib.contextmanager
        def lanes(scope: Scope, rows: list[Point]) -> Generator[tuple[Term, list[Point]]]:
            with self._lanes(scope, rows, start, count) as (lane, placed):
                for (number, index), array in results.items():
                    value = lane.scope.define(*folders[index].result(f"{array}[{lane}]"))
                    placed[number].known[index] = value
                yield lane, placed

        for pass_ in space.passes:
            keys = [(number, index) for number in range(len(rows)) for index in pass_.folds]
            runs = {key: scope.array(folders[key[1]].ctype, width, "run") for key in keys}
            sums = {
                key: [scope.array(folder.ctype, width, stem) for stem in ("total", "error")]
                for key in keys
                if (folder := folders[key[1]]).is_float_sum
            }
            with self._vector_loop(scope, 0, count) as lane:
                for key in keys:
                    for array in [runs[key], *sums.get(key, [])]:
                        lane.scope.add(f"{array}[{lane}] = {folders[key[1]].identity};")
            steps = scope.variable("Count", "0", "steps")
            with contextlib.ExitStack() as loops:
                inner, placed = self._enter_loops(loops, scope, space.reduced, rows)
                with lanes(inner, placed) as (lane, placed):
                    elements = [row.elements() for row in placed]
                    for (number, index), run in runs.items():
                        folder, sum_ = folders[index], f"{run}[{lane}]"
                        added = folder.combine(*map(folder.operand, elements[number]))
                        lane.scope.add(f"{sum_} = {folder.combine(sum_, added)};")
                    write(lane.scope, [(p, s) for e in elements for p in e for s in pass_.stores])
                if sums:
                    with (
                        inner.block(f"if (++{steps} % {_RUN} == 0)") as flush,
                        self._vector_loop(flush, 0, count) as lane,
                    ):
                        for key, arrays in sums.items():
                            total, error, run = (f"{a}[{lane}]" for a in [*arrays, runs[key]])
                            lane.scope.add(
                                folders[key[1]].accumulate(total, error, run), f"{run} = 0;"
                            )
            if sums:
                with self._vector_loop(scope, 0, count) as lane:
                    for key, arrays in sums.items():
                        total, error, run = (f"{a}[{lane}]" for a in [*arrays, runs[key]])
                        lane.scope.add(f"{run} += {folders[key[1]].settle(total, error)};")
            results |= runs
        if space.row_stores:
            with lanes(scope, rows) as (lane, placed):
                write(lane.scope, [(row, store) for row in placed for store in space.row_stores])
