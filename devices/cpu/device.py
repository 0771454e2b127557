"""The CPU pool."""

import contextvars
import functools
import operator
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

import attrs
import numpy as np

from ...memory.allocation.memory_space import JobContext
from ...memory.kinds import HOST_SOURCES
from ...memory.system import MemorySystem
from ...runtime.completion import Completion, finished
from ...runtime.metrics import now
from ...runtime.workers import Workers
from ...workloads.ir.extern import Custom
from ...workloads.ir.product_step import Product
from ...workloads.ir.program import Launchable
from ..batch import Batch
from ..copying import copy_on_host
from ..device import HOST_CORES, Device, Help, Speed
from ..operations import Launch, Operation, Slots, Transfer
from ..stage import Stage
from .library_threads import LibraryThreads
from .options import Cpu, SchedulerType
from .routine import Routine
from .windows import prepare

T = TypeVar("T")

# NumPy keeps its error state in a context variable.
_without_warnings = contextvars.Context()
_without_warnings.run(np.seterr, all="ignore")

# How much faster BLAS adds than NumPy's elementwise loops.
_BLAS_ADVANTAGE = 20


def quietly(function: Callable[..., T], *args: Any) -> T:
    """Calls without floating-point warnings, which other devices couldn't give either."""
    return _without_warnings.copy().run(function, *args)


def _call_on(executor: Executor, function: Callable[..., T], *args: Any) -> T:
    return executor.submit(function, *args).result()


@attrs.frozen(eq=False)
class _Windowed:
    workload: Launchable
    routine: Routine
    is_built = True

    @property
    def scratch_bytes(self) -> int:
        return self.routine.scratch_bytes

    def build(self) -> Completion[None]:
        return _BUILT


_BUILT = finished(None)


class CpuPool(Device):
    hardware = HOST_CORES
    import_flags = export_flags = HOST_SOURCES

    def __init__(self, name: str, options: Cpu, system: MemorySystem) -> None:
        self.name = name
        threads = options.worker_count
        self.description = f"{options.type}, {threads} worker{'s' * (threads > 1)}"
        self.space = system.host
        self.pieces_in_flight = 2
        self.allows_inline = options.type in (SchedulerType.THREADS, SchedulerType.OPENMP)
        self.workers = Workers(name, threads, self._enter_worker)
        cores = min(threads, options.cores)
        self.speed = Speed(60e-6, 15e-6, 15e9 * cores**0.5, 3e9 * cores**0.8, 8e9 * cores**0.5)
        #: Makes a call for one of the workers: on that worker, or on the user's executor.
        self.execute: Callable[..., Any] = operator.call
        if options.executor is not None:
            self.execute = functools.partial(_call_on, options.executor)
        self._options = options
        self._metrics = system.metrics
        self._libraries = LibraryThreads(options.library_threads)
        self._compile = functools.lru_cache(1024)(
            lambda workload: _Windowed(workload, prepare(workload, threads))  # pyright: ignore
        )

    def refusal(self, workload: Launchable) -> str | None:
        if isinstance(workload, Custom) and not workload.definition.has_cpu:
            return "it has no cpu= implementation"
        return None

    def estimate(self, workload: Launchable) -> float:
        if isinstance(workload, Product) and workload.dtype.kind == "f":
            return super().estimate(workload) / _BLAS_ADVANTAGE + self.speed.command
        return super().estimate(workload)

    def compile(self, workload: Launchable) -> _Windowed:
        return self._compile(workload)

    def launch(
        self,
        script: Sequence[Operation],
        slots: Slots,
        job_context: JobContext,
        help: Help = Help.NONE,
    ) -> Completion[None]:
        stages = self._stages(script, slots)
        return Batch(self.workers, stages, job_context, inline=help is Help.FINISH).completion

    def call(
        self, job_context: JobContext, function: Callable[..., T], *args: Any, soon: bool = False
    ) -> Completion[T]:
        """Calls a function of ours on a worker, unless the errand is cancelled first."""
        outcome, ends = Completion[T](), list[tuple[Any, BaseException | None]]()

        def run(window: int) -> None:
            try:
                ends.append((function(*args), None))
            except BaseException as error:  # kept by the batch, it would be in a cycle with that
                ends.append((None, error))

        def stages() -> Generator[Stage]:
            yield Stage(1, run)

        batch = Batch(self.workers, stages(), job_context, soon=soon).completion

        def finish() -> None:
            value, error = ends.pop() if ends else (None, None)
            outcome.finish(value, error or batch.error)

        batch.on_done(finish)
        return outcome

    def close(self) -> None:
        self.workers.close()
        self._libraries.restore()

    def _enter_worker(self) -> None:
        if self._options.affinity:
            os.sched_setaffinity(0, self._options.affinity)
        self._libraries.enter_worker()

    def _stages(self, operations: Sequence[Operation], slots: Slots) -> Generator[Stage]:
        slots.begin()
        for operation in operations:
            if isinstance(operation, Transfer):
                yield copy_on_host(slots.copy_for(operation), self.name, self._metrics)
                continue
            self._metrics.count_launch()
            executable, inputs, outputs, scratch = operation
            stages = executable.routine.stages(
                [slots.view(place).array(writable=False) for place in inputs],
                [slots.view(place).array() for place in outputs],
                slots.scalars,
                scratch and slots.view(scratch).array(),
            )
            for stage in stages:
                window = functools.partial(self.execute, self._run_window, operation, stage)
                yield Stage(stage.windows, window)

    def _run_window(self, launch: Launch, stage: Stage, window: int) -> None:
        start = now()
        quietly(stage.run, window)
        if self._metrics.listeners:
            parameters = launch.describe() | {"window": f"{window + 1} of {stage.windows}"}
            name = launch.executable.workload.name
            self._metrics.report_since(start, name, self.name, "compute", parameters)
