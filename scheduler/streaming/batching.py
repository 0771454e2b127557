"""`batched`: concurrent calls of one shape, stacked into one job."""

import contextlib
import contextvars
import math
import numbers
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import attrs
import numpy as np
from trio.lowlevel import enable_ki_protection

from ...errors import ValidationError
from ...memory.info import Array, Tensor, is_array
from ...memory.ordering.region import regions_of
from ...runtime.completion import Bell
from ...runtime.validation import check_count
from ..admission import Admission
from ..core import Core, check_function, is_recordable
from ..jobs.state import JobState
from ..leaves import Promised, leaves_of, map_leaves
from ..options import Options
from ..planning.binding import is_resident_array
from ..submission import abandon, run
from .independence import RowGuard
from .rows import AmbiguousList, Picker, picker

T = TypeVar("T", covariant=True)

_STACKABLE: Any = (np.ndarray, np.generic, numbers.Number, list, tuple, Tensor, Promised)
_BATCHES_WAITING = 32
#: Copying more than this is left to the pool, as it would hold up a loop.
_LARGEST_INLINE_COPY = 1 << 20
_ABOUT_SHAPES = re.compile(r"shape|dimension|ax[ei]s|matmul|size|length|, but got")


@attrs.define(eq=False)
class _Caller:
    arrays: Sequence[Array]
    #: Rung when it becomes its batch's leader, when that is full, and when the job has ended.
    news: Bell = attrs.field(factory=Bell)


@attrs.define(eq=False)
class _Batch:
    key: Hashable
    #: On the front end's clock.
    deadline: float
    #: The first is the leader, whose task submits the job. If it is cancelled, the next takes over.
    callers: list[_Caller] = attrs.field(factory=list[_Caller])
    #: Those who are in the job, by row, once there is one.
    rows: dict[_Caller, int] = attrs.field(factory=dict[_Caller, int])
    job_state: JobState | None = None
    #: Whether it can't be one job, so that each caller runs alone.
    is_disbanded: bool = False
    #: Made by the first caller to see the result. Two that race make equal ones.
    picker: Picker | None = None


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
        self._rows = RowGuard(work)
        self._context = contextvars.copy_context()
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
            batch = self._join(caller)
            try:
                return await self._share(batch, caller)
            except (ValueError, IndexError, RuntimeError) as error:
                _explain_shapes(error, caller.arrays, self._rows.are_mixed(batch.key))
                raise
        finally:
            self._room.leave()

    def _can_copy_now(self, args: Sequence[Any]) -> bool:
        leaves, log = leaves_of(args), self._core.system.log
        if any(
            not is_resident_array(leaf) or leaf.nbytes > _LARGEST_INLINE_COPY for leaf in leaves
        ):
            return False
        return not (
            log.has_writers and log.is_being_written([r for a in leaves for r in regions_of(a)])
        )

    def _join(self, caller: _Caller) -> _Batch:
        key = tuple((array.shape, array.dtype) for array in caller.arrays)
        if self._rows.are_mixed(key):
            return _Batch(key, 0.0, [caller])
        deadline = self._core.frontend.clock() + self._max_delay
        with self._lock:
            if (batch := self._open.get(key)) is None:
                batch = self._open[key] = _Batch(key, deadline)
            batch.callers.append(caller)
            if len(batch.callers) >= self._max_size:
                self._seal(batch)
                batch.callers[0].news.ring()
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
        return await self._share(_Batch(batch.key, 0.0, [caller]), caller)

    async def _wait_for(self, batch: _Batch, caller: _Caller) -> None:
        """Until the batch's job has ended, or the batch is disbanded."""
        frontend = self._core.frontend
        try:
            while True:
                news = caller.news.next()
                if batch.is_disbanded or (batch.job_state and batch.job_state.is_done):
                    return
                if batch.job_state is not None or batch.callers[0] is not caller:
                    await frontend.wait(news)
                elif self._is_open(batch) and (delay := batch.deadline - frontend.clock()) > 0:
                    await frontend.wait_at_most(news, delay)
                else:
                    await self._submit(batch)
        except BaseException:
            await self._leave(batch, caller)
            raise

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
        work = self._work if len(callers) == 1 else self._rows.guarded(batch.key, len(stacked))
        try:
            job_state = self._context.copy().run(
                core.submit, work, stacked, self._options, keeps=False, waits=False
            )
        except Exception:
            if len(callers) == 1:
                raise
            batch.is_disbanded = True
            for caller in callers:
                caller.news.ring()
            return
        batch.rows = {caller: row for row, caller in enumerate(callers)}
        batch.job_state = job_state
        for caller in callers:
            job_state.completion.on_done(caller.news.ring)

    async def _leave(self, batch: _Batch, caller: _Caller) -> None:
        with self._lock:
            batch.callers.remove(caller)
            if batch.callers:
                batch.callers[0].news.ring()
                return
            self._seal(batch)
        if batch.job_state is not None:
            await abandon(self._core, [batch.job_state])

    async def _row(self, batch: _Batch, result: Any, caller: _Caller) -> Any:
        size = len(batch.rows)
        pick = batch.picker = batch.picker or picker(result, size)
        part = pick(batch.rows[caller])
        nbytes = sum(leaf.nbytes for leaf in leaves_of(part) if is_array(leaf))
        if size == 1 and nbytes > _LARGEST_INLINE_COPY and is_recordable(self._work):
            return part  # the result is fresh, and all this caller's
        return await self._copy(nbytes, map_leaves, part, _copied)

    async def _copy(self, nbytes: int, function: Callable[..., Any], *args: Any) -> Any:
        if nbytes <= _LARGEST_INLINE_COPY:
            return function(*args)
        await self._core.frontend.wait(copy := self._core.system.background.call(function, *args))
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


def _copied(leaf: Any) -> Any:
    return leaf.copy() if is_array(leaf) else leaf


def _explain_shapes(error: Exception, arrays: Sequence[Array], is_apart: bool) -> None:
    """Adds to a lone call's error about shapes what the user can't see: how it was batched."""
    shapes = " and ".join(str((1, *array.shape)) for array in arrays)
    if not _ABOUT_SHAPES.search(str(error)) or "functools.partial" in str(error):
        return
    hint = (
        f"Every argument of a batched call is stacked, so the work got {shapes}:"
        " bind any that the callers share with functools.partial"
    )
    if is_apart:
        hint += ". Each call runs alone, as the work may mix the rows of a batch"
    elif len(arrays) == 1:
        return
    if error.args == (str(error),):
        error.args = (f"{error}\n{hint}",)
    else:
        error.add_note(hint)
