"""Makes real dma-bufs: dumb buffers of a DRM card, as in <drm/drm_mode.h>."""

import contextlib
import fcntl
import functools
import mmap
import os
import struct
from pathlib import Path

_CREATE_DUMB, _HANDLE_TO_FD = 0xC02064B2, 0xC00C642D
_DUMB = struct.Struct("6IQ")  # height, width, bits a pixel, flags, handle, pitch, size
_PRIME = struct.Struct("IIi")  # handle, flags, descriptor
_ROW_BYTES = 4096


@functools.cache
def find_card() -> Path | None:
    """The first card that makes dma-bufs for this user."""
    for card in sorted(Path("/dev/dri").glob("card*")):
        with contextlib.suppress(OSError):
            fd = create(card, 1)
            with open(fd, "r+b", buffering=0):
                mmap.mmap(fd, _ROW_BYTES).close()  # not every driver lets the CPU see them
            return card
    return None


def create(card: Path, nbytes: int) -> int:
    """The descriptor of a dma-buf of at least this size."""
    with open(card, "r+b", buffering=0) as device:
        request = _DUMB.pack(-(-nbytes // _ROW_BYTES), _ROW_BYTES // 4, 32, 0, 0, 0, 0)
        handle = _DUMB.unpack(fcntl.ioctl(device, _CREATE_DUMB, request))[4]
        request = _PRIME.pack(handle, os.O_CLOEXEC | os.O_RDWR, -1)
        return _PRIME.unpack(fcntl.ioctl(device, _HANDLE_TO_FD, request))[2]
