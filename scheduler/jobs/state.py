"""A job from the inside: waiting, ready, running, settled. `settle` releases everything."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from ...devices.device import Device
from ...errors import JobCancelled
from ...memory.allocation.memory_space import Abandonable, Stoppable
from ...memory.ordering.access_log import Access
from ...memory.ordering.shared_error import Failure, clear_locals
from ...runtime.completion import DONE, Completion, call_flat
from ...runtime.metrics import now
from ...runtime.priority import Priority
from ..services import Services

T = TypeVar("T")

# Guards the making of a job's completion, what it watches and who depends on it, for every job.
_lock = threading.Lock()
_CLAIMED: list[None] = []


class Releasable(Protocol):
    def release(self) -> None: ...


class JobState(Access):
    """Whoever claims it first, to run it or to abort it, is the one who settles it."""

    __slots__ = (
        "_claim",
        "_completion",
        "core",
        "culprit",
        "exports",
        "failure",
        "gave_way",
        "has_entered",
        "is_awaited",
        "is_cancelled",
        "is_done",
        "is_with_caller",
        "name",
        "needs",
        "ran_on",
        "started_at",
        "value",
    )

    # Most jobs never change these, so they stay with the class: setting each would cost every job.
    _watched: set[Stoppable] | None = None
    #: Those that wait on it by argument or `after`.
    dependents: "set[JobState] | None" = None
    #: The option as it was given, and a copy that the caller can't refill.
    out: Any = None
    out_at_submit: Any = None
    #: Stand-ins for its outputs, arranged like them, if their types are known beforehand.
    preview: Any = None
    #: Whether `value` has tensors that stay on a device.
    has_held = False
    #: Its result as the user has it, once it is delivered.
    received: Any = None
    is_delivered = False
    #: Whether an error keeps the variables of the work's frames, for a debugger.
    keeps_locals = False
    #: False if it waits for nothing, and nothing could ever wait for it.
    is_in_log = True
    #: Whether its body failed before it had its place in the order.
    is_rejected = False
    #: For a body that is still reading what it captures: `reading` ends that, or `rejection`.
    reader: Any = None
    #: Whether it has started on the caller's memory.
    has_written = False

    def __init__(self, core: Services, name: str, priority: Priority) -> None:
        self.core, self.name, self.priority = core, name, priority
        self.is_over = self.is_done = self.is_cancelled = self.has_entered = False
        #: See `JobContext`.
        self.is_with_caller = self.is_awaited = False
        self.gave_way = 0.0
        #: Made only if someone has to wait.
        self._completion: Completion[None] | None = None
        #: The device to blame if it fails now.
        self.culprit: Device | None = None
        #: When its work began, and the devices of the plan that it followed.
        self.started_at: float | None = None
        self.ran_on: Sequence[Device] = ()
        #: Its result as dependents get it, with tensors that stay on a device `Held`.
        self.value: Any = None
        self.failure: Failure | None = None
        #: The jobs that it depends on, by argument or `after`.
        self.needs: Sequence[JobState] = ()
        #: Released as it settles: what keeps the buffers under its arrays open, and observations.
        self.exports: Sequence[Releasable] = ()
        self._claim = [None]

    @property
    def completion(self) -> Completion[None]:
        if self.is_done:
            return DONE
        with _lock:
            if (completion := self._completion) is None:
                completion = self._completion = Completion[None]()
        if self.is_done:  # `settle` may have looked before it was made
            completion.finish()
        return completion

    @property
    def follower_count(self) -> int:
        return len(self.followers or ())

    def run(self) -> None:
        """Does the work, or sets it going. It is called once, and `settle` must follow."""
        raise NotImplementedError

    def enter(self, waits: bool) -> None:
        """Takes its place in the order. With `waits`, the caller has nothing else to do."""
        self.has_entered, core = True, self.core
        core.admission.pending.add(self)
        if not self.is_in_log:
            self.begin()
            return
        for need in self.needs:
            need.add_dependent(self)
        if core.system.log.enter(self, self.needs):
            self.begin_with_caller(waits)

    def resume(self) -> None:
        """In place of `enter`, for a job whose body needed its place before it was submitted."""

    def begin_with_caller(self, waits: bool) -> None:
        """As `begin`, on the thread that submitted it."""
        self.begin()

    def let_go(self) -> None:
        """Drops every reference to the arguments."""

    def claim(self) -> bool:
        try:
            self._claim.pop()  # which only one thread can do
        except IndexError:
            return False
        self._claim = _CLAIMED
        return True

    def add_dependent(self, dependent: "JobState") -> None:
        with _lock:
            if self.dependents is None:
                self.dependents = set()
            self.dependents.add(dependent)

    def obstacle(self) -> Failure | None:
        """The failure of a job that it depends on, or that poisoned what it reads."""
        if self.is_cancelled:
            return self._cancellation()
        for need in self.needs:
            if need.failure is not None:
                return need.failure
        return self.poisoned_input() if self.poisoned else None

    def start(self) -> None:
        if self.claim():
            is_clear = not (self.needs or self.poisoned or self.is_cancelled)
            if is_clear or (failure := self.obstacle()) is None:
                self.started_at = now()
                self.run()
            else:
                self.settle(failure)

    def abort(self, failure: Failure) -> bool:
        if claimed := self.claim():
            self.settle(failure)
        return claimed

    def cancel(self) -> None:
        if self.is_done:
            return
        with _lock:
            self.is_cancelled = True
            watched = list(self._watched or ())
        if not self.abort(self._cancellation()):
            for work in watched:
                work.stop()

    def watch(self, work: Stoppable) -> None:
        with _lock:
            if self._watched is None:
                self._watched = set()
            self._watched.add(work)
            is_cancelled = self.is_cancelled
        work.completion.on_done(functools.partial(self._unwatch, work))
        if is_cancelled:
            work.stop()

    def stop_watched(self) -> None:
        for work in self._watching():
            work.stop()

    def promoted(self) -> None:
        for work in self._watching():
            work.promote()

    def until(self, shared: Completion[T]) -> Completion[T]:
        """A wait that cancelling this job ends, while what it waits for goes on."""
        if shared.done:
            return shared
        self.watch(wait := Abandonable[T]())
        shared.forward_to(wait.completion)
        return wait.completion

    def conclude(self, value: Any, error: BaseException | None) -> None:
        """Settles a job that ran."""
        if error is None:
            self.has_written = False  # nothing is left half done
            if not self.is_cancelled:
                self.value = value
                self.settle(None)
                return
        if error is None or (self.is_cancelled and isinstance(error, JobCancelled)):
            self.settle(self._cancellation())
        else:
            # Frames and jobs form cycles, which would keep the arguments until a collection.
            clear_locals(error, self.keeps_locals)
            self.settle(self.core.failures.add(self.name, error))

    def take_error(self) -> BaseException:
        """For the only one who will ask. The job forgets it, as its traceback leads back here."""
        failure, self.failure = self.failure, None
        assert failure is not None
        return failure.take()

    def settle(self, failure: Failure | None) -> None:
        self.failure = failure
        self.let_go()
        if self.exports:
            for export in self.exports:
                export.release()
        if self.needs:
            self._leave_needs()
        core = self.core
        if failure is not None:
            calls = self._leave_after(failure)
        elif self.is_in_log:
            calls = core.system.log.leave(self, wrote=True)
        else:
            self.is_over, calls = True, None  # or a job that names it would wait for ever
        core.admission.pending.discard(self)
        core.admission.leave()
        self.is_done = True
        if (completion := self._completion) is not None:
            # Users keep finished jobs by the thousand, and each object slows the garbage collector.
            self._completion = None
            completion.finish()
        if calls:
            call_flat(calls)

    def _leave_needs(self) -> None:
        with _lock:
            for need in self.needs:
                if need.dependents is not None:
                    need.dependents.discard(self)
                    need.dependents = need.dependents or None
                    if need.is_delivered and need.dependents is None:
                        need.value = need.received
        self.needs = ()

    def _leave_after(self, failure: Failure) -> list[Callable[[], object]]:
        # An error poisons what the job should have written; a cancellation, only what it began on.
        poisons = self.has_written or not (type(failure.error) is JobCancelled or self.is_rejected)
        ready = self.core.system.log.leave(self, wrote=False, failure=failure if poisons else None)
        aborts = [functools.partial(each.abort, failure) for each in list(self.dependents or ())]
        return [*aborts, *ready]

    def _cancellation(self) -> Failure:
        return Failure(JobCancelled(f"the job {self.name} was cancelled"))

    def _watching(self) -> list[Stoppable]:
        with _lock:
            return list(self._watched or ())

    def _unwatch(self, work: Stoppable) -> None:
        with _lock:
            assert self._watched is not None
            self._watched.discard(work)


def cancel_together(job_states: Sequence[JobState]) -> None:
    """All are marked first, or cancelling one would let the next one start."""
    for job_state in job_states:
        job_state.is_cancelled = not job_state.is_done
    for job_state in job_states:
        job_state.cancel()
