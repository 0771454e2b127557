"""Calls a plain function for a job: its arguments read-only, its result its own."""

import contextlib
import contextvars
import re
import sys
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ...devices.executor import HostExecutor
from ...errors import ValidationError
from ...memory.info import Array, is_array
from ...memory.sources.producers import copy_of, is_producer, memory_of
from ...runtime import pytree
from ...workloads.reference.dtypes import native
from ..leaves import ATOMS, LEAVES, leaves_of, map_leaves
from ..tensors import Held
from .arguments import Arguments, match_outs, resolve
from .state import JobState

_READ_ONLY = re.compile(
    r"read-?only|read-write|writ(e?)able|output array is not acceptable", re.IGNORECASE
)


@attrs.define(eq=False, weakref_slot=False, on_setattr=attrs.setters.NO_OP)
class FunctionCall:
    executor: HostExecutor
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: contextvars.Context
    #: `None` if the arguments are atoms, and no option names memory.
    arguments: Arguments | None
    #: Whether it stands in for a pipeline, and so must return what a pipeline would.
    is_fallback: bool = False


def resolve_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with results in the place of jobs."""
    return tuple([map_leaves(each, resolve) for each in args]), kwargs and map_leaves(
        kwargs, resolve
    )


def held_by(call: FunctionCall) -> list[Held]:
    outs = call.arguments.outs if call.arguments else ()
    leaves = leaves_of((*resolve_arguments(call.args, call.kwargs), outs))
    return [leaf for leaf in leaves if type(leaf) is Held]


class _Loan:
    """The memory that one call is given."""

    def __init__(self, arguments: Arguments, hosted: dict[Held, Array]) -> None:
        self._hosted, self._snapshot = hosted, arguments.snapshot
        self._written = set(map(id, arguments.written))
        self._tensors: list[Any] = []
        self._memories: list[Array] | None = None
        #: Each masked array that is lent read-only, and the caller's.
        self._masked: list[tuple[Any, Any]] = []
        self.has_read_only = False

    def lend(self, leaf: Any) -> Any:
        lent = self._lend_value(leaf) if is_array(leaf) else self._lend_resolved(leaf)
        return self._snapshot.stand_in(leaf, lent) if self._snapshot else lent

    def check_masks(self, name: str) -> None:
        for lent, given in self._masked:
            if not np.array_equal(np.ma.getmaskarray(lent), np.ma.getmaskarray(given)):
                raise ValidationError(
                    f"{name} changed the mask of an argument, which is read-only unless writes="
                    " names it"
                )

    def detach(self, leaf: Any) -> Any:
        """A leaf of the result, on memory that no argument has."""
        if is_array(leaf):
            could_alias = leaf.base is not None or id(leaf) in self._written
            return leaf.copy() if could_alias and self._is_lent(leaf) else leaf
        if is_producer(leaf) and self._is_lent(leaf):
            return copy_of(leaf)
        return leaf

    def _is_lent(self, tensor: Any) -> bool:
        if self._memories is None:
            self._memories = [memory for each in self._tensors for memory in _memories(each)]
        lent = self._memories
        return any(np.may_share_memory(own, each) for own in _memories(tensor) for each in lent)

    def _lend_resolved(self, leaf: Any) -> Any:
        return pytree.map_leaves(resolve(leaf), self._lend_value)

    def _lend_value(self, leaf: Any) -> Any:
        if type(leaf) is Held:
            self.has_read_only |= not leaf.is_written
            leaf = self._hosted[leaf]
        elif is_array(leaf):
            leaf = leaf if id(leaf) in self._written else self._read_only(leaf)
        elif not is_producer(leaf):
            return leaf
        self._tensors.append(leaf)
        return leaf

    def _read_only(self, array: Array) -> Array:
        view: Any = array.view()
        view.flags.writeable, self.has_read_only = False, True
        if hasattr(view, "unshare_mask"):  # the flag doesn't cover a mask
            self._masked.append((view.unshare_mask(), array))
        return view


def _memories(tensor: Any) -> list[Array]:
    if not is_array(tensor):
        return [] if (memory := memory_of(tensor)) is None else [memory]
    mask: Any = getattr(tensor, "_mask", None)
    return [tensor, mask] if is_array(mask) else [tensor]


def call_with_arrays(job_state: JobState, call: FunctionCall, hosted: dict[Held, Array]) -> Any:
    """On one of the executor's threads. `hosted` has the array for each `Held` tensor."""
    arguments = call.arguments
    assert arguments is not None
    loan, snapshot = _Loan(arguments, hosted), arguments.snapshot
    if snapshot:
        snapshot.catch_up()
    walk = pytree.Walk(loan.lend)
    args = list(map(walk.map, call.args))
    kwargs = {name: walk.map(each) for name, each in call.kwargs.items()}
    if snapshot:
        snapshot.lend(walk.mapped)
    job_state.has_written = True
    try:
        result = call.executor.invoke(
            job_state, call.context, call.function, args, kwargs, arguments.written
        )
    except BaseException as error:
        if loan.has_read_only:
            _explain_read_only(error, job_state.name)
        if snapshot:
            with contextlib.suppress(ValidationError):  # the work's own error says more
                snapshot.write_back(job_state.name, None)
        raise
    loan.check_masks(job_state.name)
    if snapshot:
        snapshot.write_back(job_state.name, result)
    if call.is_fallback or arguments.outs:
        result = pytree.map_leaves(result, _as_array if arguments.outs else _scalar_as_array)
    if call.is_fallback:
        is_tuple = pytree.kind_of(result) is tuple
        items, result = list(result) if is_tuple else [result], None
        result = tuple(_as_fresh(items)) if is_tuple else _as_fresh(items)[0]
    if type(result) not in ATOMS:
        result = pytree.map_leaves(result, loan.detach)
    if not arguments.outs:
        return result
    outs = match_outs(arguments.out, arguments.outs, result)
    for out, array in zip(outs, leaves_of(result), strict=True):
        np.copyto(hosted[out] if isinstance(out, Held) else out, array)
        job_state.core.system.metrics.count_copy(array.nbytes)
    return job_state.out


async def call_with_handles(job_state: JobState, call: FunctionCall) -> Any:
    """Brings the `Held` tensors to the host first, without holding up a worker meanwhile."""
    hosted: dict[Held, Array] = {}
    async with contextlib.AsyncExitStack() as stack:
        for held in held_by(call):
            if held not in hosted:
                visit = held.extent.on_host(held.is_written, job_state)
                hosted[held] = await stack.enter_async_context(visit)
        try:
            return await call.executor.call(job_state, call_with_arrays, job_state, call, hosted)
        finally:
            hosted.clear()  # a traceback may keep what the executor was given
            call.args, call.kwargs, call.arguments = (), {}, None


def _explain_read_only(error: BaseException, name: str) -> None:
    """Adds to the message of an error that is about read-only memory. Its type stays."""
    if not isinstance(error, ValueError | TypeError | BufferError | RuntimeError):
        return
    match error.args:
        case [str() as message] if _READ_ONLY.search(message) and "writes=" not in message:
            error.args = (
                f"{message} ({name} gets its arrays read-only, as other jobs may be reading them."
                " Name in writes= those that it changes or wants writable, or have it copy them)",
            )
        case _:
            pass


def _scalar_as_array(leaf: Any) -> Any:
    """A pipeline's results are arrays, even those of shape ()."""
    return np.asarray(leaf) if issubclass(pytree.kind_of(leaf), np.generic) else leaf


def _as_fresh(items: list[Any]) -> list[Any]:
    """Copies their arrays, but for those that nothing refers to except this list."""
    items.append(np.empty(0))
    *counts, alone = map(sys.getrefcount, items)
    return [
        each if count == alone and _is_packed(each) else map_leaves(each, _fresh)
        for each, count in zip(items, counts, strict=False)
    ]


def _is_packed(leaf: Any) -> bool:
    is_own = pytree.kind_of(leaf) is np.ndarray and leaf.base is None
    return is_own and leaf.flags.carray and leaf.dtype.isnative


def _fresh(leaf: Any) -> Any:
    """A pipeline's results are new, in C order and in native byte order."""
    return leaf.astype(native(leaf.dtype), order="C") if is_array(leaf) else leaf


def _as_array(leaf: Any) -> Any:
    """What is to be copied into `out`."""
    if isinstance(leaf, LEAVES) or not is_producer(leaf):
        return _scalar_as_array(leaf)
    return np.asarray(leaf)
