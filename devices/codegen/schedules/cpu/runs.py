"""The loop along a space's vector axis: wide steps, between narrow ones that may be partial."""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from .....workloads.dtypes import widened
from .....workloads.fused import Compute, Store
from ... import ir
from ...ir import Value
from ..points import Layouts, power_of_two
from ..space import Space, needed
from .caches import bypasses, distance_to_line
from .vectors import VectorPoint, register_lanes, write

#: A wide step has about so many additions' worth of code, in at most so many registers a value.
_STEP_COST, _MOST_REGISTERS = 160, 4
#: The fewest lanes that a short axis is given.
_FEWEST_LANES = 8


def cost_of(space: Space, indices: Iterable[int]) -> int:
    """Of computing these values at one point, in additions."""
    values = [space.values[index] for index in indices]
    return sum(value.operation.cost if isinstance(value, Compute) else 1 for value in values)


@attrs.frozen(eq=False)
class Step:
    """Some lanes of a run."""

    start: Value
    #: Of the first lane, from the run's `start`.
    offset: Value
    lanes: int
    count: Value | None

    def of(self, point: VectorPoint) -> VectorPoint:
        return point.at({point.space.along: self.start + self.offset}).spread(
            self.lanes, self.count
        )


class Run:
    """Steps whose widths suit the values that `roots` need, short of those `known`."""

    def __init__(
        self, layouts: Layouts, roots: Iterable[int], known: Iterable[int] = (), longest: int = 0
    ) -> None:
        """A run is as long as the axis, unless the `longest` is given."""
        self.layouts, self.kernel = layouts, layouts.kernel
        space, target, roots = layouts.space, layouts.kernel.target, list(roots)
        self.values = needed(space.values, roots, known)
        vectors = [i for i in self.values if space.along in space.fused.varying[i]]
        dtypes = [widened(space.values[index].dtype) for index in (*vectors, *roots)]
        cost = (1 + cost_of(space, vectors)) * space.size(space.unrolled)
        registers = min(_MOST_REGISTERS, power_of_two(_STEP_COST // cost // 2 + 1))
        self.narrow = min((register_lanes(target, dtype) for dtype in dtypes), default=1)
        self.wide = min(target.max_lanes, self.narrow * registers)
        length = longest or space.shape[space.along]
        is_join = space.fused.joins_parts and space.along_row
        #: Whether one step does it all.
        self.is_single = length <= min(self.wide, 64) and not is_join
        if self.is_single:
            self.narrow = self.wide = min(self.wide, max(_FEWEST_LANES, power_of_two(length)))

    def steps(
        self, point: VectorPoint, start: Value, length: Value, aligning: Sequence[Store] = ()
    ) -> Iterator[Step]:
        """One for each copy of the loop's body, which the caller writes.

        The wide steps of the first store of `aligning`, if any, start at lines of the cache.
        """
        kernel, zero = self.kernel, self.kernel.as_index(0)
        if self.is_single:
            yield Step(start, zero, self.narrow, length)
        elif not aligning:
            end = length & -self.wide
            yield from self._wide_steps(point, start, zero, end)
            yield from self._narrow_steps(start, end, length)
        else:
            first = point.at({self.layouts.space.along: start}).rows()[0].elements()[0]
            head = ir.lesser(distance_to_line(first, aligning[0], length), length)
            end = head + (length - head & -self.wide)
            # The head and the tail share their code.
            with kernel.loop(head == 0, 2) as is_tail:
                yield from self._wide_steps(point, start, head, end * is_tail)
                stop = ir.select(is_tail == 0, head, length)
                yield from self._narrow_steps(start, end * is_tail, stop)

    def write(self, step: Step, writes: Sequence[tuple[VectorPoint, Store]]) -> None:
        write(writes, bypasses(self.layouts) if step.count is None else None)

    def _wide_steps(
        self, point: VectorPoint, start: Value, first: Value, end: Value
    ) -> Iterator[Step]:
        with self.kernel.loop(first, end, self.wide) as offset:
            yield Step(start, offset, self.wide, None)

    def _narrow_steps(self, start: Value, first: Value, end: Value) -> Iterator[Step]:
        with self.kernel.loop(first, end, self.narrow) as offset:
            yield Step(start, offset, self.narrow, end - offset)
