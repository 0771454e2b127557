"""The kinds of memory that a tensor can live in."""

import enum

from ..errors import ValidationError


class MemorySource(enum.IntFlag):
    """A kind of memory. A device's import and export flags are unions of these."""

    UNDEFINED = 0
    #: Ordinary memory of this process.
    MALLOC = 1
    DMA_BUF = 2
    DMA_BUF_PROTECTED = 4
    GRALLOC = 8
    #: Memory behind a mappable descriptor: a memfd, POSIX shared memory or a file.
    SHARED = 16
    CL_BUFFER = 32


#: The sources that a device which shares the host's memory uses in place.
HOST_SOURCES = MemorySource.MALLOC | MemorySource.SHARED | MemorySource.DMA_BUF

#: The sources that are named but not supported, with the reason.
UNAVAILABLE = {
    MemorySource.DMA_BUF_PROTECTED: (
        "DMA_BUF_PROTECTED memory can't be mapped, and only Arm's Mali driver computes on it"
    ),
    MemorySource.GRALLOC: "GRALLOC memory needs Android's graphics allocator and its driver",
}


def as_source(source: object) -> MemorySource:
    """Validates that `source` is a single `MemorySource`: not a union, and not `UNDEFINED`."""
    for member in MemorySource:
        if source == member and source is not True:
            return member
    raise ValidationError(f"source must be one MemorySource, such as MALLOC, not {source!r}")
