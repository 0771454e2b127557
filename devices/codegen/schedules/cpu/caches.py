"""How a kernel treats the caches: it fetches ahead, aligns stores, and may bypass them."""

from .....workloads.ir.fused_step import Load, Store
from .....workloads.ir.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ..points import Layouts
from ..space import Space
from .costs import footprint
from .vectors import LINE_BYTES, LONGEST_STEP, VectorPoint

#: Work that moves more than this would only flush the caches, so its outputs bypass them.
_BYPASS_BYTES = 24 << 20
#: In a shorter run, the lines shared with other runs cost more than aligning and bypassing save.
_SHORTEST_ALIGNED_BYTES = 1024
_AHEAD_BYTES = 4096
#: Fetching all of a longer run, or band of runs, ahead would push it out of the first-level cache.
_LONGEST_RUN_BYTES, _LONGEST_BAND_BYTES = 8 << 10, 32 << 10


def exceeds_caches(space: Space) -> bool:
    return footprint(space) >= _BYPASS_BYTES


class Caches:
    """Its choices are arguments, so that all sizes share a build."""

    def __init__(
        self, layouts: Layouts, length: int, band: int = 1, lines: int = 1, is_late: bool = False
    ) -> None:
        """Runs are about `length` points of so many joined `lines`, and are read a `band` at once.

        A pass that `is_late` has its own band in the cache already, so it fetches the next.
        """
        self._kernel, space = layouts.kernel, layouts.space
        axis = (space.reduced or space.leading or [None])[-1]
        # Of a stencil's loads, the last meets new memory.
        loads = sorted(space.loads.values(), key=lambda load: load.access.offset)
        last = {(load.access.buffer, load.access.strides): load for load in loads}.values()
        self._distances: dict[Load | Store, Value] = {}
        is_ragged = False
        for target in [*[load for load in last if load.displacement is None], *space.fused.stores]:
            strides, size = target.access.strides, layouts.pointer(target).dtype.itemsize
            step, is_load = strides[space.along], isinstance(target, Load)
            if not 0 < abs(step) <= LONGEST_STEP or (axis is not None and not strides[axis]):
                continue  # What each run repeats is in the cache.
            run = length * abs(step) * size
            if not is_load and axis is not None and run * lines < _SHORTEST_ALIGNED_BYTES:
                is_ragged |= (run | strides[axis] * size) * lines % LINE_BYTES != 0
            is_long = run * band > (_LONGEST_BAND_BYTES if band > 1 else _LONGEST_RUN_BYTES)
            if axis is None or (is_long and is_load and not is_late):
                distance = _AHEAD_BYTES // (size * band) * (1 if step > 0 else -1)
            else:
                distance = ceil_divide(_AHEAD_BYTES, run * band) * band * strides[axis]
            self._distances[target] = self._kernel.size(distance)
        #: Whether whole, aligned vectors are stored past the caches.
        self.bypasses = self._kernel.size(exceeds_caches(space) and not is_ragged) != 0

    def fetch(self, point: VectorPoint, loads: bool = True, stores: bool = True) -> None:
        """Stores are fetched for only in partial steps, which never bypass the caches."""
        for target, distance in self._distances.items():
            if loads if isinstance(target, Load) else stores and point.count is not None:
                ahead, step = point.pointer(target) + distance, target.access.strides[point.axis]
                line = LINE_BYTES // ahead.dtype.itemsize
                for at in range(0, point.lanes * step, line if step > 0 else -line):
                    self._kernel.prefetch(ahead + at)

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
        is_worth_it = self.bypasses | (length * size >= _SHORTEST_ALIGNED_BYTES)
        return ir.select(is_worth_it, points & LINE_BYTES // even - 1, 0)

    def fence(self) -> None:
        """Ends a call, so that other threads see what has bypassed the caches."""
        with self._kernel.when(self.bypasses):
            self._kernel.fence()
