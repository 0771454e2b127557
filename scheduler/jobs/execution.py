"""Runs one plan on one job's tensors."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from ...devices.device import Device
from ...errors import JobCancelled
from ...runtime.completion import DONE, Completion, call_flat
from ...runtime.metrics import now
from ..placement import Candidate
from ..planning.plan import Plan
from .state import JobState
from .workspace import Workspace


async def execute(
    job: JobState,
    candidate: Candidate[Plan],
    operands: list[Any],
    scalars: Sequence[Any],
    is_short: bool,
) -> list[Any]:
    """For each output that was to be allocated, an array or a `Held` tensor.

    Short work that meets no wait runs straight through, and never joins a backlog.
    """
    plan, core = candidate.plan, job.core
    placement, budget = core.placement, core.system.budget
    assignment = None if is_short else placement.assign(candidate)
    workspace = Workspace(job, plan, operands, scalars)
    reservation = results = None
    try:
        if not plan.prepared and plan.tasks:
            await job.until(plan.build())
        if plan.fetches:
            for fetch in [operands[port].storage.bring_to_host() for port in plan.fetches]:
                await job.until(fetch)
        if plan.needs:
            reservation = budget.reserve(plan.needs, job)
            if reservation.completion is not DONE:
                await reservation.completion
        if plan.needs_claims:
            workspace.claim(operands)
        if workspace.fenced:
            await _run_fenced(job, plan, workspace)
        elif (ended := _launch(job, plan, workspace, is_short)) is not DONE:
            assignment = assignment or placement.assign(candidate)
            await ended
        job.culprit = None
        results = workspace.results(operands, reservation)
        return results
    finally:
        job.started_at, job.ran_on = workspace.started_at or job.started_at, plan.devices
        if assignment is not None:
            placement.complete(assignment, workspace.started_at, now(), results is not None)
        elif results is not None and workspace.started_at is not None:
            placement.observe(candidate, now() - workspace.started_at)
        had_claims = workspace.release()
        if reservation is not None or had_claims:
            budget.release(reservation)


async def _run_fenced(job: JobState, plan: Plan, workspace: Workspace) -> None:
    async with contextlib.AsyncExitStack() as fences:
        for storage, write in workspace.fenced:
            await fences.enter_async_context(storage.fenced(write, job))
        await _launch(job, plan, workspace, is_short=False)


def _launch(job: JobState, plan: Plan, workspace: Workspace, is_short: bool) -> Completion[None]:
    if len(plan.tasks) != 1:
        return _TaskGraph(job, plan, workspace).completion if plan.tasks else DONE
    device = job.culprit = plan.tasks[0].device
    return device.launch(plan.prepared[0], workspace, job, is_short and workspace.allocate_now())


class _TaskGraph:
    """Starts each task once those before it have ended, on the thread where the last one did.

    The lock guards the counts and the error.
    """

    def __init__(self, job: JobState, plan: Plan, workspace: Workspace) -> None:
        self.completion = Completion[None]()
        self._job = job
        self._plan = plan
        self._workspace = workspace
        self._lock = threading.Lock()
        self._waits = [len(task.after) for task in plan.tasks]
        self._running = 0
        self._error: BaseException | None = None
        self._start([index for index, waits in enumerate(self._waits) if not waits])

    def _start(self, indices: Sequence[int]) -> None:
        with self._lock:
            self._running += len(indices)
        call_flat([functools.partial(self._launch, index) for index in indices])

    def _launch(self, index: int) -> None:
        device = self._plan.tasks[index].device
        if self._error is not None:
            self._finished(index, device, None)
            return
        launched = device.launch(self._plan.prepared[index], self._workspace, self._job)
        launched.on_done(lambda: self._finished(index, device, launched.error))

    def _finished(self, index: int, device: Device, error: BaseException | None) -> None:
        ready: list[int] = []
        with self._lock:
            is_first_error = error is not None and self._error is None
            if is_first_error:
                self._error, self._job.culprit = error, device
            if self._error is None:
                for follower in self._plan.followers[index]:
                    self._waits[follower] -= 1
                    if not self._waits[follower]:
                        ready.append(follower)
        if is_first_error and not isinstance(error, JobCancelled):
            self._job.stop_watched()
        if ready:
            self._start(ready)
        with self._lock:
            self._running -= 1
            is_last = not self._running
        if is_last:
            error, self._error = self._error, None
            self.completion.finish(error=error)
