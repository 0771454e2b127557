"""The state that all the memory of one scheduler shares."""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import NoReturn, Protocol

from ..errors import ClosedError, ValidationError
from ..runtime.completion import Completion, Waiter
from ..runtime.metrics import Metrics
from ..runtime.workers import Workers
from .allocation.budget import Budget
from .allocation.host_space import HostSpace
from .allocation.memory_space import Block, BlockView, DeviceSpace
from .allocation.pool import Reaper
from .info import Array, TensorInfo
from .ordering.access_log import Access, AccessLog

# Smaller transfers are bound by latency, which pinning doesn't help.
_SMALLEST_PINNED = 256 << 10

# Any thread may change or list this, each in one atomic call, which a `WeakSet` doesn't offer.
_references: set[weakref.ref["MemorySystem"]] = set()


def _systems() -> list["MemorySystem"]:
    return [system for each in list(_references) if (system := each()) is not None]


def logs_with_writers() -> list[AccessLog]:
    """The access logs, of all schedulers in the process, that have pending writes."""
    return [each.log for each in _systems() if each.log.has_writers and not each.is_forked]


def _disown_after_fork() -> None:
    for system in _systems():
        system.is_forked = True
        system.closed_because = (
            "the scheduler belongs to the process that forked this one, and neither its threads nor"
            ' OpenCL survive a fork: use the "spawn" start method, and open a scheduler there'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)


class OpenStorage(Protocol):
    """What closing a scheduler needs of a `Storage`: to download results, and to free memory."""

    is_result: bool

    def bring_to_host(self) -> Completion[None]: ...
    def release(self) -> None: ...


class MemorySystem:
    """One scheduler's memory spaces, budget, access log, metrics and background threads.

    Each part guards itself. Only the thread that opens the devices adds to `device_spaces`.
    """

    def __init__(self, waiter: Waiter, memory_limit: int | None) -> None:
        self.waiter = waiter
        self.metrics = Metrics()
        self.log = AccessLog()
        self.budget = Budget(memory_limit)
        self.reaper = Reaper()
        self.host = HostSpace(self.reaper, memory_limit)
        self.device_spaces: list[DeviceSpace] = []
        #: Opens the devices that wait for demand, which may add spaces. It may block.
        self.open_all_devices: Callable[[], object] = lambda: None
        #: Runs Treadle's own slow work, which must not queue behind users' functions.
        self.background = Workers("background", 4)
        #: Runs waits on other people's devices, which must not hold up `background`.
        self.fences = Workers("fence", 8)
        self.storages = weakref.WeakSet[OpenStorage]()
        #: The maps that each task has open. Only that task changes its entry.
        self.open_maps: dict[Hashable, list[Access]] = {}
        self.closed_because: str | None = None
        self.is_forked = False
        _references.add(weakref.ref(self, _references.discard))

    def check_open(self) -> None:
        if self.closed_because is not None:
            raise ClosedError(self.closed_because)

    def allocate_for_transfers(self, nbytes: int) -> Block:
        """Allocates host memory, which is pinned if a device would gain from that."""
        if nbytes >= _SMALLEST_PINNED:
            for space in self.device_spaces:
                if (pinned := space.allocate_pinned(nbytes)) is not None:
                    return Block(self.host, pinned)
        return self.host.allocate(nbytes)

    def array_for_transfers(self, info: TensorInfo) -> Array:
        return BlockView.dense(self.allocate_for_transfers(info.nbytes), info).array()

    def would_pin(self, nbytes: int) -> bool:
        """Whether `allocate_for_transfers` might be slow just now."""
        is_large = nbytes >= _SMALLEST_PINNED
        return is_large and any(space.would_pin(nbytes) for space in self.device_spaces)

    def held_up_by_own_maps(self) -> set[Access]:
        """The accesses that wait for the calling task's open maps: awaiting one would deadlock."""
        maps = self.open_maps.get(self.waiter.current_task())
        return self.log.held_up_by(maps) if maps else set()

    def check_can_wait_for(self, access: Access) -> None:
        if self.open_maps and access in self.held_up_by_own_maps():
            raise_own_map_conflict()

    def close(self) -> None:
        """Frees all memory and stops the threads, blocking. Every job must have ended."""
        for storage in list(self.storages):
            storage.release()
        self.fences.close()
        self.background.close()
        self.reaper.close()


def raise_own_map_conflict() -> NoReturn:
    raise ValidationError(
        "this call would wait for ever: it needs memory that this same task has mapped."
        " Leave the `async with handle.map(...)` block first"
    )
