"""Hands calls to worker processes, and replaces those that are lost."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ...errors import ClosedError, DeviceError, JobCancelled
from ...memory.info import Array
from ...memory.system import MemorySystem
from ...runtime.completion import Completion
from ...runtime.limits import usable_cores
from ...runtime.metrics import now
from ...runtime.pytree import kind_of
from ...runtime.workers import Workers
from ..executor import NamedJob
from .call import RemoteCall
from .messages import Reply, Request
from .niceness import give_way
from .pickling import pickle_by_value
from .segment_pool import SegmentPool
from .worker import Worker

#: How long idle workers get to run their exit handlers, in seconds.
_GRACE = 2.0
#: A copy of this many bytes keeps a core for about a millisecond.
_LONG_COPY = 4 << 20


class _Cancellation:
    """Kills a worker if the job is cancelled during its call. The lock decides which came first."""

    def __init__(self, worker: Worker) -> None:
        self.completion = Completion[None]()
        self._worker = worker
        self._lock = threading.Lock()
        self._has_killed = False

    def stop(self) -> None:
        with self._lock:
            if not self.completion.done:
                self._has_killed = True
                self._worker.kill()

    def promote(self) -> None:
        pass

    def end(self) -> bool:
        """Whether it killed the worker. From now on it won't."""
        with self._lock:
            self.completion.finish()
            return self._has_killed


class Dispatcher:
    """Each of the pool's threads has one worker at a time. The lock guards the idle ones."""

    def __init__(self, name: str, count: int, system: MemorySystem) -> None:
        self._name, self._metrics = name, system.metrics
        self._library_threads = max(usable_cores() // count, 1)
        self._segments = SegmentPool(system)
        #: The pool's own threads can't give way, as the threads that they start would too.
        self._copiers = Workers(f"{name} copy", count, give_way)
        self._lock = threading.Lock()
        #: The last to finish is the first to be used, so no more start than are needed at once.
        self._idle: list[Worker] = []
        self._is_closed = False

    def call(
        self,
        job: NamedJob,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[Any],
    ) -> Any:
        metrics, start = self._metrics, now()
        metrics.count_launch()
        missing: list[str] = []
        try:
            while True:
                call = RemoteCall(job.name, self._segments, self._copy)
                reply = self._run(job, call, call.pack(function, args, kwargs, written))
                if reply is None:
                    continue
                # A module that was loaded from a file, or made on the spot, can't be imported.
                if reply.missing in sys.modules and reply.missing not in missing:
                    missing.append(reply.missing)
                    pickle_by_value(sys.modules[reply.missing])
                    continue
                start = reply.start
                for each in reply.arrays:  # the worker's copies
                    metrics.count_copy(each.nbytes)
                return call.unpack(reply)
        finally:
            if metrics.listeners:
                metrics.report_since(start, job.name, self._name, "compute", {})

    def close(self) -> None:
        """Blocks until the idle workers are gone. The others end with their jobs."""
        with self._lock:
            idle, self._idle, self._is_closed = self._idle, [], True
        for worker in idle:
            worker.ask_to_exit()
        deadline = now() + _GRACE
        for worker in idle:
            worker.channel.wait(max(deadline - now(), 0))
            worker.close()
        self._copiers.close()

    def _copy(self, target: Array, source: Array) -> None:
        if source.nbytes < _LONG_COPY:
            target[...] = source
        else:
            self._copiers.call(target.__setitem__, ..., source).block()
        self._metrics.count_copy(source.nbytes)

    def _run(self, job: NamedJob, call: RemoteCall, task: bytes) -> Reply | None:
        """`None` if the worker turns out to have died while it was idle."""
        worker = self._take()
        job.watch(cancellation := _Cancellation(worker))
        reply, was_unread = None, False
        try:
            if not worker.has_replied:  # its start counts as a wait, and against no timeout
                job.started_at, was_unread = None, True
                worker.channel.receive()
                job.started_at, was_unread = now(), False
            try:
                request = Request(call.name, worker.new_path(), task, call.arrays)
                worker.channel.send(tuple(request), [each.fileno() for each in call.files])
                answer, _ = worker.channel.receive()
            except ConnectionError:
                was_unread = True
                raise
            if kind_of(answer) is list:
                worker.channel.send(*call.make_room(answer))
                answer, _ = worker.channel.receive()
            reply = Reply(*answer)
        except (EOFError, ConnectionError):
            pass
        finally:
            is_cancelled, ending = cancellation.end(), None
            if reply is None or is_cancelled:
                ending = worker.close()
                call.retire_segments()
            else:
                self._give_back(worker)
        if is_cancelled:
            raise JobCancelled(f"the job {call.name} was cancelled")
        if reply is not None or (was_unread and worker.has_replied):
            return reply
        when = "before it could start" if was_unread else "while it ran"
        raise DeviceError(f"the worker process {ending}, {when} {call.name}")

    def _take(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise ClosedError(f"{self._name} is closed")
            if self._idle:
                return self._idle.pop()
        return Worker(self._library_threads)

    def _give_back(self, worker: Worker) -> None:
        worker.has_replied = True
        with self._lock:
            if not self._is_closed:
                self._idle.append(worker)
                return
        worker.close()
