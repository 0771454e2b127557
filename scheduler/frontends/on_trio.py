"""Waiting under trio."""

import functools
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

import trio
from trio.lowlevel import Abort, RaiseCancelT, current_task, reschedule, wait_task_rescheduled

from ...runtime.completion import Completion
from .frontend import DEFERRING, LoopFrontend
from .task import AsyncCall


class TrioFrontend(LoopFrontend):
    defers_cancellation = always_pauses = True

    def __init__(self) -> None:
        super().__init__(trio.lowlevel.current_trio_token().run_sync_soon)
        for function in DEFERRING:
            trio.lowlevel.enable_ki_protection(function)

    @trio.lowlevel.enable_ki_protection
    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        if completion.done:
            return
        arrive = functools.partial(self.post, functools.partial(reschedule, current_task()))
        postponed: RaiseCancelT | None = None

        def abort(raise_cancel: RaiseCancelT) -> Abort:
            nonlocal postponed
            if cancel is None and completion.forget(arrive):
                return Abort.SUCCEEDED
            postponed = raise_cancel
            if cancel is not None:
                self.post(cancel)  # not now: trio is in the middle of walking its tasks
            return Abort.FAILED

        completion.on_done(arrive)
        await wait_task_rescheduled(abort)
        if postponed is not None:
            postponed()

    def clock(self) -> float:
        return trio.current_time()

    async def await_at_most(self, awaitable: Awaitable[Any], seconds: float) -> list[Any]:
        with trio.move_on_after(seconds):
            return [await awaitable]
        return []

    def current_task(self) -> Hashable:
        return current_task()

    # Trio's own functions, as a method around each would cost every job a frame.
    raise_if_cancelled: Any = staticmethod(trio.lowlevel.checkpoint_if_cancelled)
    pause: Any = staticmethod(trio.lowlevel.cancel_shielded_checkpoint)

    def start(self, task: AsyncCall) -> None:
        spawn = trio.lowlevel.spawn_system_task
        self.post(lambda: spawn(self._run, task, name=task.name, context=task.context))

    async def _run(self, task: AsyncCall) -> None:
        with trio.CancelScope() as scope:
            await task.run(functools.partial(self.post, scope.cancel), trio.Cancelled)
