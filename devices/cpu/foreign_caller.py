"""What another library is told when the pool calls it: its threads, and its job's cancellation."""

import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ...memory.allocation.memory_space import JobContext
from ...memory.info import Array
from ...runtime.metrics import now
from ...workloads.ir.foreign_call import ForeignCall
from ..phase import Phase
from .step import PoolParts

#: Long enough for a model to gain what it can from a batch.
_TILE_SECONDS = 0.03


class Caller(NamedTuple):
    job_context: JobContext
    pool: PoolParts


#: Set while a step of a job runs Python on the pool.
caller: ContextVar[Caller | None] = ContextVar("treadle_caller", default=None)


def foreign_phases(
    pool: PoolParts,
    step: ForeignCall,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    scalars: Sequence[Any],
) -> Iterator[Phase]:
    """A long call is cut into tiles of rows, each for one thread: those never wait for each other.

    The rows that are left over make one call, on all the threads.
    """
    threads, seconds = pool.workers.count, step.usage.seconds
    rows = len(outputs[0]) if step.may_split and seconds > _TILE_SECONDS / 2 else 0
    share = rows // threads
    turns = min(share, math.ceil(seconds / _TILE_SECONDS))
    started: list[float] = []

    def run(part: Any) -> None:
        started.append(now())
        results = scalars[step.functions].run([each[part] for each in inputs])
        step.require(targets := [each[part] for each in outputs], results)
        for target, result in zip(targets, results, strict=True):
            target[...] = result

    def run_tile(tile: int) -> None:
        turn, first = tile // threads, tile % threads * share
        if (calling := caller.get()) is not None:
            caller.set(calling._replace(pool=pool._replace(threads=pool.threads // threads)))
        run(slice(first + share * turn // turns, first + share * (turn + 1) // turns))

    def run_rest(tile: int) -> None:
        run(slice(share * threads, None) if share else ...)

    yield Phase(turns * threads, run_tile)
    yield Phase(int(not share or rows % threads > 0), run_rest)
    step.usage.add(now() - started[0])
