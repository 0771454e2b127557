"""The steps of a task that run Python: copies, users' workloads and the NumPy reference."""

import contextvars
import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from ...memory.allocation.memory_space import JobContext
from ...memory.info import Array
from ...runtime.completion import DONE, Completion
from ...runtime.metrics import now
from ...workloads.ir.steps.program import Launchable
from ..commands import Launch, Slots, Transfer
from ..copying import copy_on_host
from ..phase import Phase
from .foreign_caller import Caller, caller
from .step import PoolParts

# NumPy keeps its error state in a context variable. Kernels give no warnings either.
_without_warnings = contextvars.Context()
_without_warnings.run(np.seterr, all="ignore")


@attrs.frozen(eq=False)
class PythonExecutable:
    workload: Launchable
    #: The work of one run, given its inputs, outputs and scalars.
    phases: Callable[[Sequence[Array], Sequence[Array], Sequence[Any]], Iterable[Phase]]
    scratch_bytes: int = 0

    def build(self) -> Completion[None]:
        return DONE


class PythonStep:
    def __init__(self, command: Launch | Transfer, pool: PoolParts) -> None:
        self._command, self._pool = command, pool

    def run(self, slots: Slots, job_context: JobContext) -> None:
        """On the calling thread."""
        for phase in self.phases(slots, job_context):
            for tile in range(phase.tiles):
                phase.run(tile)

    def phases(self, slots: Slots, job_context: JobContext) -> Generator[Phase]:
        command, pool = self._command, self._pool
        if isinstance(command, Transfer):
            yield copy_on_host(slots.copy_for(command), pool.name, pool.metrics)
            return
        pool.metrics.count_launch()
        inputs = [slots.array(place, writable=False) for place in command.inputs]
        outputs = [slots.array(place, writable=True) for place in command.outputs]
        context = _without_warnings.copy()
        context.run(caller.set, Caller(job_context, pool))
        for phase in command.executable.phases(inputs, outputs, slots.scalars):
            run = functools.partial(pool.execute, self._run_tile, context, command, phase)
            yield Phase(phase.tiles, run)

    def _run_tile(
        self, context: contextvars.Context, launch: Launch, phase: Phase, tile: int
    ) -> None:
        start, metrics = now(), self._pool.metrics
        context.copy().run(phase.run, tile)
        if metrics.listeners:
            parameters = launch.describe() | {"tile": f"{tile + 1} of {phase.tiles}"}
            name = launch.executable.workload.name
            metrics.report_since(start, name, self._pool.name, "compute", parameters)
