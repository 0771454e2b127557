"""What the passes over a block of rows hand on to each other."""

import contextlib
from collections.abc import Generator, Sequence

from ...ir import Value
from ..points import Layouts
from ..reductions import Reducer
from ..space import Pass, Space, needed
from .runs import Run, cost_of
from .staging import Stage, bytes_of, frontier
from .vectors import VectorPoint, write

#: A later pass recomputes a value that costs fewer additions.
_WORTH_KEEPING = 10
_KEPT_BYTES = 144 << 10


class Passes:
    """Keeps the values of whole rows, and those of elements that are costly to compute."""

    def __init__(self, layouts: Layouts, most_rows: int, fewest_rows: int) -> None:
        """A block has at most so many rows. Elements are kept if there is room for so few."""
        self._layouts, space = layouts, layouts.space
        self._space = space
        self.reducers = {i: Reducer(layouts.kernel, each) for i, each in space.reductions.items()}
        self._rows = Stage(layouts, most_rows)
        self._costly, self._kept = _worth_keeping(space), list[int]()
        size = max(1, bytes_of(space, self._costly) * space.size(space.unrolled))
        #: How many elements of a block can be kept, if any are.
        self.room = _KEPT_BYTES // size
        if space.fused.reduced != 1 or self.room < fewest_rows * (space.fused.row_length + 16):
            self._costly = []
        self.keeps_elements = bool(self._costly)
        self._elements = Stage(layouts, self.room)
        self._new: list[int] = []

    def start(self, pass_: Pass) -> Run:
        """Each pass is started in turn."""
        self._kept += self._new
        run = Run(self._layouts, self._space.roots(pass_), [*self._rows.indices, *self._kept])
        self._new = [index for index in run.values if index in self._costly]
        return run

    def restore_rows(self, rows: Sequence[VectorPoint], offset: Value) -> None:
        self._rows.restore(rows, self._rows.indices, offset)

    def share_elements(self, rows: Sequence[VectorPoint], offset: Value) -> None:
        """Restores what earlier passes have kept, and keeps what this is the first to compute."""
        self._elements.restore(rows, self._kept, offset)
        self._elements.save(rows, self._new, offset)

    def finish_rows(self, pass_: Pass, rows: Sequence[VectorPoint], offset: Value) -> None:
        """Given rows that know the pass's reductions, does all that needs no later reduction."""
        space = self._space
        self.restore_rows(rows, offset)
        later = space.passes[space.passes.index(pass_) + 1 :]
        missing = {index for each in later for index in each.reductions}
        reduced = range(space.first_reduced, len(space.shape))
        wanted = frontier(space, [root for each in later for root in space.roots(each)], reduced)
        ready = [
            index
            for index in wanted
            if missing.isdisjoint(steps := needed(space.values, [index], self._rows.indices))
            and not set(pass_.reductions).isdisjoint(steps)
        ]
        self._rows.save(rows, sorted({*ready, *(pass_.reductions if missing else ())}), offset)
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
