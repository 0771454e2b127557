"""Linux's dma-buf protocol, as in <linux/dma-buf.h>."""

import ctypes
import errno
import functools
import os
import struct
import sys
from typing import Protocol

from ...errors import DeviceError

_IOCTL_SYNC = 0x40086200  # _IOW('b', 0, struct dma_buf_sync)
_MAGIC = 0x444D4142  # DMA_BUF_MAGIC, in <linux/magic.h>
_READ, _WRITE, _START, _END = 1, 2, 0, 4


class _File(Protocol):
    def fileno(self) -> int: ...


def is_dma_buf(fd: int) -> bool:
    if sys.platform != "linux":
        return False
    statfs = (ctypes.c_long * 32)()  # more than the struct takes; the type comes first
    return _libc().fstatfs(fd, statfs) == 0 and statfs[0] == _MAGIC


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def size_of(fd: int) -> int:
    size = os.lseek(fd, 0, os.SEEK_END)
    os.lseek(fd, 0, os.SEEK_SET)
    return size


class Sync:
    """Brackets the CPU's access, so that the exporter can wait for its device and flush caches."""

    def __init__(self, file: _File) -> None:
        self._file = file

    def begin(self, write: bool) -> None:
        self._sync(_START, write)

    def end(self, write: bool) -> None:
        self._sync(_END, write)

    def _sync(self, edge: int, write: bool) -> None:
        import fcntl  # not every system has it

        flags = struct.pack("Q", edge | _READ | (_WRITE if write else 0))
        while True:
            try:
                fcntl.ioctl(self._file.fileno(), _IOCTL_SYNC, flags)
                return
            except OSError as error:
                if error.errno not in (errno.EINTR, errno.EAGAIN):
                    raise DeviceError(f"DMA_BUF_IOCTL_SYNC failed: {error}") from error
