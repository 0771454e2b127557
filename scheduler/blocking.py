"""The scheduler for plain threads: the same calls, without `await`."""

import _thread
import atexit
import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, Literal, Self, TypeVar, Unpack, overload

from ..devices.cpu.cpu_entry import Cpu
from ..devices.opencl.opencl_entry import OpenCL
from ..devices.processes.processes_entry import Processes
from ..memory.handle import BaseHandle
from ..memory.info import Array
from ..memory.kinds import MemorySource
from ..memory.manager import WorkingMemoryManager
from ..runtime.completion import all_of
from .api import DEFAULT_MAX_JOBS, Scheduler, SchedulerBase, open_core
from .core import Core
from .frontends.on_threads import ThreadFrontend, complete
from .jobs.job import BaseJob, state_of
from .options import JobOptions, parse_options
from .planning.explanation import Explanation
from .streaming.batching import BlockingBatched
from .streaming.collation import Collate
from .streaming.stage import Stages
from .streaming.stats import StreamStats
from .streaming.stream import Outcome, Overflow, Stream
from .submission import run

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

#: The longest that an exit waits for a dropped scheduler that is in the middle of closing.
_EXIT_SECONDS = 10.0


class BlockingJob(BaseJob, Generic[T_co]):
    """A `Job` whose waits block."""

    __slots__ = ()

    def wait(self) -> None:
        complete(self._wait())

    def result(self) -> T_co:
        return complete(self._result())

    def __getitem__(self, key: Any) -> "BlockingJob[Any]":
        return BlockingJob(self._state, (*self._path, key))


class BlockingHandle(BaseHandle):
    """An `ITensorHandle` whose waits block."""

    __slots__ = ()

    def map(self, mode: Literal["r", "w", "rw"] = "rw") -> AbstractContextManager[Array]:
        return _entered(self._map(mode))

    def export(self, source: MemorySource = MemorySource.MALLOC) -> Any:
        return complete(self._export(source))

    def close(self) -> None:
        complete(self._close())

    aclose = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class BlockingStream(Iterator[T]):
    """A `Stream` whose waits block."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    @property
    def dropped(self) -> int:
        return self._stream.dropped

    @property
    def stats(self) -> StreamStats:
        return self._stream.stats

    def __next__(self) -> T:
        try:
            return complete(anext(self._stream))
        except StopAsyncIteration:
            raise StopIteration from None


class BlockingScheduler(SchedulerBase):
    """`Scheduler` for code without an event loop. Any thread may use it, except its own workers.

    Use it in a `with` block, or call `close`. Ctrl-C cancels a call, as cancelling a task would.
    One that is dropped unclosed gives a `ResourceWarning`, and closes once its jobs have ended.
    """

    def __init__(
        self,
        devices: Sequence[Cpu | OpenCL | Processes] | None = None,
        memory_limit: int | None = None,
        max_jobs: int = DEFAULT_MAX_JOBS,
    ) -> None:
        core = complete(open_core(ThreadFrontend(), devices, memory_limit, max_jobs))
        super().__init__(core)
        self._scheduler = Scheduler(core)
        self.memory = WorkingMemoryManager(core.system, core.select, BlockingHandle)
        weakref.finalize(self, _close_dropped, core).atexit = False

    def run(self, work: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]) -> T:
        core = self._core
        parsed = parse_options(options, core.planner) if options else core.default_options
        return complete(run(core, work, args, parsed))

    def submit(
        self, work: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]
    ) -> BlockingJob[T]:
        job = complete(self._scheduler.submit(work, *args, **options))
        return BlockingJob(*state_of(job))

    @overload
    def map(
        self,
        work: Stages[T],
        items: Iterable[Any],
        *,
        ordered: bool = ...,
        outcomes: Literal[False] = ...,
        ahead: int | None = ...,
        overflow: Overflow = ...,
        progress: bool = ...,
        **options: Unpack[JobOptions],
    ) -> AbstractContextManager[BlockingStream[T]]: ...
    @overload
    def map(
        self,
        work: Stages[T],
        items: Iterable[Any],
        *,
        ordered: bool = ...,
        outcomes: Literal[True],
        ahead: int | None = ...,
        overflow: Overflow = ...,
        progress: bool = ...,
        **options: Unpack[JobOptions],
    ) -> AbstractContextManager[BlockingStream[Outcome[T]]]: ...
    @contextlib.contextmanager
    def map(self, work: Any, items: Any, **options: Any) -> Generator[BlockingStream[Any]]:
        with _entered(self._scheduler.map(work, items, **options)) as stream:
            yield BlockingStream(stream)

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
    ) -> BlockingBatched[T]:
        call = self._scheduler.batched(
            work,
            max_size=max_size,
            max_delay=max_delay,
            max_waiting=max_waiting,
            collate=collate,
            key=key,
            **options,
        )
        return BlockingBatched(call, self)

    def explain(
        self, work: Callable[..., Any], /, *args: Any, **options: Unpack[JobOptions]
    ) -> Explanation:
        return complete(self._scheduler.explain(work, *args, **options))

    def close(self) -> None:
        """Waits for the jobs. Errors that nobody looked at are then raised as a group."""
        self._core.check_caller()
        complete(self._core.close(after_error=False))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        complete(self._core.close(after_error=kind is not None))


def _close_dropped(core: Core) -> None:
    """A finalizer, so it may be on any thread and under any lock, and must wait for nothing."""
    if core.system.closed_because is not None:
        return
    # An interpreter that exits takes this for good: a close has then ended, or will never begin.
    closing = threading.Lock()
    at_exit = atexit.register(functools.partial(closing.acquire, timeout=_EXIT_SECONDS))

    def close() -> None:
        all_of([job_state.completion for job_state in core.admission.pending.copy()]).block()
        with closing:
            complete(core.close(after_error=True))
            atexit.unregister(at_exit)

    # Even `Thread.start` waits, so a bare thread does that.
    _thread.start_new_thread(threading.Thread(target=close, name="treadle", daemon=True).start, ())
    message = "a td.BlockingScheduler was never closed: use it in a `with` block, or call close()"
    warnings.warn(message, ResourceWarning, stacklevel=3)


@contextlib.contextmanager
def _entered(manager: AbstractAsyncContextManager[T]) -> Generator[T]:
    entered = [complete(manager.__aenter__())]
    try:
        yield entered.pop()
    except BaseException as error:
        complete(manager.__aexit__(type(error), error, error.__traceback__))
        raise
    complete(manager.__aexit__(None, None, None))
