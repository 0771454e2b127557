"""Tells metrics and tracing libraries about each job, from its submission to its end."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ..errors import JobCancelled
from ..runtime.metrics import now
from ..runtime.priority import Priority
from .jobs.function_job import FunctionJob
from .jobs.state import JobState
from .options import Options

logger = logging.getLogger("treadle")


class JobReport(NamedTuple):
    """How a job ended."""

    name: str
    outcome: Literal["ok", "failed", "cancelled"]
    error: BaseException | None
    priority: Priority
    #: Those that it ran on, joined by commas. It is empty if the job never got to one.
    device: str
    #: The seconds from its submission to its start, or to its end if it never started.
    waited: float
    ran: float | None


#: Called with a job's name as it is submitted, in the caller's context. What it returns is called
#: on the thread where the job ends, before anyone can see that it has.
Observer: TypeAlias = Callable[[str], Callable[[JobReport], object]]


def observe(job_state: JobState, options: Options, observers: Sequence[Observer]) -> None:
    job_state.exports = [*job_state.exports, _Observation(job_state, options, observers)]


class _Observation:
    def __init__(
        self, job_state: JobState, options: Options, observers: Sequence[Observer]
    ) -> None:
        self._job_state = job_state
        executor = options.choice.executor if isinstance(job_state, FunctionJob) else None
        self._executor = executor.name if executor else ""
        self._submitted_at = now()
        self._receivers: list[Callable[[JobReport], object]] = []
        for observer in tuple(observers):
            try:
                self._receivers.append(observer(as_text(job_state.name)))
            except Exception:
                logger.exception("an observer of jobs failed")

    def release(self) -> None:
        """The job calls this as it settles."""
        report = self._report(self._job_state)
        del self._job_state  # they would keep each other until a garbage collection
        for receive in self._receivers:
            try:
                receive(report)
            except Exception:
                logger.exception("an observer of jobs failed")

    def _report(self, job_state: JobState) -> JobReport:
        error = job_state.failure.error if job_state.failure else None
        outcome = "cancelled" if isinstance(error, JobCancelled) else "failed"
        started_at, ended_at = job_state.started_at, now()
        devices = ",".join(device.name for device in job_state.ran_on) or self._executor
        return JobReport(
            as_text(job_state.name),
            "ok" if error is None else outcome,
            error,
            job_state.priority,
            "" if started_at is None else devices,
            (started_at or ended_at) - self._submitted_at,
            None if started_at is None else ended_at - started_at,
        )


def as_text(name: str) -> str:
    """Exporters write UTF-8, which has no lone surrogates."""
    return name.encode(errors="backslashreplace").decode()
