"""Regions: the bytes that a tensor touches, in the address space and in any file behind it."""

import functools
import math
import mmap
import os
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ...errors import ValidationError
from ..info import Array, Shape, Strides, reach
from ..spans import Origin, Span, address_of, unbacked_array

#: The identity of this process's address space. A file's is its device and inode.
ADDRESSES = "addresses"
#: The one identity of all files, where there is no /proc to tell them apart. Its regions overlap.
SOME_FILE = "some file"

# The work limit of `np.shares_memory`: enough for usual slices. Beyond it, overlap is assumed.
_OVERLAP_EFFORT: Any = 2000  # NumPy's stubs allow only its two presets


class Private:
    """The identity of a storage's own bytes. Only a map gives anyone an array of them."""


class Region(NamedTuple):
    identity: Hashable
    start: int
    stop: int
    #: The arguments of `unbacked_array`, or `None` if every byte from `start` to `stop` is touched.
    layout: tuple[int, Shape, Strides, int] | None = None
    #: With a layout, all bytes lie in runs of `width` that start a multiple of `period` apart.
    width: int = 0
    period: int = 0

    def overlaps(self, other: "Region") -> bool:
        if self.start >= other.stop or other.start >= self.stop or self.identity != other.identity:
            return False
        if self.period and other.period:  # columns of one array, without asking NumPy
            period = math.gcd(self.period, other.period)
            if self.width <= (other.start - self.start) % period <= period - other.width:
                return False
        if self.layout == other.layout or self.covers(other) or other.covers(self):
            return True
        try:
            return np.shares_memory(
                self._unbacked_array(), other._unbacked_array(), _OVERLAP_EFFORT
            )
        except np.exceptions.TooHardError:
            return True

    def covers(self, other: "Region") -> bool:
        """True only if every byte of `other` is certainly in this region."""
        if self.layout is not None:
            return self == other
        return (
            self.start <= other.start
            and other.stop <= self.stop
            and self.identity == other.identity
        )

    def _unbacked_array(self) -> Array:
        return unbacked_array(*(self.layout or (self.start, (self.stop - self.start,), (1,), 1)))


def region_at(identity: Hashable, first: int, shape: Shape, strides: Strides, size: int) -> Region:
    """The region of a layout whose first element is at byte `first`, with elements of `size`."""
    if identity is SOME_FILE:
        return Region(identity, 0, 1)
    low, high, width, period = _runs(shape, strides, size)
    if not period:
        return Region(identity, first + low, first + high)
    return Region(identity, first + low, first + high, (first, shape, strides, size), width, period)


@functools.lru_cache(4096)
def _runs(shape: Shape, strides: Strides, size: int) -> tuple[int, int, int, int]:
    """A layout's lowest and highest offset, and its `Region`'s width and period."""
    width, period = size, 0
    for stride, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and stride == width and not period:
            width *= length
        elif length > 1:
            period = math.gcd(period, stride)
    return *reach(shape, strides, size), width, period


def regions_of(array: Array) -> list[Region]:
    if not array.nbytes:
        return []
    first = address_of(array)
    if array.flags.forc:
        regions = [Region(ADDRESSES, first, first + array.nbytes)]
    else:
        regions = [region_at(ADDRESSES, first, array.shape, array.strides, array.itemsize)]
    if array.base is not None and (origin := origin_of(array)):
        first -= origin.address
        regions.append(
            region_at(origin.identity, first, array.shape, array.strides, array.itemsize)
        )
    return regions


def any_overlap(these: list[Region], those: list[Region]) -> bool:
    return any(this.overlaps(that) for this in these for that in those)


def owner_of(array: Array) -> object:
    """The object at the end of an array's chain of bases, or the first span with an origin."""
    owner: Any = array
    while True:
        kind = owner.__class__
        if kind is Span:
            below = None if owner.origin else owner.owner
        else:
            below = owner.obj if kind is memoryview else getattr(owner, "base", None)
        if below is None:
            return owner
        owner = below


def export_behind(array: Array) -> memoryview | None:
    """A memoryview that keeps an array's buffer open, which `np.ndarray(buffer=...)` doesn't."""
    owner: Any = owner_of(array)
    if isinstance(owner, np.ndarray):
        return None
    try:
        return memoryview(owner)
    except TypeError:
        return None
    except ValueError as error:
        raise ValidationError(f"the memory under an array is gone: {error}") from None


def origin_of(array: Array) -> Origin | None:
    owner = owner_of(array)
    if isinstance(owner, Span):
        return owner.origin
    return _file_behind(owner) if isinstance(owner, mmap.mmap) else None


# Any thread may fill this; two that race find the same answer.
_files = weakref.WeakKeyDictionary[mmap.mmap, tuple[int, Origin | None]]()


def _file_behind(mapping: mmap.mmap) -> Origin | None:
    """Asks the kernel which file a mapping is of, as two mappings of one file must be ordered."""
    address = address_of(np.frombuffer(mapping, np.uint8))
    known = _files.get(mapping)
    if known is None or known[0] != address:  # `resize` moves a mapping
        known = _files[mapping] = (address, _find_mapping(address))
    return known[1]


# The devices that `fstat` and /proc give the same number. Any thread may add one.
_plain_devices: set[int] = set()


def identity_of_file(fd: int, address: int | None = None) -> Hashable:
    """A file's device and inode as /proc has them: on overlayfs and btrfs, `fstat` may differ.

    `address` is that of a mapping of the file, if there is one already.
    """
    status = os.fstat(fd)
    identity = status.st_dev, status.st_ino
    if status.st_dev in _plain_devices:
        return identity
    if address is None:
        with mmap.mmap(fd, 1, access=mmap.ACCESS_READ) as page:
            return identity_of_file(fd, address_of(np.frombuffer(page, np.uint8)))
    if (origin := _find_mapping(address)) is None:
        return identity
    if origin.identity == identity:
        _plain_devices.add(status.st_dev)
    return origin.identity


def _find_mapping(address: int) -> Origin | None:
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                extent, _, offset, device, inode = line.split(None, 5)[:5]
                start, stop = (int(bound, 16) for bound in extent.split(b"-"))
                if start <= address < stop and int(inode):
                    major, minor = (int(part, 16) for part in device.split(b":"))
                    return Origin((os.makedev(major, minor), int(inode)), start - int(offset, 16))
    except OSError:
        return Origin(SOME_FILE, address)
    return None
