"""The dataflow graph: operations on tensors, independent of data, layouts and devices."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from ...errors import ValidationError
from ...memory.info import Array, TensorInfo
from ...runtime.cache import Cache
from ...runtime.metrics import now
from ...runtime.pytree import Leaf
from ..reference.numpy_costs import BYTE_COST, CALL_COST

#: The parts of a call that a workload may ask for, in `Workload.reads`.
ARRAYS, SCALARS = 0, 1
#: The register of the arrays that the roots may be written to.
_OUTS = 2
#: The most axes that NumPy broadcasts.
MAX_RANK = 32
_STEP_SECONDS = 0.001


class Workload(abc.ABC):
    """One operation, defined once: its validation, its output type and its NumPy implementation."""

    __slots__ = ()

    #: Parts of the call, `ARRAYS` or `SCALARS`, that `evaluate` is given before its operands.
    reads: ClassVar[tuple[int, ...]] = ()
    #: Whether `evaluate` always returns new memory.
    allocates: ClassVar[bool] = True
    #: Whether another library runs it: see `ForeignCall`.
    is_foreign: ClassVar[bool] = False

    @abc.abstractmethod
    def infer(self, *operands: TensorInfo) -> TensorInfo:
        """The result's type, or a `ValidationError` that says what is wrong with the operands."""

    @abc.abstractmethod
    def evaluate(self, *operands: Any) -> Array:
        """The result, computed whole with NumPy. It may be a view of an operand."""

    def prepare(self, *operands: TensorInfo) -> Callable[..., Any]:
        """`evaluate`, or something faster for these operands, which may give a NumPy scalar."""
        return self.evaluate

    #: For a workload that copies its first operand to change it: `evaluate` without that copy.
    overwrite: ClassVar[Callable[..., Array] | None] = None

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        """Roughly how many nanoseconds `evaluate` takes."""
        if not self.allocates:
            return CALL_COST / 2
        return CALL_COST + BYTE_COST * max(info.nbytes for info in (result, *operands))

    def shift_scalars(self, offset: int) -> "Workload":
        """The same work, for a call that has `offset` more scalars in front."""
        return self


@attrs.frozen(eq=False, repr=False)
class Node:
    """A workload applied to other nodes. Made by `apply`, and compared by identity."""

    workload: Workload
    operands: tuple["Node", ...]
    info: TensorInfo

    def __repr__(self) -> str:
        return f"<{type(self.workload).__name__} -> {self.info}>"

    @property
    def cost(self) -> float:
        return _cost(self.workload, self.info, *[operand.info for operand in self.operands])


@functools.lru_cache(maxsize=4096)
def _cost(workload: Workload, *infos: TensorInfo) -> float:
    return workload.cost(*infos)


# The hash-consing table. Evicting an entry costs only a second plan for the same work.
_nodes = Cache[tuple[Workload, tuple[Node, ...]], Node](200_000)


def apply(workload: Workload, *operands: Node) -> Node:
    """The hash-consed node for an operation: equal graphs give the same node."""
    key = (workload, operands)
    node = _nodes.get(key)
    if node is None:
        info = workload.infer(*[operand.info for operand in operands])
        if info.ndim > MAX_RANK:
            raise ValidationError(f"an array can have at most {MAX_RANK} axes, not {info.ndim}")
        node = _nodes.put(key, Node(workload, operands, info))
    return node


def in_order(roots: Sequence[Node]) -> list[Node]:
    """Every node that `roots` depend on, in topological order."""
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
    """A run-time check, for an error that only the data reveals, such as a bad index."""

    #: A bool of shape `()`, which is true if the check fails.
    failed: Node
    error: type[Exception]
    message: str


#: A function, the registers that it is called with, and the register for its result.
_Instruction: TypeAlias = tuple[Callable[..., Any], tuple[int, ...], int]


def _may_overwrite(order: Sequence[Node], roots: Sequence[Node]) -> set[Node]:
    """The updates of an earlier update's copy that are the last to read it, through any view."""
    owners: dict[Node, Node] = {}
    last_reader: dict[Node, Node | None] = {}
    for node in order:
        for operand in node.operands:
            if operand in owners:
                last_reader[owners[operand]] = node
        if node.workload.overwrite:
            owners[node] = node
        elif not node.workload.allocates and node.operands and node.operands[0] in owners:
            owners[node] = owners[node.operands[0]]
    last_reader |= {owners[root]: None for root in roots if root in owners}
    return {x for x in owners if x.workload.overwrite and last_reader.get(x.operands[0]) is x}


def _into(ufunc: np.ufunc, out: Array, *operands: Any) -> Array:
    return ufunc(*operands, out=out)


def _into_root(ufunc: np.ufunc, place: int, outs: Sequence[Array], *operands: Any) -> Array:
    return ufunc(*operands, out=outs[place] if outs else None)


def _assign_registers(
    order: Sequence[Node], roots: Sequence[Node]
) -> tuple[list[_Instruction], dict[Node, int]]:
    """Compiles a graph to NumPy calls on registers. Reusing a register frees its array."""
    last_reader = {operand: node for node in order for operand in node.operands}
    for root in roots:
        last_reader.pop(root, None)
    in_place = _may_overwrite(order, roots)
    viewed = {x for node in order if not node.workload.allocates for x in node.operands}
    instructions: list[_Instruction] = []
    places = {root: place for place, root in reversed(list(enumerate(roots)))}
    temporaries: set[Node] = set()
    registers: dict[Node, int] = {}
    free: list[int] = []
    unused = _OUTS + 1
    for node in order:
        sources = (*node.workload.reads, *(registers[operand] for operand in node.operands))
        free += {
            registers[operand] for operand in node.operands if last_reader.get(operand) is node
        }
        if not free:
            free.append(unused)
            unused += 1
        registers[node] = free.pop()
        function = node.workload.prepare(*(operand.info for operand in node.operands))
        if node in in_place and node.workload.overwrite:
            function = node.workload.overwrite
        if isinstance(function, np.ufunc) and node.info.shape:
            # As NumPy elides temporaries, the result goes into an operand that ends here.
            spent = [x for x in node.operands if x in temporaries and last_reader.get(x) is node]
            if node in places:
                function, sources = (
                    functools.partial(_into_root, function, places[node]),
                    (_OUTS, *sources),
                )
            elif reused := [registers[x] for x in spent if x.info == node.info]:
                function, sources = functools.partial(_into, function), (reused[0], *sources)
            temporaries |= {node} - viewed
        instructions.append((function, sources, registers[node]))
    return instructions, registers


@attrs.frozen(eq=False, slots=False)
class Dataflow:
    """A recorded computation. Equal recordings share one instance, which keys their plans."""

    #: The inputs' types, in native byte order whatever the arguments' is. Some may be unused.
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Check, ...] = ()
    #: Other work with the same signature and results. Whichever is measured quicker runs.
    rival: "Dataflow | None" = None

    @functools.cached_property
    def order(self) -> Sequence[Node]:
        return in_order(self.roots)

    @functools.cached_property
    def roots(self) -> tuple[Node, ...]:
        """All that a run produces: the outputs, then the checks' flags."""
        return (*self.outputs, *(check.failed for check in self.checks))

    @functools.cached_property
    def foreign(self) -> tuple[Node, ...]:
        """The foreign calls, in order."""
        return tuple(node for node in self.order if node.workload.is_foreign)

    @functools.cached_property
    def cost(self) -> float:
        """Roughly NumPy's nanoseconds in `evaluate`. Infinite with a custom workload."""
        roots = self.roots
        copied = sum(root.info.nbytes for root in roots if not root.workload.allocates)
        delivery = len(roots) * CALL_COST / 2 + BYTE_COST * copied
        return delivery + sum(node.cost for node in self.order if not node.workload.is_foreign)

    def evaluate(self, arrays: Sequence[Array], scalars: Sequence[Any]) -> list[Array]:
        """A fresh, dense, native array for each root, computed with plain NumPy."""
        results: list[Array] = []
        for _ in self.evaluate_in_steps(arrays, scalars, results):
            pass
        return results

    def evaluate_in_steps(
        self,
        arrays: Sequence[Array],
        scalars: Sequence[Any],
        results: list[Array],
        outs: Sequence[Array] = (),
    ) -> Iterator[None]:
        """As `evaluate`, which fills `results` at the end. It pauses between long operations.

        Given `outs`, which overlap no input, a result is its root's array there, or any other.
        """
        instructions, blank, deliveries = self._prepared
        held: list[Any] = [arrays, scalars, outs, *blank]
        pause_at = now() + _STEP_SECONDS
        for function, sources, target in instructions:
            held[target] = function(*[held[source] for source in sources])
            if now() > pause_at:
                yield
                pause_at = now() + _STEP_SECONDS
        results += [
            held[at] if outs else deliver(held[at], order="C") for deliver, at in deliveries
        ]

    def raise_failed_check(self, results: Sequence[Array]) -> None:
        """Given the value of each root, raises the error of the first check that failed."""
        for check, failed in zip(self.checks, results[len(self.outputs) :], strict=True):
            if failed:
                raise check.error(check.message)

    @functools.cached_property
    def _prepared(
        self,
    ) -> tuple[list[_Instruction], list[None], list[tuple[Callable[..., Array], int]]]:
        instructions, registers = _assign_registers(self.order, self.roots)
        deliveries: list[tuple[Callable[..., Array], int]] = []
        delivered: set[Node] = set()
        for root in self.roots:
            fresh = root.workload.allocates and root not in delivered
            deliveries.append((np.asarray if fresh else np.array, registers[root]))
            delivered.add(root)
        return instructions, [None] * max(registers.values(), default=0), deliveries


@attrs.define
class Call:
    """A dataflow with the tensors and scalars to run it on."""

    dataflow: Dataflow
    #: One for each input: an array or `Tensor` among the arguments, or a `Constant`.
    tensors: Sequence[Any]
    #: The values of `Scalar` nodes, and the functions and plain arguments of custom workloads.
    scalars: Sequence[Any]
    #: Arranges one value for each output as the pipeline returned them: alone, a tuple, a dict.
    assemble: Callable[[Sequence[Any]], Any]

    def deliver(self, results: Sequence[Any]) -> Any:
        """Builds the pipeline's result from the roots' values, or raises a failed check's error."""
        dataflow = self.dataflow
        if not dataflow.checks:
            return self.assemble(results)
        dataflow.raise_failed_check(results)
        return self.assemble(results[: len(dataflow.outputs)])


@attrs.define(eq=False)
class Constant(Leaf):
    """A private, dense, native copy of an array that a pipeline captured. It never changes."""

    array: Array
    #: Whether later calls use this same object, so that a copy on a device is worth keeping.
    lasting: bool
