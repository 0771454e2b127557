"""A port: one of a job's inputs or outputs, as planning sees it."""

from typing import NamedTuple

from ...memory.allocation.memory_space import MemorySpace
from ...memory.info import Strides


class Port(NamedTuple):
    """All that planning knows about one of a job's inputs or outputs, besides its type."""

    #: Where its bytes are: nowhere, for a fresh result or a handle that was never used.
    spaces: frozenset[MemorySpace]
    #: In bytes; `None` is C order.
    strides: Strides | None = None
    #: Why no device can compute on it as it lies.
    misfit: str | None = None
    #: Whether it may be brought to the host.
    is_movable: bool = False
    #: Whether a device's copy of it may stay there after the job.
    is_keepable: bool = False
    is_fresh: bool = False
    #: For an output, the inputs that share bytes with it, and whether each is the very same view.
    overlaps: tuple[tuple[int, bool], ...] = ()
    #: Whether it is large and in ordinary memory, so that threads must stage it for a device.
    needs_staging: bool = False
    #: Whether it is a tensor in a storage, and not an array.
    is_stored: bool = False
    #: Whether a page fault on a file, or a fence, could hold up whoever touches it.
    may_stall: bool = False

    def needs_fetch(self, location: MemorySpace | None) -> bool:
        """Whether its bytes must first be brought to the space where a plan uses it."""
        return location is not None and location not in self.spaces and not self.is_fresh
