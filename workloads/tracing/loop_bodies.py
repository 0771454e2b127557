"""Records a loop's body on stand-ins for its state, and cuts that part out as a dataflow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...memory.info import TensorInfo
from ...runtime.pytree import kind_of
from ..ir.dataflow import Check, Dataflow, Node, apply, in_order
from ..ir.extern import Result
from ..ir.loop import Carried, Loop
from ..ir.primitives import Elementwise, Input, Iota, Reshape, Scalar, View
from ..reference.elementwise import CAST
from .tracers import nodes
from .tracers.number_tracer import NumberTracer
from .tracers.recording import Recording, Unknowable, current
from .tracers.tracer import Tracer, as_tracer, fresh, fresh_array, node_of, open_loops

#: Takes the index and the leaves of the state, and returns the next leaves.
Turn = Callable[[Any, Sequence[Any]], Sequence[Any]]


class _Leaf(NamedTuple):
    first: Node
    #: Makes the kind of tracer that the body gets for it.
    tracer: Callable[[Node], Tracer]


def record_loop(lower: Any, upper: Any, turn: Turn, state: Sequence[Any]) -> list[Tracer]:
    """The leaves of the final state. `turn` has checked that their types can stay the same."""
    recording, depth = current(), len(open_loops.get())
    if isinstance(lower, Tracer) or isinstance(upper, Tracer):
        low, high = (fresh(nodes.cast(node_of(each), nodes.INT64)) for each in (lower, upper))
        start, count = low.node, node_of(np.maximum(np.subtract(high, low), 0))  # pyright: ignore
    else:
        start, count = (recording.add_scalar(np.int64(n)) for n in (lower, max(upper - lower, 0)))
    leaves, checked = [_Leaf(start, _number), *map(_leaf, state)], len(recording.checks)
    while True:
        carried = [apply(Carried(depth, at, leaf.first.info)) for at, leaf in enumerate(leaves)]
        following, stay_numbers = _record_turn(recording, turn, leaves, carried)
        # A Python number takes the dtype that the body gives it, which may change what that does.
        changed = [
            at for at, leaf in enumerate(leaves) if leaf.tracer is _number and not stay_numbers[at]
        ]
        is_settled = all(following[at].info == carried[at].info for at in changed)
        for at in changed:
            leaves[at] = _Leaf(nodes.cast(leaves[at].first, following[at].info.dtype), fresh)
        if not changed or (is_settled and not _narrows_numbers(tuple(following))):
            break
        del recording.checks[checked:]
    if recording.has_unknowable:
        for node in in_order(following):
            if isinstance(node.workload, Unknowable):
                recording.refuse(node.workload.refusal.reason)

    firsts, checks = [leaf.first for leaf in leaves], recording.checks[checked:]
    for check in checks:  # Each becomes a flag in the state.
        firsts.append(recording.add_scalar(np.False_))
        carried.append(apply(Carried(depth, len(carried), check.failed.info)))
        following.append(nodes.compute(np.logical_or, nodes.BOOL, carried[-1], check.failed))
    lasts = _loop(count, tuple(firsts), tuple(carried), tuple(following))
    flags = zip(checks, lasts[len(leaves) :], strict=True)
    recording.checks[checked:] = [Check(flag, each.error, each.message) for each, flag in flags]
    return [
        fresh_array(node) if leaf.tracer is fresh_array else fresh(node)
        for leaf, node in zip(leaves[1:], lasts[1:], strict=False)
    ]


def _number(node: Node) -> Tracer:
    return NumberTracer(current(), node)


def _leaf(value: Any) -> _Leaf:
    if _is_number(value):
        return _Leaf(node_of(value), _number)
    return _Leaf(as_tracer(value).node, fresh_array if isinstance(value, np.ndarray) else fresh)


def _record_turn(
    recording: Recording, turn: Turn, leaves: Sequence[_Leaf], carried: Sequence[Node]
) -> tuple[list[Node], list[bool]]:
    """The next index and state, and which of them are Python numbers still."""
    written: list[Any] = []
    before = len(recording.tracers)
    token = open_loops.set((*open_loops.get(), written))
    try:
        following, are_numbers = _call(turn, leaves, carried)
    finally:
        open_loops.reset(token)
        own = {*map(id, recording.tracers[before:])}
        outer = [(tracer, old) for tracer, old in written if id(tracer) not in own]
        del recording.tracers[before:]  # They have no value outside the loop.
        for tracer, old in reversed(outer):
            tracer.node = old
        recording.writes += 1
    if outer:
        recording.refuse("the body of td.fori_loop writes into an array that is not in its state")
    return following, are_numbers


def _call(
    turn: Turn, leaves: Sequence[_Leaf], carried: Sequence[Node]
) -> tuple[list[Node], list[bool]]:
    given: list[Any] = [leaf.tracer(node) for leaf, node in zip(leaves, carried, strict=True)]
    state = turn(given[0], given[1:])
    values = [given[0] + 1, *state]
    return list(map(node_of, values)), [_is_number(each) for each in values]


def _is_number(value: Any) -> bool:
    return kind_of(value) in (int, float, NumberTracer)


@functools.lru_cache(maxsize=1024)
def _narrows_numbers(roots: tuple[Node, ...]) -> bool:
    """Whether any single value is cast to a narrower dtype, as a Python number may have been."""
    return any(
        node.workload == Elementwise(CAST, node.info.dtype) and not node.info.shape
        for node in in_order(roots)
        if node.operands and node.info.nbytes < node.operands[0].info.nbytes
    )


@functools.lru_cache(maxsize=1024)
def _loop(
    count: Node, firsts: tuple[Node, ...], carried: tuple[Node, ...], following: tuple[Node, ...]
) -> list[Node]:
    """The last value of each part of the state. The first part is the index, which may be dead."""
    changing = [at for at in range(1, len(carried)) if following[at] is not carried[at]]
    if not changing:
        return list(firsts)
    order = in_order([following[at] for at in changing])
    if carried[0] in order:
        changing.append(0)
        order = in_order([following[at] for at in changing])
    operands = [firsts[at] for at in changing]
    #: Each node's counterpart in the body, and outside the loop if it is the same at every turn.
    inside = {carried[at]: _input(number, carried[at].info) for number, at in enumerate(changing)}
    outside = {old: first for old, first in zip(carried, firsts, strict=True) if old not in inside}

    def in_body(node: Node) -> Node:
        if node not in inside:
            if isinstance(node.workload, Scalar | Iota | View | Reshape):  # These take no memory.
                inside[node] = apply(node.workload, *map(in_body, node.operands))
            else:
                inside[node] = _input(len(operands), node.info)
                operands.append(outside[node])
        return inside[node]

    for node in order:
        if node in inside or node in outside:
            continue
        if all(each in outside for each in node.operands):
            same = tuple([outside[each] for each in node.operands])
            outside[node] = node if same == node.operands else apply(node.workload, *same)
        else:
            inside[node] = apply(node.workload, *map(in_body, node.operands))
    outputs = tuple([in_body(following[at]) for at in changing])
    loop = apply(Loop(Dataflow(tuple(each.info for each in operands), outputs)), count, *operands)
    lasts = list(firsts)
    for number, at in enumerate(changing):
        lasts[at] = apply(Result(number, firsts[at].info), loop)
    return lasts


def _input(index: int, info: TensorInfo) -> Node:
    return apply(Input(index, info))
