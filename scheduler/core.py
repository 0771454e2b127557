"""The one scheduler behind every front end: it admits jobs, and opens and closes all else."""

import atexit
import contextvars
import functools
import inspect
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..devices.device import Device, DeviceEntry
from ..errors import UnsupportedError, ValidationError
from ..runtime.completion import Completion, all_of, carry_on, spawn
from ..runtime.pytree import kind_of
from ..workloads.pipeline import Recordable
from .frontends.frontend import Frontend
from .jobs.arguments import Arguments
from .jobs.calling import FunctionCall
from .jobs.function_job import FunctionJob
from .jobs.pipeline_job import PipelineJob
from .jobs.state import JobState, cancel_together
from .leaves import ATOMS
from .observation import Observer, observe
from .options import Options
from .services import Services

T = TypeVar("T")

_NO_KEYWORDS: dict[str, Any] = {}


class Core(Services):
    def __init__(
        self,
        frontend: Frontend,
        entries: Sequence[DeviceEntry] | None,
        memory_limit: int | None,
        max_jobs: int,
    ) -> None:
        super().__init__(frontend, entries, memory_limit, max_jobs)
        self.default_options = Options(self.planner.choice(None))
        #: An entry for each caller whose work ended within `run`, while other tasks have a turn.
        self.pausing: list[None] = []
        #: Each is told of every job. Any thread may add or remove one, by one atomic call.
        self.observers: list[Observer] = []
        self._closing, self._closed = Completion[None](), Completion[None]()
        atexit.register(self._stop_at_exit)

    def select(self, device: Any) -> Sequence[Device]:
        return self.devices if device is None else self.planner.choice(device).devices

    def submit(
        self, work: Any, args: tuple[Any, ...], options: Options, keeps: bool, waits: bool
    ) -> JobState:
        """Starts a job in the slot that the caller has taken, or frees that and raises.

        `keeps` says that later jobs may name this one, so its results stay on their device.
        `waits` says that the caller has nothing else to do, so it may poll for a short job.
        """
        try:
            if self.system.closed_because is not None:
                self.system.check_open()
            job_state = self.prepare(work, args, options, keeps)
        except BaseException:
            self.admission.leave()
            raise
        if self.observers:
            observe(job_state, options, self.observers)
        if job_state.has_entered:
            job_state.resume()
        else:
            job_state.enter(waits)
        return job_state

    def prepare(
        self,
        work: Any,
        args: tuple[Any, ...],
        options: Options,
        keeps: bool,
        explains: bool = False,
    ) -> JobState:
        """A job that has no place in the order yet."""
        kwargs = _NO_KEYWORDS
        if type(work) is functools.partial:  # its arrays are arguments like any others
            work, args, kwargs = unwrap_partial(work, args)
        if isinstance(work, Recordable):
            arguments = Arguments(self.system, args, kwargs, options)
            return PipelineJob(self, work, arguments, options, keeps, explains)
        name = check_function(work)
        if (executor := options.choice.executor) is None:
            allowed = ", ".join(device.name for device in options.choice.devices)
            raise UnsupportedError(
                f"{name} is a plain function, which only the CPU pool (td.Cpu) and td.Processes"
                f" run, and this job may only use {allowed}. If it is made of NumPy calls, mark it"
                " @td.pipeline"
            )
        arguments = None
        if kwargs or options.names_others or (args and not ATOMS.issuperset(map(type, args))):
            arguments = Arguments(self.system, args, kwargs, options)
            args, kwargs = arguments.args, arguments.kwargs
        call = FunctionCall(executor, work, args, kwargs, contextvars.copy_context(), arguments)
        return FunctionJob(self, name, options, call, keeps)

    def cancel_all(self) -> None:
        cancel_together(list(self.admission.pending))

    async def close(self, after_error: bool) -> None:
        """Waits for the jobs, or cancels them. Whatever happens, they have ended afterwards."""
        system = self.system
        if system.is_forked:
            return
        if not self._closing.finish():  # another thread was first
            await self.frontend.wait(self._closed)
            return
        system.closed_because = "the scheduler is closed"
        if after_error or not self.admission.pending.isdisjoint(system.held_up_by_own_maps()):
            self.cancel_all()
        try:
            await in_thread(self.frontend, self._shut_down, self.cancel_all)
        except BaseException as late:
            # A cancellation must not take the place of the error that ended the block.
            if not after_error or isinstance(late, Exception | KeyboardInterrupt):
                raise
        finally:
            unseen = self.failures.take_unseen()
            self._closed.finish()
        if unseen and not after_error:
            raise BaseExceptionGroup("jobs failed, and nobody asked for their results", unseen)

    def _stop_at_exit(self) -> None:
        """A thread that returns from a driver into a dying interpreter aborts the process.

        Users' functions aren't waited for, as they may never end.
        """
        if self.system.is_forked or not self._closing.finish():
            return
        self.system.closed_because = "the interpreter is exiting"
        job_states = list(self.admission.pending)
        cancel_together(job_states)
        all_of([each.completion for each in job_states if isinstance(each, PipelineJob)]).block()
        for device in self.roster.stop_opening():
            device.stop_at_exit()
        self.system.background.close()
        self.system.reaper.close()
        self.failures.take_unseen()
        self._closed.finish()

    def _shut_down(self) -> None:
        atexit.unregister(self._stop_at_exit)
        self.admission.drain().block()
        try:
            results = [each for each in list(self.system.storages) if each.is_result]
            for fetch in [storage.bring_to_host() for storage in results]:
                fetch.block()
        finally:
            self.bodies.close()
            for device in self.roster.stop_opening():
                device.close()
            self.planner.forget()
            self.system.close()


async def in_thread(
    frontend: Frontend, function: Callable[[], T], cancel: Callable[[], object] = carry_on
) -> T:
    """Calls a blocking function on a thread of its own, which is gone when this returns."""
    outcome = Completion[T]()

    async def call() -> T:
        return function()

    thread = threading.Thread(target=lambda: spawn(call()).forward_to(outcome), name="treadle")
    thread.start()
    try:
        await frontend.wait(outcome, cancel)
    finally:
        if outcome.done:
            thread.join()
    return outcome.unwrap()


def unwrap_partial(work: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    keywords: dict[str, Any] = {}
    while kind_of(work) is functools.partial:
        work, args, keywords = work.func, (*work.args, *args), work.keywords | keywords
    return work, args, keywords


def is_recordable(work: Any) -> bool:
    return isinstance(unwrap_partial(work, ())[0], Recordable)


def check_function(work: Any) -> str:
    """Its name."""
    if type(work) is types.FunctionType and not work.__code__.co_flags & _ASYNC:
        return work.__name__
    if not callable(work):
        if inspect.iscoroutine(work):
            work.close()
        raise ValidationError(
            f"work must be callable, not {type(work).__name__}:"
            " write run(function, argument), not run(function(argument))"
        )
    name = getattr(work, "__name__", None) or type(work).__name__
    if (code := getattr(work, "__code__", None)) is not None and code.co_flags & _ASYNC:
        raise ValidationError(
            f"work must not be async, as it runs on a thread: await {name} itself"
        )
    return name


_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
