"""Folds on a CPU: vectors run either along each row, or across neighbouring rows."""

import contextlib
from collections.abc import Generator, Sequence

from ....workloads.fused import Compute, Store
from .code import Scope, Term
from .folds import Folder
from .kernel import ctype
from .points import Point, write
from .space import Pass, Space, needed
from .vectors import Lanes, Vectors

#: A lane adds so many floats before its sum joins a compensated total, as in NumPy's pairwise sum.
_RUN = 16
_COLUMN_BYTES = 16 << 10
#: A later pass recomputes a value that costs fewer additions, or whose row is longer.
_WORTH_KEEPING, _LONGEST_KEPT_ROW, _MOST_KEPT = 8, 1 << 15, 4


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
        #: For values that a later pass needs: an array for each row, and whether it is filled yet.
        self.kept = {
            index: [scope.array(ctype(dtype), _LONGEST_KEPT_ROW, "kept") for _ in rows]
            for index in _worth_keeping(self.space, len(rows))
            for dtype in [self.space.values[index].dtype]
        }
        self.filled: list[int] = []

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
                self._share_between_passes(pass_, lanes, f"{start} + {lanes.lane}")
                for (number, _, folder), run in zip(folds, runs, strict=True):
                    _add_elements(lanes.lane.scope, folder, run, lanes.elements[number])
            for (_, _, folder), sum_, run in zip(folds, sums, runs, strict=True):
                scope.add(folder.accumulate(*sum_, run))
        for (number, index, folder), sum_ in zip(folds, sums, strict=True):
            self.rows[number].known[index] = self.scope.define(*folder.result(folder.settle(*sum_)))

    def _share_between_passes(self, pass_: Pass, lanes: Lanes, at: str) -> None:
        space, scope = self.space, lanes.lane.scope
        for index in self.filled:
            for array, (point,) in zip(self.kept[index], lanes.elements, strict=True):
                point.take(index, f"{array}[{at}]", scope)
        for index in needed(space.values, space.roots(pass_), [*space.folds, *self.filled]):
            if index in self.kept:
                self.filled.append(index)
                for array, (point,) in zip(self.kept[index], lanes.elements, strict=True):
                    scope.add(f"{array}[{at}] = {point.value(index)};")


def _worth_keeping(space: Space, rows: int) -> list[int]:
    """Costly values that one pass computes and a later one needs."""
    length, varying = space.fused.row_length, space.fused.varying
    if length != space.shape[space.along] or length > _LONGEST_KEPT_ROW or space.cut:
        return []
    kept: list[int] = []
    computed: set[int] = set()

    def steps(roots: Sequence[int]) -> list[int]:
        return needed(space.values, roots, [*space.folds, *kept])

    def cost(index: int) -> int:
        values = [space.values[i] for i in steps([index]) if space.along in varying[i]]
        return sum(value.operation.cost for value in values if isinstance(value, Compute))

    for pass_ in space.passes:
        roots = space.roots(pass_)
        while len(kept) < _MOST_KEPT // rows:
            again = (index for index in reversed(steps(roots)) if index in computed)
            index = next((index for index in again if cost(index) >= _WORTH_KEEPING), None)
            if index is None:
                break
            kept.append(index)
        computed.update(steps(roots))
    return kept


class AcrossRows:
    """Each lane has a row of its own, `count` of them from `start`, and their sums are arrays."""

    def __init__(
        self, vectors: Vectors, scope: Scope, rows: list[Point], start: Term, count: Term
    ) -> None:
        self.vectors, self.space, self.scope, self.rows = vectors, vectors.space, scope, rows
        self.start, self.count = start, count
        #: The finished folds: a position in `rows`, the value, its spelling, and its array.
        self.results: list[tuple[int, int, Folder, str]] = []

    def write(self) -> None:
        for pass_ in self.space.passes:
            self._sweep(pass_)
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

    def _sweep(self, pass_: Pass) -> None:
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
            with self._lanes(inner, rows, pass_.stores) as (lane, _, elements):
                for number, _, folder, array in folds:
                    _add_elements(lane.scope, folder, f"{array}[{lane}]", elements[number])
            with inner.block(f"if (++{steps} % {_RUN} == 0)") as flush:
                self._for_each_lane(flush, flushing)
        self._for_each_lane(scope, closing)
        self.results += folds
