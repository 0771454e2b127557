"""A bounded set of threads that serve a queue by priority."""

import functools
import logging
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from .completion import Completion
from .priority import Priority, ShareQueue

T = TypeVar("T")

logger = logging.getLogger("treadle")

#: Work that comes back for another tile queues behind this many others: enough that short jobs
#: pass a long one, and few enough that a backlog finishes in order.
_INTERLEAVED = 3
#: How far `withdraw` searches. Timeouts hit the oldest calls, and a full search would be quadratic.
_SEARCHED = 1024


# Those that have started a thread. It changes by atomic calls.
_running: set[weakref.ref["Workers"]] = set()


def any_worker_is_active() -> bool:
    """Whether any worker in the process has a call to make, and so may be waiting for the GIL."""
    running = (reference() for reference in _running.copy())
    return any(each.has_backlog or each.activity.find(1, 1) > 0 for each in running if each)


class Workers:
    """A thread pool with a priority queue. Threads start on demand, so an unused pool is free.

    Any thread may call. The queues change by atomic calls; the lock guards the lists of threads.
    """

    def __init__(self, name: str, count: int, setup: Callable[[], object] | None = None) -> None:
        self.count = count
        self._calls = ShareQueue[Callable[[], object]]()
        # One true for each queued call, then one false for each thread.
        self._signals = SimpleQueue[bool]()
        #: For native code: a byte that every `push` sets, then whether each thread is in a call.
        self.activity = bytearray(1 + count)
        self._setup = setup
        self._started: list[threading.Thread] = []
        self._unstarted = [
            threading.Thread(None, self._serve, f"treadle {name} {index}", [index], daemon=True)
            for index in reversed(range(count))
        ]
        self._idents: set[int] = set()
        self._start_lock = threading.Lock()
        self._is_closed = False

    @property
    def has_backlog(self) -> bool:
        return not self._signals.empty()

    def push(self, call: Callable[[], object], priority: Priority, resumed: bool = False) -> None:
        """Queues a call, which must deal with its own errors."""
        if self._is_closed:  # a map that outlived its scheduler is being released
            call()
            return
        if resumed:
            self._calls.push_near_front(call, priority, _INTERLEAVED)
        else:
            self._calls.push(call, priority)
        self._signals.put(True)
        self.activity[0] = 1
        if self._unstarted:
            self._start_thread()

    def refresh_activity(self) -> None:
        """Clears the first byte of `activity`, unless calls are queued."""
        self.activity[0] = 0
        if self.has_backlog:
            self.activity[0] = 1

    def withdraw(self, call: Callable[[], object], priority: Priority) -> None:
        """Removes a cancelled call from the queue, so that they don't pile up behind a stall."""
        try:
            signal = self._signals.get_nowait()
        except Empty:
            return
        if not (signal and self._calls.remove(call, priority, _SEARCHED)):
            self._signals.put(signal)

    def includes_caller(self) -> bool:
        return threading.get_ident() in self._idents

    def call(self, function: Callable[..., T], *args: Any) -> Completion[T]:
        completion: Completion[T] = Completion()
        self.push(functools.partial(_complete, completion, [function, *args]), Priority.MEDIUM)
        return completion

    def close(self) -> None:
        """Blocks until what is queued has run and the threads have ended."""
        with self._start_lock:
            self._is_closed = True
            self._unstarted.clear()
        for _ in self._started:
            self._signals.put(False)
        for thread in self._started:
            thread.join()
        self._idents.clear()  # later threads may be given the same

    def _start_thread(self) -> None:
        with self._start_lock:
            if not self._unstarted:
                return
            _running.add(weakref.ref(self, _running.discard))
            self._started.append(thread := self._unstarted.pop())
            try:
                thread.start()
                return
            except RuntimeError:  # the process can start no more threads: use those it has
                self._unstarted.append(self._started.pop())
                if self._started:
                    return
        self._signals.get()
        if call := self._calls.pop():  # there are no workers at all, so the caller runs it
            call()

    def _serve(self, index: int) -> None:
        self._idents.add(threading.get_ident())
        if self._setup is not None:
            self._setup()
        wait, pop, activity, own = self._signals.get, self._calls.pop, self.activity, 1 + index
        while wait():
            while (call := pop()) is None:  # a racing push landed in a queue that `pop` had passed
                pass
            activity[own] = 1
            try:
                call()
            except BaseException:
                logger.exception("internal error on %s", threading.current_thread().name)
            activity[own] = 0
            del call  # an idle thread must not keep a job's arrays alive


def _complete(completion: Completion[Any], call: list[Any]) -> None:
    value = error = None
    try:
        value = call[0](*call[1:])
    except BaseException as raised:
        error = raised
    call.clear()  # whoever wakes may expect the arguments to have been released
    completion.finish(value, error)
    del error  # its traceback holds this frame
