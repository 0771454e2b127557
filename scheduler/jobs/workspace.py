"""The memory in a plan's slots, for one job: its tensors, its working memory and its results."""

import threading
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from ...devices.commands import Slots
from ...memory.allocation.budget import Reservation
from ...memory.allocation.memory_space import MemorySpace
from ...memory.extent import Extent
from ...memory.storage import Storage
from ...runtime.metrics import now
from ..planning.plan import Plan
from ..tensors import Held
from .state import JobState

#: A storage, the space whose copy a job uses, and whether it writes that.
Claim: TypeAlias = tuple[Storage, MemorySpace, bool]


class Moved(Exception):
    """A tensor left the space in which the plan expected it. Nothing has run."""


class Workspace(Slots):
    """Memory is allocated at its first use, on whichever thread, under a lock for each slot.

    So a job that is still queued holds none, and recycles the memory of those before it.
    """

    __slots__ = ("_bound", "_job", "_locks", "started_at")

    def __init__(
        self, job: JobState, plan: Plan, operands: list[Any], scalars: Sequence[Any]
    ) -> None:
        self.host = plan.system.host
        self._bound = bound = plan.bound
        self.memory = operands + bound.empty_slots
        for slot in bound.empty_results:  # no task asks for them
            self.memory[slot] = bound.allocators[slot]()
        self.scalars = scalars
        #: When a device first worked on it.
        self.started_at: float | None = None
        self._job = job
        #: `None` once every slot has its memory.
        self._locks: dict[int, threading.Lock] | None = {}

    def claim(self, claims: list[Claim]) -> None:
        """Keeps each tensor of a storage where the plan expects it. The caller must unclaim."""
        memory = self.memory
        for slot, space, write in self._bound.claims:
            extent = memory[slot]
            if (block := extent.storage.claim(space, write)) is None:
                raise Moved
            claims.append((extent.storage, space, write))
            memory[slot] = extent.array(block) if space is self.host else extent.view(block)

    def allocate_now(self) -> bool:
        """Allocates all that the plan needs, before any other thread can, unless that is slow."""
        bound = self._bound
        if bound.pinned_sizes and any(map(self._job.core.system.would_pin, bound.pinned_sizes)):
            return False
        for slot, allocate in bound.allocators.items():
            self.memory[slot] = allocate()
        self._locks = None
        return True

    def require(self, slots: Collection[int]) -> None:
        if self.started_at is None:
            self.started_at = now()
        if not self._bound.outs.isdisjoint(slots):
            self._job.has_written = True
        if (locks := self._locks) is None:
            return
        memory = self.memory
        for slot in slots:
            if memory[slot] is None:
                with locks.setdefault(slot, threading.Lock()):
                    if memory[slot] is None:
                        memory[slot] = self._bound.allocators[slot]()

    def keep(
        self, plan: Plan, operands: list[Any], results: list[Any], reservation: Reservation
    ) -> None:
        """Hands the tensors that stay on a device to their storages. New ones join the results."""
        for port, slot in plan.kept.items():
            if port < len(operands):
                extent = operands[port]
            else:
                extent = Extent.zeros(plan.system, plan.infos[port])
                extent.storage.is_result = self._job.has_held = True
                results[port - plan.input_count] = Held(extent)
            block = self.origin(plan.running_slot(slot)).block
            extent.storage.install(block, reservation, port >= plan.input_count)
