"""Waiting by blocking a thread. Its coroutines never suspend, so `complete` can run them."""

import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from ...completion import Completion
from ...errors import ValidationError
from ...workers import WorkerThread
from .frontend import Frontend

T = TypeVar("T")


class ThreadFrontend(Frontend):
    async def wait(
        self, completion: Completion[Any], cancel: Callable[[], object] | None = None
    ) -> None:
        interruption = None
        while not completion.done:
            arrived = threading.Lock()
            arrived.acquire()
            try:
                if interruption is not None and cancel is not None:
                    cancel()
                completion.on_done(arrived.release)
                arrived.acquire()
            except BaseException as raised:  # Ctrl-C, or whatever else a signal handler raises
                if cancel is None:
                    raise
                interruption = raised
        if interruption is not None:
            raise interruption

    async def wait_at_most(self, completion: Completion[Any], seconds: float) -> None:
        arrived = threading.Event()
        completion.on_done(arrived.set)
        arrived.wait(seconds)

    def current_task(self) -> Hashable:
        return threading.get_ident()

    def refusal(self) -> str | None:
        if isinstance(threading.current_thread(), WorkerThread):
            return (
                "a job can't call a scheduler, as all its workers might end up waiting for each"
                " other: pass one job to the next as an argument instead"
            )
        return None

    def background(self, task: Callable[[], Awaitable[None]]) -> AbstractAsyncContextManager[None]:
        raise ValidationError(
            "items must be an ordinary iterable: an async one needs an event loop"
        )


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    coroutine.close()
    raise AssertionError("a blocking call awaited an event loop")
