"""Exporting a handle's memory to another library or process, without a copy."""

import os
import weakref
from typing import Any, Self

from ..errors import ClosedError, MemoryExportError
from .allocation.memory_space import DeviceSpace, is_dense
from .extent import Extent
from .info import Strides, TensorInfo
from .kinds import UNAVAILABLE, MemorySource, as_source


class ExportedDescriptor:
    """An exported file descriptor, for you to close, and the tensor's layout in it in bytes."""

    def __init__(self, fd: int, offset: int, info: TensorInfo, strides: Strides) -> None:
        self.fd = fd
        self.offset = offset
        self.info = info
        self.strides = strides
        self._close = weakref.finalize(self, os.close, fd)

    def fileno(self) -> int:
        if not self._close.alive:
            raise ClosedError("the exported descriptor is closed")
        return self.fd

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<ExportedDescriptor {self.fd}: {self.info} at {self.offset}>"


async def open_device_for(extent: Extent, source: MemorySource) -> None:
    """Opens the devices that open on demand, if exporting as `source` needs one."""
    if as_source(source) is MemorySource.CL_BUFFER and _device_space(extent) is None:
        system = extent.storage.system
        await system.waiter.wait(system.background.call(system.open_all_devices))


def check_exportable(extent: Extent, source: MemorySource) -> MemorySource:
    source = as_source(source)
    if reason := UNAVAILABLE.get(source) or _refusal(extent, source):
        raise MemoryExportError(f"can't export as {source.name}: {reason}")
    return source


async def export(extent: Extent, source: MemorySource) -> Any:
    """Exports an extent. The caller must hold an access that excludes writers of the storage."""
    check_exportable(extent, source)  # another export may have come first
    storage = extent.storage
    if source is MemorySource.MALLOC:
        return extent.view(await storage.settle_on_host()).array(storage.writable)
    if source is MemorySource.CL_BUFFER:
        space = _device_space(extent)
        assert space is not None
        if storage.location is None:
            await (
                storage.settle_on_host() if space.shares_host else storage.settle_on_device(space)
            )
        check_exportable(extent, source)
        assert storage.location is not None
        return space.expose(extent.view(storage.block_in(storage.location)))
    assert storage.borrowed is not None and storage.borrowed.reopen is not None
    fd, offset = await storage.system.background.call(storage.borrowed.reopen)
    return ExportedDescriptor(fd, offset + extent.offset, extent.info, extent.strides)


def _refusal(extent: Extent, source: MemorySource) -> str | None:
    storage = extent.storage
    if storage.source is MemorySource.DMA_BUF and source is not MemorySource.DMA_BUF:
        return "every access to a dma-buf must be bracketed: map it, or export it as DMA_BUF"
    if source is MemorySource.MALLOC:
        on_device = isinstance(storage.location, DeviceSpace)
        return "the memory is an OpenCL buffer: map it to see it on the host" if on_device else None
    if source is MemorySource.CL_BUFFER:
        if _device_space(extent) is None:
            return "no OpenCL device of this scheduler can use the memory where it is"
        dense = is_dense(extent.info, extent.strides) and extent.info.size
        return None if dense else "a buffer can't describe a strided or empty tensor"
    if source is not storage.source:
        hint = ": allocate it with source=SHARED" if source is MemorySource.SHARED else ""
        return f"the handle's memory is {storage.source.name}{hint}"
    return None


def _device_space(extent: Extent) -> DeviceSpace | None:
    storage = extent.storage
    spaces = storage.system.device_spaces
    if storage.location is storage.system.host:
        spaces = [space for space in spaces if space.shares_host]
    holding = storage.spaces
    return min(spaces, key=lambda space: space not in holding, default=None)
