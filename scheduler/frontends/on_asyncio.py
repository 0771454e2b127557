"""Waiting under asyncio."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from ...runtime.completion import Completion
from .frontend import LoopFrontend
from .task import AsyncCall


class AsyncioFrontend(LoopFrontend):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds them only weakly
        super().__init__(self._loop.call_soon_threadsafe)

    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        if completion.done:
            return
        future: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        completion.on_done(arrive := functools.partial(self.post, functools.partial(_wake, future)))
        try:
            await future
        except asyncio.CancelledError:
            completion.forget(arrive)
            if cancel is not None:
                cancel()
                await self._outlast_cancellation(completion)
            raise

    async def _outlast_cancellation(self, completion: Completion[Any]) -> None:
        # Unless it is shielded from, an AnyIO scope cancels its task on every pass of the loop.
        anyio = sys.modules.get("anyio")
        with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
            while not completion.done:
                with contextlib.suppress(asyncio.CancelledError):
                    await self.wait(completion)

    def clock(self) -> float:
        return self._loop.time()

    async def await_at_most(self, awaitable: Awaitable[Any], seconds: float) -> list[Any]:
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                return [await awaitable]
        except TimeoutError:
            if not timeout.expired():  # it is the awaitable's own
                raise
        return []

    def current_task(self) -> Hashable:
        return asyncio.current_task()

    async def pause(self) -> None:
        await asyncio.sleep(0)

    def start(self, task: AsyncCall) -> None:
        self.post(functools.partial(self._spawn, task))

    def _spawn(self, task: AsyncCall) -> None:
        run = task.run(lambda: self.post(running.cancel), asyncio.CancelledError)
        running: asyncio.Task[None] = asyncio.Task(run, name=task.name, context=task.context)
        self._tasks.add(running)
        running.add_done_callback(self._tasks.discard)


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
