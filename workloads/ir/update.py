"""Slice assignment as a value, and the order of work that lets it happen in place."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from ...errors import ValidationError
from ...memory.info import Array, TensorInfo
from ..reference.numpy_costs import BYTE_COST, CALL_COST
from .dataflow import Node, Workload, in_order
from .primitives import Elementwise, Reshape, Take, View


@attrs.frozen(cache_hash=True)
class Update(Workload):
    """The first operand, with a slice of it replaced by the second, which has the same rank."""

    starts: tuple[int, ...]
    #: All are positive.
    steps: tuple[int, ...]
    #: Rises in the order in which the body wrote. It guides the schedule, and changes no result.
    sequence: int = 0
    #: If given, the slice is all of one position along this axis, and a third operand says which.
    axis: int | None = None

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        whole, part = operands[:2]
        if View(part.shape, self.starts, tuple(range(whole.ndim)), self.steps).infer(whole) != part:
            raise ValidationError(f"can't assign {part} to a slice of {whole}")
        return whole

    def evaluate(self, *operands: Array) -> Array:
        return self.overwrite(np.array(operands[0]), *operands[1:])

    def overwrite(self, *operands: Array) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        whole, part = operands[:2]
        starts = list(self.starts)
        if self.axis is not None:
            starts[self.axis] = int(operands[2])
        spans = zip(starts, np.shape(part), self.steps, strict=True)
        whole[tuple([slice(start, start + n * step, step) for start, n, step in spans])] = part
        return whole

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        return 3 * CALL_COST + BYTE_COST * (result.nbytes + operands[1].nbytes)


class Deadline(NamedTuple):
    """The first update that overwrites an array which a node's expression reads."""

    #: Its place among the updates.
    rank: int
    update: Node


def in_writing_order(roots: Sequence[Node]) -> tuple[list[Node], dict[Node, Deadline]]:
    """A topological order in which an array's readers precede its update wherever they can.

    With it come the deadlines of those readers.
    """
    order = in_order(roots)
    updates = [node for node in order if type(node.workload) is Update]
    if not updates:
        return order, {}
    updates.sort(key=lambda node: node.workload.sequence)  # pyright: ignore
    order = in_order([*updates, *roots])
    updates = [node for node in order if type(node.workload) is Update]
    ranks = {node: rank for rank, node in enumerate(updates)}
    overwrites = {node.operands[0]: Deadline(ranks[node], node) for node in reversed(updates)}

    #: The rank of the last update that each node depends on.
    earliest: dict[Node, int] = {}
    deadlines: dict[Node, Deadline] = {}
    due: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in order:
        earliest[node] = ranks.get(node, max([earliest[x] for x in node.operands], default=-1))
        found = [overwrites[each] for each in node.operands if each in overwrites]
        found += [
            deadlines[each]
            for each in node.operands
            if each in deadlines and isinstance(each.workload, View | Reshape | Elementwise | Take)
        ]
        if found := [each for each in found if each.rank > earliest[node]]:
            deadlines[node] = min(found, key=lambda each: each.rank)
            due[deadlines[node].update].append(node)
    return in_order([*(x for each in updates for x in (*due[each], each)), *roots]), deadlines
