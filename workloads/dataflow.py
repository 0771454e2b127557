"""Dataflow: workloads joined into a graph, free of data, layouts and devices."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ..memory.info import Array, TensorInfo


class Workload(abc.ABC):
    """One operation, defined once: its validation, its output type and its NumPy implementation."""

    __slots__ = ()

    @abc.abstractmethod
    def infer(self, *operands: TensorInfo) -> TensorInfo:
        """The result's type, or a `ValidationError` that says what is wrong with the operands."""

    @abc.abstractmethod
    def evaluate(self, *operands: Array) -> Array:
        """The result, computed whole with NumPy. It may be a view of an operand."""


@attrs.frozen(eq=False, repr=False)
class Node:
    """A workload applied to other nodes. Made by `apply`, and compared by identity."""

    workload: Workload
    operands: tuple["Node", ...]
    info: TensorInfo

    def __repr__(self) -> str:
        return f"<{type(self.workload).__name__} -> {self.info}>"


# Any thread may fill or clear this: a lost entry costs only a second plan.
_nodes: dict[tuple[Workload, tuple[Node, ...]], Node] = {}
_MAX_NODES = 200_000


def apply(workload: Workload, *operands: Node) -> Node:
    """The node for this work. Equal work gives the same node, so a node stands for its graph."""
    key = (workload, operands)
    node = _nodes.get(key)
    if node is None:
        if len(_nodes) >= _MAX_NODES:
            _nodes.clear()
        info = workload.infer(*[operand.info for operand in operands])
        node = _nodes[key] = Node(workload, operands, info)
    return node


def in_order(roots: Sequence[Node]) -> list[Node]:
    """Every node that `roots` need, each after its operands."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order


@attrs.frozen
class Check:
    """An error that only the data can reveal, such as an index out of range."""

    #: A bool of shape `()`.
    failed: Node
    error: type[Exception]
    message: str


@attrs.frozen(eq=False)
class Dataflow:
    """A recorded computation. Equal recordings share one instance, which keys their plans."""

    #: In native byte order, whatever the arguments' is. Some may be unused.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()

    @property
    def roots(self) -> tuple[Node, ...]:
        """All that a run produces: the outputs, then the checks' flags."""
        return (*self.outputs, *(check.failed for check in self.checks))


@attrs.define
class Call:
    """A dataflow with what to run it on."""

    dataflow: Dataflow
    #: One for each input: an array or `Tensor` among the arguments, or a `Constant`.
    tensors: Sequence[Any]
    #: What `Scalar` nodes, and the non-array arguments of users' workloads, refer to.
    scalars: Sequence[Any]
    #: Arranges one value for each output as the pipeline returned them: alone, a tuple, a dict.
    assemble: Callable[[Sequence[Any]], Any]


@attrs.define(eq=False)
class Constant:
    """A private, dense, native copy of an array that a pipeline captured. It never changes."""

    array: Array
    #: Whether later calls use this same object, so that a copy on a device is worth keeping.
    lasting: bool
