"""A visit: the turn that a map, an export, a snapshot or a close takes among the jobs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from ..errors import JobCancelled
from ..runtime.completion import Completion, call_flat, spawn
from ..runtime.priority import Priority
from .failure import Failure
from .order import Turn
from .region import Region
from .system import MemorySystem

T = TypeVar("T")


class Visit(Turn, Generic[T]):
    """Runs `action` when its turn comes, on whichever thread brings that about."""

    __slots__ = ("_system", "_turn", "outcome")

    def __init__(
        self,
        system: MemorySystem,
        reads: Sequence[Region],
        writes: Sequence[Region],
        action: Callable[[], Awaitable[T]],
        mends: bool = True,
    ) -> None:
        """With `mends`, what a failed job left half written is good again once this wrote it."""
        super().__init__(Priority.MEDIUM)
        self.reads, self.writes = reads, writes
        self._system = system
        self._turn = Completion[None]()
        if system.log.enter(self):
            self.begin()
        self.outcome = spawn(self._run(action, mends))

    def begin(self) -> None:
        self._turn.finish()

    def withdraw(self) -> None:
        """Gives up the turn, unless it has come."""
        self._turn.finish(error=JobCancelled("the wait was cancelled"))

    async def wait(self, completion: Completion[T] | None = None) -> None:
        """Waits, in a user's task, for the outcome or for a step on the way to it."""
        self._system.check_can_wait_for(self)
        await self._system.waiter.wait(completion or self.outcome)

    async def _run(self, action: Callable[[], Awaitable[T]], mends: bool) -> T:
        failure: Failure | None = None
        wrote = False
        try:
            await self._turn
            if (failure := self.spoiled_input()) is not None:
                failure.raise_()
            value = await action()
            wrote = mends
            return value
        finally:
            call_flat(self._system.log.leave(self, wrote=wrote, failure=failure))
