"""How a kernel treats the caches: it fetches ahead, aligns stores, and may bypass them."""

import math
from collections.abc import Sequence

import attrs

from ......memory.info import Strides
from ......workloads.ir.steps.fused_step import Load, Store
from ......workloads.ir.steps.geometry import ceil_divide
from .... import ir, symbolic
from ....ir import Value
from ...points import Layouts
from ...space import Space
from .costs import footprint
from .vectors import LINE_BYTES, LONGEST_STEP, Route, VectorPoint, prefetch, write

#: Work that moves more than this would only flush the caches, so its outputs bypass them.
_BYPASS_BYTES = 24 << 20
#: In a shorter run, the lines shared with other runs cost more than aligning and bypassing save.
_SHORTEST_ALIGNED_BYTES = 1024
#: How far ahead a run is fetched: less for each of a band of them, but no less than the second.
_AHEAD_BYTES, _NEAREST_BYTES = 4096, 1024
#: Fetching all of a longer run, or band of runs, ahead would push it out of the first-level cache.
_LONGEST_RUN_BYTES, _LONGEST_BAND_BYTES = 8 << 10, 32 << 10


def exceeds_caches(space: Space) -> bool:
    return footprint(space) >= _BYPASS_BYTES


class Caches:
    """Fetches and stores for one kernel. Its choices are arguments, so all sizes share a build."""

    def __init__(
        self, layouts: Layouts, length: int, band: int = 1, lines: int = 1, is_late: bool = False
    ) -> None:
        """Runs are about `length` points of so many joined `lines`, and are read a `band` at once.

        A pass that `is_late` has its own band in the cache already, so it fetches the next.
        """
        self._kernel, space = layouts.kernel, layouts.space
        self._distances: dict[Load | Store, Value] = {}
        is_ragged = False
        for target in [*_foremost_loads(space), *space.fused.stores]:
            strides, size = target.access.strides, layouts.pointer(target).dtype.itemsize
            step, is_load = strides[space.along], isinstance(target, Load)
            axis = _next_axis(space, strides)
            if not 0 < abs(step) <= LONGEST_STEP or (axis is not None and not strides[axis]):
                continue  # What each run repeats is in the cache.
            run = length * abs(step) * size
            if not is_load and axis is not None:
                is_ragged |= _is_ragged(run * lines, (run | strides[axis] * size) * lines)
            runs = band if is_late or axis in space.reduced else 1
            stride = None if axis is None else strides[axis]
            distance = _distance(run, runs, step, size, stride, is_late and is_load)
            self._distances[target] = self._kernel.size(distance)
        self._bypasses = self._kernel.size(_bypasses(footprint(space), is_ragged)) != 0

    def fetch(self, points: Sequence[VectorPoint]) -> None:
        """For the loads at the unrolled points of one step."""
        for load, distance in self._distances.items():
            if isinstance(load, Load):
                apart = {point.address(load).variable.number: point for point in reversed(points)}
                for point in apart.values():
                    length = point.lanes * load.access.strides[point.axis]
                    prefetch(point.pointer(load) + distance, length)

    def write(self, writes: Sequence[tuple[VectorPoint, Store]], has_wide_steps: bool) -> None:
        """Does the stores of one step. Beside wide steps, the few narrow ones needn't bypass."""
        is_edge = has_wide_steps and any(point.count is not None for point, _ in writes)
        bypasses = None if is_edge else self._bypasses
        stores = [each for each in self._distances if isinstance(each, Store)]
        write(writes, {store: Route(bypasses, self._distances[store]) for store in stores})

    def distance_to_line(
        self, line: VectorPoint, start: Value, length: Value, store: Store
    ) -> Value:
        """How many points of a run come before the first that is stored at the start of a line."""
        point = line.at({line.space.along: start}).rows()[0].elements()[0]
        kernel, step = self._kernel, store.access.strides[point.space.along]
        if not 0 < step <= LONGEST_STEP:
            return kernel.as_index(0)
        size = step * (pointer := point.pointer(store)).dtype.itemsize
        even = size & -size
        gap = kernel.as_index(-kernel.address(pointer) & LINE_BYTES - 1)
        points = (gap >> even.bit_length() - 1) * pow(size // even, -1, LINE_BYTES)
        is_worth_it = self._bypasses | (length * size >= _SHORTEST_ALIGNED_BYTES)
        return ir.select(is_worth_it, points & LINE_BYTES // even - 1, 0)

    def fence(self) -> None:
        """Ends a call, so that other threads see what has bypassed the caches."""
        with self._kernel.when(self._bypasses):
            self._kernel.fence()


@symbolic.one_step
def _is_ragged(nbytes: int, length_and_pitch: int) -> bool:
    """Whether a stored run is short, and shares lines with others."""
    return nbytes < _SHORTEST_ALIGNED_BYTES and length_and_pitch % LINE_BYTES != 0


@symbolic.one_step
def _bypasses(nbytes: int, is_ragged: bool) -> bool:
    return nbytes >= _BYPASS_BYTES and not is_ragged


@symbolic.one_step
def _distance(run: int, runs: int, step: int, size: int, stride: int | None, is_late: bool) -> int:
    """How many elements ahead to fetch, for a band of `runs` of `run` bytes, `stride` apart."""
    is_long = run * runs > (_LONGEST_BAND_BYTES if runs > 1 else _LONGEST_RUN_BYTES)
    if stride is None or (is_long and not is_late):
        return max(_AHEAD_BYTES // runs, _NEAREST_BYTES) // size * (step // abs(step))
    return ceil_divide(_AHEAD_BYTES, run * runs) * runs * stride


def _next_axis(space: Space, strides: Strides) -> int | None:
    """The one on which a run is followed by another. A window's own steps stay within the run."""
    axes = [axis for axis in space.reduced if not 0 < abs(strides[axis]) <= LONGEST_STEP]
    return (axes or space.leading or [None])[-1]


def _foremost_loads(space: Space) -> list[Load]:
    """Those that meet new memory, rather than follow another load, as in a stencil."""
    found: list[Load] = []
    for load in sorted(space.loads.values(), key=lambda load: -load.access.offset):
        buffer, offset, strides = attrs.astuple(load.access, recurse=False)
        axis, near = _next_axis(space, strides), LINE_BYTES // load.dtype.itemsize // 2
        period = (0 if axis is None else strides[axis]) or math.inf
        leads = [
            each.access.offset - offset
            for each in found
            if (each.access.buffer, each.access.strides) == (buffer, strides)
        ]
        follows = any((lead + near) % abs(period) < 2 * near for lead in leads)
        if load.displacement is None and not follows:
            found.append(load)
    return [load for load in space.loads.values() if load in found]  # Whatever the offsets.
