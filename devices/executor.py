"""What the scheduler asks of a host executor: a device that calls users' plain functions."""

import abc
import contextvars
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol, TypeVar

from ..memory.allocation.memory_space import JobContext
from ..runtime.completion import Completion
from ..runtime.workers import Workers
from .device import Device
from .phase import Phase
from .phase_runner import PhaseRunner

T = TypeVar("T")


class NamedJob(JobContext, Protocol):
    started_at: float | None

    @property
    def name(self) -> str: ...


class HostExecutor(Device):
    """Its threads take jobs by priority, and each sees one call through to its end."""

    workers: Workers

    @abc.abstractmethod
    def invoke(
        self,
        job: NamedJob,
        context: contextvars.Context,
        function: Callable[..., T],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[Any],
    ) -> T:
        """Calls a user's function, and counts and times that. One of `workers` must be the caller.

        Afterwards the arguments show its changes: to their writable arrays, to their containers,
        and to the buffers and DLPack producers in `written`.
        """

    def call(
        self, job_context: JobContext, function: Callable[..., T], *args: Any, soon: bool = False
    ) -> Completion[T]:
        """Calls a function of ours on a worker, unless the job is cancelled first."""
        outcome, ends = Completion[T](), list[tuple[Any, BaseException | None]]()

        def run(tile: int) -> None:
            try:
                ends.append((function(*args), None))
            except BaseException as error:  # kept by the batch, it would be in a cycle with that
                ends.append((None, error))

        def phases() -> Generator[Phase]:
            yield Phase(1, run)

        batch = PhaseRunner(self.workers, phases(), job_context, soon=soon).completion

        def finish() -> None:
            value, error = ends.pop() if ends else (None, None)
            outcome.finish(value, error or batch.error)

        batch.on_done(finish)
        return outcome
