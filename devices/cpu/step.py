"""What the pool makes of a task: steps that run one after another."""

from collections.abc import Callable, Generator
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

from ...memory.allocation.memory_space import JobContext
from ...runtime.metrics import Metrics
from ...runtime.workers import Workers
from ..commands import Slots
from ..phase import Phase


class PoolParts(NamedTuple):
    """What steps use of their pool."""

    name: str
    workers: Workers
    executor: Executor | None
    #: Makes a call for one of the workers: on that worker, or on the executor.
    execute: Callable[..., Any]
    metrics: Metrics
    #: How many threads may share one step, and the cores that they are bound to, if any.
    threads: int
    affinity: frozenset[int] | None


class PoolStep(Protocol):
    """Immutable, so any number of jobs may run it at once."""

    def run(self, slots: Slots, job_context: JobContext) -> Generator[Phase] | None:
        """Works on the calling thread, and returns what it leaves to the workers, if anything."""

    def phases(self, slots: Slots, job_context: JobContext) -> Generator[Phase]:
        """All of its work, for the workers."""
        ...
