"""`map`: a stream of items through stages, a bounded number at a time."""

import functools
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Mapping, Sized
from contextlib import asynccontextmanager, nullcontext
from contextvars import copy_context
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, cast

import attrs

from ...errors import ClosedError, ValidationError
from ...memory.system import raise_own_map_conflict
from ...runtime.completion import Completion, Notifier, all_of, carry_on, spawn
from ...runtime.metrics import now
from ...runtime.validation import check_count
from ..core import Core
from ..frontends.frontend import defers_ctrl_c
from ..frontends.on_threads import ThreadFrontend, interruptible
from ..frontends.task import AsyncCall
from ..jobs.state import JobState, cancel_together
from .item import Item
from .limiter import Limiter
from .progress import progress_bar
from .stage import BoundStage, bind_stages, order_shared_state
from .stats import StreamStats
from .window import Window, flatten

T = TypeVar("T", covariant=True)
Overflow: TypeAlias = Literal["wait", "drop-oldest"]

#: How long closing waits for a thread that is inside the source, which nothing can interrupt.
_SOURCE_SECONDS = 1.0


@attrs.frozen
class Outcome(Generic[T]):
    """What became of one item: its `value`, or else its `error` and the `stage` that raised it."""

    item: Any
    value: T | None = None
    error: Exception | None = None
    stage: str | None = None


class Stream(Generic[T]):
    """The results of a `map`, for one task to iterate over. Its windows guard what is shared."""

    def __init__(
        self, core: Core, stages: list[BoundStage], ordered: bool, outcomes: bool, ahead: int
    ) -> None:
        self._core = core
        self._stages = stages
        self._outcomes = outcomes
        self._ahead = ahead
        self._changed = Notifier()
        self._windows = _windows(core, stages, ordered, ahead, self._changed)
        self._first, self._last = self._windows[0], self._windows[-1]
        #: The source, if the consumer reads it, or else the task that does.
        self._items: Iterator[Any] | None = None
        self._feeder: AsyncCall | None = None
        self._source_error: BaseException | None = None
        self._has_failed = False
        self._cancelled = Completion[None]()
        self._started_at, self._ended_at = now(), 0.0
        #: How many results have been given out.
        self.count = 0

    @property
    def dropped(self) -> int:
        """How many items `overflow="drop-oldest"` has dropped."""
        return self._first.dropped

    @property
    def stats(self) -> StreamStats:
        """What each stage has done so far, and the `bottleneck`. It outlasts the block."""
        seconds = max((self._ended_at or now()) - self._started_at, 1e-9)
        return StreamStats(stage.counters.read(seconds, self._ahead) for stage in self._stages)

    def __aiter__(self) -> Self:
        return self

    @defers_ctrl_c
    async def __anext__(self) -> T:
        if self._ended_at:
            raise ClosedError("the stream is closed: read it inside its `with` block")
        if self._has_failed:
            raise StopAsyncIteration
        frontend, last = self._core.frontend, self._last
        changed: Completion[None] | None = None
        while True:
            if frontend.defers_cancellation:
                await frontend.raise_if_cancelled()
            if frontend.is_pause_due():
                await frontend.pause()
            if self._items is not None:
                self._read_items(self._items)
            if (item := last.take()) is not None:
                return self._give(item)
            if last.is_finished:
                error, self._source_error = self._source_error, None
                raise error or StopAsyncIteration
            if changed is None or changed.done:  # look once more, so that no change is missed
                changed = self._changed.next()
                continue
            if self._core.system.open_maps:
                self._check_can_wait()
            last.is_awaited = True
            try:
                await frontend.wait(changed)
            finally:
                last.is_awaited = False

    def start(self, items: Any, drops: bool) -> None:
        core, first = self._core, self._first
        if drops:
            first.entrance = Limiter(self._ahead, is_ordered=True)
        if hasattr(items, "__aiter__") and core.frontend.thread is not None:
            feed, frontend = functools.partial(self._feed, items), core.frontend
        elif drops:
            feed, frontend = functools.partial(self._feed_blocking, iter(items)), ThreadFrontend()
            first.is_fed_by_thread = True
        else:
            self._items = iter(items) if core.frontend.thread else interruptible(items)
            first.room, feed, frontend = self._changed, None, core.frontend
        for source, target in zip(self._windows, self._windows[1:], strict=False):
            spawn(flatten(core, source, target))
        if timeouts := [stage.timeout for stage in self._stages if stage.timeout]:
            threading.Thread(
                None, self._watch, "treadle timer", [min(timeouts)], daemon=True
            ).start()
        if feed is not None:
            feeder = self._feeder = AsyncCall("the source of the items", feed, copy_context())
            feeder.completion.on_done(
                lambda: self._exhaust(feeder.failure and feeder.failure.take())
            )
            frontend.start(feeder)

    async def close(self) -> None:
        self._ended_at = now()
        self._cancel()
        frontend, feeder = self._core.frontend, self._feeder
        ends = [window.drained for window in self._windows]
        if feeder is not None and not self._first.is_fed_by_thread:
            ends.append(feeder.completion)
        try:
            await frontend.wait(all_of(ends), carry_on)
            if feeder is not None and not feeder.completion.done:
                await frontend.wait_at_most(feeder.completion, _SOURCE_SECONDS)
        finally:
            self._source_error = self._items = self._feeder = None
            for window in self._windows:
                window.clear()

    def _read_items(self, items: Iterator[Any]) -> None:
        first = self._first
        for _ in range(first.count_room()):
            try:
                source = next(items)
            except Exception as error:  # the items before it still get their results
                self._items = None
                self._exhaust(None if isinstance(error, StopIteration) else error)
                return
            first.put(Item(self._core, source, source, copy_context()))
            if first.unplaced:
                return

    async def _feed(self, items: AsyncIterable[Any]) -> None:
        """A task of its own, so that a slow source doesn't hold back results that are ready."""
        frontend, first = self._core.frontend, self._first
        async for source in items:
            self._put(source)
            while not first.entrance and (room := first.wait_for_room()) is not None:
                await frontend.wait(room)
            if first.is_closed:
                return
            if frontend.is_pause_due():
                await frontend.checkpoint()

    async def _feed_blocking(self, items: Iterator[Any]) -> None:
        for source in items:
            self._put(source)
            if self._first.is_closed:
                return

    def _put(self, source: Any) -> None:
        if self._first.entrance:
            self._first.drop_if_full()
        self._first.put(Item(self._core, source, source, copy_context()))

    def _exhaust(self, error: BaseException | None) -> None:
        self._source_error = error
        self._first.exhaust()

    def _watch(self, shortest: float) -> None:
        """Enforces timeouts. No attempt that starts during a sleep is due before its end."""
        seconds, stopped = shortest, threading.Event()
        self._cancelled.on_done(stopped.set)
        while not stopped.wait(min(seconds, threading.TIMEOUT_MAX)):
            moment = now()
            deadlines = [item.expire(moment) for each in self._windows for item in each.items()]
            seconds = min([moment + shortest, *filter(None, deadlines)]) - now()

    def _give(self, item: Item) -> Any:
        self.count += 1
        if item.failure is None:
            return Outcome(item.source, item.value) if self._outcomes else item.value
        error, item.failure = item.failure.take(), None
        if self._outcomes and isinstance(error, Exception):
            return Outcome[Any](item.source, None, error, item.stage and item.stage.name)
        self._has_failed = True
        self._cancel()  # closing waits for the items
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the stream
            raise RuntimeError("the work raised StopAsyncIteration") from error
        raise error

    def _cancel(self) -> None:
        """All the items are marked first, or cancelling one would let the next one start."""
        self._cancelled.finish()
        if self._feeder is not None:
            self._feeder.cancel()
        items = [item for window in self._windows for item in window.close()]
        for item in items:
            item.is_cancelled = True
        cancel_together([job for item in items if isinstance(job := item.running, JobState)])
        for item in items:
            item.cancel()

    def _check_can_wait(self) -> None:
        """Raises if nothing that the next result may come from can end, for this task's maps."""
        stuck = self._core.system.held_up_by_own_maps()
        window = next((each for each in reversed(self._windows) if each.items()), self._last)
        items = window.items()[: 1 if window.is_ordered else None]
        if any(item.slot is not None for item in items):
            self._core.admission.check_can_wait()
        active = [item.running for item in items if item.turn is None]
        if active and all(each in stuck for each in active):
            raise_own_map_conflict()


def _windows(
    core: Core, stages: list[BoundStage], ordered: bool, ahead: int, changed: Notifier
) -> list[Window]:
    runs: list[list[BoundStage]] = [[]]
    for stage in stages:
        runs[-1].append(stage)
        if stage.flatten:
            runs.append([])
    windows: list[Window] = []
    for run in reversed(runs):  # a stage that is ordered needs the windows before its own to be
        order_shared_state(core, run)
        windows.insert(0, Window(core, run, ahead, ordered, changed.notify))
        ordered = ordered or any(each.limiter and each.limiter.is_ordered for each in run)
    windows[0].reads_source, windows[-1].changed = True, changed
    return windows


@asynccontextmanager
@defers_ctrl_c
async def open_stream(
    core: Core,
    work: Any,
    items: Any,
    options: Mapping[str, Any],
    *,
    ordered: bool,
    outcomes: bool,
    ahead: int | None,
    overflow: Overflow,
    progress: bool,
) -> AsyncGenerator[Stream[Any]]:
    core.system.check_open()
    core.check_caller()
    stages = bind_stages(core, work, options)
    if ahead is None:
        executors = {core.pool, *(stage.options.choice.executor for stage in stages)}
        workers = sum(each.workers.count for each in executors if each) or 1
        ahead = 2 * workers + 2 * len(core.devices)
        ahead += sum(stage.width for stage in stages)
    check_count("ahead", ahead)
    if overflow not in ("wait", "drop-oldest"):
        raise ValidationError(f'overflow must be "wait" or "drop-oldest", not {overflow!r}')
    is_counted = isinstance(items, Sized) and not any(stage.flatten for stage in stages)
    if not isinstance(items, Iterable | AsyncIterable):
        raise ValidationError(f"items must be an iterable or async iterable, not {items!r}")
    if not isinstance(items, Iterable) and core.frontend.thread is None:
        raise ValidationError(
            "items must be an ordinary iterable: an async one needs an event loop"
        )
    stream = Stream[Any](core, stages, ordered, outcomes, ahead)
    total = len(cast("Sized", items)) if progress and is_counted else None
    with progress_bar(total, lambda: stream.count + stream.dropped) if progress else nullcontext():
        try:
            stream.start(items, drops=overflow == "drop-oldest")
            yield stream
        finally:
            await stream.close()
