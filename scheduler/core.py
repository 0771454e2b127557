"""The one scheduler behind every front end: it admits jobs, and opens and closes all else."""

import atexit
import contextvars
import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..devices.cpu.device import CpuPool
from ..devices.cpu.library_threads import apply_blas_limit
from ..devices.device import Device, DeviceEntry
from ..devices.roster import Roster
from ..errors import UnsupportedError, ValidationError
from ..memory.system import MemorySystem
from ..runtime.completion import Completion, all_of, carry_on, spawn
from ..runtime.pytree import kind_of
from ..workloads.pipeline import Recordable
from .admission import Admission
from .calling import FunctionCall
from .failures import Failures
from .frontends.frontend import Frontend
from .function_job import FunctionJob
from .intake import Intake
from .leaves import ATOMS
from .operands import Surveyor
from .options import Options
from .pipeline_job import PipelineJob
from .planning.placement import Placement
from .planning.planner import Planner
from .ticket import Ticket, cancel_together

T = TypeVar("T")

_NO_KEYWORDS: dict[str, Any] = {}


class Core:
    """Each part guards itself. The rest changes by atomic calls: a race costs a second warning."""

    def __init__(
        self,
        frontend: Frontend,
        entries: Sequence[DeviceEntry] | None,
        memory_limit: int | None,
        max_jobs: int,
    ) -> None:
        """Blocks, while drivers load."""
        self.frontend = frontend
        self.system = MemorySystem(frontend, memory_limit)
        try:
            self.roster = Roster(entries, self.system)
        except BaseException:
            self.system.close()
            raise
        self.devices, self.pool = self.roster.devices, self.roster.pool
        self.admission = Admission(self.system, max_jobs, "max_jobs")
        self.failures = Failures()
        self.placement = Placement()
        self.planner = Planner(self.system, self.roster, self.placement)
        self.surveyor = Surveyor(self.system)
        self.default_options = Options(self.planner.choice(None))
        #: An entry for each caller whose work ended within `run`, while other tasks have a turn.
        self.pausing: list[None] = []
        self._warned: set[tuple[str, int]] = set()
        self._closing, self._closed = Completion[None](), Completion[None]()
        atexit.register(self._stop_at_exit)

    def check_caller(self) -> None:
        if self.frontend.thread not in (None, threading.get_ident()):
            self.system.check_open()
            raise ValidationError(
                "this scheduler belongs to the event loop that opened it;"
                " td.BlockingScheduler can be used from any thread"
            )
        if self.pool is not None and self.pool.workers.includes_caller():
            raise ValidationError(
                "a job can't call its own scheduler, as all the workers might end up waiting for"
                " each other: pass one job to the next as an argument instead"
            )

    def select(self, device: Any) -> Sequence[Device]:
        return self.devices if device is None else self.planner.choice(device).devices

    def warn_once(self, message: str, filename: str, line: int) -> None:
        if (filename, line) not in self._warned:
            warnings.warn_explicit(message, RuntimeWarning, filename, line)
            self._warned.add((filename, line))

    def submit(
        self, work: Any, args: tuple[Any, ...], options: Options, keeps: bool, waits: bool
    ) -> Ticket:
        """Starts a job in the slot that the caller has taken, or frees that and raises.

        `keeps` says that later jobs may name this one, so its results stay on their device.
        `waits` says that the caller has nothing else to do, so it may see a brief job through.
        """
        try:
            self.system.check_open()
            ticket, intake = self.prepare(work, args, options, keeps)
        except BaseException:
            self.admission.leave()
            raise
        self.admission.pending.add(ticket)
        if intake is None:
            ticket.is_in_log = keeps
            ticket.begin()
            return ticket
        ticket.exports = intake.exports
        log = self.system.log
        if type(ticket) is not PipelineJob:
            if self._enter(ticket, intake):
                ticket.begin()
            return ticket
        if not intake.needs and log.is_empty and self.frontend.thread:
            # Nothing is ahead of it, and nobody else can submit, so it needs a place in the log
            # only if it is still running after this.
            ticket.begin_here(waits)
            if not ticket.is_over:
                log.enter_running(ticket, *intake.regions())
        elif self._enter(ticket, intake):
            ticket.begin_here(waits)
        if not waits:
            for device in self.devices:
                device.collect()
        return ticket

    def _enter(self, ticket: Ticket, intake: Intake) -> bool:
        """Gives a job its place in the order. If true, it may begin now."""
        if intake.read or intake.outs:
            ticket.reads, ticket.writes = intake.regions()
        ticket.needs = intake.needs
        for need in intake.needs:
            need.add_dependent(ticket)
        return self.system.log.enter(ticket, intake.needs)

    def prepare(
        self, work: Any, args: tuple[Any, ...], options: Options, keeps: bool
    ) -> tuple[Ticket, Intake | None]:
        """A job that has no place yet, and what it depends on, if anything."""
        kwargs = _NO_KEYWORDS
        if type(work) is functools.partial:  # its arrays are arguments like any others
            work, args, kwargs = unwrap_partial(work, args)
        records = isinstance(work, Recordable)
        intake = None
        is_bare = not (records or kwargs or options.names_others)
        if not is_bare or (args and not ATOMS.issuperset(map(type, args))):
            intake = Intake(self.system, options)
            args = intake.take_all(args)
            kwargs = kwargs and {name: intake.take(each) for name, each in kwargs.items()}
            intake.check_writes()
            if records:
                return PipelineJob(self, work, args, kwargs, intake, options, keeps), intake
        name = check_function(work)
        if (pool := options.choice.pool) is None:
            allowed = ", ".join(device.name for device in options.choice.devices)
            raise UnsupportedError(
                f"{name} is a plain function, which only the CPU pool (td.Cpu) runs, and this job"
                f" may only use {allowed}. If it is made of NumPy calls, mark it @td.pipeline"
            )
        function: Any = work
        call = FunctionCall(pool, function, args, kwargs, contextvars.copy_context(), intake)
        ticket = FunctionJob(self, name, options.priority, call)
        ticket.keeps_locals = not keeps  # a `Job` would be in a cycle with them
        if intake is not None:
            ticket.out, ticket.out_at_submit = options.out, intake.out
        return ticket, intake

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
            apply_blas_limit()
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
        tickets = list(self.admission.pending)
        cancel_together(tickets)
        all_of([each.completion for each in tickets if isinstance(each, PipelineJob)]).block()
        self.roster.stop_opening()
        for device in self.devices:
            if not isinstance(device, CpuPool):
                device.close()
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
            self.roster.stop_opening()
            for device in self.devices:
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
