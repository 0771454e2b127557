"""One item's way through the stages: a coroutine that resumes wherever its last wait ended."""

import contextvars
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from ...errors import JobCancelled, ValidationError
from ...memory.ordering.shared_error import Failure
from ...runtime.completion import DONE, Completion, call_flat
from ...runtime.metrics import now
from ...runtime.priority import Priority
from ..core import Core
from ..frontends.task import AsyncCall
from ..jobs.job import Job
from ..jobs.state import JobState
from ..leaves import ATOMS
from ..options import Options
from ..tensors import Held
from .copies import can_copy_now, copy_arguments
from .limiter import Limiter
from .stage import BoundStage, timeout_error

#: Results that the next stage takes as they are. Any other is passed as the job that made it, so
#: that its containers count as that stage's own.
_PASSED_BARE = frozenset([*ATOMS, np.ndarray, Held])


class ItemWindow(Protocol):
    """The window that an item is in."""

    #: Whether its items come from the stream's source, so that their memory is the caller's.
    reads_source: bool
    #: Whether a thread of its own reads that source, so that a long copy holds up no loop.
    is_fed_by_thread: bool
    #: With "drop-oldest", where an item waits that came when the window was full.
    entrance: Limiter | None
    #: Makes the consumer look again at what it waits for.
    wake_consumer: Callable[[], None]

    def pause(self, item: "Item") -> None:
        """Takes no more items until `resume`, as this one has no place in the order yet."""

    def resume(self, item: "Item") -> None: ...


class _Gate(JobState):
    """Holds back a job that has its place in the order already, until its item's turn comes."""

    def open(self) -> None:
        call_flat(self.core.system.log.leave(self, wrote=True))


class Item:
    """Its coroutine owns it until it is done. Other threads only `cancel`, `drop` or `expire` it.

    Those set a flag and then look for a wait to end. The coroutine notes each wait and then looks
    at the flag, so one of them sees the other.
    """

    __slots__ = (
        "_core",
        "_expired",
        "_has_advanced",
        "_limiter",
        "_maker",
        "_ran",
        "context",
        "drop_error",
        "failure",
        "is_cancelled",
        "is_done",
        "running",
        "slot",
        "source",
        "stage",
        "turn",
        "value",
    )

    def __init__(self, core: Core, source: Any, value: Any, context: contextvars.Context) -> None:
        self._core = core
        self.context = context
        #: What the stream's source gave.
        self.source = source
        #: The next stage's argument, and the job that returned it.
        self.value = value
        self._maker: JobState | None = None
        self.failure: Failure | None = None
        #: The stage that it is in, or failed in.
        self.stage: BoundStage | None = None
        #: What it waits for, if anything: a limiter, one of `max_jobs`, or the stage's work.
        self.turn: Completion[None] | None = None
        self.slot: Completion[None] | None = None
        self.running: JobState | AsyncCall | None = None
        self.is_done = self.is_cancelled = self._has_advanced = False
        #: The error with which `drop` ends it.
        self.drop_error: JobCancelled | None = None
        self._expired: JobState | AsyncCall | None = None
        #: The last that it entered.
        self._limiter: Limiter | None = None
        self._ran = 0.0

    async def pass_through(self, stages: Sequence[BoundStage], owner: ItemWindow) -> None:
        """Returns with `value` or `failure` set."""
        # The first stage must read the caller's memory at this place in the order, or a copy of it.
        is_callers = owner.reads_source and type(self.value) not in ATOMS
        stage = self.stage = stages[0]
        if is_callers and (owner.entrance or stage.needs_own_copy):
            await self._copy(owner, stage.options.priority)
            is_callers = False
        if owner.entrance and self.failure is None:
            await self._wait_for(self._enter(owner.entrance))
        for stage in stages:
            if self.failure is not None:
                return
            self.stage, self._ran = stage, 0.0
            arrived, retries = now(), 0
            turn = DONE if stage.limiter is None else self._enter(stage.limiter)
            if turn is not DONE and (stage.is_async or not is_callers):
                await self._wait_for(turn)
                turn = DONE
            while self.failure is None:
                if stage.is_async:
                    await self._run_task(stage)
                else:
                    await self._run_job(owner, stage.work, stage.options, stage.keeps, turn)
                if self.failure is None or retries == stage.retries or not self._can_retry():
                    break
                self.failure, retries = None, retries + 1
            if self.failure is None or not (self.is_cancelled or self.is_dropped):
                waited = now() - arrived - self._ran
                stage.counters.add(waited, self._ran, retries, self.failure is not None)
            self._has_advanced, is_callers = True, False
            if stage.releases is not None:
                stage.releases.leave(self)

    @property
    def is_dropped(self) -> bool:
        return self.failure is not None and self.failure.error is self.drop_error

    def decline(self) -> None:
        """Nobody will read its result, so its error isn't reported as unseen either."""
        if (failure := self.failure) is not None:
            self.failure = None
            failure.take()

    def cancel(self) -> None:
        """Its `is_cancelled` must have been set."""
        for wait in (self.turn, self.slot):
            if wait is not None:
                wait.finish(error=_cancellation())
        if (running := self.running) is not None:
            running.cancel()

    def drop(self) -> bool:
        """Ends it if it waits for its turn, or its first stage has yet to start."""
        error = self.drop_error = self.drop_error or JobCancelled("the item was dropped")
        turn, slot, running = self.turn, self.slot, self.running
        if turn is not None:
            return turn.finish(error=error)
        if self._has_advanced:
            return False
        if slot is not None:
            return slot.finish(error=error)
        return isinstance(running, JobState) and running.abort(Failure(error))

    def expire(self, moment: float) -> float | None:
        """Cancels its attempt if that has overrun the timeout. Otherwise, when it would have."""
        running, stage = self.running, self.stage
        if running is None or stage is None or stage.timeout is None or running.started_at is None:
            return None
        if (deadline := running.started_at + stage.timeout) > moment:
            return deadline
        self._expired = running
        running.cancel()
        return None

    async def _copy(self, owner: ItemWindow, priority: Priority) -> None:
        core = self._core
        if can_copy_now(core.system, self.value, owner.is_fed_by_thread):
            self.value = copy_arguments(self.value)
        else:
            options = attrs.evolve(core.default_options, priority=priority)
            await self._run_job(owner, copy_arguments, options, False, DONE)

    def _enter(self, limiter: Limiter) -> Completion[None]:
        self._limiter = limiter
        if (turn := limiter.enter(self)) is DONE:
            self.failure = limiter.poison
        return turn

    async def _wait_for(self, turn: Completion[None]) -> None:
        assert self._limiter is not None
        self.turn = turn
        await self._wait(turn)
        self.turn, self.failure = None, self.failure or self._limiter.poison

    async def _wait(self, completion: Completion[None]) -> None:
        if self.is_cancelled:
            self.cancel()
        try:
            await completion
        except JobCancelled as error:
            self.failure = Failure(error.with_traceback(None))

    async def _run_job(
        self, owner: ItemWindow, work: Any, options: Options, keeps: bool, turn: Completion[None]
    ) -> None:
        """The job takes its place in the order at once, and starts when `turn` is done."""
        core, gate, value = self._core, None, self.value
        if self.is_cancelled:
            self.failure = Failure(_cancellation())
            return
        if self._maker is not None and type(value) not in _PASSED_BARE:
            value = Job[Any](self._maker)
        if turn is not DONE:
            gate = _Gate(core, "", options.priority)
            options = attrs.evolve(options, after=(*options.after, Job(gate)), names_others=True)
        needs_slot = not core.admission.try_take()
        try:
            if needs_slot and not await self._take_slot(owner, options):
                return
            job = self.running = self.context.run(
                core.submit, work, (value,), options, keeps, False
            )
        except BaseException as error:
            self.failure = Failure(error)
            return
        finally:
            if needs_slot:
                owner.resume(self)
        if core.system.open_maps:
            owner.wake_consumer()
        if gate is not None:
            await self._wait_for(turn)
            if self.failure is not None:
                job.cancel()
            gate.open()
        if not job.is_done:
            if self.is_cancelled:
                job.cancel()
            await job.completion
        self._collect(job)
        if job.failure is None:
            self._maker = job
        elif options.writes and (job.has_written or type(job.failure.error) is not JobCancelled):
            assert self._limiter is not None
            self._limiter.poison = job.failure

    async def _take_slot(self, owner: ItemWindow, options: Options) -> bool:
        admission = self._core.admission
        owner.pause(self)
        granted = self.slot = admission.request(options.priority, options.wait)
        await self._wait(granted)
        self.slot = None
        if self.failure is not None:
            admission.withdraw(granted, options.priority)
        return self.failure is None

    async def _run_task(self, stage: BoundStage) -> None:
        call = functools.partial(stage.work, self.value)
        task = self.running = AsyncCall(f"the stage {stage.name}", call, self.context.copy())
        if self.is_cancelled:
            task.cancel()
        self._core.frontend.start(task)
        await task.completion
        self._collect(task)
        if task.failure is None:
            self._maker = None

    def _collect(self, ended: JobState | AsyncCall) -> None:
        self.running = None
        if ended.started_at is not None:
            self._ran += max(now() - ended.started_at - ended.gave_way, 0.0)
        if ended.failure is None:
            self.value = ended.value
            if ended.value.__class__ is types.CoroutineType:
                ended.value.close()
                message = f"{ended.name} returned a coroutine: make it `async def`, and await that"
                self.failure = Failure(ValidationError(message))
        elif self._expired is ended and (stage := self.stage) and stage.timeout:
            ended.failure.take()
            self.failure, self._expired = Failure(timeout_error(stage.name, stage.timeout)), None
        else:
            self.failure = self.failure or ended.failure

    def _can_retry(self) -> bool:
        assert self.failure is not None
        is_stopped = self.is_cancelled or self.is_dropped
        return isinstance(self.failure.take(), Exception) and not is_stopped


def _cancellation() -> JobCancelled:
    return JobCancelled("the stream has ended")
