"""Waiting by blocking a thread. Its coroutines never suspend, so `complete` can run them."""

import importlib
import signal
import threading
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any, TypeVar

from ...runtime.completion import Completion
from .frontend import Frontend
from .task import AsyncCall

T = TypeVar("T")

# What `signal` wraps. The wrappers try to make an enum of each handler, which takes microseconds.
_signal: Any = importlib.import_module("_signal")


class _CtrlC(threading.local):
    """Holds Ctrl-C back until the main thread waits or leaves, so that it can't tear our state."""

    #: The handler that ours stands in for, during a call.
    handler: Any = None
    is_pending = False
    #: Whether the user's own code is running, which may be interrupted anywhere.
    is_allowed = False
    waking: SimpleQueue[None] | None = None

    def arrive(self, number: int, frame: FrameType | None) -> None:
        # A second press gets out of a pipeline's body that never ends.
        if self.handler and (self.is_allowed or (self.is_pending and self.waking is None)):
            self.is_pending = False
            self.handler(number, frame)
        else:
            self.is_pending = True
            if self.waking is not None:
                self.waking.put(None)

    def deliver(self, handler: Any) -> None:
        if self.is_pending:
            self.is_pending = False
            handler(signal.SIGINT, None)


class _Cancelled(BaseException):
    """Raised by the next wait of a `AsyncCall` that has been cancelled."""


class _CurrentTask(threading.local):
    #: Done once the `AsyncCall` on this thread is cancelled, and dropped when that has been raised.
    cancellation: Completion[None] | None = None


_ctrl_c = _CtrlC()
_task = _CurrentTask()


class ThreadFrontend(Frontend):
    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        interruption = None
        while not completion.done:
            try:
                if interruption is not None and cancel is not None:
                    cancel()
                _block(completion, None)
            except BaseException as raised:  # Ctrl-C, or whatever else a signal handler raises
                if cancel is None:
                    raise
                interruption = raised
        if interruption is not None:
            raise interruption

    async def wait_at_most(self, completion: Completion[Any], seconds: float) -> None:
        _block(completion, seconds)

    def current_task(self) -> Hashable:
        return threading.get_ident()

    def start(self, task: AsyncCall) -> None:
        threading.Thread(
            None, task.context.run, "treadle task", [_serve, task], daemon=True
        ).start()


def _serve(task: AsyncCall) -> None:
    _task.cancellation = cancellation = Completion[None]()
    _run(task.run(cancellation.finish, _Cancelled))


def _block(completion: Completion[Any], seconds: float | None) -> None:
    waking = _ctrl_c.waking = SimpleQueue()  # the one queue that a signal handler may use

    def wake() -> None:
        waking.put(None)

    cancellation = _task.cancellation
    try:
        completion.on_done(wake)
        if cancellation is not None:
            cancellation.on_done(wake)
        if not _ctrl_c.is_pending:
            waking.get(timeout=seconds)
    except Empty:
        pass
    finally:
        _ctrl_c.waking = None
        completion.forget(wake)
    if cancellation is not None and not cancellation.forget(wake):
        _task.cancellation = None
        raise _Cancelled
    _ctrl_c.deliver(_ctrl_c.handler)


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    is_main = threading.get_ident() == threading.main_thread().ident
    if not (is_main and callable(handler := _signal.getsignal(signal.SIGINT))):
        return _run(coroutine)
    if _ctrl_c.handler is not None:  # a call from within the items of a `map`
        was_allowed, _ctrl_c.is_allowed = _ctrl_c.is_allowed, False
        try:
            return _run(coroutine)
        finally:
            _ctrl_c.is_allowed = was_allowed
    _signal.signal(signal.SIGINT, _ctrl_c.arrive)
    _ctrl_c.handler = handler
    try:
        return _run(coroutine)
    finally:
        _ctrl_c.handler = None
        _signal.signal(signal.SIGINT, handler)
        _ctrl_c.deliver(handler)


def interruptible(items: Iterable[T]) -> Iterator[T]:
    """The user's items, whose production Ctrl-C may interrupt."""
    iterator = iter(items)
    while True:
        _ctrl_c.is_allowed = True
        try:
            item = next(iterator)
        except StopIteration:
            return
        finally:
            _ctrl_c.is_allowed = False
        yield item


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    coroutine.close()
    raise AssertionError("a blocking call awaited an event loop")
