"""What another library is told when the pool calls it: its threads, and its job's cancellation."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...memory.allocation.memory_space import JobContext
from ...memory.info import Array
from ...workloads.ir.foreign import ForeignCall
from ..phase import Phase
from .step import PoolParts


class Caller(NamedTuple):
    job_context: JobContext
    pool: PoolParts


#: Set while a step of a job runs Python on the pool.
caller: ContextVar[Caller | None] = ContextVar("treadle_caller", default=None)


def phases_of(step: ForeignCall) -> Callable[..., Sequence[Phase]]:
    def phases(
        inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]
    ) -> Sequence[Phase]:
        def run(tile: int) -> None:
            step.run_cpu(inputs, outputs, scalars)

        return [Phase(1, run)]

    return phases
