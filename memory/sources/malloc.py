"""Memory that is in this process already: arrays, buffers and DLPack producers."""

import functools
import os
from typing import Any

import numpy as np

from ...errors import MemoryExportError, MemoryImportError
from ..allocation.memory_space import BlockView, Borrowed
from ..info import Array, is_array
from ..kinds import MemorySource
from ..ordering.region import SOME_FILE, export_behind, identity_of_file, origin_of
from ..spans import address_of
from ..system import MemorySystem
from . import dlpack


def borrow_array(system: MemorySystem, array: Any, source: MemorySource | None) -> Borrowed | None:
    if not is_array(array):
        return None
    if hasattr(array, "mask"):
        raise MemoryImportError("a masked array would lose its mask: import its .data or .filled()")
    view = BlockView.of(array, system.host)
    memory = view.block.memory
    borrowed = Borrowed(view.block, memory.size, MemorySource.MALLOC, array.flags.writeable, view)
    borrowed = borrowed._replace(export=export_behind(array))
    filename, mode = getattr(array, "filename", None), getattr(array, "mode", None)
    if filename and mode != "c" and source is not MemorySource.MALLOC:  # a memmap shows its file
        reopen = functools.partial(reopen_memmap, filename, memory)
        return borrowed._replace(source=MemorySource.SHARED, reopen=reopen)
    return borrowed


def borrow(system: MemorySystem, obj: Any, source: MemorySource | None) -> Borrowed | None:
    try:
        array = dlpack.as_array(obj) if hasattr(obj, "__dlpack__") else _from_buffer(obj)
    except (BufferError, RuntimeError, ValueError) as error:
        raise MemoryImportError(f"can't import this {type(obj).__name__}: {error}") from error
    return borrow_array(system, array, source)


def _from_buffer(obj: Any) -> Array | None:
    try:
        buffer = memoryview(obj)
    except TypeError:
        return None
    return np.asarray(buffer)


def reopen_memmap(filename: str, memory: Array) -> tuple[int, int]:
    try:
        fd = os.open(filename, os.O_RDWR if memory.flags.writeable else os.O_RDONLY)
    except OSError as error:
        raise MemoryExportError(f"can't open the memmap's file again: {error}") from error
    origin = origin_of(memory)
    if origin and origin.identity == SOME_FILE:
        reason = "only Linux's /proc says which part of its file a memmap shows: import the file"
    elif origin is None or origin.identity != identity_of_file(fd):
        reason = f"{filename} is no longer the file that the memmap shows"
    else:
        return fd, address_of(memory) - origin.address
    os.close(fd)
    raise MemoryExportError(reason)
