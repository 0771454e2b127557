"""Finds the file behind an array, so that another process can map the same bytes."""

from typing import Any, NamedTuple

import numpy as np

from ...errors import MemoryExportError
from ..info import Array
from ..spans import Span, address_of
from .descriptor import Descriptor
from .malloc import reopen_memmap


class SharedFile(NamedTuple):
    descriptor: Descriptor
    #: Of the array's first element, in bytes.
    offset: int


def file_behind(array: Array) -> SharedFile | None:
    """`None` unless the array lies in `SHARED` memory, or in a memmap whose file is still there."""
    owner: Any = array
    while owner is not None:
        if isinstance(owner, Span):
            if owner.descriptor is not None and owner.origin is not None:
                return SharedFile(owner.descriptor, address_of(array) - owner.origin.address)
            owner = owner.owner
        elif isinstance(owner, np.memmap) and owner.filename and owner.mode != "c":
            try:
                fd, offset = reopen_memmap(owner.filename, array)
            except MemoryExportError:
                return None
            return SharedFile(Descriptor(fd), offset)
        else:
            owner = owner.base if isinstance(owner, np.ndarray) else None
    return None
