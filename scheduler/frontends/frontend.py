"""What a front end supplies."""

import abc
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

from ...runtime.completion import Completion
from ...runtime.metrics import now
from ...runtime.workers import any_worker_is_active
from .task import AsyncCall

# A task that submits without pause lets the others run this often. Doing so every time would cost
# more than the submission, as each pass through the loop also hands the GIL to a worker.
_BURST_SECONDS = 0.0005

F = TypeVar("F", bound=Callable[..., Any])

#: The functions that `defers_ctrl_c` has marked, for trio's front end to register with trio.
DEFERRING: list[Callable[..., Any]] = []


def defers_ctrl_c(function: F) -> F:
    """Under trio, Ctrl-C is raised at this function's next wait, and never half way through it."""
    DEFERRING.append(function)
    return function


class Frontend(abc.ABC):
    """A `Waiter`, and the little else that the scheduler needs from its caller's world."""

    #: The thread that every call comes from, if there is just one.
    thread: int | None = None
    #: Whether a task that is running can have a cancellation pending.
    defers_cancellation = False
    #: Whether its users count on every `run` letting other tasks run.
    always_pauses = False
    #: Threads that race on it only pause a little more or less often.
    _paused_at = 0.0

    @abc.abstractmethod
    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        """See `Waiter.wait`."""

    def clock(self) -> float:
        """The seconds that `wait_at_most` counts."""
        return now()

    @abc.abstractmethod
    async def wait_at_most(self, completion: Completion[Any], seconds: float) -> None: ...

    @abc.abstractmethod
    def current_task(self) -> Hashable: ...

    async def raise_if_cancelled(self) -> None:  # noqa: B027
        """See `defers_cancellation`."""

    async def pause(self) -> None:  # noqa: B027
        """Lets other tasks run. Under trio, it raises no cancellation."""

    def is_pause_due(self) -> bool:
        if (moment := now()) - self._paused_at < _BURST_SECONDS:
            return False
        if any_worker_is_active():
            # Kernels and the loop's own pause drop the GIL too briefly for a worker to take it.
            time.sleep(1e-5)
            moment = now()
        self._paused_at = moment
        return True

    async def checkpoint(self) -> None:
        await self.raise_if_cancelled()
        await self.pause()

    @abc.abstractmethod
    def start(self, task: AsyncCall) -> None:
        """Any thread may call."""


class LoopFrontend(Frontend):
    """Completions reach the loop in batches: one wake-up serves all that arrive before it runs."""

    def __init__(self, call_soon_threadsafe: Callable[[Callable[[], object]], object]) -> None:
        self._call_soon = call_soon_threadsafe
        self.thread = threading.get_ident()
        self._calls = deque[Callable[[], object]]()
        self._is_scheduled = False

    @abc.abstractmethod
    async def await_at_most(self, awaitable: Awaitable[Any], seconds: float) -> list[Any]:
        """A list of its result, which is empty if it had to be cancelled."""

    async def wait_at_most(self, completion: Completion[Any], seconds: float) -> None:
        await self.await_at_most(self.wait(completion), seconds)

    def post(self, call: Callable[[], object]) -> None:
        """Any thread may call. The flag is cleared before the deque is read, so none is missed."""
        self._calls.append(call)
        if not self._is_scheduled:
            self._is_scheduled = True
            try:
                self._call_soon(self._run_posted)
            except RuntimeError:  # the loop has ended, and nobody is waiting
                self._calls.clear()

    def _run_posted(self) -> None:
        self._is_scheduled = False
        calls = self._calls
        while calls:
            calls.popleft()()
