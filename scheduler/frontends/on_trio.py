"""Waiting under trio."""

import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from typing import Any

import trio
from trio.lowlevel import Abort, RaiseCancelT, current_task, reschedule, wait_task_rescheduled

from ...completion import Completion
from .frontend import LoopFrontend


class _Sleeper:
    """One task's wait. Only `arrive` runs off the loop's thread."""

    __slots__ = ("_cancel", "_frontend", "_task", "raise_cancel")

    def __init__(self, frontend: LoopFrontend, cancel: Callable[[], object] | None) -> None:
        self._frontend = frontend
        self._cancel = cancel
        self._task: trio.lowlevel.Task | None = current_task()
        self.raise_cancel: RaiseCancelT | None = None

    def arrive(self) -> None:
        self._frontend.post(self._wake)

    def abort(self, raise_cancel: RaiseCancelT) -> Abort:
        if self._cancel is None:
            self._task = None
            return Abort.SUCCEEDED
        self.raise_cancel = raise_cancel
        # Not now: trio is in the middle of walking its tasks.
        self._frontend.post(self._cancel)
        return Abort.FAILED

    def _wake(self) -> None:
        if self._task is not None:
            reschedule(self._task)


class TrioFrontend(LoopFrontend):
    def __init__(self) -> None:
        super().__init__(trio.lowlevel.current_trio_token().run_sync_soon)

    @trio.lowlevel.enable_ki_protection
    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        if completion.done:
            return
        sleeper = _Sleeper(self, cancel)
        completion.on_done(sleeper.arrive)
        try:
            await wait_task_rescheduled(sleeper.abort)
        except BaseException:
            completion.forget(sleeper.arrive)
            raise
        if sleeper.raise_cancel:
            sleeper.raise_cancel()

    async def wait_at_most(self, completion: Completion[Any], seconds: float) -> None:
        with trio.move_on_after(seconds):
            await self.wait(completion)

    def current_task(self) -> Hashable:
        return current_task()

    raise_if_cancelled = staticmethod(trio.lowlevel.checkpoint_if_cancelled)  # pyright: ignore
    pause = staticmethod(trio.lowlevel.cancel_shielded_checkpoint)  # pyright: ignore

    @contextlib.asynccontextmanager
    async def background(self, task: Callable[[], Awaitable[None]]) -> AsyncGenerator[None]:
        error = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task)
            try:
                yield
            except BaseException as raised:  # the nursery would wrap it in a group
                error = raised
            nursery.cancel_scope.shield = True
            nursery.cancel_scope.cancel()
        if error is not None:
            raise error
