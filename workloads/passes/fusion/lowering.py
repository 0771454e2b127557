"""Lowering: one backward sweep over a dataflow, which turns its nodes into steps.

By the time the sweep reaches a node, every kernel that needs it has requested it at some index. The
node is then either inlined into each of them, or stored by a step of its own and loaded.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ....memory.info import Shape, Strides, dense_strides
from ...ir.dataflow import Dataflow, Node
from ...ir.extern import Custom, Result
from ...ir.loop import Loop, Repeat
from ...ir.primitives import (
    Concatenate,
    CumSum,
    Elementwise,
    Input,
    Interleave,
    Iota,
    MatMul,
    Reduce,
    Reshape,
    Scalar,
    Take,
    View,
)
from ...ir.scatter import Scatter, ScatterReduce
from ...ir.steps.fused_step import (
    AffineAccess,
    Compute,
    Fused,
    Load,
    Parameter,
    Position,
    Reduction,
    Store,
    Value,
)
from ...ir.steps.product_step import Product
from ...ir.steps.program import Buffer, Step
from ...ir.steps.scan_step import Scan
from ...ir.update import Update, in_writing_order
from ...reference.elementwise import UFUNCS
from ..remapping import dtypes_of
from .buffer_assignment import BufferAssignment
from .index_maps import Index, Layout
from .kernel_builder import KernelBuilder
from .materialization import expiries, is_worth_storing, weigh
from .overwrites import Overwrite, Version, around, everything, shifted_copy

#: The buffer from which an epilogue loads its product, until the step's buffers are numbered.
PRODUCT = -2

_INT64 = np.dtype(np.int64)

#: For each kernel and index at which a node is needed, the slots that wait for its value.
Uses: TypeAlias = dict[tuple[KernelBuilder, Index], list[int]]


def lower(
    dataflow: Dataflow, layouts: Sequence[Strides | None], fuse_body: Callable[[Dataflow], Repeat]
) -> tuple[list[Buffer], list[Step]]:
    """Lowers a dataflow to buffers and steps. Accesses use the program's buffer numbers."""
    order, deadlines = in_writing_order(dataflow.roots)
    locations = BufferAssignment(dataflow, order, layouts)
    sweep = _Sweep(locations, weigh(order), expiries(order, deadlines))
    deliveries: defaultdict[Node, list[int]] = defaultdict(list)
    for buffer, root in enumerate(dataflow.roots, len(dataflow.inputs)):
        deliveries[root].append(buffer)
    for position, node in reversed(list(enumerate(order))):
        sweep.position = position
        if node.info.size:
            for buffer in reversed(deliveries.get(node, ())):
                sweep.copy(node, locations.whole(buffer))
        if isinstance(node.workload, Loop):
            sweep.repeat(node, fuse_body(node.workload.body))
        else:
            sweep.visit(node)
    return locations.buffers, sweep.finish()


def step_of(workload: Fused | Product) -> Step:
    kernel = workload if isinstance(workload, Fused) else workload.epilogue
    read, written = dtypes_of(kernel.values, kernel.stores)
    if isinstance(workload, Product):
        del read[PRODUCT]
        read[workload.left.buffer] = read[workload.right.buffer] = workload.dtype
    return Step(workload, tuple(read), tuple(written))


class _Sweep:
    def __init__(
        self, locations: BufferAssignment, weights: dict[Node, int], expiries: dict[Node, int]
    ) -> None:
        #: That of the node being visited, in the order of the work.
        self.position = 0
        self._expiries = expiries
        #: The kernels that write a slice of a tensor.
        self._versions: dict[KernelBuilder, Version] = {}
        self._locations = locations
        self._weights = weights
        self._requests: defaultdict[Node, list[tuple[KernelBuilder, Index, list[int]]]] = (
            defaultdict(list)
        )
        #: For each call of a custom workload, the buffers of the outputs that are used.
        self._results: defaultdict[Node, dict[int, int]] = defaultdict(dict)
        #: The steps in reverse order.
        self._steps: list[KernelBuilder | Step] = []
        self._dropped: set[KernelBuilder] = set()

    def finish(self) -> list[Step]:
        return [
            step if isinstance(step, Step) else self._finished(step)
            for step in reversed(self._steps)
            if isinstance(step, Step) or step not in self._dropped
        ]

    def copy(self, node: Node, target: AffineAccess) -> KernelBuilder:
        """Starts a kernel that stores the node."""
        builder = self._start(node.info.shape, target)
        self._requests[node].append((builder, builder.whole, [0]))
        return builder

    def visit(self, node: Node) -> None:
        if isinstance(node.workload, Custom):
            self._call(node, node.workload)
            return
        uses = self._uses(node)
        if node not in self._locations:
            if not uses or self._join_in_place(node, uses):
                return
            if self._should_inline(node, uses) and self._inline(node, uses):
                return
        location = self._locations.of(node)
        for (builder, index), slots in uses.items():
            if builder.target.buffer == location:
                self._dropped.add(builder)
            else:
                builder.fill(slots, Load(node.info.dtype, AffineAccess(location, *index)))
        if node.info.size:
            self._store(node, AffineAccess(location, 0, dense_strides(node.info.shape)))

    def repeat(self, node: Node, repeat: Repeat) -> None:
        count, *operands = map(self._locations.of, node.operands)
        needed, size = self._results.pop(node, {}), repeat.body.output_count
        versions = [
            Version(old, needed.get(at) or self._locations.add(each.info), everything(each.info))
            for at, (old, each) in enumerate(zip(operands[:size], node.operands[1:], strict=False))
        ]
        step = Step(repeat, (count, *operands[size:]), tuple(each.new for each in versions))
        self._steps.append(Overwrite.of(step, *versions))

    def _finished(self, builder: KernelBuilder) -> Step:
        step, version = step_of(builder.finish()), self._versions.get(builder)
        return Overwrite.of(step, version) if version else step

    def _start(
        self, shape: Shape, target: AffineAccess, reduced: Sequence[int] = ()
    ) -> KernelBuilder:
        builder = KernelBuilder(shape, target, reduced, self.position)
        self._steps.append(builder)
        return builder

    def _request(self, node: Node, builder: KernelBuilder, index: Index) -> int:
        slot = builder.reserve()
        self._requests[node].append((builder, index, [slot]))
        return slot

    def _uses(self, node: Node) -> Uses:
        uses: Uses = {}
        for builder, index, slots in self._requests.pop(node, ()):
            key = builder, builder.space.normalise(index)
            if key in uses:
                uses[key] += slots
                builder.size -= 1
            else:
                uses[key] = slots
        return uses

    def _should_inline(self, node: Node, uses: Uses) -> bool:
        if node in self._expiries and any(x.position > self._expiries[node] for x, _ in uses):
            return False
        if not isinstance(node.workload, Elementwise | Take):
            return isinstance(node.workload, Input | Scalar | Iota | Reshape | View) or (
                isinstance(node.workload, Reduce) and node.info == node.operands[0].info
            )
        points = [builder.space.size for builder, _ in uses]
        if is_worth_storing(self._weights[node], node.info.size, points):
            return False
        counts = Counter(builder for builder, _ in uses)
        return all(builder.has_room(len(node.operands), count) for builder, count in counts.items())

    def _inline(self, node: Node, uses: Uses) -> bool:
        """Inlines the node into each kernel that uses it. False if an index map isn't affine."""
        layouts = self._layouts(node)
        followed: list[list[Index]] = []
        for builder, index in uses:
            indices = [
                index if each is None else builder.space.follow(index, each) for each in layouts
            ]
            if None in indices:
                return False
            followed.append([each for each in indices if each is not None])
        for ((builder, _), slots), indices in zip(uses.items(), followed, strict=True):
            if node.operands:
                builder.replace(node, node.operands)
            if isinstance(node.workload, Reshape | View | Reduce):
                self._requests[node.operands[0]].append((builder, indices[0], slots))
            else:
                builder.fill(slots, self._value(node, builder, indices))
        return True

    def _layouts(self, node: Node) -> list[Layout | None]:
        """The maps from the node's index to the indices that it reads. `None` is the identity."""
        workload, shape = node.workload, node.info.shape
        if isinstance(workload, Elementwise):
            return [
                None
                if operand.info.shape == shape
                else Layout.of(shape, 0, _broadcast(operand.info.shape, len(shape)))
                for operand in node.operands
            ]
        if isinstance(workload, View | Input):
            return [self._locations.layout(node)]
        if isinstance(workload, Take):
            data, picks = self._locations.gathered(node, workload.axis), node.operands[1].info.shape
            before, after = data.strides[: workload.axis], data.strides[workload.axis + 1 :]
            across = (*[0] * len(before), *dense_strides(picks), *[0] * len(after))
            return [
                Layout.of(shape, data.offset, (*before, *[0] * len(picks), *after)),
                Layout.of(shape, 0, across),
            ]
        return [None]

    def _value(self, node: Node, builder: KernelBuilder, indices: Sequence[Index]) -> Value:
        workload, dtype = node.workload, node.info.dtype
        if isinstance(workload, Elementwise):
            pairs = zip(node.operands, indices, strict=True)
            operands = tuple([self._request(operand, builder, index) for operand, index in pairs])
            return Compute(dtype, workload.operation, operands)
        if isinstance(workload, Input):
            return Load(dtype, AffineAccess(workload.index, *indices[0]))
        if isinstance(workload, Scalar):
            return Parameter(dtype, workload.index)
        if isinstance(workload, Iota):
            return Position(dtype, *indices[0])
        assert isinstance(workload, Take)
        data = self._locations.gathered(node, workload.axis)
        displacement = self._request(node.operands[1], builder, indices[1])
        if (stride := data.strides[workload.axis]) != 1:
            scale = builder.add(Position(_INT64, stride, (0,) * len(indices[0].strides)))
            displacement = builder.add(Compute(_INT64, UFUNCS[np.multiply], (displacement, scale)))
        return Load(dtype, AffineAccess(data.buffer, *indices[0]), displacement)

    def _store(self, node: Node, target: AffineAccess) -> None:
        """Adds the steps that write the node to its buffer."""
        workload, info = node.workload, node.info
        if isinstance(workload, Input) and workload.index == target.buffer:
            return
        if isinstance(workload, Reduce) and info != node.operands[0].info:
            (operand,) = node.operands
            row = AffineAccess(target.buffer, 0, _broadcast(info.shape, info.ndim))
            builder = self._start(operand.info.shape, row, workload.axes)
            reduced_value = self._request(operand, builder, builder.whole)
            builder.fill([0], Reduction(info.dtype, workload.operation, reduced_value))
        elif isinstance(workload, Concatenate):
            self._join(node, workload, target)
        elif isinstance(workload, Interleave):
            self._interleave(node, target)
        elif isinstance(workload, Update):
            self._update(node, workload, target)
        elif isinstance(workload, MatMul):
            self._multiply(node, target.buffer, workload.is_paired)
        elif isinstance(workload, CumSum):
            shape, axis = info.shape, workload.axis
            around = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            source = self._locations.dense(node.operands[0])
            scan = Scan(info.dtype, around, workload.operation)
            self._steps.append(Step(scan, (source,), (target.buffer,)))
        elif isinstance(workload, ScatterReduce):
            self._scatter(node, workload, target.buffer)
        elif isinstance(workload, Result):
            self._results[node.operands[0]][workload.index] = target.buffer
        else:
            builder = self._start(info.shape, target)
            inlined = self._inline(node, {(builder, builder.whole): [0]})
            assert inlined, "over a node's own shape, its index maps are affine"

    def _interleave(self, node: Node, target: AffineAccess) -> None:
        """One kernel stores all the parts, so that it computes what they share once."""
        (*strides, step), (first, *others) = target.strides, node.operands
        self.copy(first, AffineAccess(target.buffer, target.offset, tuple(strides)))
        builder = self._requests[first][-1][0]
        for number, part in enumerate(others, 1):
            access = AffineAccess(target.buffer, target.offset + number * step, tuple(strides))
            builder.stores.append(Store(self._request(part, builder, builder.whole), access))

    def _join(self, node: Node, workload: Concatenate, target: AffineAccess) -> None:
        end = node.info.shape[workload.axis]
        for part in reversed(node.operands):
            end -= part.info.shape[workload.axis]
            if part.info.size:
                offset = target.offset + end * target.strides[workload.axis]
                self.copy(part, AffineAccess(target.buffer, offset, target.strides))

    def _join_in_place(self, node: Node, uses: Uses) -> bool:
        """If a concatenation would only be copied, writes its parts straight to the destination."""
        if not isinstance(node.workload, Concatenate) or len(uses) > 1:
            return False
        ((builder, index),) = uses
        if builder in self._versions or builder.position > self._expiries.get(node, math.inf):
            return False
        same_shape = tuple(builder.space.lengths) == node.info.shape
        if not (builder.is_bare and same_shape and index == builder.space.normalise(builder.whole)):
            return False
        self._dropped.add(builder)
        self._join(node, node.workload, builder.target)
        return True

    def _update(self, node: Node, update: Update, target: AffineAccess) -> None:
        whole, part, *position = node.operands
        if update.axis is not None:
            old, *inputs = map(self._locations.dense, (whole, part, *position))
            step = Step(shifted_copy(node.info, update.axis), tuple(inputs), (target.buffer,))
            version = Version(old, target.buffer, everything(node.info))
            self._steps.append(Overwrite.of(step, version))
            return
        offset = sum(map(operator.mul, update.starts, target.strides))
        strides = tuple(map(operator.mul, update.steps, target.strides))
        builder = self.copy(part, AffineAccess(target.buffer, offset, strides))
        rest = around(node.info, update, part.info.shape)
        self._versions[builder] = Version(self._locations.dense(whole), target.buffer, rest)

    def _multiply_by_vector(self, node: Node, location: int) -> bool:
        """As a reduction, which fuses with what computes the matrix, or reads it too."""
        (*batch, rows, columns), dtype = node.info.shape, node.info.dtype
        matrix, vector = node.operands[:: 1 if columns == 1 else -1]
        shape, rank = matrix.info.shape, node.info.ndim
        is_computed = isinstance(matrix.workload, Elementwise)
        if shape[-1 if columns == 1 else -2] == 1:
            return False
        if not (columns == 1 or (rows == 1 and is_computed)) or list(shape[:-2]) != batch:
            return False
        target = AffineAccess(location, 0, _broadcast(node.info.shape, rank))
        builder = self._start(shape, target, [rank - 1 if columns == 1 else rank - 2])
        *outer, first, second = _broadcast(vector.info.shape, rank)
        index = builder.space.follow(builder.whole, Layout.of(shape, 0, (*outer, second, first)))
        assert index is not None, "over a node's own shape, its index maps are affine"
        factors = (
            self._request(matrix, builder, builder.whole),
            self._request(vector, builder, index),
        )
        terms = builder.add(Compute(dtype, UFUNCS[np.multiply], factors))
        builder.fill([0], Reduction(dtype, UFUNCS[np.add], terms))
        return True

    def _multiply(self, node: Node, location: int, is_paired: bool) -> None:
        if not is_paired and self._multiply_by_vector(node, location):
            return

        def access(operand: Node) -> AffineAccess:
            found = self._locations.strided(operand)
            pairs = zip(operand.info.shape, found.strides, strict=True)
            return AffineAccess(
                found.buffer, found.offset, tuple(s if n > 1 else 0 for n, s in pairs)
            )

        dtype, shape = node.info.dtype, node.info.shape
        left, right = node.operands
        load = Load(dtype, AffineAccess(PRODUCT, 0, dense_strides(shape)))
        store = Store(0, AffineAccess(location, 0, _broadcast(shape, len(shape))))
        epilogue = Fused(shape, 0, (load,), (store,), (), ())
        depth = left.info.shape[-1]
        product = Product(dtype, shape, depth, access(left), access(right), epilogue, is_paired)
        self._steps.append(step_of(product))

    def _scatter(self, node: Node, workload: ScatterReduce, location: int) -> None:
        indices, values = node.operands
        (count, width), found = values.info.shape, self._locations.strided(values)
        access = AffineAccess(1, found.offset, found.strides)
        dtypes = values.info.dtype, indices.info.dtype
        scatter = Scatter(*dtypes, workload.operation, count, workload.length, width, access)
        inputs = self._locations.dense(indices), found.buffer
        self._steps.append(Step(scatter, inputs, (location,)))

    def _call(self, node: Node, custom: Custom) -> None:
        if needed := self._results.pop(node, None):
            inputs = tuple(self._locations.of(operand) for operand in node.operands)
            outputs = tuple(
                needed[position] if position in needed else self._locations.add(info)
                for position, info in enumerate(custom.output_infos)
            )
            self._steps.append(Step(custom, inputs, outputs))


def _broadcast(shape: Shape, rank: int) -> Strides:
    """The strides of a dense tensor, broadcast to a shape of that rank."""
    pairs = zip(shape, dense_strides(shape), strict=True)
    return (*[0] * (rank - len(shape)), *[stride if length > 1 else 0 for length, stride in pairs])
