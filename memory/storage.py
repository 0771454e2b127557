"""Storage: a tensor's bytes, and which memory spaces hold a valid copy of them."""

import contextlib
import threading
from collections.abc import AsyncGenerator, Sequence

import numpy as np

from ..errors import ClosedError
from ..runtime.completion import Completion, call_flat, finished, spawn
from .allocation.budget import Charge, Reservation
from .allocation.memory_space import (
    HOUSEKEEPING,
    Abandonable,
    Block,
    BlockView,
    Borrowed,
    DeviceSpace,
    JobContext,
    MemorySpace,
    Name,
)
from .info import TensorInfo
from .kinds import MemorySource
from .ordering.region import ADDRESSES, Private, origin_of
from .spans import Origin, Span, address_of
from .system import MemorySystem

_NOWHERE = frozenset[MemorySpace]()


class Storage:
    """A range of bytes, with a copy in each of some memory spaces, kept coherent.

    The bytes move between spaces as jobs need them. Once they are imported or exported, others can
    see them, and so they stay in one `location`.

    The access log orders conflicting uses, but uses of disjoint parts run concurrently. So each
    user claims the copy that it works on, and a writer's claim invalidates all other copies. The
    lock guards the copies and the claims; the budget's lock may be held around it, and is never
    taken under it.
    """

    def __init__(self, system: MemorySystem, nbytes: int, source: MemorySource) -> None:
        """Creates a storage of zeros, which takes no memory until it is first used."""
        self.system = system
        self.nbytes = nbytes
        self.source = source
        #: The fixed space of imported or exported memory, which its owner may change between jobs.
        self.location: MemorySpace | None = None
        self.borrowed: Borrowed | None = None
        #: Whether its owner must be told of each access, as a dma-buf's must.
        self.is_fenced = False
        #: Whether this holds a job's result, which outlives the scheduler.
        self.is_result = False
        self._identity = Private()
        self._names: Sequence[Name] | None = ((self._identity, 0),)
        self._lock = threading.Lock()
        self._copies: dict[MemorySpace, Block] = {}
        #: The spaces that hold a valid copy at this instant. Only a claim keeps a copy there.
        self.spaces = _NOWHERE
        self._charges: dict[MemorySpace, Charge] = {}
        self._claims: dict[MemorySpace, int] = {}
        self._writers = 0
        self._writers_gone: Completion[None] | None = None
        self._pending_download: Completion[None] | None = None
        self._is_released = False
        system.storages.add(self)

    @classmethod
    def borrow(cls, system: MemorySystem, borrowed: Borrowed) -> "Storage":
        storage = cls(system, borrowed.nbytes, borrowed.source)
        storage.borrowed, storage.is_fenced = borrowed, borrowed.fence is not None
        storage.location = borrowed.block.space
        storage._set_copies({storage.location: borrowed.block})
        storage._names = borrowed.names or None
        return storage

    @property
    def writable(self) -> bool:
        return self.borrowed is None or self.borrowed.writable

    @property
    def names(self) -> Sequence[Name]:
        if self._names is None:
            memory = self.block_in(self.system.host).memory
            names: list[Name] = [(ADDRESSES, address := address_of(memory))]
            if origin := origin_of(memory):
                names.append((origin.identity, address - origin.address))
            self._names = names
        return self._names

    def block_in(self, space: MemorySpace) -> Block:
        try:
            return self._copies[space]
        except KeyError:
            raise ClosedError("the handle is closed") from None

    def claim(self, space: MemorySpace, write: bool) -> Block | None:
        """Claims the copy in `space` until `unclaim`. `None` if none is available there now."""
        with self._lock:
            block = self._copies.get(space)
            if block is None or (write and self._pending_download is not None):
                return None
            self._claims[space] = self._claims.get(space, 0) + 1
            if write:
                self._writers += 1
                self._keep_only(space)
            charge = self._charges.get(space)
        if charge is not None:
            self.system.budget.touch(charge)
        return block

    def unclaim(self, space: MemorySpace, write: bool) -> None:
        with self._lock:
            self._claims[space] -= 1
            self._writers -= write
            waiting = None
            if not self._writers:
                waiting, self._writers_gone = self._writers_gone, None
        if waiting is not None:
            call_flat([waiting.finish])

    def install(self, block: Block, reservation: Reservation, written: bool) -> None:
        """Adopts a complete copy that a job made on a device, unless it could go stale."""
        space = block.space
        charge = self.system.budget.charge(self, space, self.nbytes, reservation)
        with self._lock:
            if self.location is None and (written or space not in self._copies):
                self._set_copies(self._copies | {space: block})
                self._charges[space] = charge
                if written:
                    self._keep_only(space)

    def fill(self, block: Block, copy_of: Block | None = None) -> None:
        """Adopts an unshared host block: the initial contents, or a download of `copy_of`."""
        span = Span(address := address_of(block.memory), self.nbytes, block.memory)
        span.origin = Origin(self._identity, address)  # so that mapped arrays are ordered too
        with self._lock:
            # A spill isn't in the access log, and a cancelled job's download outlasts its access.
            # So a close, or a job's new copy, may have overtaken this one.
            is_current = self._copies.get(copy_of.space) is copy_of if copy_of else not self._copies
            if is_current and not self._is_released:
                self._set_copies(self._copies | {block.space: Block(block.space, np.asarray(span))})

    def at_rest(self) -> Completion[None]:
        """A completion that is done once no download to the host is pending."""
        return self._pending_download or finished(None)

    def bring_to_host(self) -> Completion[None]:
        """Downloads a copy to the host, if there is none. Concurrent callers share one download."""
        with self._lock:
            if self._pending_download is not None:
                return self._pending_download
            if self.system.host in self._copies:
                return finished(None)
            pending_download = self._pending_download = Completion[None]()
            writers_gone = self._writers_gone = Completion[None]() if self._writers else None
        spawn(self._download(writers_gone)).forward_to(pending_download)
        return pending_download

    async def claim_on_host(self, write: bool) -> Block:
        while (block := self.claim(self.system.host, write)) is None:
            await self.bring_to_host()
        return block

    async def settle_on_host(self) -> Block:
        """Fixes the location on the host, for an export. No job may be writing the storage."""
        block = await self.claim_on_host(write=False)
        self._settle(block, [(ADDRESSES, address_of(block.memory))])
        self.unclaim(block.space, write=False)
        return block

    async def settle_on_device(self, space: DeviceSpace) -> None:
        """Fixes the location on a device, for an export. No job may be writing the storage."""
        while not (source := self._copies.get(space) or self._copies.get(self.system.host)):
            await self.bring_to_host()
        target = await self.system.background.call(space.allocate_to_give, self.nbytes)
        await space.copy(self._bytes(source), self._bytes(target.block), HOUSEKEEPING)
        await self.at_rest()
        self._settle(target.block, target.names)

    def is_idle(self, space: MemorySpace) -> bool:
        with self._lock:
            return self._is_idle(space)

    def spill(self, space: MemorySpace) -> Completion[None]:
        return spawn(self._spill(space))

    @contextlib.asynccontextmanager
    async def fenced(self, write: bool, job_context: JobContext) -> AsyncGenerator[None]:
        """Brackets an access with the memory's fence, if it has one, as a dma-buf does."""
        fence = self.borrowed and self.borrowed.fence
        if fence is None:
            yield
            return
        crossing, begun = Abandonable[None](), self.system.fences.call(fence.begin, write)

        def arrive() -> None:
            if not crossing.completion.finish(error=begun.error) and begun.error is None:
                self.system.fences.call(fence.end, write)  # the job was cancelled meanwhile

        begun.on_done(arrive)
        job_context.watch(crossing)
        await crossing.completion
        try:
            yield
        finally:
            await self.system.fences.call(fence.end, write)

    def release(self) -> None:
        """Frees all copies but a result's.

        Unmapping may be slow: never call it on an event loop.
        """
        with self._lock:
            self._is_released = True
            self._names = self._names or ()
            self.borrowed = None
            self._keep_only(self.system.host if self.is_result else None)

    def _settle(self, block: Block, names: Sequence[Name]) -> None:
        with self._lock:
            if self.location is None:
                self.location = block.space
                self._names = (*self.names, *names)
                self._set_copies({block.space: block})
                self._charges = {}

    def _set_copies(self, copies: dict[MemorySpace, Block]) -> None:
        self._copies, self.spaces = copies, frozenset(copies)

    def _is_idle(self, space: MemorySpace) -> bool:
        return space in self._charges and not self._claims.get(space)

    def _keep_only(self, space: MemorySpace | None) -> None:
        if len(self._copies) > 1 or space not in self._copies:
            self._set_copies({s: block for s, block in self._copies.items() if s is space})
            self._charges = {s: charge for s, charge in self._charges.items() if s is space}

    def _bytes(self, block: Block) -> BlockView:
        return BlockView.dense(block, TensorInfo(self.nbytes, np.uint8))

    async def _download(self, writers_gone: Completion[None] | None) -> None:
        try:
            if writers_gone is not None:
                await writers_gone
            if self._is_released:
                raise ClosedError("the handle is closed")
            source = next(iter(self._copies.values()), None)
            target = await self.system.background.call(self._allocate_on_host, source is None)
            if source is not None:
                assert isinstance(source.space, DeviceSpace)
                await source.space.copy(self._bytes(source), self._bytes(target), HOUSEKEEPING)
            self.fill(target, source)
        finally:
            self._pending_download = None

    def _allocate_on_host(self, zeroed: bool) -> Block:
        block = self.system.allocate_for_transfers(self.nbytes)
        if zeroed:
            block.memory.fill(0)
        return block

    async def _spill(self, space: MemorySpace) -> None:
        with contextlib.suppress(ClosedError):
            await self.bring_to_host()
        with self._lock:
            if self.system.host in self._copies and self._is_idle(space):
                self._set_copies({s: block for s, block in self._copies.items() if s is not space})
                del self._charges[space]
