"""Improvements to a list of steps that need no shapes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from ....memory.info import Array
from ..operators.table import OPERATORS
from .network import Branch, OperatorCall

Steps: TypeAlias = Sequence[OperatorCall | Branch]
#: The step that makes each value.
Makers: TypeAlias = dict[int | None, OperatorCall]


def simplified(
    steps: Steps, results: Sequence[int], constants: dict[int, Array], numbers: Iterator[int]
) -> tuple[OperatorCall | Branch, ...]:
    """New values are numbered from `numbers`, and new weights go into `constants`."""
    makers = {
        step.outputs[0]: step for step in steps if isinstance(step, OperatorCall) and step.outputs
    }
    steps = [
        _stabilised(step, makers) if isinstance(step, OperatorCall) else step for step in steps
    ]
    needed, kept = set(results), list[OperatorCall | Branch]()
    for step in reversed(_with_layers_joined(steps, makers, constants, numbers)):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed |= step.reads()
    return tuple(reversed(kept))


def _stabilised(step: OperatorCall, makers: Makers) -> OperatorCall:
    """`Log(ReduceSum(Exp(x)))` as one step, which neither overflows nor loses its small terms."""
    chain = [step]
    while len(chain) < 3 and chain[-1].inputs and (maker := makers.get(chain[-1].inputs[0])):
        chain.append(maker)
    if [each.operator.name for each in chain] != ["Log", "ReduceSum", "Exp"]:
        return step
    _, total, powers = chain
    return attrs.evolve(
        total,
        operator=OPERATORS["ReduceLogSumExp"][-1],
        inputs=(*powers.inputs, *total.inputs[1:]),
        outputs=step.outputs,
    )


class _Layer(NamedTuple):
    """`x @ weight + bias`."""

    product: OperatorCall
    sum: OperatorCall
    weight: Array
    bias: Array


def _with_layers_joined(
    steps: Steps, makers: Makers, constants: dict[int, Array], numbers: Iterator[int]
) -> Steps:
    """Linear layers on one input, like attention's three, become one wide layer."""
    siblings: defaultdict[object, list[_Layer]] = defaultdict(list)
    for step in steps:
        if layer := isinstance(step, OperatorCall) and _as_layer(step, makers, constants):
            siblings[layer.product.inputs[0], len(layer.weight), layer.weight.dtype].append(layer)
    replacements: dict[int, Steps] = {}
    for layers in siblings.values():
        if len(layers) > 1:
            replacements |= {id(layer.sum): [] for layer in layers}
            replacements[id(layers[0].sum)] = _joined(layers, constants, numbers)
    return [each for step in steps for each in replacements.get(id(step), [step])]


def _as_layer(step: OperatorCall, makers: Makers, constants: dict[Any, Array]) -> _Layer | None:
    if step.operator.name != "Add":
        return None
    for first, second in step.inputs, step.inputs[::-1]:
        product, bias = makers.get(first), constants.get(second)
        if product and product.operator.name == "MatMul" and bias is not None:
            weight = constants.get(product.inputs[1])
            if weight is not None and weight.ndim == 2 and bias.shape == weight.shape[1:]:
                return _Layer(product, step, weight, bias)
    return None


def _joined(layers: list[_Layer], constants: dict[int, Array], numbers: Iterator[int]) -> Steps:
    weight, bias, product, total = (next(numbers) for _ in range(4))
    constants[weight] = np.concatenate([layer.weight for layer in layers], axis=1)
    constants[bias] = np.concatenate([layer.bias for layer in layers])
    first = layers[0]
    parts = {"split": [len(layer.bias) for layer in layers], "axis": -1, "count": len(layers)}
    outputs = tuple(layer.sum.outputs[0] for layer in layers)
    return [
        attrs.evolve(first.product, inputs=(first.product.inputs[0], weight), outputs=(product,)),
        attrs.evolve(first.sum, inputs=(product, bias), outputs=(total,)),
        OperatorCall(first.sum.label, OPERATORS["Split"][-1], parts, (total,), outputs),
    ]
