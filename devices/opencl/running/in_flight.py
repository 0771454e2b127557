"""A device's in-flight queue: admits command batches by priority, and completes their tasks."""

import contextlib
import functools
import threading
from collections import deque
from queue import Empty, SimpleQueue

from ....errors import JobCancelled
from ....memory.allocation.memory_space import JobContext
from ....runtime.completion import DONE, Completion, call_flat
from ....runtime.metrics import now
from ....runtime.priority import Priority, ShareQueue
from ....runtime.workers import Workers
from ...commands import Slots
from ..quirks.waiting import nap_seconds
from .command_batch import CommandBatch
from .hardware_queues import HardwareQueues
from .prepared_task import BATCH_SECONDS, PreparedBatch, PreparedTask

#: A waiting caller polls for this long, and then leaves its batch to the drain thread.
_POLL_SECONDS = 0.001
#: Whoever ends a job starts those that waited for it, which an event loop can't do for a crowd.
_FEW_FOLLOWERS = 16
#: With nothing in flight, the drain thread looks this often and this many times before it sleeps.
_IDLE_SECONDS, _IDLE_LOOKS = 0.001, 10
#: The drain thread is woken for each short batch once it has had to retire this many in a row.
_MISSED_POLLS = 2
#: A task's next batch queues behind this many others, so that small jobs pass a large one.
_INTERLEAVED = 3


class _Quota:
    """A number of batches that may be in flight, and the tasks that wait for a share of it."""

    def __init__(self, depth: int) -> None:
        self.depth = self.free = depth
        self.waiting = ShareQueue["_TaskRun"]()


class _TaskRun:
    """One job's run of a prepared task. The in-flight queue's lock guards it."""

    __slots__ = (
        "completion",
        "error",
        "job_context",
        "owner",
        "phases",
        "quota",
        "ready",
        "running",
        "slots",
        "task",
    )

    def __init__(
        self,
        owner: "InFlightQueue",
        task: PreparedTask,
        slots: Slots,
        job_context: JobContext,
        quota: _Quota,
    ) -> None:
        self.completion = Completion[None]()
        self.owner = owner
        self.task = task
        self.slots = slots
        self.job_context = job_context
        self.quota = quota
        self.phases = iter(task.phases)
        #: The current phase's batches that wait to be admitted, and how many have been and run.
        self.ready = deque(next(self.phases))
        self.running = 0
        self.error: BaseException | None = None

    def stop(self) -> None:
        self.owner.cancel(self)

    def promote(self) -> None:
        self.owner.request(self)


class InFlightQueue:
    """Short and long tasks each have a quota of batches, so that short ones pass long ones.

    Whoever admits a short batch enqueues it; `_start` says who enqueues a long one. The drain
    thread retires batches in whatever order they end, except those that a caller sees first.

    The lock guards the quotas, the runs and `_is_draining`. Whoever pops a batch from `_enqueued`
    retires it. `_missed_polls` is only a hint.
    """

    def __init__(
        self, queues: HardwareQueues, short_depth: int, workers: int, bytes_per_second: float
    ) -> None:
        self._queues = queues
        self._short, self._long = _Quota(short_depth), _Quota(workers)
        self._bytes_per_second = bytes_per_second
        self._workers = Workers(queues.name, workers)
        self._allocator = Workers(f"{queues.name} allocate", 1)
        self._drainer = Workers(f"{queues.name} drain", 1)
        self._lock = threading.Lock()
        #: Oldest first, each with its run and whether it should end within a few milliseconds.
        self._enqueued: dict[CommandBatch, tuple[_TaskRun, bool]] = {}
        self._wakeups = SimpleQueue[None]()
        self._is_draining = self._is_closing = False
        self._missed_polls = _MISSED_POLLS

    def launch(
        self, task: PreparedTask, slots: Slots, job_context: JobContext, is_short: bool
    ) -> Completion[None]:
        only = task.only_batch if is_short else None
        if only is None:
            quota = self._long
        else:
            quota = self._short
            if self._enqueued and job_context.is_with_caller:
                self._poll_short(None, 0)
            if quota.free > 0 and job_context.is_awaited:
                return self._run_awaited(task, only, slots, job_context)
            if only.transfers:  # workers do the staging, unless the caller would only wait
                quota = self._long
        run = _TaskRun(self, task, slots, job_context, quota)
        job_context.watch(run)
        self.request(run)
        return run.completion

    def poll(self, job_context: JobContext) -> None:
        """Retires the job's short batch on the calling thread, if it ends within a millisecond."""
        if not self._poll_short(job_context, _POLL_SECONDS) and self._enqueued:
            self._wake_drainer()

    def request(self, run: _TaskRun) -> None:
        """Queues the run at its job's priority. A second entry for one run does no harm."""
        with self._lock:
            run.quota.waiting.push(run, run.job_context.priority)
        self._admit(run.quota)

    def cancel(self, run: _TaskRun) -> None:
        with self._lock:
            if run.quota is self._short and not run.ready:  # all of it is enqueued already
                return
            run.error = run.error or JobCancelled("the job was cancelled")
            ends = bool(run.ready) and not run.running
            run.ready.clear()
            run.quota.waiting.remove(run, run.job_context.priority, searched=1024)
        if ends:
            _complete(run)

    def close(self) -> None:
        """Blocks until all that was launched has ended."""
        self._is_closing = True
        self._wakeups.put(None)
        for threads in self._drainer, self._allocator, self._workers:
            threads.close()

    def _run_awaited(
        self, task: PreparedTask, only: PreparedBatch, slots: Slots, job_context: JobContext
    ) -> Completion[None]:
        """The run is made, and the drain thread told, only if the batch turns out to be late."""
        batch, is_late = CommandBatch(self._queues, is_short=True), False
        try:
            batch.enqueue(only.commands, slots)
            is_late = not batch.ends_within(_POLL_SECONDS)
        finally:  # a signal handler may raise while the kernels still use the caller's memory
            if not is_late:
                batch.finish()
        if not is_late:
            return DONE
        run = _TaskRun(self, task, slots, job_context, self._short)
        run.ready.clear()
        run.running = 1
        with self._lock:
            self._short.free -= 1
        self._enqueued[batch] = run, True
        self._wake_drainer()
        return run.completion

    def _admit(self, quota: _Quota) -> None:
        """At most `depth` batches, as a quick device could keep this thread for a whole backlog."""
        for _ in range(quota.depth):
            with self._lock:
                if quota.free <= 0 or not quota.waiting:
                    return
                while (run := quota.waiting.pop()) is not None and not run.ready:
                    pass
                if run is None:
                    return
                prepared = run.ready.popleft()
                quota.free -= 1
                run.running += 1
                if run.ready:
                    quota.waiting.push_near_front(run, run.job_context.priority, _INTERLEAVED)
            self._start(run, prepared)

    def _start(self, run: _TaskRun, prepared: PreparedBatch) -> None:
        """Batches with nothing to stage go one at a time, as more threads would only contend."""
        if run.quota is self._short:
            threads = None
        elif run.task.would_block(prepared, run.slots):
            threads = self._workers
        elif self._drainer.includes_caller() and prepared.is_allocated(run.slots):
            threads = None
        else:
            threads = self._allocator
        if threads is None:
            self._enqueue(run, prepared)
        else:
            threads.push(functools.partial(self._enqueue, run, prepared), run.job_context.priority)

    def _enqueue(self, run: _TaskRun, prepared: PreparedBatch) -> None:
        batch = CommandBatch(self._queues, is_short := run.quota is self._short)
        if run.error is None:
            batch.enqueue(prepared.commands, run.slots)
        seconds = prepared.seconds + prepared.copied_bytes / self._bytes_per_second
        self._enqueued[batch] = run, is_short or seconds <= 2 * BATCH_SECONDS
        # Waking a thread costs more than a short kernel. If no caller polls, it still looks soon.
        if not (is_short and self._is_draining and self._missed_polls < _MISSED_POLLS):
            self._wake_drainer()

    def _wake_drainer(self) -> None:
        with self._lock:
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            self._drainer.push(self._drain, Priority.MEDIUM)
        elif self._wakeups.empty():
            self._wakeups.put(None)

    def _drain(self) -> None:
        idle_looks, changed_at = 0, now()
        while True:
            if self._enqueued:
                idle_looks = 0
                if self._retire_ended() or self._wait_for_oldest():
                    changed_at = now()
                    continue
                seconds = nap_seconds(now() - changed_at)
            else:
                idle_looks, seconds = idle_looks + 1, _IDLE_SECONDS
                if (idle_looks > _IDLE_LOOKS or self._is_closing) and self._stop_draining():
                    return
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=seconds)
                changed_at = now()

    def _stop_draining(self) -> bool:
        with self._lock:
            is_idle = all(each.free == each.depth for each in (self._short, self._long))
            self._is_draining = not is_idle
        return is_idle

    def _retire_ended(self) -> bool:
        ended = [batch for batch in self._enqueued.copy() if batch.ends_within(0)]
        for batch in ended:
            self._missed_polls += 1
            self._retire(batch)
        return bool(ended)

    def _wait_for_oldest(self) -> bool:
        """Blocks in the driver, which wakes sooner than a nap ends, if all will end soon anyway."""
        enqueued = self._enqueued.copy()
        if self._queues.user_kernels or not all(ends_soon for _, ends_soon in enqueued.values()):
            return False
        if (oldest := next(iter(enqueued), None)) is not None:
            del enqueued  # or it would keep finished jobs alive
            oldest.wait()
        return True

    def _poll_short(self, job_context: JobContext | None, seconds: float) -> bool:
        """Retires the oldest short batch, of this job or of any, if it ends within so long."""
        for batch, (run, _) in self._enqueued.copy().items():
            if run.quota is self._short and job_context in (None, run.job_context):
                if run.job_context.follower_count > _FEW_FOLLOWERS:
                    return False
                self._missed_polls = 0
                if has_ended := batch.ends_within(seconds):
                    self._retire(batch)
                return has_ended
        return False

    def _retire(self, batch: CommandBatch) -> None:
        if (entry := self._enqueued.pop(batch, None)) is None:  # another thread was quicker
            return
        run = entry[0]
        if batch.after_success:
            self._workers.push(functools.partial(self._finish, run, batch), Priority.HIGH)
        else:
            self._finish(run, batch)

    def _finish(self, run: _TaskRun, batch: CommandBatch) -> None:
        try:
            batch.finish()
        except BaseException as error:
            with self._lock:
                if run.error is None or type(run.error) is JobCancelled:
                    run.error = error
                run.ready.clear()
        with self._lock:
            run.quota.free += 1
            run.running -= 1
            ends = not (run.running or run.ready)
            if ends and run.error is None and (phase := next(run.phases, None)):
                run.ready.extend(phase)
                run.quota.waiting.push_near_front(run, run.job_context.priority, _INTERLEAVED)
                ends = False
        try:
            if ends:
                call_flat([functools.partial(_complete, run)])
        finally:
            self._admit(run.quota)


def _complete(run: _TaskRun) -> None:
    error, run.error = run.error, None  # its traceback leads back to the run
    run.completion.finish(error=error)
