"""Calls a plain function for a job: its arguments read-only, its result its own."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ..devices.cpu.device import CpuPool
from ..memory.info import Array, is_array
from ..meter import now
from .intake import match_outs, resolve
from .leaves import ATOMS, leaves_of, map_leaves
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

    def detach(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        could_alias = leaf.base is not None or id(leaf) in written
        if call.is_fallback or (could_alias and any(np.may_share_memory(leaf, a) for a in lent)):
            return leaf.copy()
        return leaf

    result = call_plainly(ticket, call, map_leaves(call.args, lend), map_leaves(call.kwargs, lend))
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
        for leaf in (*leaves_of((call.args, call.kwargs)), *call.outs):
            if isinstance(leaf, Held) and leaf not in hosted:
                visit = leaf.extent.on_host(leaf.is_written, ticket)
                hosted[leaf] = await stack.enter_async_context(visit)
        try:
            return await call.pool.call(ticket, call_with_arrays, ticket, call, hosted)
        finally:
            hosted.clear()


def _scalars_as_arrays(result: Any) -> Any:
    """A pipeline's results are arrays, even those of shape ()."""
    if isinstance(result, np.generic):
        return np.asarray(result)  # pyright: ignore
    if type(result) is tuple:
        return tuple(map(_scalars_as_arrays, result))  # pyright: ignore
    if type(result) is dict:
        return {key: _scalars_as_arrays(value) for key, value in result.items()}  # pyright: ignore
    return result
