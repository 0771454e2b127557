"""The passes over a block of rows: what each does at a point, and what it hands on to the next."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from ...ir import Value
from ..points import Layouts
from ..reductions import Reducer
from ..space import Pass, Space, needed
from .simd.caches import Caches
from .simd.costs import cost_of
from .simd.runs import Run
from .simd.staging import StagedValues, bytes_of, frontier
from .simd.vectors import VectorPoint, write

#: A float sum adds about so many values in each lane before it compensates.
RUN_LENGTH = 16
#: A later pass recomputes a value that costs fewer additions.
_WORTH_KEEPING = 10
_KEPT_BYTES = 144 << 10


class RowReduction(NamedTuple):
    """One of a pass's reductions, in one of the unrolled rows."""

    value: int
    row: int
    reducer: Reducer


class Passes:
    """Keeps the values of whole rows, and those of elements that are costly to compute."""

    def __init__(self, layouts: Layouts, most_rows: int, fewest_rows: int) -> None:
        """A block has at most so many rows. Elements are kept if there is room for so few."""
        self.layouts, space = layouts, layouts.space
        self.costly = _worth_keeping(space)
        #: How many elements of a block can be kept.
        self.room = _KEPT_BYTES // max(1, bytes_of(space, self.costly) * space.size(space.unrolled))
        if space.fused.reduced != 1 or self.room < fewest_rows * (space.fused.row_length + 16):
            self.costly = []
        self.rows, self.elements = (
            StagedValues(layouts, most_rows),
            StagedValues(layouts, self.room),
        )

    def sweeps(self, caches: Caches, fetching: int = 0) -> Iterator["Sweep"]:
        """Each must be written before the next is asked for. One is `fetching` what all load."""
        for number, pass_ in enumerate(self.layouts.space.passes):
            yield Sweep(self, pass_, caches, number == fetching)


class Sweep:
    """One pass, whichever way the vectors run."""

    def __init__(self, passes: Passes, pass_: Pass, caches: Caches, fetches: bool) -> None:
        self._passes, self._pass, self.caches, self._fetches = passes, pass_, caches, fetches
        self.kernel, self.space = kernel, space = passes.layouts.kernel, passes.layouts.space
        self.stores, self._kept = pass_.stores, passes.elements.indices
        self.run = Run(passes.layouts, space.roots(pass_), [*passes.rows.indices, *self._kept])
        rows = space.size(axis for axis in space.unrolled if axis < space.first_reduced)
        self.reductions = [
            RowReduction(index, row, Reducer(kernel, space.reductions[index]))
            for index in pass_.reductions
            for row in range(rows)
        ]

    def rows(self, point: VectorPoint, offset: Value) -> list[VectorPoint]:
        """The unrolled rows, with what earlier passes have found for those at this `offset`."""
        self._passes.rows.restore(rows := point.rows(), self._passes.rows.indices, offset)
        return rows

    def visit(self, rows: Sequence[VectorPoint], offset: Value) -> list[Value]:
        """Does the stores at a point of the rows, and gives an operand for each reduction."""
        new = [index for index in self.run.values if index in self._passes.costly]
        self._passes.elements.restore(rows, self._kept, offset)
        self._passes.elements.save(rows, new, offset)
        elements = [row.elements() for row in rows]
        points = [point for each in elements for point in each]
        if self._fetches:
            self.caches.fetch(points)
        operands = [
            reducer.combine(*map(reducer.operand, elements[row]))
            for _, row, reducer in self.reductions
        ]
        writes = [(point, store) for point in points for store in self.stores]
        self.caches.write(writes, self.run.has_wide_steps)
        return operands

    def finish(self, point: VectorPoint, offset: Value, totals: Sequence[Value]) -> None:
        """Given each reduction's total for some rows, does all that needs no later reduction."""
        space, stage, rows = self.space, self._passes.rows, self.rows(point, offset)
        for (index, row, reducer), total in zip(self.reductions, totals, strict=True):
            rows[row].known[index] = reducer.result(total)
        later = space.passes[space.passes.index(self._pass) + 1 :]
        missing = {index for each in later for index in each.reductions}
        roots = [root for each in later for root in space.roots(each)]
        ready = {
            index
            for index in frontier(space, roots, range(space.first_reduced, len(space.shape)))
            if missing.isdisjoint(steps := needed(space.values, [index], stage.indices))
            and not set(self._pass.reductions).isdisjoint(steps)
        }
        stage.save(rows, sorted(ready.union(self._pass.reductions if missing else ())), offset)
        if not missing:
            write([(row, store) for row in rows for store in space.row_stores])


@contextlib.contextmanager
def looping(point: VectorPoint, axes: Sequence[int]) -> Generator[dict[int, Value]]:
    """Loops over all of some axes, and gives the coordinates."""
    with contextlib.ExitStack() as stack:
        loops = {axis: point.kernel.loop(0, point.layouts.length(axis, point)) for axis in axes}
        yield {axis: stack.enter_context(loop) for axis, loop in loops.items()}


def _worth_keeping(space: Space) -> list[int]:
    """Costly values that one pass computes and a later one needs."""
    varying, kept, computed = space.fused.varying, list[int](), set[int]()

    def steps(roots: Sequence[int]) -> list[int]:
        found = needed(space.values, roots, [*space.reductions, *kept])
        return [index for index in found if {space.first_reduced, space.along} <= varying[index]]

    for pass_ in space.passes:
        for index in reversed(steps(roots := space.roots(pass_))):
            is_again = index in computed and index in steps(roots)
            if is_again and cost_of(space, steps([index])) >= _WORTH_KEEPING:
                kept.append(index)
        computed.update(steps(roots))
    return kept
