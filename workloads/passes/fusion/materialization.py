"""The cost model that chooses between recomputing a tensor at each use and storing it once."""

from collections.abc import Mapping, Sequence

from ...ir.dataflow import Node
from ...ir.primitives import Elementwise, Iota, Reshape, Scalar, View
from ...ir.update import Deadline

# Costs for one element, in units of one addition.
_LOAD = 8
_STORE = 4
_PROHIBITIVE = 1000

#: Keeps planning linear, where the uses of a tensor would double at each level of a diamond.
_MAX_USES = 32
#: What is at least so many times smaller than an array is saved before the array is overwritten.
_WORTH_SAVING = 4


def weigh(order: Sequence[Node]) -> dict[Node, int]:
    """The cost of recomputing one element of each node from tensors that are stored anyway."""
    weights: dict[Node, int] = {}
    for node in order:
        workload = node.workload
        if isinstance(workload, Elementwise):
            # Broadcast operands don't count: they are small, and stored if they are costly.
            whole = {each for each in node.operands if each.info.size == node.info.size}
            weight = workload.operation.cost + sum(weights[operand] for operand in whole)
            weights[node] = min(weight, _PROHIBITIVE)
        elif isinstance(workload, View | Reshape):
            weights[node] = weights[node.operands[0]]
        else:
            weights[node] = 0 if isinstance(workload, Scalar | Iota) else _LOAD
    return weights


def expiries(order: Sequence[Node], deadlines: Mapping[Node, Deadline]) -> dict[Node, int]:
    """For some nodes, the last position in `order` at which they may be recomputed.

    Any later, they would keep a much larger array from being updated in place.
    """
    positions = {node: position for position, node in enumerate(order)} if deadlines else {}
    return {
        node: positions[update]
        for node, (_, update) in deadlines.items()
        if _WORTH_SAVING * node.info.size <= update.info.size
    }


def is_worth_storing(weight: int, size: int, uses: Sequence[int]) -> bool:
    """Whether to store a tensor of `size` elements.

    `uses` has the size of each consumer's space.
    """
    if len(uses) > _MAX_USES:
        return True
    if size == 1:  # Every device hoists a single value out of its loops.
        return False
    repeats = sum(uses) / size
    return (weight - _LOAD) * (repeats - 1) > _STORE + _LOAD * repeats
