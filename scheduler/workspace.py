"""The memory in a plan's slots, for one job: its tensors, its working memory and its results."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices.operations import Slots
from ..memory.allocation.budget import Reservation
from ..memory.allocation.memory_space import Block, MemorySpace
from ..memory.extent import Extent
from ..memory.info import TensorInfo
from ..memory.storage import Storage
from .operands import Operand
from .planning.placement import Booking
from .tensors import Held
from .ticket import Ticket


class Moved(Exception):
    """A tensor left the space in which the plan expected it. Nothing has run."""


class Workspace(Slots):
    """Memory is allocated at its first use, on whichever thread, under a lock of its own.

    So a job that is still queued holds none, and recycles the memory of those before it.
    """

    __slots__ = ("_booking", "_claims", "_locks", "_operands", "_outs", "_ticket", "fenced")

    def __init__(
        self, ticket: Ticket, booking: Booking, operands: Sequence[Operand], scalars: Sequence[Any]
    ) -> None:
        Slots.__init__(self, scalars)
        #: The storages whose owners must be told of each access, and whether it is a write.
        self.fenced: list[tuple[Storage, bool]] = []
        self._ticket = ticket
        self._booking = booking
        self._operands = operands
        self._claims: list[tuple[Storage, MemorySpace, bool]] = []
        #: The caller's outputs stay here until they are used, so that we know when they are.
        self._outs: dict[int, Block] = {}
        self._locks: dict[int, threading.Lock] = {}

    def claim(self) -> None:
        plan = self._booking.plan
        for port, home in plan.used_ports:
            operand, write = self._operands[port], port >= plan.input_count
            if isinstance(operand, TensorInfo):
                continue
            if isinstance(operand, Extent):
                storage = operand.storage
                if (block := storage.claim(home, write)) is None:
                    raise Moved
                self._claims.append((storage, home, write))
                if storage.borrowed is not None and storage.borrowed.fence is not None:
                    self.fenced.append((storage, write))
            else:
                block = operand.block
            (self._outs if write else self)[port] = block
            if operand.offset:
                self.offsets[port] = operand.offset
            if not operand.info.dtype.isnative:
                self.swapped[port] = operand.info.dtype

    def begin(self) -> None:
        self._booking.start()

    def __missing__(self, slot: int) -> Block:
        if slot in self._outs:
            self._ticket.has_written = True
            return self._outs[slot]
        with self._locks.setdefault(slot, threading.Lock()):
            if slot not in self:
                self[slot] = self._allocate(slot)
        return self[slot]

    def allocate_downloads(self) -> bool:
        """Allocates the results that devices download into, unless that would be slow."""
        for port in self._booking.plan.downloads:
            if isinstance(info := self._operands[port], TensorInfo):
                if self._ticket.core.system.would_pin(info.nbytes):
                    return False
                self.__missing__(port)
        return True

    def results(self, reservation: Reservation | None) -> list[Any]:
        """For each output that was to be allocated, an array or a `Held`; for the rest, `None`."""
        plan, results = self._booking.plan, list[Any]()
        for port in range(plan.input_count, len(self._operands)):
            info = self._operands[port]
            if not isinstance(info, TensorInfo):
                results.append(None)
            elif port in plan.kept:
                extent = Extent.zeros(self._ticket.core.system, info)
                extent.storage.is_result = True
                results.append(Held(extent))
            else:
                memory = self[port].memory if info.size else None
                results.append(np.ndarray(info.shape, info.dtype, memory))
        for port, slot in plan.kept.items():
            held = results[port - plan.input_count] if port >= plan.input_count else None
            extent = held.extent if held else self._operands[port]
            assert isinstance(extent, Extent) and reservation is not None
            block = self[plan.running_slot(slot)]
            extent.storage.install(block, reservation, port >= plan.input_count)
        return results

    def release(self) -> None:
        claims, self._claims = self._claims, []
        self._operands = ()
        self.fenced.clear()
        self._outs.clear()
        self.clear()
        for storage, home, write in claims:
            storage.unclaim(home, write)

    def _allocate(self, slot: int) -> Block:
        plan, system = self._booking.plan, self._ticket.core.system
        if slot >= len(plan.homes):
            space, nbytes = plan.bins[slot - len(plan.homes)]
            return space.allocate(nbytes)
        info = self._operands[slot]
        assert isinstance(info, TensorInfo)
        if slot in plan.downloads:
            return system.allocate_for_transfers(info.nbytes)
        return system.host.allocate(info.nbytes)
