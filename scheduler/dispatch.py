"""Runs one plan on one job's tensors."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..completion import Completion, call_flat
from ..devices.device import Command, Copy, Device, Run
from ..errors import JobCancelled
from ..memory.budget import Reservation
from ..memory.extent import Extent
from ..memory.info import TensorInfo
from ..memory.space import Block, View
from .operands import Operand
from .planning.placement import Booking
from .planning.plan import Launch, Place, Task
from .tensors import Held
from .ticket import Ticket


class Moved(Exception):
    """A tensor left the space in which the plan expected it. Nothing has run."""


class Dispatch:
    """Tasks start and end on devices' threads. The lock guards the counts and the allocations."""

    def __init__(
        self, ticket: Ticket, booking: Booking, operands: Sequence[Operand], scalars: Sequence[Any]
    ) -> None:
        #: The device whose task failed first.
        self.culprit: Device | None = None
        self._ticket = ticket
        self._system = ticket.core.system
        self._booking = booking
        self._plan = booking.plan
        self._operands = operands
        self._scalars = scalars
        self._has_outs = ticket.out is not None
        self._lock = threading.Lock()
        self._views: list[View | None] = [o if isinstance(o, View) else None for o in operands]
        self._bins: list[Block | None] = [None] * len(self._plan.bins)
        self._allocating: dict[int, threading.Lock] = {}
        self._waits = [len(task.after) for task in self._plan.tasks]
        self._results: dict[int, Held] = {}
        self._running = 0
        self._error: BaseException | None = None
        self._done = Completion[None]()

    async def run(self) -> list[Any]:
        """For each output that was to be allocated, an array or a `Held`; for the rest, `None`."""
        plan, ticket, budget = self._plan, self._ticket, self._system.budget
        await ticket.until(plan.build())
        for fetch in [self._extent(port).storage.bring_to_host() for port in plan.fetches]:
            await ticket.until(fetch)
        reservation = budget.reserve(plan.needs, ticket)
        await reservation.completion
        try:
            async with contextlib.AsyncExitStack() as claims:
                await self._claim(claims)
                if plan.tasks:
                    self._start([index for index, waits in enumerate(self._waits) if not waits])
                    await self._done
                self._keep(reservation)
            return [self._result(port) for port in range(plan.input_count, len(self._operands))]
        finally:
            self._views.clear()
            self._bins.clear()
            self._operands = ()
            budget.release(reservation)

    def _extent(self, port: int) -> Extent:
        extent = self._operands[port]
        assert isinstance(extent, Extent)
        return extent

    async def _claim(self, claims: contextlib.AsyncExitStack) -> None:
        for port, (operand, home) in enumerate(zip(self._operands, self._plan.homes, strict=True)):
            if home is None or not isinstance(operand, Extent):
                continue
            storage, write = operand.storage, port >= self._plan.input_count
            if (block := storage.claim(home, write)) is None:
                raise Moved
            claims.callback(storage.unclaim, home, write)
            self._views[port] = operand.view(block)
            if storage.borrowed is not None and storage.borrowed.fence is not None:
                await claims.enter_async_context(storage.fenced(write, self._ticket))

    def _start(self, indices: Sequence[int]) -> None:
        with self._lock:
            self._running += len(indices)
        call_flat([functools.partial(self._launch, index) for index in indices])

    def _launch(self, index: int) -> None:
        task = self._plan.tasks[index]
        if self._error is not None:
            self._finished(index, None)
            return
        launched = task.device.launch(
            functools.partial(self._commands, task), self._ticket, self._booking.is_inline
        )
        launched.on_done(lambda: self._finished(index, launched.error))

    def _finished(self, index: int, error: BaseException | None) -> None:
        ready: list[int] = []
        with self._lock:
            is_first_error = error is not None and self._error is None
            if is_first_error:
                self._error, self.culprit = error, self._plan.tasks[index].device
            if self._error is None:
                for follower in self._plan.followers[index]:
                    self._waits[follower] -= 1
                    if not self._waits[follower]:
                        ready.append(follower)
        if is_first_error and not isinstance(error, JobCancelled):
            self._ticket.stop_watched()
        if ready:
            self._start(ready)
        with self._lock:
            self._running -= 1
            is_last = not self._running
        if is_last:
            error, self._error = self._error, None
            self._done.finish(error=error)

    def _commands(self, task: Task) -> Iterator[Command]:
        self._ticket.core.placement.start(self._booking)
        view = self._view
        for operation in task.operations:
            if isinstance(operation, Launch):
                executable, inputs, outputs, scratch = operation
                if self._has_outs:
                    self._note_writes(outputs)
                yield Run(
                    executable,
                    list(map(view, inputs)),
                    list(map(view, outputs)),
                    scratch and view(scratch),
                    self._scalars,
                )
            else:
                source, target, reason, is_piece = operation
                self._note_writes([target])
                yield Copy(view(source), view(target), reason, is_piece)

    def _note_writes(self, places: Sequence[Place]) -> None:
        for place in places:
            if place.slot < len(self._views) and type(self._operands[place.slot]) is not TensorInfo:
                self._ticket.has_written = True

    def _view(self, place: Place) -> View:
        slot, _, offset, info, strides = place
        if slot >= len(self._views):
            block = self._bins[self._plan.bin_of[slot]] or self._bin(slot)
            return View(block, offset, info, strides)
        whole = self._views[slot] or self._port(slot)
        if not offset and strides == whole.strides and info.shape == whole.info.shape:
            return whole
        if not whole.info.dtype.isnative:
            info = TensorInfo(info.shape, whole.info.dtype)
        return View(whole.block, whole.offset + offset, info, strides)

    # Memory is allocated at its first use, on a device's thread. So a job that is still queued
    # holds none, and recycles the memory of those before it.

    def _port(self, port: int) -> View:
        if (view := self._views[port]) is None:
            with self._allocating.setdefault(~port, threading.Lock()):
                if (view := self._views[port]) is None:
                    info, system = self._operands[port], self._system
                    assert isinstance(info, TensorInfo)
                    is_download = port in self._plan.downloads
                    allocate = (
                        system.allocate_for_transfers if is_download else system.host.allocate
                    )
                    view = self._views[port] = View.dense(allocate(info.nbytes), info)
        return view

    def _bin(self, slot: int) -> Block:
        index = self._plan.bin_of[slot]
        if (block := self._bins[index]) is None:
            with self._allocating.setdefault(index, threading.Lock()):
                if (block := self._bins[index]) is None:
                    space, nbytes = self._plan.bins[index]
                    block = self._bins[index] = space.allocate(nbytes)
        return block

    def _keep(self, reservation: Reservation) -> None:
        operands = list(self._operands)
        for port, slot in self._plan.kept.items():
            if isinstance(info := operands[port], TensorInfo):
                operands[port] = extent = Extent.zeros(self._system, info)
                extent.storage.is_result = True
                self._results[port] = Held(extent)
            extent = operands[port]
            assert isinstance(extent, Extent)
            extent.storage.install(self._bin(slot), reservation, port >= self._plan.input_count)

    def _result(self, port: int) -> Any:
        info = self._operands[port]
        if not isinstance(info, TensorInfo):
            return None
        if port in self._results:
            return self._results.pop(port)
        return self._port(port).array() if info.size else np.empty(info.shape, info.dtype)
