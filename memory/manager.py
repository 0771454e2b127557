"""The working-memory manager, where users get their handles."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, SupportsIndex, TypeVar

import numpy as np
import numpy.typing as npt

from ..errors import MemoryImportError, UnsupportedError, ValidationError
from ..runtime.completion import spawn
from ..runtime.metrics import now
from . import sources
from .allocation.memory_space import HOUSEKEEPING, BlockView, Borrowed
from .extent import Extent
from .handle import BaseHandle
from .handle_access import HandleAccess
from .info import Array, ShapeLike, TensorInfo
from .kinds import UNAVAILABLE, MemorySource, as_source
from .layout import check_plain, lay_out, misfit
from .sources import descriptor
from .storage import Storage
from .system import MemorySystem

Handle = TypeVar("Handle", bound=BaseHandle)


class Importer(Protocol):
    """The part of a device's interface that importing needs."""

    @property
    def name(self) -> str: ...

    def uses_in_place(self, view: BlockView) -> bool: ...


class WorkingMemoryManager(Generic[Handle]):
    """Allocates and imports the handles of one scheduler: `scheduler.memory`."""

    def __init__(
        self,
        system: MemorySystem,
        select: Callable[[Any], Sequence[Importer]],
        handle: type[Handle],
    ) -> None:
        self._handle = handle
        self._system = system
        self._select = select

    def allocate(
        self, shape: ShapeLike, dtype: npt.DTypeLike, source: MemorySource = MemorySource.MALLOC
    ) -> Handle:
        """A zeroed tensor. It stays on the device that last used it until mapped or exported.

        `SHARED` memory can be exported to other processes, and always stays on the host.
        """
        system = self._system
        system.check_open()
        info, source = TensorInfo(shape, dtype), as_source(source)
        check_plain(info.dtype, ValidationError)
        system.host.check_fits(info.nbytes)
        if source is MemorySource.SHARED:
            borrowed = descriptor.allocate(system, info.nbytes)
            return self._handle(self._extent(borrowed, BlockView.dense(borrowed.block, info)))
        if source is MemorySource.CL_BUFFER and not system.device_spaces:
            system.open_all_devices()
        if source is MemorySource.MALLOC or (
            source is MemorySource.CL_BUFFER and system.device_spaces
        ):
            return self._handle(Extent.zeros(system, info, source))
        raise UnsupportedError(f"can't allocate {source.name}: {_NOT_ALLOCATABLE[source]}")

    def import_(
        self,
        obj: Any,
        source: MemorySource | None = None,
        *,
        shape: ShapeLike | None = None,
        dtype: npt.DTypeLike | None = None,
        offset: SupportsIndex | None = None,
        strides: Iterable[SupportsIndex] | None = None,
        device: str | Sequence[str] | None = None,
        copy: bool | None = None,
    ) -> Handle:
        """A handle on someone else's memory.

        `obj` is an array, any buffer, a DLPack producer, a descriptor (which is duplicated), an
        open file, a path, a `SharedMemory`, or a pyopencl `Buffer` or `Array`. `shape`, `dtype`,
        `offset` and `strides` (both in bytes) describe a tensor in its raw bytes.

        With `copy=None`, devices use the memory in place where they can, and stage it where not.
        `copy=False` is a `MemoryImportError` unless `device` (by default, some device) can use it
        in place. `copy=True` takes a snapshot, which is then like an allocated handle.
        """
        self._system.check_open()
        if copy is not None and type(copy) is not bool:
            raise ValidationError(f"copy must be None, False or True, not {copy!r}")
        devices = self._select(device)
        borrowed = sources.borrow(self._system, obj, None if source is None else as_source(source))
        try:
            view = lay_out(borrowed, shape, dtype, offset, strides)
            if copy is False:
                _check_in_place(view, devices)
        except Exception as error:
            # The traceback would keep the owner's memory mapped, and descriptors open.
            borrowed = view = None
            raise error.with_traceback(None) from error.__cause__
        extent = self._extent(borrowed, view)
        return self._handle(self._snapshot(extent) if copy else extent)

    def can_import(self, obj: Any, source: MemorySource | None = None, **options: Any) -> bool:
        """Whether `import_` would succeed with these options and `copy=False`."""
        try:
            options["copy"] = False
            self.import_(obj, source, **options)
        except MemoryImportError:
            return False
        return True

    def _extent(self, borrowed: Borrowed, view: BlockView) -> Extent:
        return Extent(Storage.borrow(self._system, borrowed), view.offset, view.info, view.strides)

    def _snapshot(self, original: Extent) -> Extent:
        system = self._system
        info = TensorInfo(original.info.shape, original.info.dtype.newbyteorder("="))
        snapshot = Extent.zeros(system, info)

        def fill(array: Array) -> None:
            start = now()
            block = system.allocate_for_transfers(info.nbytes)
            np.copyto(snapshot.view(block).array(), array)
            snapshot.storage.fill(block)
            system.metrics.count_copy(info.nbytes)
            system.metrics.report_since(start, "snapshot", "cpu", "copy", {"tensor": str(info)})

        async def take() -> None:
            async with original.on_host(False, HOUSEKEEPING) as array:
                await system.background.call(fill, array)

        regions = original.regions()
        if system.log.is_being_written(regions):
            HandleAccess(system, regions, snapshot.regions(), take)
        else:  # the owner may change the memory as soon as we return
            spawn(take()).block()
        return snapshot


_NOT_ALLOCATABLE = UNAVAILABLE | {
    MemorySource.DMA_BUF: "only a driver makes dma-bufs, so get one there and import it",
    MemorySource.CL_BUFFER: "the scheduler has no OpenCL device",
}


def _check_in_place(view: BlockView, devices: Sequence[Importer]) -> None:
    reason = misfit(view)
    if reason is None and not any(device.uses_in_place(view) for device in devices):
        names = " or ".join(device.name for device in devices)
        reason = f"it is in {view.block.space.name} memory, which is separate from that of {names}"
    if reason is not None:
        raise MemoryImportError(f"the memory can't be used without a copy: {reason}")
