"""How a CPU kernel's steps treat the caches: loads are fetched ahead, and large outputs bypass."""

from collections.abc import Sequence
from typing import NamedTuple

from ....workloads.fused import TINY, Load, Store
from ....workloads.geometry import ceil_divide
from .code import Scope, Term
from .kernel import ctype
from .library import read
from .points import Layouts, Point
from .space import Space

_LINE = 64
_AHEAD_BYTES = 4096
#: Fetching all of a longer run, or band of runs, ahead would push it out of the first-level cache.
_LONGEST_RUN_BYTES, _LONGEST_BAND_BYTES = 8 << 10, 32 << 10
#: Work that moves more than this would only flush the caches, so its outputs bypass them.
_BYPASS_BYTES = 24 << 20
#: The lines that a shorter run shares with its neighbours would cost more than bypassing saves.
_SHORTEST_BYPASS_BYTES = 512
_MOST_STREAMS = 6


def exceeds_caches(space: Space) -> bool:
    return space.fused.traffic >= _BYPASS_BYTES


def fetches_next_rows(space: Space) -> bool:
    """Whether later passes over a row, which is one run, leave time to fetch all of the next."""
    return space.along_row and len(space.passes) > 1 and bool(space.leading) and not space.reduced


def _next_axis(space: Space) -> int | None:
    """The one on which a run is followed by another."""
    return (space.reduced or space.leading or [None])[-1]


class Prefetcher:
    """Asks for memory a little before a kernel gets there, even from one run into the next."""

    def __init__(self, layouts: Layouts, stretch: int) -> None:
        self._layouts, self._stretch, space = layouts, stretch, layouts.space
        self._axis = axis = _next_axis(space)
        # Of a stencil's loads, the last meets new memory. What each run repeats is in the cache.
        self._loads = {
            load.access.buffer: load
            for load in sorted(space.loads.values(), key=lambda load: load.access.offset)
            if load.displacement is None
            and 0 < load.access.strides[space.along] <= TINY
            and (axis is None or load.access.strides[axis])
        }.values()

    def fetch(self, scope: Scope, point: Point, width: int, band: int) -> None:
        """For a step of `width` elements from `point`, in one of a `band` of runs."""
        layouts, space = self._layouts, self._layouts.space
        for load in self._loads:
            size = load.access.strides[space.along] * load.dtype.itemsize
            distance = layouts.size((load, band), self._distance(load, size, band))
            ahead = f"(size_t)&{point.element(load)} + {distance}"
            scope.add(*[f"FETCH({ahead} + {at});" for at in range(0, width * size, _LINE)])

    def _distance(self, load: Load, size: int, band: int) -> int:
        extent = self._stretch * size * band
        longest = _LONGEST_BAND_BYTES if band > 1 else _LONGEST_RUN_BYTES
        if self._axis is None or (extent > longest and not fetches_next_rows(self._layouts.space)):
            return _AHEAD_BYTES // band
        stride = load.access.strides[self._axis] * load.dtype.itemsize
        return ceil_divide(_AHEAD_BYTES, extent) * band * stride


class _Run(NamedTuple):
    """Writes that, over a step's lanes, fill consecutive memory."""

    store: Store
    #: Positions among the writes, in the order of their addresses.
    writes: tuple[int, ...]


class Streams:
    """Sends stores through the buffers of `streams.cl`."""

    def __init__(self, layouts: Layouts, stretch: int) -> None:
        self._layouts, self._stretch, self._space = layouts, stretch, layouts.space
        self._names: dict[_Run, str] = {}
        space = self._space
        # One condition for all, or the compiler would make a loop for each combination.
        bypasses = exceeds_caches(space) and not any(map(self._shares_lines, space.fused.stores))
        self._bypass = layouts.kernel.size(bypasses)

    def reserve(
        self, scope: Scope, writes: Sequence[tuple[Point, Store]], count: object
    ) -> dict[int, str]:
        """Given the first lane's `writes`, where some go instead, with `{}` for the lane."""
        places: dict[int, str] = {}
        for run in self._runs(writes)[:_MOST_STREAMS]:
            stream, dtype = self._stream(run), self._space.values[run.store.value].dtype
            first, each = writes[run.writes[0]][0].element(run.store), len(run.writes)
            size = f"{count} * {each * dtype.itemsize}"
            room = f"reserve(&{stream}, &{first}, {size}, {self._bypass})"
            to = scope.variable(f"global {ctype(dtype)} *", room, "to")
            places |= {number: f"{to}[{{}} * {each} + {i}]" for i, number in enumerate(run.writes)}
        return places

    def close(self) -> None:
        closings = [f"CLOSE({stream}, {self._bypass});" for stream in self._names.values()]
        self._layouts.kernel.body.add(*closings)

    def _runs(self, writes: Sequence[tuple[Point, Store]]) -> list[_Run]:
        along, shifts = self._space.along, dict[tuple[Store, Term], dict[int, int]]()
        for number, (point, store) in enumerate(writes):
            variable, shift = point.address(store)
            shifts.setdefault((store, variable), {})[shift] = number
        return [
            _Run(store, tuple(found[shift] for shift in sorted(found)))
            for (store, _), found in shifts.items()
            if store.access.strides[along] == len(found) == max(found) - min(found) + 1
            and self._layouts.is_fixed(along, len(found))
        ]

    def _stream(self, run: _Run) -> str:
        if run not in self._names:
            kernel = self._layouts.kernel
            kernel.include("streams", read("streams.cl"))
            self._names[run] = kernel.head.name("stream")
            kernel.head.add(f"OPEN({self._names[run]});")
        return self._names[run]

    def _shares_lines(self, store: Store) -> bool:
        """Whether its runs are short, apart from each other, and no whole number of lines."""
        space, axis, strides = self._space, _next_axis(self._space), store.access.strides
        size = space.values[store.value].dtype.itemsize
        length = min(self._stretch, space.shape[space.along]) * strides[space.along] * size
        gap = 0 if axis is None or not strides[axis] else strides[axis] * size - length
        return 0 < length < _SHORTEST_BYPASS_BYTES and gap != 0 and (length | gap) % _LINE != 0
