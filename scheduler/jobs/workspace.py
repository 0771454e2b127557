"""The memory in a plan's slots, for one job: its tensors, its working memory and its results."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ...devices.commands import Slots
from ...memory.allocation.budget import Reservation
from ...memory.allocation.memory_space import MemorySpace
from ...memory.extent import Extent
from ...memory.storage import Storage
from ...runtime.metrics import now
from ..planning.plan import Plan
from ..tensors import Held
from .state import JobState


class Moved(Exception):
    """A tensor left the space in which the plan expected it. Nothing has run."""


class Workspace(Slots):
    """Memory is allocated at its first use, on whichever thread, under a lock for each slot.

    So a job that is still queued holds none, and recycles the memory of those before it.
    """

    __slots__ = ("_claims", "_job", "_locks", "_outs", "_plan", "fenced", "started_at")

    def __init__(
        self, job: JobState, plan: Plan, operands: list[Any], scalars: Sequence[Any]
    ) -> None:
        self.host = plan.system.host
        self.memory = [*operands, *plan.empty_slots]
        self.scalars = scalars
        #: When a device first worked on it.
        self.started_at: float | None = None
        #: The storages whose owners must be told of each access, and whether it is a write.
        self.fenced: Sequence[tuple[Storage, bool]] = ()
        self._job = job
        self._plan = plan
        self._claims: Sequence[tuple[Storage, MemorySpace, bool]] = ()
        #: The caller's outputs stay here until they are used, so that we know when they are.
        self._outs: dict[int, Any] = {}
        self._locks: dict[int, threading.Lock] = {}

    def claim(self, operands: list[Any]) -> None:
        """Keeps each tensor of a storage where the plan expects it, until `release`."""
        plan, memory = self._plan, self.memory
        claims: list[tuple[Storage, MemorySpace, bool]] = []
        self._claims = claims
        for port, location in plan.given_ports:
            operand, write = operands[port], port >= plan.input_count
            if type(operand) is Extent:
                storage = operand.storage
                if (block := storage.claim(location, write)) is None:
                    raise Moved
                claims.append((storage, location, write))
                if storage.borrowed is not None and storage.borrowed.fence is not None:
                    self.fenced = [*self.fenced, (storage, write)]
                memory[port] = (
                    operand.array(block) if location is self.host else operand.view(block)
                )
            if write:
                self._outs[port], memory[port] = memory[port], None

    def allocate_now(self) -> bool:
        """Allocates all that the plan needs, before any other thread can, unless that is slow."""
        plan, memory = self._plan, self.memory
        for port in plan.downloads:
            if port in plan.allocators and plan.system.would_pin(plan.infos[port].nbytes):
                return False
        for slot, allocate in plan.allocators.items():
            memory[slot] = allocate()
        return True

    def require(self, slots: Iterable[int]) -> None:
        if self.started_at is None:
            self.started_at = now()
        memory = self.memory
        for slot in slots:
            if memory[slot] is None:
                self._fill(slot)

    def results(self, operands: list[Any], reservation: Reservation | None) -> list[Any]:
        """For each output that was to be allocated, an array or a `Held` tensor."""
        plan = self._plan
        if plan.empty_results:
            self.require(plan.empty_results)
        results = self.memory[plan.input_count : len(plan.locations)]
        for port, slot in plan.kept.items() if plan.kept else ():
            if port < len(operands):
                extent = operands[port]
            else:
                extent = Extent.zeros(plan.system, plan.infos[port])
                extent.storage.is_result = self._job.has_held = True
                results[port - plan.input_count] = Held(extent)
            assert reservation is not None
            block = self.origin(plan.running_slot(slot)).block
            extent.storage.install(block, reservation, port >= plan.input_count)
        return results

    def release(self) -> bool:
        """Returns whether it had claims, which may have kept a copy from being spilled."""
        self.memory.clear()
        self._outs.clear()
        if claims := self._claims:
            self._claims = self.fenced = ()
            for storage, location, write in claims:
                storage.unclaim(location, write)
        return bool(claims)

    def _fill(self, slot: int) -> None:
        if slot in self._outs:
            self._job.has_written = True
            self.memory[slot] = self._outs[slot]
            return
        with self._locks.setdefault(slot, threading.Lock()):
            if self.memory[slot] is None:
                self.memory[slot] = self._plan.allocators[slot]()
