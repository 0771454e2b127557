"""Runs one plan on one job's tensors."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

from ...devices.device import Device
from ...errors import JobCancelled
from ...runtime.completion import DONE, Completion, call_flat, spawn
from ...runtime.metrics import now
from ..placement import Candidate
from ..planning.plan import Plan
from .state import JobState
from .workspace import Claim, Workspace


async def execute(
    job: JobState, candidate: Candidate[Plan], operands: list[Any], scalars: Sequence[Any]
) -> list[Any]:
    """For each output that was to be allocated, an array or a `Held` tensor.

    Short work that meets no wait runs straight through, and never joins a backlog.
    """
    plan, core, is_short = candidate.plan, job.core, candidate.is_short
    assignment = None if is_short else core.placement.assign(candidate)
    workspace, bound = Workspace(job, plan, operands, scalars), plan.bound
    reservation = results = None
    claims: list[Claim] = []
    try:
        if plan.fetches or not plan.prepared:
            await _await_readiness(job, plan, operands)
        if bound.needs:
            reservation = core.system.budget.reserve(bound.needs, job)
            if reservation.completion is not DONE:
                await reservation.completion
        if bound.claims:
            workspace.claim(claims)
        if is_short:
            device = job.culprit = plan.tasks[0].device
            ended = device.launch(plan.prepared[0], workspace, job, workspace.allocate_now())
        else:
            ended = _launch(job, plan, workspace, claims)
        if ended is not DONE:
            assignment = assignment or core.placement.assign(candidate)
            await ended
        job.culprit, outputs = None, workspace.memory[bound.results]
        if plan.kept:
            assert reservation is not None
            workspace.keep(plan, operands, outputs, reservation)
        results = outputs
        return results
    finally:
        started_at, job.ran_on = workspace.started_at, plan.devices
        job.started_at = started_at or job.started_at
        if assignment is not None:
            core.placement.complete(assignment, started_at, now(), results is not None)
        elif results is not None and started_at is not None:
            core.placement.observe(candidate, now() - started_at)
        workspace.memory.clear()
        for storage, space, write in claims:
            storage.unclaim(space, write)
        if claims or reservation:  # a claim may have kept a copy from being spilled
            core.system.budget.release(reservation)


async def _await_readiness(job: JobState, plan: Plan, operands: list[Any]) -> None:
    if plan.tasks and not plan.prepared:
        await job.until(plan.build())
    for fetch in [operands[port].storage.bring_to_host() for port in plan.fetches]:
        await job.until(fetch)


def _launch(
    job: JobState, plan: Plan, workspace: Workspace, claims: Sequence[Claim]
) -> Completion[None]:
    if any(storage.is_fenced for storage, _, _ in claims):
        return spawn(_launch_fenced(job, plan, workspace, claims))
    if len(plan.tasks) != 1:
        return _TaskGraph(job, plan, workspace).completion if plan.tasks else DONE
    device = job.culprit = plan.tasks[0].device
    return device.launch(plan.prepared[0], workspace, job)


async def _launch_fenced(
    job: JobState, plan: Plan, workspace: Workspace, claims: Sequence[Claim]
) -> None:
    async with contextlib.AsyncExitStack() as fences:
        for storage, _, write in claims:
            await fences.enter_async_context(storage.fenced(write, job))
        await _launch(job, plan, workspace, ())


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
