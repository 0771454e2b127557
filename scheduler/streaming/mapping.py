"""`map`: a stream of items through stages, a bounded number at a time."""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import attrs
from trio.lowlevel import enable_ki_protection

from ...errors import ClosedError, JobCancelled, ValidationError
from ...memory.system import raise_own_map_conflict
from ...runtime.completion import Bell
from ...runtime.validation import check_count
from ..core import Core, check_function, is_recordable
from ..jobs.job import Job
from ..jobs.state import JobState, cancel_together
from ..options import Options
from ..submission import abandon, admit

T = TypeVar("T", covariant=True)


@attrs.frozen
class Outcome(Generic[T]):
    """What became of one item: its `value`, or else its `error`."""

    item: Any
    value: T | None = None
    error: Exception | None = None


@attrs.define(eq=False)
class _Flight:
    item: Any
    #: One for each stage that could be submitted.
    job_states: list[JobState] = attrs.field(factory=list[JobState])
    #: Why the next stage couldn't.
    error: Exception | None = None
    is_launched: bool = False


class _Stage(NamedTuple):
    work: Any
    options: Options


class Stream(Generic[T]):
    """The results of a `map`, for one task to iterate over.

    Only `_landed` and `_news` are touched by the threads on which jobs end.
    """

    def __init__(
        self, core: Core, stages: list[_Stage], ordered: bool, outcomes: bool, ahead: int
    ) -> None:
        self._core = core
        self._stages = stages
        self._ordered = ordered
        self._outcomes = outcomes
        self._ahead = ahead
        self._flights: dict[_Flight, None] = {}  # in the order of the items
        self._landed = deque[_Flight]()  # in the order in which they may be given out
        self._items: Iterator[Any] | None = None
        #: An item whose wait for room was cancelled, and goes on at the next call.
        self._launching: _Flight | None = None
        self._has_failed = False
        self._is_exhausted = False
        self._source_error: Exception | None = None
        self._is_closed = False
        self._news = Bell()
        self._room = Bell()

    def __aiter__(self) -> Self:
        return self

    @enable_ki_protection
    async def __anext__(self) -> T:
        if self._is_closed:
            raise ClosedError("the stream is closed: read it inside its `with` block")
        if self._has_failed:
            raise StopAsyncIteration
        frontend = self._core.frontend
        await frontend.raise_if_cancelled()
        if frontend.is_pause_due():
            await frontend.pause()
        while True:
            await self._take_items()
            if self._landed and _has_ended(self._landed[0]):
                return self._give(self._landed[0])
            news = self._news.next()
            if self._landed and _has_ended(self._landed[0]):  # it ended before `news` was taken
                continue
            if self._is_exhausted and not self._flights:
                error, self._source_error = self._source_error, None
                raise error or StopAsyncIteration
            if self._core.system.open_maps and self._flights:
                self._check_can_wait()
            await frontend.wait(news)

    def start(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    async def feed(self, items: AsyncIterable[Any]) -> None:
        """A task of its own, so that a slow source doesn't hold back results that are ready."""
        # Only closing cancels this task on purpose, and then nobody reads the error.
        ending: Exception | None = JobCancelled("the source of the items was cancelled")
        try:
            async for item in items:
                if self._has_failed:
                    break
                await self._launch(self._board(item))
                self._news.ring()
                while len(self._flights) >= self._ahead:
                    await self._core.frontend.wait(self._room.next())
            ending = None
        except Exception as error:
            ending = error
        finally:
            self._is_exhausted, self._source_error = True, ending
            self._news.ring()

    async def close(self) -> None:
        self._is_closed = True
        job_states = self._job_states()
        try:
            await abandon(self._core, job_states)
        finally:
            for job_state in job_states:  # these results were declined, and so were their errors
                if job_state.failure is not None:
                    job_state.failure.take()
            self._source_error = self._launching = None
            self._flights.clear()
            self._landed.clear()

    def _job_states(self) -> list[JobState]:
        return [job_state for flight in self._flights for job_state in flight.job_states]

    async def _take_items(self) -> None:
        if self._items is None:
            return
        if self._launching is not None:
            await self._launch(self._launching)
        while not self._is_exhausted and len(self._flights) < self._ahead:
            try:
                item = next(self._items)
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:  # the items before it still get their results
                self._is_exhausted, self._source_error = True, error
            else:
                await self._launch(self._board(item))

    def _board(self, item: Any) -> _Flight:
        flight = self._launching = _Flight(item)
        self._flights[flight] = None
        if self._ordered:
            self._landed.append(flight)
        return flight

    async def _launch(self, flight: _Flight) -> None:
        job_states = flight.job_states
        try:
            for work, options in self._stages[len(job_states) :]:
                argument = Job[Any](job_states[-1]) if job_states else flight.item
                keeps = len(job_states) < len(self._stages) - 1
                job_states.append(await admit(self._core, work, (argument,), options, keeps))
        except Exception as error:
            flight.error = error
        flight.is_launched, self._launching = True, None
        if job_states and not job_states[-1].is_done:
            job_states[-1].completion.on_done(lambda: self._land(flight))
        else:
            self._land(flight)

    def _land(self, flight: _Flight) -> None:
        if not self._ordered:
            self._landed.append(flight)
        self._news.ring()

    def _give(self, flight: _Flight) -> Any:
        value, error = None, flight.error
        if flight.job_states and (failure := flight.job_states[-1].failure) is not None:
            error = failure.take()
        elif error is None:
            value = flight.job_states[-1].value
        self._landed.popleft()
        del self._flights[flight]
        self._room.ring()
        if self._outcomes and isinstance(error, Exception | None):
            return Outcome(flight.item, value, error)
        if error is None:
            return value
        self._has_failed = True
        cancel_together(self._job_states())  # closing waits for them
        if isinstance(error, StopAsyncIteration):  # it would pass for the end of the stream
            raise RuntimeError("the work raised StopAsyncIteration") from error
        raise error

    def _check_can_wait(self) -> None:
        stuck = self._core.system.held_up_by_own_maps()
        awaited = list(self._flights)[: 1 if self._ordered else None]
        if all(not stuck.isdisjoint(flight.job_states) for flight in awaited):
            raise_own_map_conflict()


def _has_ended(flight: _Flight) -> bool:
    return flight.is_launched and (not flight.job_states or flight.job_states[-1].is_done)


@contextlib.asynccontextmanager
@enable_ki_protection
async def open_stream(
    core: Core,
    work: Any,
    items: Any,
    options: Options,
    ordered: bool,
    outcomes: bool,
    ahead: int | None,
) -> AsyncGenerator[Stream[Any]]:
    core.system.check_open()
    if ahead is None:
        ahead = 2 * (core.pool.workers.count if core.pool else 1) + 2 * len(core.devices)
    check_count("ahead", ahead)
    if not isinstance(items, Iterable | AsyncIterable):
        raise ValidationError(f"items must be an iterable or async iterable, not {items!r}")
    stream = Stream[Any](core, _stages(core, work, options), ordered, outcomes, ahead)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(stream.close)
        if isinstance(items, AsyncIterable):
            source = cast("AsyncIterable[Any]", items)
            await stack.enter_async_context(core.frontend.background(lambda: stream.feed(source)))
        else:
            stream.start(cast("Iterable[Any]", items))
        yield stream


def _stages(core: Core, work: Any, options: Options) -> list[_Stage]:
    works = cast("Sequence[Any]", work) if isinstance(work, list | tuple) else [work]
    if not works:
        raise ValidationError("work must have at least one stage")
    options.check_suits_many_jobs("map")
    # `device=` is about the pipelines: among them, a plain function can only mean the pool.
    on_pool = attrs.evolve(options, choice=core.default_options.choice)
    has_pipeline = any(map(is_recordable, works))
    for each in works:
        check_function(each)
    return [
        _Stage(each, on_pool if has_pipeline and not is_recordable(each) else options)
        for each in works
    ]
