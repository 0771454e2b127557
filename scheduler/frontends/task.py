"""A coroutine that runs beside its starter, as a task of the loop or on a thread."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

from ...errors import JobCancelled
from ...memory.ordering.shared_error import Failure
from ...runtime.completion import Completion
from ...runtime.metrics import now


class AsyncCall:
    """It is cancelled and waited for as a job is, from any thread. Its starter must wait for it.

    `cancel` and `run` each write before they read, so one of them sees the other.
    """

    gave_way = 0.0

    def __init__(
        self, name: str, function: Callable[[], Awaitable[Any]], context: contextvars.Context
    ) -> None:
        self.name = name
        self.context = context
        self.completion = Completion[None]()
        self.started_at: float | None = None
        self.is_cancelled = False
        self.value: Any = None
        self.failure: Failure | None = None
        self._function: Any = function
        self._interrupt: Callable[[], object] | None = None

    def cancel(self) -> None:
        was_cancelled, self.is_cancelled = self.is_cancelled, True
        if not was_cancelled and (interrupt := self._interrupt) is not None:
            interrupt()

    async def run(self, interrupt: Callable[[], object], cancelled: type[BaseException]) -> None:
        """For the front end, whose `interrupt` raises `cancelled` in the function."""
        self._interrupt = interrupt
        try:
            if not self.is_cancelled:
                self.started_at = now()
                self.value = await self._function()
        except cancelled:
            self.is_cancelled = True
        except BaseException as error:
            self.failure = Failure(error)
        if self.is_cancelled:
            self.failure = Failure(JobCancelled(f"{self.name} was cancelled"))
        self._function = self._interrupt = None
        self.completion.finish()
