"""`batched`: concurrent calls of one shape, stacked into one job."""

import math
import numbers
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import numpy as np
from trio.lowlevel import enable_ki_protection

from ..errors import ValidationError
from ..memory.info import Array, Tensor, is_array
from ..memory.region import regions_of
from ..runtime.completion import Bell
from ..runtime.metrics import now
from ..runtime.validation import check_count
from .admission import Admission
from .core import Core, check_function, is_recordable
from .leaves import Promised, leaves_of
from .operands import as_array_at_hand
from .options import Options
from .submission import abandon, run
from .ticket import Ticket

T = TypeVar("T", covariant=True)

_STACKABLE: Any = (np.ndarray, np.generic, numbers.Number, list, tuple, Tensor, Promised)
_BATCHES_WAITING = 32
#: Copying more than this is left to the pool, as it would hold up a loop.
_LARGEST_INLINE_COPY = 1 << 20


@attrs.define(eq=False)
class _Caller:
    arrays: Sequence[Array]
    #: Rung when it becomes its batch's leader, when that is full, and when the job has ended.
    news: Bell = attrs.field(factory=Bell)


@attrs.define(eq=False)
class _Batch:
    key: Hashable
    deadline: float
    #: The first is the leader, whose task submits the job. If it is cancelled, the next takes over.
    callers: list[_Caller] = attrs.field(factory=list[_Caller])
    #: Those who are in the job, by row, once there is one.
    rows: dict[_Caller, int] = attrs.field(factory=dict[_Caller, int])
    ticket: Ticket | None = None


class Batched(Generic[T]):
    """Its callers' own tasks do all the work. The lock guards the batches and their callers."""

    def __init__(
        self,
        core: Core,
        work: Any,
        options: Options,
        max_size: int,
        max_delay: Any,
        max_waiting: int | None,
    ) -> None:
        check_function(work)
        check_count("max_size", max_size)
        if not isinstance(max_delay, numbers.Real) or not 0 <= float(max_delay) < math.inf:
            raise ValidationError(f"max_delay must be a number of seconds, not {max_delay!r}")
        max_waiting = max_size * _BATCHES_WAITING if max_waiting is None else max_waiting
        check_count("max_waiting", max_waiting)
        options.check_suits_many_jobs("batched")
        self._core = core
        self._work = work
        self._options = options
        self._copying = attrs.evolve(options, choice=core.default_options.choice)
        self._max_size = max_size
        self._max_delay = float(max_delay)
        self._room = Admission(core.system, max_waiting, "max_waiting")
        self._lock = threading.Lock()
        self._open: dict[Hashable, _Batch] = {}

    @enable_ki_protection
    async def __call__(self, *args: Any) -> T:
        """Takes arrays, handles, jobs and numbers.

        Cancelling it, or a bad input, spares the rest of the batch.
        """
        core = self._core
        core.check_caller()
        core.system.check_open()
        _check_stackable(args)
        await core.frontend.raise_if_cancelled()
        if not self._room.try_take():
            await self._room.take(self._options.priority, self._options.wait)
        try:
            # They are copied, as the batch starts later than this call has its place in the order.
            if self._can_copy_now(args):
                caller = _Caller(_copies(*args))
            else:
                caller = _Caller(await run(core, _copies, args, self._copying))
            return await self._share(self._join(caller), caller)
        finally:
            self._room.leave()

    def _can_copy_now(self, args: Sequence[Any]) -> bool:
        leaves, log = leaves_of(args), self._core.system.log
        if any(
            as_array_at_hand(leaf) is None or leaf.nbytes > _LARGEST_INLINE_COPY for leaf in leaves
        ):
            return False
        return log.is_empty or not log.is_being_written([r for a in leaves for r in regions_of(a)])

    def _join(self, caller: _Caller) -> _Batch:
        key = tuple((array.shape, array.dtype) for array in caller.arrays)
        with self._lock:
            if (batch := self._open.get(key)) is None:
                batch = self._open[key] = _Batch(key, now() + self._max_delay)
            batch.callers.append(caller)
            if len(batch.callers) >= self._max_size:
                self._seal(batch)
                batch.callers[0].news.ring()
        return batch

    def _seal(self, batch: _Batch) -> None:
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]

    async def _share(self, batch: _Batch, caller: _Caller) -> Any:
        frontend = self._core.frontend
        try:
            while True:
                news = caller.news.next()
                if batch.ticket is not None:
                    if batch.ticket.completion.done:
                        break
                    await frontend.wait(news)
                elif batch.callers[0] is not caller:
                    await frontend.wait(news)
                elif self._open.get(batch.key) is batch and (delay := batch.deadline - now()) > 0:
                    await frontend.wait_at_most(news, delay)
                else:
                    await self._submit(batch)
        except BaseException:
            await self._leave(batch, caller)
            raise
        ticket = batch.ticket
        if ticket.failure is None:
            return await self._row(ticket.value, batch.rows[caller], len(batch.rows))
        error = ticket.failure.take()
        if len(batch.rows) == 1:
            raise error
        # Any one of the inputs may be to blame, so each is tried alone.
        alone = await run(self._core, self._work, _stack([caller]), self._options)
        return await self._row(alone, 0, 1)

    async def _submit(self, batch: _Batch) -> None:
        """If this raises, the leader leaves with the error, and the next one tries again."""
        core = self._core
        if not core.admission.try_take():  # the batch goes on filling meanwhile
            await core.admission.take(self._options.priority, self._options.wait)
        with self._lock:
            self._seal(batch)
            callers = list(batch.callers)
        try:
            nbytes = len(callers) * sum(array.nbytes for array in callers[0].arrays)
            stacked = await self._copy(nbytes, _stack, callers)
        except BaseException:
            core.admission.leave()
            raise
        ticket = core.submit(self._work, stacked, self._options, keeps=False, waits=False)
        batch.rows = {caller: row for row, caller in enumerate(callers)}
        batch.ticket = ticket
        for caller in callers:
            ticket.completion.on_done(caller.news.ring)

    async def _leave(self, batch: _Batch, caller: _Caller) -> None:
        with self._lock:
            batch.callers.remove(caller)
            if batch.callers:
                batch.callers[0].news.ring()
                return
            self._seal(batch)
        if batch.ticket is not None:
            await abandon(self._core, [batch.ticket])

    async def _row(self, result: Any, row: int, size: int) -> Any:
        nbytes = sum(leaf.nbytes for leaf in leaves_of(result) if is_array(leaf)) // size
        return await self._copy(nbytes, _row_of, result, row, size, is_recordable(self._work))

    async def _copy(self, nbytes: int, function: Callable[..., Any], *args: Any) -> Any:
        if nbytes <= _LARGEST_INLINE_COPY:
            return function(*args)
        await self._core.frontend.wait(copy := self._core.system.chores.call(function, *args))
        return copy.unwrap()


def _check_stackable(args: Sequence[Any]) -> None:
    if not args:
        raise ValidationError("a batched call needs at least one array to stack")
    for position, argument in enumerate(args):
        if not isinstance(argument, _STACKABLE) or hasattr(argument, "mask"):
            raise ValidationError(
                f"argument {position} is a {type(argument).__name__}, but a batched call stacks"
                " plain arrays and numbers: bind anything else with functools.partial"
            )


def _copies(*args: Any) -> list[Array]:
    return [np.array(argument) for argument in args]


def _stack(callers: Sequence[_Caller]) -> tuple[Array, ...]:
    if len(callers) == 1:  # its arrays are our own copies already
        return tuple(array[None] for array in callers[0].arrays)
    return tuple(map(np.stack, zip(*(caller.arrays for caller in callers), strict=True)))


def _row_of(result: Any, row: int, size: int, is_pipeline: bool) -> Any:
    """A function's list has an entry for each call; a pipeline's is just more outputs."""
    kind: Any = result.__class__
    if is_array(result):
        if result.shape[:1] == (size,):
            is_all_its_own = size == 1 and is_pipeline and result.nbytes > _LARGEST_INLINE_COPY
            return result[row, ...] if is_all_its_own else result[row, ...].copy()
    elif issubclass(kind, dict):
        return {key: _row_of(each, row, size, is_pipeline) for key, each in result.items()}
    elif issubclass(kind, tuple) or (kind is list and is_pipeline):
        rows = [_row_of(each, row, size, is_pipeline) for each in result]
        return rows if kind is list else getattr(result, "_make", tuple[Any, ...])(rows)
    elif kind is list and len(result) == size:
        return result[row].copy() if is_array(result[row]) else result[row]
    elif result is None:
        return None
    found = f"shape {result.shape}" if is_array(result) else f"this {kind.__name__}"
    raise ValidationError(
        f"batched work must return one row for each call, in arrays or lists, but for {size} calls"
        f" it returned {found}"
    )
