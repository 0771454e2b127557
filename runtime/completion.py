"""`Completion`, the future that all waiting is built on, and a driver for coroutines over it."""

import functools
import threading
from collections.abc import Callable, Coroutine, Generator, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Completion(Generic[T]):
    """A thread-safe future, set once to a value or error. Callbacks run on the setter's thread.

    It needs no lock. Only one thread can pop the claim, or each callback, with or without the GIL.
    """

    __slots__ = ("_callbacks", "_claim", "done", "error", "value")

    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self._claim = [None]
        self._callbacks: list[Callable[[], object]] = []

    if not TYPE_CHECKING:
        # Going through `typing`'s alias would triple the cost of `Completion[T]()`.
        def __class_getitem__(cls, item):
            return cls

    def finish(self, value: Any = None, error: BaseException | None = None) -> bool:
        """Sets the outcome. Returns false, and changes nothing, if there is one already."""
        try:
            self._claim.pop()
        except IndexError:
            return False
        self.value = value
        self.error = error
        self.done = True
        callbacks = self._callbacks
        while callbacks:
            try:
                callback = callbacks.pop(0)
            except IndexError:  # `on_done` took the last callback, and runs it itself
                break
            callback()
        return True

    def on_done(self, callback: Callable[[], object]) -> None:
        """Calls back once there is an outcome: at once, if there is one already."""
        self._callbacks.append(callback)
        if self.done and self.forget(callback):
            callback()

    def forget(self, callback: Callable[[], object]) -> bool:
        """Removes a callback that hasn't begun, so that waits which time out don't pile up."""
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True

    def forward_to(self, other: "Completion[T]") -> None:
        """If `other` ends first it is let go, as its error's traceback holds a job's memory."""

        def relay() -> None:
            other.finish(self.value, self.error)

        self.on_done(relay)
        other.on_done(lambda: self.done or self.forget(relay))

    def unwrap(self) -> T:
        if self.error is not None:
            raise self.error
        return self.value

    def block(self) -> T:
        """Blocks the calling thread until the outcome is set, and returns or raises it."""
        arrived = threading.Event()
        self.on_done(arrived.set)
        arrived.wait()
        return self.unwrap()

    def __await__(self) -> Generator["Completion[T]", None, T]:
        """Awaits in a coroutine run by `spawn`. An event loop's tasks use a `Waiter` instead."""
        if not self.done:
            yield self
        return self.unwrap()


def finished(value: T) -> Completion[T]:
    completion = Completion[T]()
    completion.finish(value)
    return completion


#: Shared by all that ends at once, with no value.
DONE = finished(None)


def all_of(completions: Sequence[Completion[Any]]) -> Completion[None]:
    """A completion that is done when all of these are, whether or not they failed."""
    joined = Completion[None]()
    is_last = [True] + [False] * len(completions)  # `pop` is atomic

    def arrive() -> None:
        if is_last.pop():
            joined.finish()

    for completion in completions:
        completion.on_done(arrive)
    arrive()
    return joined


class Notifier:
    """A reusable notification for one waiter, like a condition variable.

    The waiter takes `next()` first, then checks its condition, and waits only if that is false.
    """

    __slots__ = ("_next",)

    def __init__(self) -> None:
        self._next = Completion[None]()

    def next(self) -> Completion[None]:
        if self._next.done:
            self._next = Completion[None]()
        return self._next

    def notify(self) -> None:
        if not self._next.done:
            self._next.finish()


class Waiter(Protocol):
    """How a user's task waits for a completion: the one thing that differs between front ends."""

    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        """Returns once the completion is done, at once if it is already.

        Without `cancel`, cancelling the task ends the wait. With it, `cancel` is called, the wait
        goes on through any number of cancellations and interrupts, and only then is one raised.
        """

    def current_task(self) -> Hashable: ...


def carry_on() -> None:
    """A no-op `cancel` for `Waiter.wait`, which shields the wait from cancellation."""


def spawn(coroutine: Coroutine[Any, Any, T]) -> Completion[T]:
    """Runs a coroutine that awaits only completions, each step on the thread that woke it."""
    outcome: Completion[T] = Completion()
    drive(coroutine, outcome.finish)
    return outcome


def drive(
    coroutine: Coroutine[Any, Any, Any], end: Callable[[Any, BaseException | None], object]
) -> None:
    """As `spawn`, but it hands the value or the error to `end`."""
    value = error = None
    try:
        awaited: Completion[Any] = coroutine.send(None)
    except StopIteration as stop:
        value = stop.value
    except BaseException as raised:
        error = raised
    else:
        awaited.on_done(functools.partial(drive, coroutine, end))
        return
    end(value, error)
    del error  # its traceback holds this frame


class _Worklist(threading.local):
    calls: list[Callable[[], object]] | None = None


_worklist = _Worklist()


def call_flat(calls: list[Callable[[], object]]) -> None:
    """A trampoline: makes these calls, or queues them if this thread is inside it already.

    One job's end starts or fails the next. This keeps a chain of any length off the stack.
    """
    if (running := _worklist.calls) is not None:
        running.extend(reversed(calls))
        return
    calls.reverse()
    _worklist.calls = calls
    try:
        while calls:
            calls.pop()()
    finally:
        _worklist.calls = None
