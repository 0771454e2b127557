"""The loop along a space's vector axis: wide steps, between narrow ones that may be partial."""

from collections.abc import Iterable, Iterator

import attrs

from ......workloads.reference.dtypes import widened
from .... import ir
from ....ir import Value
from ...points import Layouts, power_of_two
from ...space import needed
from .costs import cost_of, gathers_of
from .vectors import VectorPoint, register_lanes

#: A wide step has about so many additions' worth of code, in at most so many registers a value.
_STEP_COST, _MOST_REGISTERS = 160, 4
_GATHER_COST = 40
#: The fewest lanes that a short axis is given.
_FEWEST_LANES = 8


@attrs.frozen(eq=False)
class VectorStep:
    """Some lanes of a run."""

    start: Value
    #: Of the first lane, from the run's `start`.
    offset: Value
    lanes: int
    count: Value | None

    def of(self, point: VectorPoint) -> VectorPoint:
        placed = point.at({point.space.along: self.start + self.offset})
        return placed.spread(self.lanes, self.count)


class Run:
    """Steps whose widths suit the values that `roots` need, short of those `known`."""

    def __init__(
        self, layouts: Layouts, roots: Iterable[int], known: Iterable[int] = (), longest: int = 0
    ) -> None:
        """A run is as long as the axis, unless the `longest` is given."""
        self.kernel = layouts.kernel
        space, target, roots = layouts.space, layouts.kernel.target, list(roots)
        self.values = needed(space.values, roots, known)
        vectors = [i for i in self.values if space.along in space.fused.varying[i]]
        dtypes = [widened(space.values[index].dtype) for index in (*vectors, *roots)]
        stores = [store for store in space.fused.stores if store.value in roots]
        self.gathers = gathers = gathers_of(space, target, vectors, stores)
        dtypes += [ir.I32] * gathers
        cost = (1 + cost_of(space, vectors) + _GATHER_COST * gathers) * space.size(space.unrolled)
        is_join = space.fused.joins_parts  # It has little to do, so less code is better.
        registers = min(
            1 if is_join else _MOST_REGISTERS, power_of_two(_STEP_COST // cost // 2 + 1)
        )
        self.narrow = min((register_lanes(target, dtype) for dtype in dtypes), default=1)
        self.wide = min(target.max_lanes, self.narrow * registers)
        length = longest or space.shape[space.along]
        longest_single = min(64, self.wide if target.masked_bytes else self.narrow)
        #: Whether one step does it all. A join's number of parts must not shape the text.
        self.is_single = length <= longest_single and not (is_join and space.along_row)
        #: Where a mask costs next to nothing, a long body isn't written twice.
        self.has_wide_steps = not self.is_single and (registers > 1 or target.masked_bytes != 1)
        if self.is_single:
            self.narrow = self.wide = min(self.wide, max(_FEWEST_LANES, power_of_two(length)))

    def steps(self, start: Value, length: Value, head: Value | None = None) -> Iterator[VectorStep]:
        """One for each copy of the loop's body, which the caller writes.

        If a `head` is given, the wide steps start after so many points.
        """
        zero = self.kernel.as_index(0)
        if self.is_single:
            yield VectorStep(start, zero, self.narrow, length)
        elif not self.has_wide_steps and head is None:
            yield from self._narrow_steps(start, zero, length)
        elif head is None:
            end = length & -self.wide
            yield from self._wide_steps(start, zero, end)
            yield from self._narrow_steps(start, end, length)
        else:
            head = ir.lesser(head, length)
            end = head + (length - head & -self.wide * self.has_wide_steps)
            # The head and the tail share their code.
            with self.kernel.loop(head == 0, 2) as is_tail:
                if self.has_wide_steps:
                    yield from self._wide_steps(start, head, end * is_tail)
                stop = ir.select(is_tail == 0, head, length)
                yield from self._narrow_steps(start, end * is_tail, stop)

    def _wide_steps(self, start: Value, first: Value, end: Value) -> Iterator[VectorStep]:
        with self.kernel.loop(first, end, self.wide) as offset:
            yield VectorStep(start, offset, self.wide, None)

    def _narrow_steps(self, start: Value, first: Value, end: Value) -> Iterator[VectorStep]:
        with self.kernel.loop(first, end, self.narrow) as offset:
            yield VectorStep(start, offset, self.narrow, end - offset)
