"""Decides when a foreign call's body is recorded, so that compiled plans compete with its library.

Recording and inlining a body take as long as it is large, so they are done in the background.
"""

import logging
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from ...runtime.cache import Cache
from ...runtime.completion import Completion
from ...runtime.workers import Workers
from ...workloads.ir.dataflow import Call, Dataflow, Node
from ...workloads.ir.foreign_call import Callee
from ...workloads.passes.inlining import expand
from .planner import Choice

logger = logging.getLogger("treadle")

_KEPT_DATAFLOWS = 512


class Expansions:
    """Any thread may call. A race expands twice at worst."""

    def __init__(self, background: Workers) -> None:
        self._background = background
        self._dataflows = Cache[Hashable, Dataflow](_KEPT_DATAFLOWS)
        self._under_way: list[Completion[Call]] = []

    def resolve(self, call: Call, choice: Choice) -> Call | Completion[Call]:
        """What to run for a call that has foreign ones, or else the wait for that."""
        callees, is_due = _callees(call), choice.prefers_bodies
        for callee in callees.values():
            is_due = is_due or callee.is_worth_recording(choice.has_accelerator)
        if not (callees and is_due):
            return call
        bodies = _bodies(callees, choice)
        if len(bodies) == len(callees) and (
            known := self._dataflows.get(_key(call, bodies, choice))
        ):
            return _with_bodies(call, bodies, known)
        if _needs_bodies(callees, choice):
            return self._background.call(self._expand, call, choice)
        if not self._under_way:  # one at a time, as each holds the GIL
            bare = attrs.evolve(call, tensors=(), assemble=tuple)  # the job's arrays may go
            done = self._background.call(self._expand, bare, choice)
            self._under_way.append(done)
            done.on_done(self._report)
        return call

    def _expand(self, call: Call, choice: Choice) -> Call:
        callees = _callees(call)
        for callee in callees.values():
            callee.record_body(choice.is_on_pool)
        if not (bodies := _bodies(callees, choice)):
            return call
        if (dataflow := self._dataflows.get(key := _key(call, bodies, choice))) is None:
            parts = {node: (body.dataflow, len(body.scalars)) for node, body in bodies.items()}
            dataflow, original = expand(call.dataflow, parts, len(call.scalars))
            if not _needs_bodies(callees, choice):
                dataflow = attrs.evolve(dataflow, rival=original)
            for each in dataflow, original:  # so that no job has to walk them
                _ = each.cost, each.foreign
            dataflow = self._dataflows.put(key, dataflow)
        return _with_bodies(call, bodies, dataflow)

    def _report(self) -> None:
        if (error := self._under_way.pop().error) is not None:
            logger.warning("a model stays with its library, as %s", error)


def _callees(call: Call) -> dict[Node, Callee]:
    """Those that may have a body."""
    callees: dict[Node, Callee] = {}
    for node in call.dataflow.foreign:
        workload: Any = node.workload
        if (callee := call.scalars[workload.functions]).may_have_body:
            callees[node] = callee
    return callees


def _needs_bodies(callees: dict[Node, Callee], choice: Choice) -> bool:
    return choice.prefers_bodies or not all(each.has_library for each in callees.values())


def _bodies(callees: dict[Node, Callee], choice: Choice) -> dict[Node, Call]:
    return {
        node: body for node, callee in callees.items() if (body := callee.body(choice.is_on_pool))
    }


def _key(call: Call, bodies: dict[Node, Call], choice: Choice) -> Hashable:
    inlined = [(node, body.dataflow, len(body.scalars)) for node, body in bodies.items()]
    return call.dataflow, len(call.scalars), choice.prefers_bodies, *inlined


def _with_bodies(call: Call, bodies: dict[Node, Call], dataflow: Dataflow) -> Call:
    tensors, scalars = [*call.tensors], [*call.scalars, np.False_]
    for body in bodies.values():
        tensors += body.tensors
        scalars += body.scalars
    return Call(dataflow, tensors, scalars, call.assemble)
