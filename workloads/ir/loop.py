"""Counted loops: the node that a body is recorded into, and the step that repeats its program."""

import math
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from ...errors import ValidationError
from ...memory.info import TensorInfo
from .dataflow import SCALARS, Dataflow, Node, Workload, apply, in_order
from .steps.program import Program, cached

#: The number of turns that estimates assume, since a plan serves any bounds.
USUAL_TURNS = 32

ESCAPED = "an array from inside the body of td.fori_loop is used outside it: put it in the state"


@attrs.frozen
class Carried(Workload):
    """Stands for a part of a loop's state, while the body is being recorded."""

    #: How many loops are around this one.
    depth: int
    index: int
    info: TensorInfo

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return self.info

    def evaluate(self, *operands: Any) -> Any:
        raise ValidationError(ESCAPED)


@attrs.frozen
class Loop(Workload):
    """Applies a body so many times. Its node has no value: `Result` nodes select the final state.

    The operands are the count, an int64 that is not negative, and then the body's first inputs.
    The body's outputs are the state, and replace its leading inputs at each turn.
    """

    body: Dataflow

    reads = (SCALARS,)

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo((0,), np.uint8)

    def evaluate(self, *operands: Any) -> Any:
        scalars, count, *arrays = operands
        size = len(self.body.outputs)
        state = [np.array(each) for each in arrays[:size]]
        for _ in range(count):
            state = self.body.evaluate([*state, *arrays[size:]], scalars)
        return state

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        return math.inf

    def shift_scalars(self, offset: int) -> Workload:
        copies: dict[Node, Node] = {}
        for node in in_order(self.body.outputs):
            operands = (copies[operand] for operand in node.operands)
            copies[node] = apply(node.workload.shift_scalars(offset), *operands)
        return Loop(Dataflow(self.body.inputs, tuple(copies[each] for each in self.body.outputs)))


@attrs.frozen(slots=False)
class Repeat:
    """The step of a `Loop`. Its inputs are the count and what doesn't change.

    Its outputs hold the first state when it starts. Those that the body hasn't `updated` need a
    second buffer. No device compiles it: a plan has its body's launches instead.
    """

    body: Program
    #: Copies to those second buffers, which are made once, before the first turn.
    setup: Program

    name = "loop"

    @cached
    def built_in(self) -> bool:
        return all(step.workload.built_in for step in self.body.steps)

    @cached
    def structure(self) -> Hashable:
        return Repeat, tuple(step.workload.structure for step in self.body.steps)

    @cached
    def traffic(self) -> int:
        return USUAL_TURNS * sum(step.workload.traffic for step in self.body.steps)

    @cached
    def arithmetic(self) -> int:
        return USUAL_TURNS * sum(step.workload.arithmetic for step in self.body.steps)

    def may_share(self, input: int, output: int) -> bool:
        return False
