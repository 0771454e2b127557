"""One sweep from a dataflow's roots to its inputs, that turns nodes into steps.

By the time the sweep reaches a node, every kernel that needs it has said at which index. The node
is then either computed inside each of them, or stored by a step of its own and loaded by them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ...memory.info import Shape, Strides, dense_strides
from ..custom import Custom, Result
from ..dataflow import Dataflow, Node, in_order
from ..elementwise import UFUNCS
from ..fused import Access, Compute, Fold, Fused, Load, Parameter, Position, Store, Value
from ..primitives import (
    Concatenate,
    CumSum,
    Elementwise,
    Input,
    Iota,
    MatMul,
    Reduce,
    Reshape,
    Scalar,
    Take,
    View,
)
from ..product import Product
from ..program import Buffer, Step
from ..rewriting import dtypes_of
from ..scan import Scan
from .costs import is_worth_storing, weigh
from .draft import Draft
from .homes import Homes
from .space import Index, Layout

#: The buffer from which an epilogue loads its product, until the step's buffers are numbered.
PRODUCT = -2

_INT64 = np.dtype(np.int64)

#: For each kernel and index at which a node is needed, the slots that wait for its value.
Uses: TypeAlias = dict[tuple[Draft, Index], list[int]]


def lower(dataflow: Dataflow, layouts: Sequence[Strides | None]) -> tuple[list[Buffer], list[Step]]:
    """Buffers, and steps whose accesses number buffers as the program does."""
    order = in_order(dataflow.roots)
    homes = Homes(dataflow, order, layouts)
    sweep = _Sweep(homes, weigh(order))
    deliveries: defaultdict[Node, list[int]] = defaultdict(list)
    for buffer, root in enumerate(dataflow.roots, len(dataflow.inputs)):
        deliveries[root].append(buffer)
    for node in reversed(order):
        if node.info.size:
            for buffer in reversed(deliveries.get(node, ())):
                sweep.copy(node, homes.whole(buffer))
        sweep.visit(node)
    return homes.buffers, sweep.finish()


def step_of(workload: Fused | Product) -> Step:
    kernel = workload if isinstance(workload, Fused) else workload.epilogue
    read, written = dtypes_of(kernel.values, kernel.stores)
    if isinstance(workload, Product):
        del read[PRODUCT]
        read[workload.left.buffer] = read[workload.right.buffer] = workload.dtype
    return Step(workload, tuple(read), tuple(written))


class _Sweep:
    def __init__(self, homes: Homes, weights: dict[Node, int]) -> None:
        self._homes = homes
        self._weights = weights
        self._requests: defaultdict[Node, list[tuple[Draft, Index, list[int]]]] = defaultdict(list)
        #: The buffers of those outputs of a user's workload that are needed.
        self._results: defaultdict[Node, dict[int, int]] = defaultdict(dict)
        #: Last step first.
        self._steps: list[Draft | Step] = []
        self._dropped: set[Draft] = set()

    def finish(self) -> list[Step]:
        return [
            step if isinstance(step, Step) else step_of(step.finish())
            for step in reversed(self._steps)
            if isinstance(step, Step) or step not in self._dropped
        ]

    def copy(self, node: Node, target: Access) -> None:
        """Starts a kernel that stores the node."""
        draft = self._start(node.info.shape, target)
        self._requests[node].append((draft, draft.whole, [0]))

    def visit(self, node: Node) -> None:
        if isinstance(node.workload, Custom):
            self._call(node, node.workload)
            return
        uses = self._uses(node)
        if node not in self._homes:
            if not uses or self._join_in_place(node, uses):
                return
            if self._should_inline(node, uses) and self._inline(node, uses):
                return
        home = self._homes.of(node)
        for (draft, index), slots in uses.items():
            if draft.target.buffer == home:
                self._dropped.add(draft)
            else:
                draft.fill(slots, Load(node.info.dtype, Access(home, *index)))
        if node.info.size:
            self._store(node, Access(home, 0, dense_strides(node.info.shape)))

    def _start(self, shape: Shape, target: Access, reduced: Sequence[int] = ()) -> Draft:
        draft = Draft(shape, target, reduced)
        self._steps.append(draft)
        return draft

    def _request(self, node: Node, draft: Draft, index: Index) -> int:
        slot = draft.reserve()
        self._requests[node].append((draft, index, [slot]))
        return slot

    def _uses(self, node: Node) -> Uses:
        uses: Uses = {}
        for draft, index, slots in self._requests.pop(node, ()):
            key = draft, draft.space.normalise(index)
            if key in uses:
                uses[key] += slots
                draft.size -= 1
            else:
                uses[key] = slots
        return uses

    def _should_inline(self, node: Node, uses: Uses) -> bool:
        if not isinstance(node.workload, Elementwise | Take):
            return isinstance(node.workload, Input | Scalar | Iota | Reshape | View) or (
                isinstance(node.workload, Reduce) and node.info == node.operands[0].info
            )
        points = [draft.space.size for draft, _ in uses]
        if is_worth_storing(self._weights[node], node.info.size, points):
            return False
        counts = Counter(draft for draft, _ in uses)
        return all(draft.has_room(len(node.operands), count) for draft, count in counts.items())

    def _inline(self, node: Node, uses: Uses) -> bool:
        """Computes the node in each kernel, unless an index map would not be affine."""
        layouts = self._layouts(node)
        followed: list[list[Index]] = []
        for draft, index in uses:
            indices = [
                index if each is None else draft.space.follow(index, each) for each in layouts
            ]
            if None in indices:
                return False
            followed.append([each for each in indices if each is not None])
        for ((draft, _), slots), indices in zip(uses.items(), followed, strict=True):
            if node.operands:
                draft.replace(node, node.operands)
            if isinstance(node.workload, Reshape | View | Reduce):
                self._requests[node.operands[0]].append((draft, indices[0], slots))
            else:
                draft.fill(slots, self._value(node, draft, indices))
        return True

    def _layouts(self, node: Node) -> list[Layout | None]:
        """How the node's index leads to each that it needs. `None` leaves it as it is."""
        workload, shape = node.workload, node.info.shape
        if isinstance(workload, Elementwise):
            return [
                None
                if operand.info.shape == shape
                else Layout.of(shape, 0, _broadcast(operand.info.shape, len(shape)))
                for operand in node.operands
            ]
        if isinstance(workload, View | Input):
            return [self._homes.layout(node)]
        if isinstance(workload, Take):
            data, picks = self._homes.strided(node.operands[0]), node.operands[1].info.shape
            before, after = data.strides[: workload.axis], data.strides[workload.axis + 1 :]
            across = (*[0] * len(before), *dense_strides(picks), *[0] * len(after))
            return [
                Layout.of(shape, data.offset, (*before, *[0] * len(picks), *after)),
                Layout.of(shape, 0, across),
            ]
        return [None]

    def _value(self, node: Node, draft: Draft, indices: Sequence[Index]) -> Value:
        workload, dtype = node.workload, node.info.dtype
        if isinstance(workload, Elementwise):
            pairs = zip(node.operands, indices, strict=True)
            operands = tuple([self._request(operand, draft, index) for operand, index in pairs])
            return Compute(dtype, workload.operation, operands)
        if isinstance(workload, Input):
            return Load(dtype, Access(workload.index, *indices[0]))
        if isinstance(workload, Scalar):
            return Parameter(dtype, workload.index)
        if isinstance(workload, Iota):
            return Position(dtype, *indices[0])
        assert isinstance(workload, Take)
        data = self._homes.strided(node.operands[0])
        displacement = self._request(node.operands[1], draft, indices[1])
        if (stride := data.strides[workload.axis]) != 1:
            scale = draft.add(Position(_INT64, stride, (0,) * len(indices[0].strides)))
            displacement = draft.add(Compute(_INT64, UFUNCS[np.multiply], (displacement, scale)))
        return Load(dtype, Access(data.buffer, *indices[0]), displacement)

    def _store(self, node: Node, target: Access) -> None:
        """Adds the steps that write the node to its home."""
        workload, info = node.workload, node.info
        if isinstance(workload, Input) and workload.index == target.buffer:
            return
        if isinstance(workload, Reduce) and info != node.operands[0].info:
            (operand,) = node.operands
            row = Access(target.buffer, 0, _broadcast(info.shape, info.ndim))
            draft = self._start(operand.info.shape, row, workload.axes)
            folded = self._request(operand, draft, draft.whole)
            draft.fill([0], Fold(info.dtype, workload.operation, folded))
        elif isinstance(workload, Concatenate):
            self._join(node, workload, target)
        elif isinstance(workload, MatMul):
            self._multiply(node, target.buffer)
        elif isinstance(workload, CumSum):
            shape, axis = info.shape, workload.axis
            around = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            source = self._homes.dense(node.operands[0])
            scan = Scan(info.dtype, around, workload.operation)
            self._steps.append(Step(scan, (source,), (target.buffer,)))
        elif isinstance(workload, Result):
            self._results[node.operands[0]][workload.index] = target.buffer
        else:
            draft = self._start(info.shape, target)
            inlined = self._inline(node, {(draft, draft.whole): [0]})
            assert inlined, "over a node's own shape, its index maps are affine"

    def _join(self, node: Node, workload: Concatenate, target: Access) -> None:
        end = node.info.shape[workload.axis]
        for part in reversed(node.operands):
            end -= part.info.shape[workload.axis]
            if part.info.size:
                offset = target.offset + end * target.strides[workload.axis]
                self.copy(part, Access(target.buffer, offset, target.strides))

    def _join_in_place(self, node: Node, uses: Uses) -> bool:
        """If a concatenation would only be copied somewhere, writes its parts there instead."""
        if not isinstance(node.workload, Concatenate) or len(uses) > 1:
            return False
        ((draft, index),) = uses
        same_shape = tuple(draft.space.lengths) == node.info.shape
        if not (draft.is_bare and same_shape and index == draft.space.normalise(draft.whole)):
            return False
        self._dropped.add(draft)
        self._join(node, node.workload, draft.target)
        return True

    def _multiply(self, node: Node, home: int) -> None:
        def access(operand: Node) -> Access:
            found = self._homes.strided(operand)
            pairs = zip(operand.info.shape, found.strides, strict=True)
            return Access(found.buffer, found.offset, tuple(s if n > 1 else 0 for n, s in pairs))

        dtype, shape = node.info.dtype, node.info.shape
        left, right = node.operands
        load = Load(dtype, Access(PRODUCT, 0, dense_strides(shape)))
        store = Store(0, Access(home, 0, _broadcast(shape, len(shape))))
        epilogue = Fused(shape, 0, (load,), (store,), (), ())
        depth = left.info.shape[-1]
        product = Product(dtype, shape, depth, access(left), access(right), epilogue)
        self._steps.append(step_of(product))

    def _call(self, node: Node, custom: Custom) -> None:
        if needed := self._results.pop(node, None):
            inputs = tuple(self._homes.of(operand) for operand in node.operands)
            outputs = tuple(
                needed[position] if position in needed else self._homes.add(info)
                for position, info in enumerate(custom.output_infos)
            )
            self._steps.append(Step(custom, inputs, outputs))


def _broadcast(shape: Shape, rank: int) -> Strides:
    """The strides of a dense tensor, broadcast to a shape of that rank."""
    pairs = zip(shape, dense_strides(shape), strict=True)
    return (*[0] * (rank - len(shape)), *[stride if length > 1 else 0 for length, stride in pairs])
