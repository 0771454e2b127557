"""Importing memory. Each kind of source is a module with a `borrow`; they are tried in order."""

from ...errors import MemoryImportError
from ..allocation.memory_space import Borrowed
from ..kinds import UNAVAILABLE, MemorySource
from ..system import MemorySystem
from . import descriptor, device_buffer, malloc

_KINDS = (malloc.borrow_array, descriptor.borrow, device_buffer.borrow, malloc.borrow)


def borrow(system: MemorySystem, obj: object, source: MemorySource | None) -> Borrowed:
    if source is not None and source in UNAVAILABLE:
        raise MemoryImportError(f"can't import: {UNAVAILABLE[source]}")
    for kind in _KINDS:
        if (borrowed := kind(system, obj, source)) is not None:
            if source is not None and source is not borrowed.source:
                raise MemoryImportError(
                    f"source is {source.name}, but a {type(obj).__name__} like this one is"
                    f" {borrowed.source.name} memory"
                )
            return borrowed
    raise MemoryImportError(
        f"can't import a {type(obj).__name__}: expected an array, a buffer, a DLPack producer,"
        " a file descriptor, a path or an OpenCL buffer"
    )
