"""The vector loops of a CPU kernel: what Clang is told about them, and where they store.

The loops are scalar C, so channels, strides and tails all come from one spelling.
"""

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

from ....workloads.dtypes import widened
from ....workloads.fused import TINY, Compute, Store, Value
from ....workloads.geometry import ceil_divide
from . import host, operations
from .code import Scope, Term
from .kernel import ctype
from .library import read
from .points import Layouts, Point, write, writes_of

#: Work that moves more than this would only flush the caches, so its outputs bypass them.
_BYPASS_BYTES = 24 << 20
#: Loops that store go a block at a time. With longer blocks, loads and stores would take turns.
_BLOCK_BYTES = 1024
_PREFETCH_BYTES = 4096
_MOST_STREAMS = 6
#: An axis shorter than this gets narrow vectors, which leave less of a tail.
_SHORT = 32


class Lanes(NamedTuple):
    """The inside of a vector loop."""

    #: Counts from 0.
    lane: Term
    rows: list[Point]
    #: Those of each row.
    elements: list[list[Point]]


class _Run(NamedTuple):
    """Writes that, over a loop, fill consecutive memory."""

    store: Store
    #: Positions among the writes, in the order of their addresses.
    writes: list[int]


class Vectors:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts, self.kernel, self.space = layouts, layouts.kernel, layouts.space
        space = self.space
        values = [space.values[index] for index in space.live]
        self._possible = all(map(self._vectorises, values))
        widest = max(widened(value.dtype).itemsize for value in values)
        self._short = space.nominal[space.along] < _SHORT and bool(space.leading or space.reduced)
        few = 8 if space.nominal[space.along] >= 8 else 4
        self._lanes = few if self._short else host.VECTOR_BYTES // min(widest, 4)
        # Two vectors a turn hide the latency of adding to a sum.
        self._copies = 2 if space.along_row and not self._short else 1
        self._streams: list[str] = []
        self._bypass = self.kernel.size(space.fused.traffic >= _BYPASS_BYTES)

    @property
    def hint(self) -> str:
        """What goes before a loop whose turns are independent, apart from folds."""
        return f"VECTORIZE({self._lanes}, {self._copies})" if self._possible else ""

    @property
    def sums(self) -> str:
        """Among how many separate sums such a loop shares out what it adds."""
        return f"IF_VECTORS({self._lanes * self._copies})" if self._possible else "1"

    @contextlib.contextmanager
    def run(
        self, scope: Scope, rows: Sequence[Point], start: Term, count: Term, stores: Sequence[Store]
    ) -> Generator[Lanes]:
        """A loop over `count` steps along the vector axis, whose body ends with `stores`."""
        along = self.space.along

        def place(scope: Scope, lane: Term) -> Lanes:
            at = scope.define("Index", f"{start} + {lane}", "x")
            placed = [row.at({along: at}) for row in rows]
            return Lanes(lane, placed, [row.elements() for row in placed])

        def writes(lanes: Lanes) -> list[tuple[Point, Store]]:
            pairs = zip(lanes.rows, lanes.elements, strict=True)
            return [each for row, elements in pairs for each in writes_of(row, elements, stores)]

        runs = self._runs(writes(place(Scope(scope), count)))
        with contextlib.ExitStack() as loops:
            first, stop, places = Term("0", scope), count, dict[int, tuple[str, int, int]]()
            if runs:
                block = 64 * ceil_divide(_BLOCK_BYTES, 64 * max(map(self._step_bytes, runs)))
                first = loops.enter_context(scope.loop(0, count, block))
                scope = first.scope
                stop = scope.define("Index", f"LESSER({first} + {block}, {count})", "stop")
                opening, length = place(scope, first), f"({stop} - {first})"
                self.prefetch(scope, opening.rows[0], length)
                starts = writes(opening)
                for run in runs:
                    to = self._reserve(scope, run, starts[run.writes[0]][0], length)
                    places |= {w: (to, len(run.writes), i) for i, w in enumerate(run.writes)}
            lane = loops.enter_context(scope.loop(first, stop, hint=self.hint))
            yield (lanes := place(lane.scope, lane))
            diverted = {
                number: f"{to}[({lane} - {first}) * {step} + {shift}]"
                for number, (to, step, shift) in places.items()
            }
            write(lane.scope, writes(lanes), diverted)

    def prefetch(self, scope: Scope, row: Point, count: str) -> None:
        """Asks for what will be loaded a little beyond a block, while the block is computed."""
        space, point = self.space, row.elements()[0]
        if self._short or len(point.coordinates) < len(space.shape):
            return
        # Of a stencil's loads, the last meets new memory. What each row repeats is in the cache.
        streamed = {
            load.access.buffer: load
            for load in sorted(space.loads.values(), key=lambda load: load.access.offset)
            if load.displacement is None
            and 0 < load.access.strides[space.along] <= TINY
            and all(load.access.strides[axis] for axis in space.leading[-1:])
        }
        for load in streamed.values():
            size = f"{count} * {load.access.strides[space.along] * load.dtype.itemsize}"
            scope.add(f"PREFETCH((size_t)&{point.element(load)} + {_PREFETCH_BYTES}, {size});")

    def close(self) -> None:
        """Ends the kernel's body."""
        self.kernel.body.add(*[f"CLOSE({stream}, {self._bypass});" for stream in self._streams])

    def _runs(self, writes: Sequence[tuple[Point, Store]]) -> list[_Run]:
        shifts: dict[tuple[Store, Term], dict[int, int]] = {}
        for number, (point, store) in enumerate(writes):
            variable, shift = point.address(store)
            shifts.setdefault((store, variable), {})[shift] = number
        runs = [
            _Run(store, [found[shift] for shift in sorted(found)])
            for (store, _), found in shifts.items()
            if store.access.strides[self.space.along] == len(found) == max(found) - min(found) + 1
            and self.layouts.is_fixed(self.space.along, len(found))
        ]
        return [] if self._short else runs[:_MOST_STREAMS]

    def _step_bytes(self, run: _Run) -> int:
        return len(run.writes) * self.space.values[run.store.value].dtype.itemsize

    def _reserve(self, scope: Scope, run: _Run, first: Point, count: str) -> str:
        self.kernel.include("streams", read("streams.cl"))
        self._streams.append(stream := scope.name("stream"))
        self.kernel.head.add(f"OPEN({stream});")
        place, size = first.element(run.store), f"{count} * {self._step_bytes(run)}"
        pointer = f"global {ctype(self.space.values[run.store.value].dtype)} *"
        return scope.variable(
            pointer, f"reserve(&{stream}, &{place}, {size}, {self._bypass})", "to"
        )

    def _vectorises(self, value: Value) -> bool:
        if not isinstance(value, Compute) or not value.operation.opencl:
            return True
        given, arity = self.space.values[value.operands[-1]].dtype, len(value.operands)
        library = self.kernel.library
        return operations.function_of(
            library, value.operation, arity, given, value.dtype
        ).vectorises
