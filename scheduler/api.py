"""The scheduler, as users of trio and asyncio see it."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeVar, Unpack, overload

import attrs
import sniffio

from ..devices.cpu.cpu_entry import Cpu
from ..devices.device import Device
from ..devices.opencl.opencl_entry import OpenCL
from ..devices.processes.processes_entry import Processes
from ..devices.roster import check_entries
from ..errors import ValidationError
from ..memory.handle import ITensorHandle
from ..memory.manager import WorkingMemoryManager
from ..runtime.validation import check_count
from .core import Core, in_thread
from .explaining import explain
from .frontends.frontend import Frontend, defers_ctrl_c
from .jobs.job import Job
from .options import JobOptions, parse_options
from .planning.explanation import Explanation
from .profile import Profile
from .streaming.batching import Batched
from .streaming.collation import Collate
from .streaming.stage import Stages
from .streaming.stream import Outcome, Overflow, Stream, open_stream
from .submission import run, submit

T = TypeVar("T")

DEFAULT_MAX_JOBS = 1 << 17


@attrs.frozen
class Stats:
    """Counts since the scheduler opened."""

    #: Functions called and kernels run; each chunk of a streamed kernel is one.
    launches: int
    builds: int
    copies: int
    bytes_copied: int
    #: What counts against `memory_limit`: jobs' working memory, and tensors kept on devices.
    bytes_in_use: int
    peak_bytes: int
    jobs_pending: int


class SchedulerBase:
    """The calls that never wait."""

    def __init__(self, core: Core) -> None:
        self._core = core

    @property
    def devices(self) -> Sequence[Device]:
        """The first look on a machine waits while its CPU's OpenCL driver is probed."""
        return self._core.roster.listing()

    def stats(self) -> Stats:
        metrics, budget = self._core.system.metrics, self._core.system.budget
        return Stats(
            metrics.launches,
            metrics.builds,
            metrics.copies,
            metrics.bytes_copied,
            budget.in_use,
            budget.peak,
            len(self._core.admission.pending),
        )

    def profile(self, max_events: int = 100_000) -> Profile:
        """Records what runs during `with scheduler.profile() as profile:`.

        It keeps the latest `max_events` events, and totals of them all.
        """
        check_count("max_events", max_events)
        names = [device.name for device in self._core.devices]
        return Profile(self._core.system.metrics, max_events, names)

    def __repr__(self) -> str:
        names = ", ".join(device.name for device in self._core.devices)
        return f"<{type(self).__name__} on {names}>"


def core_of(scheduler: object) -> Core:
    if not isinstance(scheduler, SchedulerBase):
        raise ValidationError(f"scheduler must be an open scheduler, not {scheduler!r}")
    return scheduler._core  # pyright: ignore[reportPrivateUsage]


class Scheduler(SchedulerBase):
    """Get one from `open_scheduler`. Any task of the loop that opened it may use it."""

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.memory = WorkingMemoryManager(core.system, core.select, ITensorHandle)

    @defers_ctrl_c
    async def run(self, work: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]) -> T:
        """Runs a function, pipeline, graph or workload, and returns its result.

        If this call is cancelled, so is the job, and the call ends once the job has let go of the
        caller's memory: after the running function, or the current tile of a built-in workload.
        """
        core = self._core
        parsed = parse_options(options, core.planner) if options else core.default_options
        return await run(core, work, args, parsed)

    @defers_ctrl_c
    async def submit(
        self, work: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """Starts a job, waiting only if `max_jobs` are pending. If cancelled, there is no job."""
        core = self._core
        parsed = parse_options(options, core.planner) if options else core.default_options
        return Job(await submit(core, work, args, parsed))

    @overload
    def map(
        self,
        work: Stages[T],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = ...,
        outcomes: Literal[False] = ...,
        ahead: int | None = ...,
        overflow: Overflow = ...,
        progress: bool = ...,
        **options: Unpack[JobOptions],
    ) -> AbstractAsyncContextManager[Stream[T]]: ...
    @overload
    def map(
        self,
        work: Stages[T],
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = ...,
        outcomes: Literal[True],
        ahead: int | None = ...,
        overflow: Overflow = ...,
        progress: bool = ...,
        **options: Unpack[JobOptions],
    ) -> AbstractAsyncContextManager[Stream[Outcome[T]]]: ...
    def map(
        self,
        work: Any,
        items: Any,
        *,
        ordered: bool = True,
        outcomes: bool = False,
        ahead: int | None = None,
        overflow: Overflow = "wait",
        progress: bool = False,
        **options: Unpack[JobOptions],
    ) -> AbstractAsyncContextManager[Stream[Any]]:
        """Streams items through `work`, or through a list of stages, `ahead` items at a time.

        Use it as `async with scheduler.map(...) as results: async for result in results: ...`.
        A failure ends the stream, unless `outcomes` is true. Leaving the block cancels the rest.
        With `overflow="drop-oldest"` the source never waits: the oldest waiting item makes room.
        """
        return open_stream(
            self._core,
            work,
            items,
            options,
            ordered=ordered,
            outcomes=outcomes,
            ahead=ahead,
            overflow=overflow,
            progress=progress,
        )

    def batched(
        self,
        work: Callable[..., T],
        *,
        max_size: int = 32,
        max_delay: float = 0.002,
        max_waiting: int | None = None,
        collate: Collate | None = None,
        key: Callable[..., Hashable] | None = None,
        **options: Unpack[JobOptions],
    ) -> Batched[T]:
        """An async callable that runs concurrent calls of one shape as one job.

        Their arrays are stacked along a new first axis, and each caller gets a copy of its row,
        or its entry of a `td.Each`. Recorded work that mixes rows runs for each caller alone.
        A batch starts when it has `max_size` calls, or `max_delay` seconds after its first. Beyond
        `max_waiting` unanswered calls, more wait for room, or raise `Busy` with `wait=False`.

        `collate` takes the list of the calls' argument tuples and returns the work's, in place of
        stacking. Only calls with an equal `key(*args)` share a batch.
        """
        parsed = parse_options(options, self._core.planner)
        return Batched(
            self._core,
            work,
            parsed,
            max_size=max_size,
            max_delay=max_delay,
            max_waiting=max_waiting,
            collate=collate,
            key=key,
        )

    async def explain(
        self, work: Callable[..., Any], /, *args: Any, **options: Unpack[JobOptions]
    ) -> Explanation:
        """The plan that `run` would follow now: kernels, devices, copies, memory, and why."""
        return await explain(self._core, work, args, parse_options(options, self._core.planner))


@contextlib.asynccontextmanager
@defers_ctrl_c
async def open_scheduler(
    devices: Sequence[Cpu | OpenCL | Processes] | None = None,
    memory_limit: int | None = None,
    max_jobs: int = DEFAULT_MAX_JOBS,
) -> AsyncGenerator[Scheduler]:
    """Opens the CPU pool and every OpenCL device that works, or the `devices` given.

    `memory_limit` bounds working memory, in bytes. Leaving the block waits for the jobs, or
    cancels them if there is an exception. Errors that nobody looked at are then raised as a group.
    """
    core = await open_core(_current_frontend(), devices, memory_limit, max_jobs)
    try:
        yield Scheduler(core)
    except BaseException:
        await core.close(after_error=True)
        raise
    await core.close(after_error=False)


async def open_core(frontend: Frontend, devices: Any, memory_limit: Any, max_jobs: Any) -> Core:
    entries = check_entries(devices)
    check_count("max_jobs", max_jobs)
    if memory_limit is not None:
        check_count("memory_limit", memory_limit)
    opened: list[Core] = []
    try:
        await in_thread(
            frontend, lambda: opened.append(Core(frontend, entries, memory_limit, max_jobs))
        )
    except BaseException:
        for core in opened:
            await core.close(after_error=True)
        raise
    return opened[0]


def _current_frontend() -> Frontend:
    """Each is imported here, so that a program loads only the loop that it uses."""
    if sniffio.current_async_library() == "trio":
        from .frontends.on_trio import TrioFrontend

        return TrioFrontend()
    from .frontends.on_asyncio import AsyncioFrontend

    return AsyncioFrontend()
