"""The host's memory space."""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import OutOfMemoryError
from ...runtime.limits import usable_memory
from ..info import Array, TensorInfo
from ..spans import Span, address_of
from .memory_space import Block, MemorySpace
from .pool import Lease, Pool, Reaper

ALIGNMENT = 128
# Below this, the C library's allocator recycles memory as well as we could.
_SMALLEST_POOLED = 128 << 10
_HUGE_PAGE = 2 << 20


class HostSpace(MemorySpace):
    name = "host"

    def __init__(self, reaper: Reaper, memory_limit: int | None) -> None:
        self.largest_block = usable_memory()
        self.capacity = memory_limit or self.largest_block // 2
        self._pool = Pool(_map_pages, reaper, max_idle=memory_limit or self.largest_block // 4)

    def allocate(self, nbytes: int) -> Block:
        if nbytes < _SMALLEST_POOLED:
            return Block(self, _aligned(np.empty(nbytes + ALIGNMENT, np.uint8), nbytes, ALIGNMENT))
        self.check_fits(nbytes)
        return Block(self, leased_bytes(self._pool.lease(nbytes), nbytes))

    def array_maker(self, info: TensorInfo, is_aligned: bool = False) -> Callable[[], Array]:
        """What allocates such arrays. Small ones are NumPy's own, unless `is_aligned`."""
        shape, dtype, nbytes, lease = info.shape, info.dtype, info.nbytes, self._pool.lease
        if nbytes < _SMALLEST_POOLED and not is_aligned:
            return functools.partial(np.empty, shape, dtype)

        def allocate() -> Array:
            if nbytes > self.largest_block:
                self.check_fits(nbytes)
            return np.ndarray(shape, dtype, _buffer(lease(nbytes), nbytes))

        return allocate

    def check_fits(self, nbytes: int) -> None:
        if nbytes > self.largest_block:
            raise OutOfMemoryError(
                f"a tensor of {nbytes:,} bytes exceeds the host's {self.largest_block:,}"
            )


class Pages(NamedTuple):
    """A block of pooled host memory: the array that owns it, and its address."""

    owner: Array
    address: int

    @classmethod
    def of(cls, array: Array) -> "Pages":
        return cls(array, address_of(array))


class _LeasedBuffer:
    """Keeps a lease for as long as any array views its bytes."""

    __slots__ = ()
    lease: Lease[Pages]


@functools.lru_cache(1024)
def _buffer_type(nbytes: int) -> Any:
    """ctypes makes a buffer from an address in a tenth of the time that NumPy takes."""
    fields = {"_type_": ctypes.c_ubyte, "_length_": nbytes, "__slots__": ("lease",)}
    return type("LeasedBuffer", (ctypes.Array, _LeasedBuffer), fields)


def _buffer(lease: Lease[Pages], nbytes: int) -> Any:
    buffer = _buffer_type(nbytes).from_address(lease.memory.address)
    buffer.lease = lease
    return buffer


def leased_bytes(lease: Lease[Pages], nbytes: int) -> Array:
    """The first bytes of a lease, which lasts as long as any view of them."""
    return np.ndarray(nbytes, np.uint8, _buffer(lease, nbytes))


def lease_behind(array: Array) -> Lease[Pages] | None:
    owner: Any = array
    while isinstance(owner, (np.ndarray, Span)):
        owner = owner.owner if isinstance(owner, Span) else owner.base
    return owner.lease if isinstance(owner, _LeasedBuffer) else None


def _aligned(memory: Array, nbytes: int, alignment: int) -> Array:
    start = -address_of(memory) % alignment
    return memory[start : start + nbytes]


def _map_pages(nbytes: int) -> Pages:
    """Maps pages straight from the kernel, so that freeing them returns them to it."""
    slack = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, nbytes + slack, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise OutOfMemoryError(f"the host has no {nbytes:,} bytes to spare: {error}") from error
    if slack:
        with contextlib.suppress(AttributeError, OSError):  # not every kernel has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return Pages.of(_aligned(np.frombuffer(mapping, np.uint8), nbytes, slack or mmap.PAGESIZE))
