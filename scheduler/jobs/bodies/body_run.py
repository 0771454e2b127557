"""One run of a body that may break or be long: the thread that it is on, and its segments."""

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

import numpy as np

from ....errors import JobCancelled, ValidationError
from ....memory.info import Array
from ....runtime.completion import Completion, spawn
from ....runtime.metrics import now
from ....workloads.ir.dataflow import Call
from ....workloads.tracing import NotRecordable
from ...placement import Candidate
from ...planning.plan import Plan
from ...planning.plan_set import PlanSet
from ...tensors import Held
from ..arguments import resolve
from ..recorded_job import RecordedJob
from .history import History

T = TypeVar("T")

#: How long a caller's thread waits for a new body, before its task waits instead.
_FIRST_WAIT_SECONDS = 0.005
#: How long a body that breaks on its caller's thread waits for earlier jobs, which may need that.
_LONGEST_STALL_SECONDS = 5.0
#: About how long it takes to plan and build a segment.
_UNPLANNED_SECONDS = 0.3


class _Stopped(BaseException):
    """Unwinds a body whose job has failed or been cancelled."""


class BodyRun:
    """A job's `Runner`. The body's thread owns it until `ended`, and the job's coroutine after.

    The body never has one of the pool's workers, as it waits for them. Other threads use only the
    completions, and `_claim` to decide whether a body that is queued runs or is cancelled.
    """

    def __init__(self, job: RecordedJob, history: History, *, explains: bool = False) -> None:
        self._job, self._history, self._explains = job, history, explains
        self._choice = job.choice
        self.is_in_a_hurry = False
        self.memory_limit = job.core.system.budget.limit
        #: When the job may touch its tensors. It fails if that will never be.
        self.turn = Completion[None]()
        #: When the body first needs that, or has ended.
        self.stopped = Completion[None]()
        #: When it has ended, or has broken and so reads what it captures as a plain function does.
        self._released = Completion[None]()
        self.ended = Completion[None]()
        #: The error of a body that had touched nothing yet, which `submit` raises.
        self.rejection: BaseException | None = None
        #: How often it broke or was cut at each line, and the last segment that ran there.
        self.stops = Counter[tuple[str, bool]]()
        self.segments: dict[tuple[str, bool], Call] = {}
        self._stop = "", False
        self._error: BaseException | None = None
        self._claim = [None]
        self._is_early, self._is_first = False, not history.is_known
        #: The plans of those segments that had no kernels yet.
        self._unbuilt: dict[PlanSet, None] = {}
        self._started_at = now()
        self._loans = contextlib.AsyncExitStack()
        self._fetched: dict[int, tuple[Any, Array]] = {}
        #: The plain function's estimated seconds, and whether it would be allowed, or took over.
        self._estimate, self._has_rival, self._gave_up = 0.0, False, False
        self._tracing = 0.0

    @property
    def reading(self) -> Completion[None]:
        """What `submit` waits for, so that the body has seen its captured values as they were."""
        return self._released if self.turn.done else self.stopped

    def start_now(self, body: Callable[[], object]) -> bool:
        """Starts the body on a thread of its own, unless there are too many of those."""
        is_new, self._is_early = self._is_first, True
        is_started = self._job.core.bodies.start(functools.partial(self._serve, [body]), is_new)
        if is_started and is_new:
            _wait(self.stopped, _FIRST_WAIT_SECONDS)
        return is_started

    def start_on_worker(self, body: Callable[[], object]) -> None:
        """For a job whose turn has come."""
        self._job.core.bodies.workers.push(
            functools.partial(self._serve, [body]), self._job.priority
        )

    def adopt_caller(self) -> None:
        """For a body that was thought to be quick, and is under way on its caller's thread."""
        self.is_in_a_hurry = True
        self._claim.clear()

    async def complete(self) -> None:
        """Tells the body that it is the job's turn, and waits until it has ended."""
        job = self._job
        self.turn.finish()
        try:
            await job.until(self.ended)
        except JobCancelled:
            if not self._take_claim():
                await self.ended
            self._error = None
            raise
        self.raise_error()

    async def close(self, *, succeeded: bool) -> None:
        """Gives back the handles that the body had on the host, and notes what the job took."""
        self._fetched.clear()
        await self._loans.aclose()
        if succeeded and self.stops and not (self._explains or self.is_in_a_hurry):
            estimate = self._estimate if self._has_rival else float("inf")
            seconds, is_cold = now() - self._started_at, bool(self._unbuilt)
            self._history.note_segments(
                seconds, estimate, self._tracing, gave_up=self._gave_up, is_cold=is_cold
            )
            for plans in () if self._history.is_plain_quicker else self._unbuilt:
                plans.choose()  # which starts to plan

    def end(self) -> None:
        if not self.stops:
            if self._error is None:
                is_plain = self._job.has_traced_nothing and self.allows_numpy(sys.maxsize)
                self._history.note_whole(now() - self._started_at, is_plain=is_plain)
            elif self._is_early:
                self.rejection, self._job.is_rejected = self._error, True
        self.ended.finish()
        self.stopped.finish()
        self._released.finish()

    def raise_error(self) -> None:
        """Raises what the body ended with, and forgets it: its traceback leads back here."""
        error, self._error = self._error, None
        if error is not None:
            try:
                raise error
            finally:
                del error

    def allows_numpy(self, nbytes: int) -> bool:
        choice, limit, pool = self._choice, self.memory_limit, self._job.core.pool
        is_on_pool = pool is not None and (choice.is_free or choice.devices[0] is pool)
        return is_on_pool and (limit is None or nbytes <= limit)

    def report(self, seconds: float, tracing: float, nbytes: int, *, gave_up: bool) -> None:
        if self._error is not None:  # the body swallowed it
            raise _Stopped
        self._estimate, self._tracing, self._gave_up = seconds, tracing, gave_up
        self._has_rival = self._choice.is_free and self.allows_numpy(nbytes)

    def reach(self, why: NotRecordable, is_cut: bool) -> None:
        job, history, is_first = self._job, self._history, not self.stops
        self._stop = f"{why.filename}:{why.lineno}: {why.reason}", is_cut
        self.stops[self._stop] += 1
        if not is_cut or job.is_writer:
            history.breaks = True
            self._released.finish()
        if is_first:
            history.is_known, history.is_quick = True, False
            self._guard(self._wait_for_turn, why, is_cut)
        if job.is_cancelled or self._error is not None:
            raise self.fail(JobCancelled(f"the job {job.name} was cancelled"))

    def run(self, call: Call, outs: Sequence[Any]) -> Sequence[Any]:
        if self._explains:
            self.segments[self._stop], outs = call, ()
        results = self._guard(self._block_on, self._job.run_call(call, outs, True, self.pick))
        return [*outs, *results[len(outs) : len(call.dataflow.outputs)]]

    def pick(self, plans: PlanSet) -> Candidate[Plan] | None:
        """Planning takes the GIL from NumPy, so a first job does without until it has run long."""
        may_plan = (
            not (self.stops and self._is_first) or now() > self._started_at + _UNPLANNED_SECONDS
        )
        candidate = plans.choose(may_plan)
        if candidate is None or candidate is plans.interim or not candidate.plan.is_built:
            self._unbuilt[plans] = None
        return candidate

    def fetch(self, tensor: Any, *, is_own: bool) -> Array:
        tensor = resolve(tensor)
        if is_own:
            if isinstance(tensor, Held):
                block = self._guard(self._block_on, _settled(tensor))
                return tensor.extent.view(block).array()
            return tensor
        if id(tensor) not in self._fetched:
            array = tensor
            if isinstance(tensor, Held):
                loan = tensor.extent.on_host(tensor.is_written and not self._explains, self._job)
                array = self._guard(self._block_on, self._loans.enter_async_context(loan))
            if self._explains:
                array = np.array(array)
            self._job.has_written |= self._job.is_writer
            self._fetched[id(tensor)] = self._fetched[id(array)] = tensor, array
        return self._fetched[id(tensor)][1]

    def fail(self, error: BaseException) -> BaseException:
        self._error = self._error or error
        return _Stopped()

    def _take_claim(self) -> bool:
        try:
            self._claim.pop()  # which only one thread can do
        except IndexError:
            return False
        return True

    def _serve(self, body: list[Callable[[], object]]) -> None:
        """It takes the body out of the list, as a traceback would keep its arguments alive."""
        if not self._take_claim():
            return
        self._started_at = now()
        try:
            body.pop()()
        except BaseException as error:
            self.fail(error)
        self.end()

    def _guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """The scheduler's errors are the job's, whatever the body does to catch them."""
        try:
            return function(*args)
        except Exception as error:
            raise self.fail(error) from None

    def _block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        job = self._job
        job.is_with_caller = job.is_awaited = True
        outcome = spawn(coroutine)
        job.is_with_caller = job.is_awaited = False
        return outcome.unwrap() if outcome.done else outcome.block()

    def _wait_for_turn(self, why: NotRecordable, is_cut: bool) -> None:
        job = self._job
        if self._explains:
            job.require_ready()
            return
        if self.is_in_a_hurry:
            job.read_captures()
            job.enter(waits=False)
            if not _wait(self.turn, _LONGEST_STALL_SECONDS):
                raise ValidationError(
                    f"{job.name} needs its arrays' values for the first time, as {why}, and"
                    " earlier jobs hold them up: submit it again"
                )
        waited_from, had_turn = now(), self.turn.done
        self.stopped.finish()
        self.turn.block()
        self._started_at += now() - waited_from
        if is_cut and not (had_turn or job.is_writer):
            job.require_same_captures()


async def _settled(held: Held) -> Any:
    return await held.extent.storage.settle_on_host()


def _wait(completion: Completion[None], seconds: float) -> bool:
    arrived = threading.Event()
    completion.on_done(arrived.set)
    return arrived.wait(seconds)
