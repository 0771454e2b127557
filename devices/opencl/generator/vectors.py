"""The vector loops of a CPU kernel, and what Clang is told about them.

A run goes in steps of a few vectors, then of one, and its tail goes under a mask. Each step is a
loop of scalar C with a fixed count, so channels, strides and tails all come from one spelling.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

from ....workloads.dtypes import widened
from ....workloads.fused import TINY, Compute, Store, Value
from ....workloads.geometry import ceil_divide
from . import host, operations
from .code import Scope, Term, power_of_two
from .cpu_gaps import gaps_of
from .cpu_memory import Prefetcher, Streams
from .points import Layouts, Point, write, writes_of
from .space import Space

#: So many vectors in a step hide each other's latency.
_MOST_COPIES = 4
#: An axis shorter than this gets narrow vectors, and stores directly.
_SHORT = 32


class Step(NamedTuple):
    """Some vectors' worth of a run."""

    #: Where the run starts on the vector axis.
    start: Term
    #: Where the step starts in the run. Its scope is the step's.
    first: Term
    width: int
    #: In the tail, how many lanes exist.
    rest: Term | None


class Lanes(NamedTuple):
    """The inside of a step."""

    #: In the run. Its scope is entered only for lanes that exist.
    position: Term
    #: In the step. Its scope may be entered for all.
    lane: Term
    rows: list[Point]
    #: Those of each row.
    elements: list[list[Point]]
    #: Statements that end the scope of `lane`.
    afterwards: list[str]

    def writes(self, stores: Sequence[Store]) -> list[tuple[Point, Store]]:
        pairs = zip(self.rows, self.elements, strict=True)
        return [each for row, elements in pairs for each in writes_of(row, elements, stores)]


class Vectors:
    def __init__(self, layouts: Layouts, stretch: int, is_flat: bool = False) -> None:
        """A run has up to `stretch` elements, unless it `is_flat` and spans many rows."""
        self.layouts, self.kernel, self.space = layouts, layouts.kernel, layouts.space
        space = self.space
        values = [space.values[index] for index in space.live]
        self._possible = all(map(self._vectorises, values))
        self._gaps = list(gaps_of(space)) if self._possible else []
        self._has_masks = self._possible and _can_mask(space)
        is_repeated = bool(space.leading or space.reduced) and not is_flat
        self._is_short = is_repeated and space.nominal[space.along] < _SHORT
        #: The elements in a vector, and in the widest step.
        self.lanes, self.width = self._widths(max(widened(v.dtype).itemsize for v in values))
        self._prefetcher, self._streams = Prefetcher(layouts, stretch), Streams(layouts, stretch)

    def each_lane(self, scope: Scope, count: int | str) -> contextlib.AbstractContextManager[Term]:
        """A loop over whole vectors, whose turns are independent apart from a reduction."""
        width = count if isinstance(count, int) else self.lanes
        lanes = min(self.lanes, width)
        hint = f"VECTORIZE({lanes}, {width // lanes})" if self._possible else ""
        return scope.loop(0, count, hint=hint)

    def run(
        self,
        scope: Scope,
        rows: Sequence[Point],
        start: Term,
        count: Term,
        stores: Sequence[Store],
        band: int = 1,
    ) -> Iterator[Lanes]:
        """The inside of each kind of step, for a caller that wants nothing around it."""
        for step in self.steps(scope, start, count):
            with self.inside(step.first.scope, step, rows, stores, band) as lanes:
                yield lanes

    def steps(self, scope: Scope, start: Term, count: Term) -> Iterator[Step]:
        """Each kind of step in a run of `count` elements along the vector axis."""
        # Without masks the tail goes an element at a time, so it had better be short.
        done, least = "0", self.lanes if self._has_masks else min(self.lanes, 16)
        available = f"({count} - 1)" if self._gaps else count
        for width in dict.fromkeys([self.width, least]):
            whole = count.scope.define("Index", f"{available} & -{width}", "whole")
            with scope.loop(done, whole, width, "SCALAR") as first:
                yield Step(start, first, width, None)
            done = whole.text
        if self.lanes > 1:
            rest = count.scope.define("Index", f"{count} - {done}", "rest")
            with scope.block(f"if ({rest})") as tail:
                yield Step(start, Term(done, tail), least, rest)

    @contextlib.contextmanager
    def inside(
        self, scope: Scope, step: Step, rows: Sequence[Point], stores: Sequence[Store], band: int
    ) -> Generator[Lanes]:
        """The loop over a step's lanes, whose body ends with `stores`.

        It fetches ahead for a `band` of neighbouring runs that are read in turns, unless that is 0.
        """
        diverted: dict[int, str] = {}
        if self._possible:
            opening = self._place(rows, scope, step.start, step.first, step.first)
            if band:
                self._prefetcher.fetch(scope, opening.elements[0][0], step.width, band)
            if not self._is_short:
                count = step.rest or step.width
                diverted = self._streams.reserve(scope, opening.writes(stores), count)
        with self._lane_loop(scope, step) as lane:
            with self._mask(lane, step) as body:
                position = body.define("Index", f"{step.first} + {lane}", "x")
                lanes = self._place(rows, body, step.start, position, lane)
                self._prepare(lanes, step)
                yield lanes
                places = {number: place.format(lane) for number, place in diverted.items()}
                write(body, lanes.writes(stores), places)
            lane.scope.add(*lanes.afterwards)

    def close(self) -> None:
        """Ends the kernel's body."""
        self._streams.close()

    def _widths(self, itemsize: int) -> tuple[int, int]:
        space, lanes = self.space, host.VECTOR_BYTES // min(itemsize, 4)
        if not self._possible:
            return 1, 1
        if self._is_short:
            length = space.nominal[space.along]
            fitting = power_of_two(length) if self._has_masks else 8 if length >= 8 else 4
            return (lanes := min(max(4, fitting), 16, lanes)), lanes
        copies = _MOST_COPIES // ceil_divide(itemsize, 4) // space.size(space.unrolled)
        return lanes, lanes * max(1, copies)

    def _prepare(self, lanes: Lanes, step: Step) -> None:
        """Helps Clang to choose whole-vector accesses."""
        points = list(itertools.chain(*lanes.elements))
        if not step.rest:
            for gap, point in itertools.product(self._gaps, points):
                gap.read(lanes.position.scope, point)
        elif self._has_masks:
            for point in (*lanes.rows, *points):
                point.veil = self.layouts.size("zero", 0)

    def _lane_loop(self, scope: Scope, step: Step) -> contextlib.AbstractContextManager[Term]:
        if not step.rest:
            return self.each_lane(scope, step.width)
        if self._has_masks:
            return scope.loop(0, step.width, hint=f"MASKED({step.width})")
        return scope.loop(0, step.rest, hint="SCALAR")

    def _mask(self, lane: Term, step: Step) -> contextlib.AbstractContextManager[Scope]:
        if step.rest and self._has_masks:
            return lane.scope.block(f"if ({lane} < {step.rest})")
        return contextlib.nullcontext(lane.scope)

    def _place(
        self, rows: Sequence[Point], scope: Scope, start: Term, position: Term, lane: Term
    ) -> Lanes:
        at = scope.define("Index", f"{start} + {position}", "x")
        placed = [row.at({self.space.along: at}) for row in rows]
        return Lanes(position, lane, placed, [row.elements() for row in placed], [])

    def _vectorises(self, value: Value) -> bool:
        if not isinstance(value, Compute) or not value.operation.code:
            return True
        given, arity = self.space.values[value.operands[-1]].dtype, len(value.operands)
        library = self.kernel.library
        return operations.function_of(
            library, value.operation, arity, given, value.dtype
        ).vectorises


def _can_mask(space: Space) -> bool:
    """Whether a tail is quicker under a mask, which makes a gather of all but a plain run."""
    strides = [
        (each.dtype.itemsize, abs(each.access.strides[space.along])) for each in space.streams
    ]
    is_interleaved = any(1 < stride <= TINY for _, stride in strides)
    accesses = [(size, stride == 1) for size, stride in strides if stride] + [
        (load.dtype.itemsize, False)
        for load in space.loads.values()
        if load.displacement is not None and space.along in space.fused.varying[load.displacement]
    ]
    # A scalar tail is cheap enough, unless the vectors of a fold must then read what it stored.
    is_wanted = space.has_sweeps or not is_interleaved
    return is_wanted and all(itertools.starmap(host.can_mask, accesses))
