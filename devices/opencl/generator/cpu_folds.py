"""Folds on a CPU: vectors run either along each row, or across neighbouring rows."""

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

from ....workloads.fused import Store
from ....workloads.geometry import ceil_divide
from .code import Scope, Term, blocks
from .cpu_memory import fetches_next_rows
from .cpu_rows import Kept, Tiles, pitch_of
from .folds import Folder
from .points import Point, write
from .space import Pass, Space
from .vectors import Lanes, Vectors

#: A lane adds the floats of so many steps, and of a tail, before they join a compensated total.
_RUN = 8
#: The most rows that take their passes together, and the memory that they may touch.
_GROUP, _GROUP_BYTES = 16, 16 << 10
_COLUMN_BYTES = 16 << 10


def widest_columns(space: Space) -> int:
    """How many neighbouring rows are folded at once, with their sums in the first-level cache."""
    rows = space.size(axis for axis in space.unrolled if axis < space.first_reduced)
    sums = rows * sum(fold.dtype.itemsize for fold in space.folds.values())
    return max(64, _COLUMN_BYTES // max(sums, 4) // 64 * 64)


class _Fold(NamedTuple):
    """A fold of one of the unrolled rows. Its arrays have an element for each lane."""

    row: int
    value: int
    folder: Folder
    #: The latest few operands, combined. The compiler keeps these in registers.
    run: str
    total: str
    #: Only a float sum has one.
    error: str

    def add(self, lanes: Lanes) -> None:
        folder, run = self.folder, f"{self.run}[{lanes.lane}]"
        operand = folder.combine(*map(folder.operand, lanes.elements[self.row]))
        # Updated under a mask, the run would have to stay in memory.
        added = lanes.lane.scope.variable(folder.ctype, folder.identity, "added")
        lanes.position.scope.add(f"{added} = {operand};")
        lanes.afterwards.append(f"{run} = {folder.combine(run, added)};")

    def clear(self, at: Term) -> str:
        error = f"{self.error}[{at}] = " if self.error else ""
        return f"{self.total}[{at}] = {error}{self.folder.identity};"

    def accumulate(self, at: object, text: str) -> str:
        return self.folder.accumulate(f"{self.total}[{at}]", f"{self.error}[{at}]", text)

    def settle(self, at: Term) -> str:
        total = f"{self.total}[{at}]"
        return f"{total} = {self.folder.settle(total, f'{self.error}[{at}]')};"


class _Sweeps:
    """What both directions share."""

    def __init__(self, vectors: Vectors, scope: Scope, rows: list[Point]) -> None:
        self.vectors, self.space, self.scope, self.rows = vectors, vectors.space, scope, rows
        self.kept = Kept(self.space, scope, len(rows))

    def _declare(self, pass_: Pass, totals: int) -> list[_Fold]:
        vectors, space, array = self.vectors, self.space, self.scope.array
        return [
            _Fold(
                row,
                index,
                folder,
                array(folder.ctype, vectors.width, "run"),
                array(folder.ctype, totals, "total"),
                array(folder.ctype, totals, "error") if folder.is_float_sum else "",
            )
            for row in range(len(self.rows))
            for index in pass_.folds
            for folder in [Folder(vectors.kernel, space.folds[index], ranked=True)]
        ]

    def _clear_runs(self, scope: Scope, folds: Sequence[_Fold], width: int) -> None:
        with self.vectors.each_lane(scope, width) as lane:
            lane.scope.add(*[f"{fold.run}[{lane}] = {fold.folder.identity};" for fold in folds])

    @contextlib.contextmanager
    def _totals(self, scope: Scope, folds: Sequence[_Fold], count: int | str) -> Generator[None]:
        """Clears `count` totals of each fold first, and settles them afterwards."""
        with self.vectors.each_lane(scope, count) as at:
            at.scope.add(*[fold.clear(at) for fold in folds])
        yield
        with self.vectors.each_lane(scope, count) as at:
            at.scope.add(*[fold.settle(at) for fold in folds if fold.error])


@contextlib.contextmanager
def _loops(
    scope: Scope, rows: list[Point], axes: Sequence[int]
) -> Generator[tuple[Scope, list[Point]]]:
    """Loops over some reduced axes, and `rows` inside them."""
    with contextlib.ExitStack() as loops:
        for axis in axes:
            at = loops.enter_context(scope.loop(0, rows[0].layouts.length(axis, rows[0])))
            scope, rows = at.scope, [row.at({axis: at}) for row in rows]
        yield scope, rows


class AlongRows(_Sweeps):
    """Vectors run along a row, and their lanes are combined at its end.

    A group of short rows takes each pass together, so that none waits for its own folds.
    """

    def __init__(self, vectors: Vectors, scope: Scope, rows: list[Point]) -> None:
        super().__init__(vectors, scope, rows)
        space, size = self.space, vectors.kernel.size
        row_bytes = max(space.fused.traffic // space.size(space.leading), space.fused.row_length)
        self.group = max(1, min(_GROUP, _GROUP_BYTES // row_bytes))
        #: How far apart the members' kept values are.
        self.pitch = size(16 * ceil_divide(space.shape[space.along], 16))
        #: The finished folds, each with an array of its value for each member of the group.
        self.finished: list[tuple[_Fold, str]] = []

    def write(self, top: Term, height: Term) -> None:
        """Does `height` rows from `top`, on the innermost leading axis if there is one."""
        with blocks(self.scope, height.text, self.vectors.kernel.size(self.group)) as (
            first,
            count,
        ):
            top = first.scope.define("Index", f"{top} + {first}", "x")
            for pass_ in self.space.passes:
                self._take_pass(pass_, top, count)
            with self._members(top, count) as (member, rows):
                write(member.scope, [(row, s) for row in rows for s in self.space.row_stores])

    @contextlib.contextmanager
    def _members(self, top: Term, count: Term) -> Generator[tuple[Term, list[Point]]]:
        with top.scope.loop(0, count, hint="SCALAR") as member:
            at = member.scope.define("Index", f"{top} + {member}", "x")
            rows = [row.at(dict.fromkeys(self.space.leading[-1:], at)) for row in self.rows]
            for fold, array in self.finished:
                result = fold.folder.result(f"{array}[{member}]")
                rows[fold.row].known[fold.value] = member.scope.define(*result)
            yield member, rows

    def _take_pass(self, pass_: Pass, top: Term, count: Term) -> None:
        folds = self._declare(pass_, self.vectors.lanes)
        results = [(fold, self.scope.array(fold.folder.ctype, _GROUP, "folds")) for fold in folds]
        with self._members(top, count) as (member, rows):
            with (
                self._totals(member.scope, folds, self.vectors.lanes),
                _loops(member.scope, rows, self.space.reduced) as (scope, rows),
            ):
                self._sweep(scope, rows, pass_, folds, f"{member} * {self.pitch}")
            for fold, array in results:
                member.scope.add(f"{array}[{member}] = {self._join_lanes(member.scope, fold)};")
        self.kept.finish(pass_)
        self.finished += results

    def _sweep(
        self, scope: Scope, rows: list[Point], pass_: Pass, folds: Sequence[_Fold], kept_at: str
    ) -> None:
        vectors, band = self.vectors, self._band(pass_)
        length = vectors.layouts.length(self.space.along, rows[0])
        with (
            blocks(scope, length, _RUN * vectors.width)
            if any(fold.error for fold in folds)
            else contextlib.nullcontext((Term("0", scope), Term(length, scope)))
        ) as (start, count):
            self._clear_runs(start.scope, folds, vectors.width)
            for lanes in vectors.run(start.scope, rows, start, count, pass_.stores, band):
                self.kept.share(pass_, lanes, f"{kept_at} + {start} + {lanes.position}")
                for fold in folds:
                    fold.add(lanes)
            with vectors.each_lane(start.scope, vectors.lanes) as lane:
                for fold in folds:
                    firsts = range(0, vectors.width, vectors.lanes)
                    copies = [f"{fold.run}[{first} + {lane}]" for first in firsts]
                    lane.scope.add(fold.accumulate(lane, fold.folder.combine(*copies)))

    def _band(self, pass_: Pass) -> int:
        """One pass fetches ahead for all. In a softmax, the middle one has most time to spare."""
        passes = self.space.passes
        if fetches_next_rows(self.space):
            return self.group if pass_ is passes[len(passes) // 2] else 0
        return 1 if pass_ is passes[0] else 0

    def _join_lanes(self, scope: Scope, fold: _Fold) -> str:
        folder, width = fold.folder, self.vectors.lanes
        if not folder.is_float_sum or width == 1:
            joined = scope.variable(folder.ctype, folder.identity, "joined")
            with self.vectors.each_lane(scope, width) as lane:
                lane.scope.add(f"{joined} = {folder.combine(joined, f'{fold.total}[{lane}]')};")
            return joined
        # In such a loop, floats would be added one after another.
        sums = f"(*({folder.ctype}{width} *){fold.total})"
        while (width := width // 2) > 1:
            sums = scope.define(f"{folder.ctype}{width}", f"{sums}.lo + {sums}.hi", "sums").text
        return f"{sums}.lo + {sums}.hi"


class AcrossRows(_Sweeps):
    """Each lane has a row of its own, `count` of them from `start`.

    Each step goes down a band of the innermost reduced axis before it updates their totals.
    """

    def __init__(
        self, vectors: Vectors, scope: Scope, rows: list[Point], start: Term, count: Term
    ) -> None:
        super().__init__(vectors, scope, rows)
        self.start, self.count = start, count
        self.pitch = vectors.kernel.size(pitch_of(self.space))
        corner = rows[0].at({self.space.along: start})
        self.tiles = Tiles(scope, corner, count, self.pitch, self.kept)
        self.finished: list[_Fold] = []

    def write(self) -> None:
        vectors = self.vectors
        padded = f"({self.count} + {vectors.lanes - 1} & -{vectors.lanes})"
        for pass_ in self.space.passes:
            folds = self._declare(pass_, widest_columns(self.space))
            with (
                self._totals(self.scope, folds, padded),
                _loops(self.scope, self.rows, self.space.reduced[:-1]) as (scope, rows),
            ):
                self._sweep(scope, rows, pass_, folds)
            self.kept.finish(pass_)
            self.finished += folds
        self.tiles.empty()
        if stores := self.space.row_stores:
            for lanes in vectors.run(self.scope, self.rows, self.start, self.count, stores, band=0):
                self._recall(lanes)

    def _recall(self, lanes: Lanes) -> None:
        for fold in self.finished:
            total = f"{fold.total}[{lanes.position}]"
            result = lanes.position.scope.define(*fold.folder.result(total))
            for point in (lanes.rows[fold.row], *lanes.elements[fold.row]):
                point.known[fold.value] = result

    def _band(self, stores: Sequence[Store]) -> int:
        """A taller one updates the totals less often, but strays further from memory's order."""
        space = self.space
        line = space.shape[space.along] * max(stream.dtype.itemsize for stream in space.streams)
        if stores:
            return 1
        if space.is_turned or line <= 128:
            return 16
        return 4 if line <= 4096 else 8

    def _sweep(self, scope: Scope, rows: list[Point], pass_: Pass, folds: Sequence[_Fold]) -> None:
        vectors, axis = self.vectors, self.space.reduced[-1]
        direct = [store for store in pass_.stores if store not in self.tiles.stores]
        band, length = self._band(direct), vectors.layouts.length(axis, rows[0])
        with blocks(scope, length, 1 if direct else vectors.kernel.size(band)) as (top, height):
            for step in vectors.steps(top.scope, self.start, self.count):
                self._clear_runs(step.first.scope, folds, step.width)
                with step.first.scope.loop(top, f"{top} + {1 if direct else height}") as line:
                    placed = [row.at({axis: line}) for row in rows]
                    with vectors.inside(line.scope, step, placed, direct, band) as lanes:
                        self._visit(
                            lanes, pass_, folds, f"{line} * {self.pitch} + {lanes.position}"
                        )
                with vectors.each_lane(step.first.scope, step.width) as lane:
                    at = f"{step.first} + {lane}"
                    lane.scope.add(*[fold.accumulate(at, f"{fold.run}[{lane}]") for fold in folds])

    def _visit(self, lanes: Lanes, pass_: Pass, folds: Sequence[_Fold], kept_at: str) -> None:
        self._recall(lanes)
        self.kept.share(pass_, lanes, kept_at)
        for fold in folds:
            fold.add(lanes)
        self.tiles.write(pass_, lanes, kept_at)
