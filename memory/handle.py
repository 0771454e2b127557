"""Tensor handles, as users see them."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NoReturn, Self, overload

from ..errors import ClosedError, ValidationError
from ..runtime.completion import Completion, carry_on
from .allocation.memory_space import HOUSEKEEPING
from .export import ExportedDescriptor, check_exportable, export, open_device_for
from .extent import Extent
from .handle_access import HandleAccess
from .info import Array, DType, Shape, Strides, Tensor
from .kinds import MemorySource
from .system import MemorySystem


class BaseHandle(Tensor):
    """What async and blocking handles share: everything but their public waiting methods."""

    __slots__ = ("_closing", "_extent", "_parent", "info")

    def __init__(self, extent: Extent, parent: Self | None = None) -> None:
        self.info = extent.info
        self._extent = extent
        self._parent = parent
        self._closing: HandleAccess[None] | None = None

    @property
    def source(self) -> MemorySource:
        return self._extent.storage.source

    @property
    def shape(self) -> Shape:
        return self.info.shape

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def strides(self) -> Strides:
        """The tensor's strides, in bytes."""
        return self._extent.strides

    @property
    def parent(self) -> Self | None:
        """The handle that this one is a slice of."""
        return self._parent

    def __repr__(self) -> str:
        return f"<ITensorHandle {self.info}, {self.source.name}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a handle of shape () has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self._open_extent().part(index), self)

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValidationError(
            "a handle isn't an array: pass it to a job, or use `async with handle.map() as array`"
        )

    @contextlib.asynccontextmanager
    async def _map(self, mode: str) -> AsyncGenerator[Array]:
        if mode not in ("r", "w", "rw"):
            raise ValidationError(f'mode must be "r", "w" or "rw", not {mode!r}')
        extent, write = self._open_extent(), "w" in mode
        if write and not extent.storage.writable:
            raise ValidationError(f'mode {mode!r} writes, but the memory is read-only: use "r"')
        opened, released = Completion[Any](), Completion[None]()

        async def lend() -> None:
            async with extent.on_host(write, HOUSEKEEPING) as array:
                opened.finish(array)
                del array
                await released

        system, regions = extent.storage.system, extent.regions()
        access = HandleAccess(
            system, regions if "r" in mode else (), regions if write else (), lend
        )
        access.outcome.forward_to(opened)
        try:
            await access.wait(opened)
            with _recorded_as_open(system, access):
                yield opened.unwrap()
        finally:
            was_lent = opened.done and opened.error is None
            opened.value = None
            access.withdraw()
            released.finish()
            if was_lent:
                await system.waiter.wait(access.outcome, carry_on)
                access.outcome.unwrap()

    async def _export(self, source: MemorySource) -> Any:
        await open_device_for(self._open_extent(), source)
        extent = self._open_extent()
        source = check_exportable(extent, source)
        # Fixing the storage's location moves all of it, not just this part.
        regions = extent.regions() if extent.storage.location else extent.storage_regions()
        access = HandleAccess(extent.storage.system, regions, (), lambda: export(extent, source))
        try:
            await access.wait()
        finally:
            access.withdraw()
        return access.outcome.unwrap()

    async def _close(self) -> None:
        storage = self._extent.storage
        if storage.system.closed_because is not None:
            return

        async def release() -> None:
            if self._parent is None:
                await storage.system.background.call(storage.release)

        regions = self._extent.regions()
        closing = self._closing or HandleAccess(
            storage.system, (), regions, release, overwrites=False
        )
        if self._closing is None:
            try:
                storage.system.check_can_wait_for(closing)
            except ValidationError:
                closing.withdraw()
                raise
            self._closing = closing
        await closing.wait()

    def _open_extent(self) -> Extent:
        if (system := self._extent.storage.system).closed_because is not None:
            system.check_open()
        handle: BaseHandle | None = self
        while handle is not None:
            if handle._closing is not None:
                raise ClosedError(f"{self!r} is closed")
            handle = handle._parent
        return self._extent


class ITensorHandle(BaseHandle):
    """A tensor's storage. It goes wherever an array goes, and slicing it gives a sub-tensor.

    Get one from `scheduler.memory`. `async with handle:` closes it at the end.
    """

    __slots__ = ()

    def map(self, mode: Literal["r", "w", "rw"] = "rw") -> AbstractAsyncContextManager[Array]:
        """The tensor as an array, for the length of the block.

        It waits for earlier jobs that conflict, and later ones wait for it. Whatever the mode, the
        array starts with the current values; "w" also takes those that a failed job left.
        """
        return self._map(mode)

    @overload
    async def export(self, source: Literal[MemorySource.MALLOC] = ...) -> Array: ...
    @overload
    async def export(
        self, source: Literal[MemorySource.SHARED, MemorySource.DMA_BUF]
    ) -> ExportedDescriptor: ...
    @overload
    async def export(self, source: MemorySource) -> Any: ...
    async def export(self, source: MemorySource = MemorySource.MALLOC) -> Any:
        """The handle's own memory: an array, a descriptor or a `pyopencl.Buffer`.

        It is current now, and whenever a job that writes it is done. It outlives the handle.
        """
        return await self._export(source)

    async def aclose(self) -> None:
        """Waits for the handle's jobs, then lets go of its memory. Its sub-tensors close too.

        If the wait is cancelled, the handle still closes, and lets go when its jobs have ended.
        """
        await self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def extent_of(handle: BaseHandle, system: MemorySystem) -> Extent:
    """The extent behind a handle. Raises if it is closed, or belongs to another scheduler."""
    extent = handle._open_extent()  # pyright: ignore[reportPrivateUsage]
    if extent.storage.system is not system:
        raise ValidationError(
            f"{handle!r} belongs to another scheduler: export it there, and import it here"
        )
    return extent


@contextlib.contextmanager
def _recorded_as_open(system: MemorySystem, access: HandleAccess[None]) -> Generator[None]:
    task = system.waiter.current_task()
    maps = system.open_maps.setdefault(task, [])
    maps.append(access)
    try:
        yield
    finally:
        maps.remove(access)
        if not maps:
            del system.open_maps[task]
