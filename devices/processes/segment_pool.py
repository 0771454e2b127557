"""Segments: the pooled shared memory in which arrays travel to and from worker processes.

Each is a memfd, which has no name, so the kernel frees it with the last process that has it.
"""

import os
import resource
import weakref

import numpy as np

from ...memory.allocation.pool import Pool
from ...memory.info import Array
from ...memory.ordering.region import owner_of
from ...memory.sources import descriptor
from ...memory.spans import Span
from ...memory.system import MemorySystem

#: The name under which /proc lists them.
SEGMENT_NAME = "pooled-by-treadle"

# The descriptors of all schedulers' segments, and of those that may be used again. Any thread may
# add or discard one, each in one atomic call.
_open = weakref.WeakSet[descriptor.Descriptor]()
_reusable: set[weakref.ref[descriptor.Descriptor]] = set()

# A forked process goes on seeing the results that it inherits.
os.register_at_fork(before=_reusable.clear)


def retire(file: descriptor.Descriptor) -> None:
    """Keeps a segment from being used again, as another process may still look at it."""
    _reusable.discard(weakref.ref(file))


class SegmentPool(Pool[Span]):
    """A segment takes two descriptors, and together they take at most a quarter of the limit."""

    def __init__(self, system: MemorySystem) -> None:
        super().__init__(self._create_segment, system.reaper, system.host.capacity // 2)
        self._system = system
        self._most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 512)

    @property
    def are_scarce(self) -> bool:
        """Whether results should leave theirs, as the caller may keep them for long."""
        return len(_open) > self._most // 2

    def has_room_for(self, nbytes: int) -> bool:
        if self.has_idle(nbytes):
            return True
        if len(_open) >= self._most:
            self.trim(0)
        return len(_open) < self._most

    def allocate(self, nbytes: int) -> Array:
        """Bytes for the caller to overwrite. They return to the pool with their last view."""
        lease = self.lease(nbytes)
        whole = lease.memory
        assert whole.origin is not None
        span = Span(whole.origin.address, nbytes, lease)
        span.origin, span.descriptor = whole.origin, whole.descriptor
        return np.asarray(span)

    def take_back(self, size: int, memory: Span) -> None:
        if weakref.ref(memory.descriptor) in _reusable:
            super().take_back(size, memory)

    def _create_segment(self, nbytes: int) -> Span:
        self._system.host.check_fits(nbytes)
        borrowed = descriptor.allocate(self._system, nbytes, SEGMENT_NAME)
        span = owner_of(borrowed.block.memory)
        assert isinstance(span, Span)
        _open.add(span.descriptor)
        _reusable.add(weakref.ref(span.descriptor, _reusable.discard))
        return span


def dense_like(array: Array, memory: Array) -> Array:
    """Room for an array at the start of some bytes, in Fortran's order if it is in that."""
    return np.ndarray(array.shape, array.dtype, memory, order="F" if array.flags.fnc else "C")
