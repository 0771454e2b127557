"""Runs one plan on one job's tensors."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from ..devices.device import Help
from ..errors import JobCancelled
from ..runtime.completion import Completion, call_flat, finished
from .operands import Operands
from .planning.placement import Booking
from .ticket import Ticket
from .workspace import Workspace

#: The device's own threads wake in the time that these take.
_HELPED_TASKS = 4


async def dispatch(
    ticket: Ticket, booking: Booking, operands: Operands, scalars: Sequence[Any]
) -> list[Any]:
    """For each output that was to be allocated, an array or a `Held`; for the rest, `None`."""
    plan = booking.plan
    await ticket.until(plan.build())
    if plan.fetches:
        for fetch in [operands.extent(port).storage.bring_to_host() for port in plan.fetches]:
            await ticket.until(fetch)
    budget, reservation = ticket.core.system.budget, None
    if plan.needs:
        reservation = budget.reserve(plan.needs, ticket)
        await reservation.completion
    workspace = Workspace(ticket, booking, operands.tensors, scalars)
    try:
        workspace.claim()
        await (_run_fenced if workspace.fenced else _launch)(ticket, booking, workspace)
        booking.culprit = None
        return workspace.results(reservation)
    finally:
        workspace.release()
        budget.release(reservation)


async def _run_fenced(ticket: Ticket, booking: Booking, workspace: Workspace) -> None:
    async with contextlib.AsyncExitStack() as fences:
        for storage, write in workspace.fenced:
            await fences.enter_async_context(storage.fenced(write, ticket))
        await _launch(ticket, booking, workspace)


def _launch(ticket: Ticket, booking: Booking, workspace: Workspace) -> Completion[None]:
    plan = booking.plan
    if len(plan.tasks) != 1:
        return _Progress(ticket, booking, workspace).completion if plan.tasks else finished(None)
    device = booking.culprit = plan.tasks[0].device
    return device.launch(plan.scripts[0], workspace, ticket, booking.help)


class _Progress:
    """Starts each task once those before it have ended, on the thread where the last one did.

    The lock guards the counts and the error.
    """

    def __init__(self, ticket: Ticket, booking: Booking, workspace: Workspace) -> None:
        self.completion = Completion[None]()
        self._ticket = ticket
        self._booking = booking
        self._plan = booking.plan
        self._workspace = workspace
        self._help = booking.help if booking.help and workspace.allocate_downloads() else Help.NONE
        self._lock = threading.Lock()
        self._waits = [len(task.after) for task in self._plan.tasks]
        self._running = 0
        self._error: BaseException | None = None
        self._start([index for index, waits in enumerate(self._waits) if not waits])

    def _start(self, indices: Sequence[int]) -> None:
        with self._lock:
            self._running += len(indices)
        call_flat([functools.partial(self._launch, index) for index in indices])

    def _launch(self, index: int) -> None:
        if self._error is not None:
            self._finished(index, None)
            return
        task, script = self._plan.tasks[index], self._plan.scripts[index]
        help = self._help if index < _HELPED_TASKS and not task.after else Help.NONE
        launched = task.device.launch(script, self._workspace, self._ticket, help)
        launched.on_done(lambda: self._finished(index, launched.error))

    def _finished(self, index: int, error: BaseException | None) -> None:
        ready: list[int] = []
        with self._lock:
            is_first_error = error is not None and self._error is None
            if is_first_error:
                self._error, self._booking.culprit = error, self._plan.tasks[index].device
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
            self.completion.finish(error=error)
