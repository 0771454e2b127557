"""Inlining: copies a graph into a pipeline, or a body into the place of a foreign call."""

from collections.abc import Mapping, Sequence
from typing import cast

import attrs
import numpy as np

from ..ir.dataflow import Check, Dataflow, Node, apply, in_order
from ..ir.extern import Result
from ..ir.foreign_call import ForeignCall
from ..ir.primitives import Input, Scalar


def inline(
    dataflow: Dataflow, inputs: Sequence[Node], scalars_before: int
) -> tuple[list[Node], list[Check]]:
    """The outputs and checks, for a call that has so many other scalars in front."""
    copies: dict[Node, Node] = {}
    for node in in_order(dataflow.roots):
        if isinstance(node.workload, Input):
            copies[node] = inputs[node.workload.index]
        else:
            operands = (copies[operand] for operand in node.operands)
            copies[node] = apply(node.workload.shift_scalars(scalars_before), *operands)
    return _roots(dataflow, copies)


def expand(
    dataflow: Dataflow, bodies: Mapping[Node, tuple[Dataflow, int]], scalar_count: int
) -> tuple[Dataflow, Dataflow]:
    """The dataflow with bodies in the place of foreign calls, and the original with its signature.

    Each body comes with its number of scalars. Both results take the call's inputs and then each
    body's constants; and the call's scalars, then `False`, and then each body's scalars.
    """
    inputs, false = list(dataflow.inputs), apply(Scalar(scalar_count, np.dtype(bool)))
    copies: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}
    added: list[Check] = []
    scalar_count += 1
    for node in in_order(dataflow.roots):
        workload = node.workload
        if isinstance(workload, Result) and node.operands[0] in results:
            copies[node] = results[node.operands[0]][workload.index]
            continue
        operands = [copies[operand] for operand in node.operands]
        if node not in bodies:
            copies[node] = apply(workload, *operands)
            continue
        body, count = bodies[node]
        for info in body.inputs[len(operands) :]:
            operands.append(apply(Input(len(inputs), info)))
            inputs.append(info)
        ForeignCall.require(
            cast("ForeignCall", workload).output_infos, [each.info for each in body.outputs]
        )
        results[node], checks = inline(body, operands, scalar_count)
        added += checks
        scalar_count += count
    outputs, checks = _roots(dataflow, copies)
    passed = [attrs.evolve(check, failed=false) for check in added]  # a library raises for itself
    return (
        Dataflow(tuple(inputs), tuple(outputs), (*checks, *added)),
        Dataflow(tuple(inputs), dataflow.outputs, (*dataflow.checks, *passed)),
    )


def _roots(dataflow: Dataflow, copies: Mapping[Node, Node]) -> tuple[list[Node], list[Check]]:
    checks = [attrs.evolve(check, failed=copies[check.failed]) for check in dataflow.checks]
    return [copies[output] for output in dataflow.outputs], checks
