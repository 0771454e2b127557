"""`precision="bfloat16"`: rewrites the products of float32 weights as products of pairs.

Convolutions get their channels last, which makes them tall products of contiguous patches. The
elementwise steps between two of them keep that order.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ....memory.info import Array
from ..operators.pairs import paired
from ..operators.table import OPERATORS
from .network import Branch, OperatorCall, Subgraph

#: Over a shorter inner axis, pairing its elements costs more than it saves.
_LEAST_DEPTH = 16
_ELEMENTWISE = {"Add", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid"}


def with_pairs(block: Subgraph, constants: dict[Any, Array], numbers: Iterator[int]) -> Subgraph:
    """New values are numbered from `numbers`, and new weights go into `constants`."""
    steps: list[OperatorCall | Branch] = []
    #: For a value, the same with its channels last, and the permutation that undoes that.
    turned: dict[int | None, tuple[int, list[int]]] = {}

    def transpose(step: OperatorCall, source: Any, target: Any, perm: list[int]) -> None:
        steps.append(
            OperatorCall(
                step.label, OPERATORS["Transpose"][-1], {"perm": perm}, (source,), (target,)
            )
        )

    def add_turned(step: OperatorCall, inputs: tuple[int | None, ...], back: list[int]) -> None:
        (output,), result = step.outputs, next(numbers)
        steps.append(attrs.evolve(step, inputs=inputs, outputs=(result,)))
        transpose(step, result, output, back)  # which costs nothing unless a step reads it
        turned[output] = result, back

    for step in block.steps:
        if isinstance(step, Branch):
            steps.append(step)
        elif (weight := _paired_weight(step, constants)) is not None:
            constants[number := next(numbers)] = weight
            x, _, *others = step.inputs
            plain = {key: value for key, value in step.attributes.items() if key != "transB"}
            step = attrs.evolve(step, attributes=plain | {"is_paired": True})
            if step.operator.name != "Conv":
                steps.append(attrs.evolve(step, inputs=(x, number, *others)))
                continue
            last = weight.ndim - 1
            back = [0, last, *range(1, last)]
            if x not in turned:
                turned[x] = next(numbers), back
                transpose(step, x, turned[x][0], [0, *range(2, last + 1), 1])
            add_turned(step, (turned[x][0], number, *others), back)
        elif step.operator.name in _ELEMENTWISE and all(each in turned for each in step.inputs):
            inputs, (back, *others) = zip(*[turned[each] for each in step.inputs], strict=True)
            if all(each == back for each in others):
                add_turned(step, inputs, back)
            else:
                steps.append(step)
        else:
            steps.append(step)
    return Subgraph(tuple(steps), block.outputs)


def _paired_weight(step: OperatorCall, constants: dict[Any, Array]) -> Array | None:
    """As `(..., pairs, outputs)`, if the step is a product that gains by them."""
    name, attributes = step.operator.name, step.attributes
    weight = constants.get(step.inputs[1]) if name in ("Conv", "Gemm", "MatMul") else None
    if weight is None or weight.dtype != np.float32 or attributes.get("group", 1) != 1:
        return None
    if weight.ndim < 2 or (weight.ndim > 2) != (name == "Conv"):
        return None
    if name == "Conv" or attributes.get("transB"):
        weight = np.moveaxis(weight, (1, 0), (-2, -1))
    if weight.shape[-2] % 2 or weight.shape[-2] < _LEAST_DEPTH:
        return None
    return np.ascontiguousarray(paired(weight, -2))
