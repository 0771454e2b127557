"""The access by which a handle's map, export, snapshot or close is ordered among the jobs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from ..errors import JobCancelled
from ..runtime.completion import Completion, call_flat, spawn
from ..runtime.priority import Priority
from .ordering.access_log import Access
from .ordering.region import Region
from .ordering.shared_error import Failure
from .system import MemorySystem

T = TypeVar("T")


class HandleAccess(Access, Generic[T]):
    """An access that runs `action` once its predecessors have ended, on the last one's thread."""

    def __init__(
        self,
        system: MemorySystem,
        reads: Sequence[Region],
        writes: Sequence[Region],
        action: Callable[[], Awaitable[T]],
        overwrites: bool = True,
    ) -> None:
        """With `overwrites`, a write clears the poison that a failed job left on those bytes."""
        super().__init__(Priority.MEDIUM)
        self.reads, self.writes, self.is_writer = reads, writes, bool(writes)
        self._system = system
        self._granted = Completion[None]()
        if system.log.enter(self):
            self.begin()
        self.outcome = spawn(self._run(action, overwrites))

    def begin(self) -> None:
        self._granted.finish()

    def withdraw(self) -> None:
        """Cancels the access, unless it has begun."""
        self._granted.finish(error=JobCancelled("the wait was cancelled"))

    async def wait(self, completion: Completion[T] | None = None) -> None:
        """Waits, in a user's task, for `completion` or by default for the action's outcome."""
        self._system.check_can_wait_for(self)
        await self._system.waiter.wait(completion or self.outcome)

    async def _run(self, action: Callable[[], Awaitable[T]], overwrites: bool) -> T:
        failure: Failure | None = None
        wrote = False
        try:
            await self._granted
            if (failure := self.poisoned_input()) is not None:
                failure.raise_()
            value = await action()
            wrote = overwrites
            return value
        finally:
            call_flat(self._system.log.leave(self, wrote=wrote, failure=failure))
