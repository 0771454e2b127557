"""Calls a plain function for a job: its arguments read-only, its result its own."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ..devices.cpu.device import CpuPool
from ..errors import ValidationError
from ..memory.info import Array, is_array
from ..runtime.metrics import now
from .intake import match_outs, resolve
from .leaves import ATOMS, leaves_of, map_leaves, members_of
from .tensors import Held
from .ticket import Ticket


@attrs.define(eq=False, weakref_slot=False, on_setattr=attrs.setters.NO_OP)
class FunctionCall:
    pool: CpuPool
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: contextvars.Context
    #: The arrays and `Held` tensors that it may write, and those that take its results.
    written: Sequence[Any] = ()
    outs: Sequence[Any] = ()
    #: Whether it stands in for a pipeline, and so must return what a pipeline would.
    is_fallback: bool = False


def resolve_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments, with results in the place of jobs."""
    return tuple([map_leaves(each, resolve) for each in args]), kwargs and map_leaves(
        kwargs, resolve
    )


def call_plainly(ticket: Ticket, call: FunctionCall, args: Sequence[Any], kwargs: Any) -> Any:
    """On a worker of the pool, with arguments that are ready to pass."""
    meter, pool = ticket.core.system.meter, call.pool
    meter.count_launch()
    ticket.has_written = True
    function = functools.partial(call.function, **kwargs) if kwargs else call.function
    start = now()
    try:
        return pool.execute(call.context.run, function, *args)
    finally:
        if meter.listeners:
            meter.report_since(start, ticket.name, pool.name, "compute", {})


def held_by(call: FunctionCall) -> list[Held]:
    leaves = leaves_of((*resolve_arguments(call.args, call.kwargs), call.outs))
    return [leaf for leaf in leaves if type(leaf) is Held]


def call_with_arrays(ticket: Ticket, call: FunctionCall, hosted: dict[Held, Array]) -> Any:
    """On a worker of the pool. `hosted` has the array for each `Held` tensor."""
    lent: list[Array] = []
    written = set(map(id, call.written))

    def lend(leaf: Any) -> Any:
        if type(leaf) is Held:
            leaf = hosted[leaf]
        elif not is_array(leaf):
            return leaf
        elif id(leaf) not in written:
            leaf = leaf.view()
            leaf.flags.writeable = False
        lent.append(leaf)
        return leaf

    def lend_resolved(leaf: Any) -> Any:
        return map_leaves(resolve(leaf), lend)

    def detach(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        could_alias = leaf.base is not None or id(leaf) in written
        if call.is_fallback or (could_alias and any(np.may_share_memory(leaf, a) for a in lent)):
            return leaf.copy()
        return leaf

    copies: list[Any] = []
    args, kwargs = map_leaves((call.args, dict(call.kwargs)), lend_resolved, copies)
    before = [(copy, list(members_of(copy))) for copy in copies]
    result = call_plainly(ticket, call, args, kwargs)
    _check_no_change_is_lost(ticket.name, before, result)
    if call.is_fallback or call.outs:
        result = _scalars_as_arrays(result)
    if type(result) not in ATOMS:
        result = map_leaves(result, detach)
    if not call.outs:
        return result
    for out, array in zip(
        match_outs(ticket.out, call.outs, result), leaves_of(result), strict=True
    ):
        np.copyto(hosted[out] if isinstance(out, Held) else out, array)
        ticket.core.system.meter.count_copy(array.nbytes)
    return ticket.out


async def call_with_handles(ticket: Ticket, call: FunctionCall) -> Any:
    """Brings the `Held` tensors to the host first, without holding up a worker meanwhile."""
    hosted: dict[Held, Array] = {}
    async with contextlib.AsyncExitStack() as stack:
        for held in held_by(call):
            if held not in hosted:
                visit = held.extent.on_host(held.is_written, ticket)
                hosted[held] = await stack.enter_async_context(visit)
        try:
            return await call.pool.call(ticket, call_with_arrays, ticket, call, hosted)
        finally:
            hosted.clear()


def _check_no_change_is_lost(name: str, before: list[tuple[Any, list[Any]]], result: Any) -> None:
    """A container is copied to make its arrays read-only, so the caller's wouldn't change."""
    returned: list[Any] = [result, *(members_of(result) if result.__class__ is tuple else ())]
    if any(copy is each for copy, _ in before for each in returned):
        return
    for copy, members in before:
        if len(copy) != len(members) or any(map(operator.is_not, members_of(copy), members)):
            raise ValidationError(
                f"{name} changed a {type(copy).__name__} among its arguments, but one that holds"
                " read-only arrays is passed as a copy, so the change would be lost. Return it, or"
                " name all its arrays in writes="
            )


def _scalars_as_arrays(result: Any) -> Any:
    """A pipeline's results are arrays, even those of shape ()."""
    untyped: Any = result  # narrowing `result` leaves the types of its members unknown
    if isinstance(result, np.generic):
        return np.asarray(untyped)
    if type(result) is tuple:
        return tuple(map(_scalars_as_arrays, untyped))
    if type(result) is dict:
        return {key: _scalars_as_arrays(value) for key, value in untyped.items()}
    return result
