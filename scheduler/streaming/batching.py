"""`batched`: concurrent calls, stacked or collated into one job."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import attrs

from ...memory.info import is_array
from ...runtime.completion import Completion, Notifier
from ...runtime.priority import Priority
from ...runtime.validation import check_count, check_seconds
from ...workloads.pipeline import Recordable
from ..admission import Admission
from ..core import Core, check_function, is_recordable, unwrap_partial
from ..frontends.frontend import defers_ctrl_c
from ..frontends.on_threads import complete
from ..jobs.state import JobState
from ..leaves import leaves_of, map_leaves
from ..options import Options, check_priority
from ..submission import abandon, run
from .collation import Collate, Collation
from .copies import LARGEST_INLINE_COPY, can_copy_now, copy_if_array
from .independence import RowGuard
from .rows import AmbiguousList, Picker, picker

T = TypeVar("T", covariant=True)

_BATCHES_WAITING = 32


@attrs.define(eq=False)
class _Caller:
    #: A copy of its arguments.
    args: tuple[Any, ...]
    priority: Priority
    #: Notified when it becomes its batch's leader, when that is full, and when the job has ended.
    changed: Notifier = attrs.field(factory=Notifier)


@attrs.define(eq=False)
class _Batch:
    key: Hashable
    #: On the front end's clock.
    deadline: float
    #: The first is the leader, whose task submits the job. If it is cancelled, the next takes over.
    callers: list[_Caller] = attrs.field(factory=list[_Caller])
    #: The highest among its callers.
    priority: Priority = Priority.LOW
    #: Those who are in the job, by row, once there is one.
    rows: dict[_Caller, int] = attrs.field(factory=dict[_Caller, int])
    job_state: JobState | None = None
    #: Whether it can't be one job, so that each caller runs alone.
    is_split: bool = False
    #: Made by the first caller to see the result. Two that race make equal ones.
    picker: Picker | None = None


class Batched(Generic[T]):
    """Its callers' own tasks do all the work. The lock guards the batches and their callers."""

    def __init__(
        self,
        core: Core,
        work: Any,
        options: Options,
        *,
        max_size: int,
        max_delay: float,
        max_waiting: int | None,
        collate: Collate | None,
        key: Callable[..., Hashable] | None,
    ) -> None:
        check_function(work)
        check_count("max_size", max_size)
        max_waiting = max_size * _BATCHES_WAITING if max_waiting is None else max_waiting
        check_count("max_waiting", max_waiting)
        options.check_suits_many_jobs("batched")
        self.core = core
        self.max_size = max_size
        self.__name__ = name_of(unwrap_partial(work, ())[0])
        self._work = work
        self._collation = Collation(collate, key)
        self._rows = RowGuard(work)
        self._context = contextvars.copy_context()
        self._options = [attrs.evolve(options, priority=each) for each in Priority]
        self._priority = options.priority
        self._max_delay = check_seconds("max_delay", max_delay)
        self._room = Admission(core.system, max_waiting, "max_waiting")
        self._lock = threading.Lock()
        self._open: dict[Hashable, _Batch] = {}

    @defers_ctrl_c
    async def __call__(self, *args: Any, priority: Priority | None = None) -> T:
        """Takes arrays, handles, jobs and numbers; with `collate`, anything.

        Its batch runs at the highest priority among its calls. Cancelling it, or a bad input,
        spares the rest of the batch.
        """
        core, collation = self.core, self._collation
        core.check_caller()
        core.system.check_open()
        options = self._options[self._priority if priority is None else check_priority(priority)]
        collation.check(args)
        await core.frontend.raise_if_cancelled()
        if not self._room.try_take():
            await self._room.take(options.priority, options.wait)
        try:
            # They are copied, as the batch starts later than this call has its place in the order.
            if can_copy_now(core.system, args):
                copies = collation.copy(*args)
            else:
                on_pool = attrs.evolve(options, choice=core.default_options.choice)
                copies = await run(core, collation.copy, args, on_pool)
            caller = _Caller(copies, options.priority)
            batch = self._join(caller, collation.key_of(args, copies))
            try:
                return await self._share(batch, caller)
            except (ValueError, IndexError, RuntimeError) as error:
                collation.explain_shapes(error, copies, self._rows.are_mixed(batch.key))
                raise
        finally:
            self._room.leave()

    def _join(self, caller: _Caller, key: Hashable) -> _Batch:
        if self._rows.are_mixed(key):
            return _Batch(key, 0.0, [caller], caller.priority)
        deadline = self.core.frontend.clock() + self._max_delay
        with self._lock:
            if (batch := self._open.get(key)) is None:
                batch = self._open[key] = _Batch(key, deadline)
            batch.callers.append(caller)
            is_full = len(batch.callers) >= self.max_size
            if is_full:
                self._seal(batch)
            if is_full or caller.priority > batch.priority:
                batch.priority = max(batch.priority, caller.priority)
                batch.callers[0].changed.notify()
        return batch

    def _is_open(self, batch: _Batch) -> bool:
        return self._open.get(batch.key) is batch

    def _seal(self, batch: _Batch) -> None:
        if self._is_open(batch):
            del self._open[batch.key]

    async def _share(self, batch: _Batch, caller: _Caller) -> Any:
        """The caller's part of the batch's result, or else the result of a batch of its own."""
        await self._wait_for(batch, caller)
        if (job_state := batch.job_state) is not None:
            if job_state.failure is not None:
                error = job_state.failure.take()
                if len(batch.rows) == 1:
                    raise error
            else:
                with contextlib.suppress(AmbiguousList):
                    return await self._row(batch, job_state.value, caller)
        # The work may mix rows, or any one of the inputs may be to blame.
        return await self._share(_Batch(batch.key, 0.0, [caller], caller.priority), caller)

    async def _wait_for(self, batch: _Batch, caller: _Caller) -> None:
        """Until the batch's job has ended, or the batch is split."""
        frontend = self.core.frontend
        try:
            while True:
                changed = caller.changed.next()
                if batch.is_split or (batch.job_state and batch.job_state.is_done):
                    return
                if batch.job_state is not None or batch.callers[0] is not caller:
                    await frontend.wait(changed)
                elif self._is_open(batch) and (delay := batch.deadline - frontend.clock()) > 0:
                    await frontend.wait_at_most(changed, delay)
                else:
                    await self._submit(batch, changed)
        except BaseException:
            await self._leave(batch, caller)
            raise

    async def _submit(self, batch: _Batch, changed: Completion[None]) -> None:
        """If this raises, the leader leaves with the error, and the next one tries again."""
        core = self.core
        if not (core.admission.try_take() or await self._take_slot(batch, changed)):
            return
        with self._lock:
            self._seal(batch)
            callers = list(batch.callers)
        options, work = self._options[batch.priority], self._work
        try:
            try:
                calls = [caller.args for caller in callers]
                args = await self._copy(self._collation.cost(calls), self._collation.join, calls)
            except BaseException:
                core.admission.leave()
                raise
            if len(callers) > 1:
                work = self._rows.guarded(batch.key, len(args), len(callers))
            job_state = self._context.copy().run(core.submit, work, args, options, False, False)
        except Exception:
            if len(callers) == 1:
                raise
            batch.is_split = True
            for caller in callers:
                caller.changed.notify()
            return
        core.system.metrics.count_batch(self.__name__, len(callers))
        batch.rows = {caller: row for row, caller in enumerate(callers)}
        batch.job_state = job_state
        for caller in callers:
            job_state.completion.on_done(caller.changed.notify)

    async def _take_slot(self, batch: _Batch, changed: Completion[None]) -> bool:
        """The batch goes on filling meanwhile. False if its priority rose, so it must ask anew."""
        core, options, is_taken = self.core, self._options[batch.priority], False
        granted = core.admission.request(options.priority, options.wait)
        granted.on_done((leader := batch.callers[0]).changed.notify)
        try:
            if core.system.open_maps and not granted.done:
                core.admission.check_can_wait()
            while not (is_taken := granted.done) and batch.priority == options.priority:
                await core.frontend.wait(changed)
                changed = leader.changed.next()
        finally:
            if not is_taken:
                core.admission.withdraw(granted, options.priority)
        return is_taken

    async def _leave(self, batch: _Batch, caller: _Caller) -> None:
        with self._lock:
            batch.callers.remove(caller)
            if batch.callers:
                batch.callers[0].changed.notify()
                return
            self._seal(batch)
        if batch.job_state is not None:
            await abandon(self.core, [batch.job_state])

    async def _row(self, batch: _Batch, result: Any, caller: _Caller) -> Any:
        size = len(batch.rows)
        pick = batch.picker = batch.picker or picker(result, size)
        part = pick(batch.rows[caller])
        nbytes = sum(leaf.nbytes for leaf in leaves_of(part) if is_array(leaf))
        if size == 1 and nbytes > LARGEST_INLINE_COPY and is_recordable(self._work):
            return part  # the result is fresh, and all this caller's
        return await self._copy(nbytes, map_leaves, part, copy_if_array)

    async def _copy(self, nbytes: float, function: Callable[..., Any], *args: Any) -> Any:
        if nbytes <= LARGEST_INLINE_COPY:
            return function(*args)
        copy = self.core.system.background.call(self._context.copy().run, function, *args)
        await self.core.frontend.wait(copy)
        return copy.unwrap()


class BlockingBatched(Generic[T]):
    """A `Batched` whose calls block."""

    def __init__(self, batched: Batched[T], scheduler: object) -> None:
        self.batched = batched
        self.__name__ = batched.__name__
        self._scheduler = scheduler  # which would close itself if it were dropped

    def __call__(self, *args: Any, priority: Priority | None = None) -> T:
        return complete(self.batched(*args, priority=priority))


def name_of(function: Any) -> str:
    if isinstance(function, Recordable):
        return function.name
    return getattr(function, "__name__", None) or type(function).__name__
