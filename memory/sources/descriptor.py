"""Memory behind a file descriptor: files, memfds, POSIX shared memory and dma-bufs."""

import ctypes
import mmap
import numbers
import os
import stat
import sys
import weakref
from typing import Any, cast

import numpy as np

from ...errors import ClosedError, MemoryImportError, OutOfMemoryError, UnsupportedError
from ..allocation.memory_space import Block, BlockView, Borrowed
from ..export import ExportedDescriptor
from ..info import Array
from ..kinds import MemorySource
from ..ordering.region import identity_of_file
from ..spans import Origin, Span, address_of
from ..system import MemorySystem
from . import dma_buf

_CLOSE_ON_EXEC = 1


class Descriptor:
    """Our own duplicate of a descriptor, which closes when nothing uses the import any more."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, os.close, fd)

    def fileno(self) -> int:
        return self.fd

    def reopen(self) -> tuple[int, int]:
        return os.dup(self.fd), 0


def borrow(system: MemorySystem, obj: Any, source: MemorySource | None) -> Borrowed | None:
    try:
        if (fd := _open(obj)) is None:
            return None
    except (OSError, ValueError, OverflowError, ClosedError) as error:
        cause = "the descriptor is closed, or the file can't be opened"
        raise MemoryImportError(f"can't import {obj!r}: {cause} ({error})") from error
    descriptor = Descriptor(fd)
    try:
        borrowed = _map(system, descriptor, source)
    except BaseException:
        descriptor.close()  # the traceback would keep it open
        raise
    if isinstance(obj, ExportedDescriptor):
        return borrowed._replace(view=BlockView(borrowed.block, obj.offset, obj.info, obj.strides))
    return borrowed


def allocate(system: MemorySystem, nbytes: int, name: str = "treadle") -> Borrowed:
    """Allocates zeros in a memfd, which another process can map."""
    try:
        descriptor = Descriptor(create_memfd(name))
        os.ftruncate(descriptor.fd, nbytes)
    except OSError as error:
        raise OutOfMemoryError(f"can't create {nbytes:,} shared bytes: {error}") from error
    return _map(system, descriptor, MemorySource.SHARED)


def create_memfd(name: str, flags: int = _CLOSE_ON_EXEC) -> int:
    """Calls the C library's `memfd_create`, since conda's builds of Python lack `os`'s."""
    libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if not hasattr(libc, "memfd_create"):
        raise UnsupportedError(
            "allocating SHARED memory needs Linux's memfd_create: import a SharedMemory or a file"
        )
    fd = cast(Any, libc).memfd_create(name.encode(), flags)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _open(obj: Any) -> int | None:
    if _is_integer(obj):
        return os.dup(int(obj))
    if isinstance(obj, str) or hasattr(obj, "__fspath__"):
        mode = os.O_RDWR if os.access(obj, os.W_OK) else os.O_RDONLY
        return os.open(obj, mode | getattr(os, "O_NONBLOCK", 0))  # or a named pipe would block
    if _is_shared_memory(obj):
        # A mapping of our own lets the owner close theirs whenever they like.
        return os.dup(obj._fd)
    if hasattr(obj, "fileno") and not hasattr(obj, "getbuffer"):
        return os.dup(obj.fileno())
    return None


def _is_integer(obj: object) -> bool:
    return not isinstance(obj, bool) and isinstance(obj, numbers.Integral)


def _is_shared_memory(obj: object) -> bool:
    module = sys.modules.get("multiprocessing.shared_memory")
    return module is not None and isinstance(obj, module.SharedMemory)


def _map(system: MemorySystem, descriptor: Descriptor, source: MemorySource | None) -> Borrowed:
    fd = descriptor.fd
    status = os.fstat(fd)
    if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, 0):
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "device")
        wanted = "is no dma-buf" if source is MemorySource.DMA_BUF else "has no memory to map"
        raise MemoryImportError(f"the descriptor is a {kind}, which {wanted}")
    if source is MemorySource.DMA_BUF and sys.platform != "linux":
        raise MemoryImportError("only Linux has dma-bufs")
    is_dma_buf = dma_buf.is_dma_buf(fd)
    if source is MemorySource.DMA_BUF and not is_dma_buf:
        raise MemoryImportError("the descriptor is no dma-buf: import it as SHARED")
    nbytes = dma_buf.size_of(fd) if is_dma_buf else status.st_size
    mapped = map_whole(fd, nbytes)
    span = Span(address := address_of(mapped), nbytes, mapped, mapped.flags.writeable)
    span.origin = Origin(identity_of_file(fd, address), address)
    span.descriptor = None if is_dma_buf else descriptor
    return Borrowed(
        Block(system.host, np.asarray(span)),
        nbytes,
        MemorySource.DMA_BUF if is_dma_buf else MemorySource.SHARED,
        mapped.flags.writeable,
        fence=dma_buf.Sync(descriptor) if is_dma_buf else None,
        reopen=descriptor.reopen,
    )


_KINDS = {stat.S_IFIFO: "pipe", stat.S_IFSOCK: "socket", stat.S_IFDIR: "directory"}


def map_whole(fd: int, nbytes: int) -> Array:
    if not nbytes:
        return np.empty(0, np.uint8)
    try:
        try:
            mapping = mmap.mmap(fd, nbytes, access=mmap.ACCESS_WRITE)
        except PermissionError:  # opened for reading, or sealed against writing
            mapping = mmap.mmap(fd, nbytes, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise MemoryImportError(f"the descriptor can't be mapped for reading: {error}") from error
    return np.frombuffer(mapping, np.uint8)
