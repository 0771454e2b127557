"""The CPU pool: the host's executor of plain functions, and a device that runs kernels."""

import contextvars
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from ...errors import ClosedError
from ...memory.allocation.memory_space import JobContext
from ...memory.kinds import HOST_SOURCES
from ...memory.system import MemorySystem
from ...runtime.completion import DONE, Completion
from ...runtime.metrics import now
from ...runtime.workers import Workers
from ...workloads.ir.extern import Custom
from ...workloads.ir.foreign_call import ForeignCall
from ...workloads.ir.host_step import HostStep
from ...workloads.ir.steps.product_step import Product
from ...workloads.ir.steps.program import Launchable
from ..commands import Command, Launch, LoopEnd, LoopStart, Slots, Transfer
from ..device import HOST_CORES, Executable, Speed
from ..executor import HostExecutor, NamedJob
from ..host_loops import HostLoops, has_loops
from ..phase import NO_PHASE, Phase
from ..phase_runner import PhaseRunner
from .foreign_caller import foreign_phases
from .host_tiles import HostTiles
from .pool_settings import PoolSettings, SchedulerType
from .python_steps import PythonExecutable, PythonStep
from .reference import Reference
from .step import PoolParts, PoolStep
from .user_tiles import UserTiles

if TYPE_CHECKING:
    from .native.native_backend import NativeBackend

T = TypeVar("T")

PreparedTask: TypeAlias = Sequence[PoolStep] | HostLoops

#: How much faster a core adds in a matrix product than in elementwise work.
_PRODUCT_ADVANTAGE = 3


def _call_on(executor: Executor, function: Callable[..., T], *args: Any) -> T:
    return executor.submit(function, *args).result()


class CpuPool(HostExecutor):
    """The lock guards making the native back end, which a pool of plain functions never loads."""

    hardware = HOST_CORES
    import_flags = export_flags = HOST_SOURCES

    def __init__(self, name: str, options: PoolSettings, system: MemorySystem) -> None:
        self.name = name
        count = options.worker_count
        self.description = f"{options.type}, {count} worker{'s' * (count > 1)}"
        self.space = system.host
        self.chunks_in_flight = 2
        self.allows_inline = options.type in (SchedulerType.THREADS, SchedulerType.OPENMP)
        self.workers = Workers(name, count, self._bind_to_cores)
        self._threads = options.kernel_threads
        cores = min(self._threads, options.cores)
        self.speed = Speed(5e-6, 1e-6, 40e9 * cores**0.5, 30e9 * cores, 8e9 * cores**0.5)
        #: Makes a call of the user's for one of the workers: on that worker, or on their executor.
        self.execute: Callable[..., Any] = operator.call
        if options.executor is not None:
            self.execute = functools.partial(_call_on, options.executor)
        elif options.type is SchedulerType.OPENMP:
            from .library_threads import LibraryThreads

            self.execute = LibraryThreads(self._threads).call
        self._affinity = options.affinity
        self._metrics = system.metrics
        may_bind = hasattr(os, "sched_getaffinity") and options.executor is None
        self._helper_cores = sorted(options.affinity or os.sched_getaffinity(0)) if may_bind else []
        self._parts = PoolParts(
            name,
            self.workers,
            options.executor,
            self.execute,
            system.metrics,
            self._threads,
            options.affinity,
        )
        self._lock = threading.Lock()
        self._backend: NativeBackend | None = None
        self._is_stopped = False
        self._compile = functools.lru_cache(1024)(self._compile_anew)

    def refusal(self, workload: Launchable) -> str | None:
        if isinstance(workload, Custom) and not workload.definition.has_cpu:
            return "it has no cpu= implementation"
        return None

    def estimate(self, workload: Launchable) -> float:
        if isinstance(workload, Reference):
            return workload.seconds
        if isinstance(workload, ForeignCall):
            return workload.usage.seconds
        if isinstance(workload, Product):
            return super().estimate(workload) / _PRODUCT_ADVANTAGE
        return super().estimate(workload)

    def compile(self, workload: Launchable) -> Executable:
        if isinstance(workload, Reference):
            return PythonExecutable(workload, workload.phases)
        return self._compile(workload)

    def prepare(self, commands: Sequence[Command]) -> PreparedTask:
        if has_loops(commands) and not all(map(_is_native, commands)):
            return HostLoops(self, commands)
        steps: list[PoolStep] = []
        for is_native, run in itertools.groupby(commands, _is_native):
            if is_native:
                steps.append(
                    self._native().prepare([each for each in run if not isinstance(each, Transfer)])
                )
            else:
                steps += [
                    PythonStep(each, self._parts)
                    for each in run
                    if isinstance(each, Launch | Transfer)
                ]
        return steps

    def launch(
        self, task: PreparedTask, slots: Slots, job_context: JobContext, is_short: bool = False
    ) -> Completion[None]:
        if isinstance(task, HostLoops):
            return task.launch(slots, job_context)
        workers, late = self.workers, None
        if is_short and (
            job_context.is_with_caller or (workers.includes_caller() and not workers.has_backlog)
        ):
            for step in task:
                if (late := step.run(slots, job_context)) is not None:
                    task = task[task.index(step) + 1 :]
                    break
            else:
                return DONE
        phases = _phases(late, task, slots, job_context)
        next(phases)
        return PhaseRunner(workers, phases, job_context, soon=late is not None).completion

    def invoke(
        self,
        job: NamedJob,
        context: contextvars.Context,
        function: Callable[..., T],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[Any],
    ) -> T:
        metrics = self._metrics
        metrics.count_launch()
        if kwargs:
            function = functools.partial(function, **kwargs)
        start = now()
        try:
            return self.execute(context.run, function, *args)
        finally:
            if metrics.listeners:
                metrics.report_since(start, job.name, self.name, "compute", {})

    def stop_at_exit(self) -> None:
        """Users' functions aren't waited for, as they may never end."""
        with self._lock:  # planning may still be under way, and must start no threads from now on
            self._is_stopped = True
        if self._backend is not None:
            self._backend.stop_building()

    def close(self) -> None:
        self.workers.close()
        self.stop_at_exit()
        self._compile.cache_clear()
        if self._backend is not None:
            self._backend.close()

    def _bind_to_cores(self) -> None:
        if self._affinity:
            os.sched_setaffinity(0, self._affinity)

    def _compile_anew(self, workload: Launchable) -> Executable:
        if isinstance(workload, HostStep):
            tiles = HostTiles(workload, self.workers.count)
            return PythonExecutable(workload, tiles.phases, tiles.scratch_bytes)
        if isinstance(workload, ForeignCall):
            return PythonExecutable(
                workload, functools.partial(foreign_phases, self._parts, workload)
            )
        if isinstance(workload, Custom):
            return PythonExecutable(workload, UserTiles(workload, self.workers.count).phases)
        return self._native().compile(workload)

    def _native(self) -> "NativeBackend":
        from .native.native_backend import NativeBackend

        with self._lock:
            if self._is_stopped:
                raise ClosedError(f"{self.name} is closed")
            if self._backend is None:
                self._backend = NativeBackend(self._parts, self._threads, self._helper_cores)
            return self._backend


def _is_native(command: Command) -> bool:
    if isinstance(command, Launch):
        return type(command.executable) is not PythonExecutable
    return isinstance(command, LoopStart | LoopEnd)


def _phases(
    late: Generator[Phase] | None, steps: Sequence[PoolStep], slots: Slots, job_context: JobContext
) -> Generator[Phase]:
    """Once it has been advanced, closing it closes `late`, whose helpers are still at work."""
    if late is None:
        yield NO_PHASE
    else:
        yield from late
    for step in steps:
        yield from step.phases(slots, job_context)
