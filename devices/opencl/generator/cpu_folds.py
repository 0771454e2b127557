"""Folds on a CPU: vectors run either along each row, or across neighbouring rows."""

import contextlib
from collections.abc import Generator, Sequence

from ....workloads.fused import Store
from .code import Scope, Term
from .cpu_rows import Kept, Tiles, pitch_of
from .folds import Folder
from .points import Point, write
from .space import Pass, Space
from .vectors import Lanes, Vectors

#: A lane adds so many floats before its sum joins a compensated total, as in NumPy's pairwise sum.
_RUN = 16
_COLUMN_BYTES = 16 << 10


def widest_columns(space: Space) -> int:
    """How many neighbouring rows are folded at once, with their sums in the first-level cache."""
    rows = space.size(axis for axis in space.unrolled if axis < space.first_reduced)
    sums = rows * sum(fold.dtype.itemsize for fold in space.folds.values())
    return max(64, _COLUMN_BYTES // max(sums, 4) // 64 * 64)


@contextlib.contextmanager
def _reduced_loops(scope: Scope, rows: list[Point]) -> Generator[tuple[Scope, list[Point]]]:
    """Loops over the reduced axes other than the vector axis, and `rows` inside them."""
    layouts = rows[0].layouts
    with contextlib.ExitStack() as loops:
        for axis in layouts.space.reduced:
            at = loops.enter_context(scope.loop(0, layouts.length(axis, rows[0])))
            scope, rows = at.scope, [row.at({axis: at}) for row in rows]
        yield scope, rows


def _add_elements(scope: Scope, folder: Folder, run: str, elements: Sequence[Point]) -> None:
    added = folder.combine(*map(folder.operand, elements))
    scope.add(f"{run} = {folder.combine(run, added)};")


class AlongRows:
    """Vectors run along a row, and their lanes are combined at its end."""

    def __init__(self, vectors: Vectors, scope: Scope, rows: list[Point]) -> None:
        self.vectors, self.space, self.scope, self.rows = vectors, vectors.space, scope, rows
        self.kept = Kept(self.space, scope, len(rows))

    def write(self) -> None:
        for pass_ in self.space.passes:
            self._sweep(pass_)
        write(self.scope, [(row, store) for row in self.rows for store in self.space.row_stores])

    def _sweep(self, pass_: Pass) -> None:
        vectors, space = self.vectors, self.space
        folds = [
            (number, index, Folder(vectors.kernel, space.folds[index], ranked=True))
            for number in range(len(self.rows))
            for index in pass_.folds
        ]
        sums = [folder.declare(self.scope) for _, _, folder in folds]
        with (
            _reduced_loops(self.scope, self.rows) as (scope, rows),
            contextlib.ExitStack() as loops,
        ):
            length = vectors.layouts.length(space.along, rows[0])
            start, count = Term("0", scope), Term(length, scope)
            if any(folder.is_float_sum for _, _, folder in folds):
                block = f"{_RUN} * {vectors.sums}"
                start = loops.enter_context(scope.loop(0, length, block))
                scope = start.scope
                count = scope.define("Index", f"LESSER({block}, {length} - {start})", "count")
                if not pass_.stores:
                    vectors.prefetch(scope, rows[0].at({space.along: start}), count.text)
            runs = [scope.variable(folder.ctype, folder.identity, "run") for _, _, folder in folds]
            with vectors.run(scope, rows, start, count, pass_.stores) as lanes:
                self.kept.share(pass_, lanes, f"{start} + {lanes.lane}")
                for (number, _, folder), run in zip(folds, runs, strict=True):
                    _add_elements(lanes.lane.scope, folder, run, lanes.elements[number])
            for (_, _, folder), sum_, run in zip(folds, sums, runs, strict=True):
                scope.add(folder.accumulate(*sum_, run))
        for (number, index, folder), sum_ in zip(folds, sums, strict=True):
            self.rows[number].known[index] = self.scope.define(*folder.result(folder.settle(*sum_)))


class AcrossRows:
    """Each lane has a row of its own, `count` of them from `start`, and their sums are arrays."""

    def __init__(
        self, vectors: Vectors, scope: Scope, rows: list[Point], start: Term, count: Term
    ) -> None:
        self.vectors, self.space, self.scope, self.rows = vectors, vectors.space, scope, rows
        self.start, self.count = start, count
        self.kept = Kept(self.space, scope, len(rows))
        self.pitch = vectors.kernel.size(pitch_of(self.space))
        #: The finished folds: a position in `rows`, the value, its spelling, and its array.
        self.results: list[tuple[int, int, Folder, str]] = []

    def write(self) -> None:
        corner = self.rows[0].at({self.space.along: self.start})
        tiles = Tiles(self.scope, corner, self.count, self.pitch, self.kept)
        for pass_ in self.space.passes:
            self._sweep(pass_, tiles)
        tiles.empty()
        if self.space.row_stores:
            with self._lanes(self.scope, self.rows, self.space.row_stores):
                pass

    @contextlib.contextmanager
    def _lanes(self, scope: Scope, rows: list[Point], stores: Sequence[Store]) -> Generator[Lanes]:
        with self.vectors.run(scope, rows, self.start, self.count, stores) as lanes:
            for number, index, folder, array in self.results:
                result = lanes.lane.scope.define(*folder.result(f"{array}[{lanes.lane}]"))
                for point in (lanes.rows[number], *lanes.elements[number]):
                    point.known[index] = result
            yield lanes

    def _for_each_lane(self, scope: Scope, statements: Sequence[str]) -> None:
        if statements:
            header = f"{self.vectors.hint} for (Index lane = 0; lane < {self.count}; lane++)"
            with scope.block(header) as body:
                body.add(*statements)

    def _sweep(self, pass_: Pass, tiles: Tiles) -> None:
        space, scope, width = self.space, self.scope, widest_columns(self.space)
        folds = [
            (number, index, folder, scope.array(folder.ctype, width, "run"))
            for number in range(len(self.rows))
            for index in pass_.folds
            for folder in [Folder(self.vectors.kernel, space.folds[index])]
        ]
        opening, flushing, closing = list[str](), list[str](), list[str]()
        for _, _, folder, array in folds:
            run = f"{array}[lane]"
            opening.append(f"{run} = {folder.identity};")
            if folder.is_float_sum:
                total, error = (
                    f"{scope.array(folder.ctype, width, 'sum')}[lane]" for _ in range(2)
                )
                opening.append(f"{total} = {error} = 0;")
                flushing += [folder.accumulate(total, error, run), f"{run} = 0;"]
                closing.append(f"{run} += {folder.settle(total, error)};")

        self._for_each_lane(scope, opening)
        steps = scope.variable("Count", "0", "steps")
        with _reduced_loops(scope, self.rows) as (inner, rows):
            direct = [store for store in pass_.stores if store not in tiles.stores]
            with self._lanes(inner, rows, direct) as lanes:
                line = rows[0].coordinates[space.reduced[-1]].variable
                at = f"{line} * {self.pitch} + {lanes.lane}"
                self.kept.share(pass_, lanes, at)
                for number, _, folder, array in folds:
                    run = f"{array}[{lanes.lane}]"
                    _add_elements(lanes.lane.scope, folder, run, lanes.elements[number])
                tiles.write(pass_, lanes, at)
            with inner.block(f"if (++{steps} % {_RUN} == 0)") as flush:
                self._for_each_lane(flush, flushing)
        self._for_each_lane(scope, closing)
        self.results += folds
