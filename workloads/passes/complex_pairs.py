"""Lowers a dataflow's complex tensors to pairs of real ones, so that no kernel meets them.

Memory keeps NumPy's layout: a kernel sees a complex buffer as floats, with a last axis of two.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...memory.info import DType, Strides, TensorInfo
from ..ir.dataflow import Dataflow, Node, apply, in_order
from ..ir.primitives import (
    Concatenate,
    CumSum,
    Elementwise,
    Interleave,
    Iota,
    MatMul,
    Part,
    Reduce,
    Reshape,
    Take,
    View,
)
from ..ir.scatter import ScatterReduce
from ..ir.steps.program import Buffer
from ..ir.update import Update
from ..reference.complex_operations import BY_PART, COMPLEX, PARTWISE
from ..reference.dtypes import complex_of, part_of
from ..reference.elementwise import CAST, UFUNCS, WHERE, Operation

Parts: TypeAlias = tuple[Node, Node]
Layouts: TypeAlias = Sequence[Strides | None]

_BOOL: DType = np.dtype(np.bool_)
#: The primitives that act on each part alone. A complex reduction or scan is a sum.
_LINEAR = View, Reshape, Concatenate, Take, Reduce, CumSum, Update, ScatterReduce


class _Pairs(TensorInfo):
    """The type of a complex tensor in memory, seen as floats."""

    __slots__ = ()


def as_pairs(dataflow: Dataflow, layouts: Layouts) -> tuple[Dataflow, Layouts]:
    """The same work in real numbers, and the layouts of its inputs and roots."""
    order = in_order(dataflow.roots)
    if not any(node.info.dtype.kind == "c" for node in order):
        return dataflow, layouts
    lowering = _Lowering()
    for node in order:
        lowering.visit(node)
    infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
    doubled = [
        (*(2 * stride for stride in strides), 1) if strides and info.dtype.kind == "c" else strides
        for info, strides in zip(infos, layouts, strict=True)
    ]
    roots = tuple(map(lowering.stored, dataflow.roots))
    return Dataflow(tuple(map(_in_memory, dataflow.inputs)), roots), doubled


def as_complex(buffer: Buffer) -> Buffer:
    """A buffer of the lowered dataflow, with the type that everything but kernels knows it by."""
    info, strides = buffer.info, buffer.strides
    if not isinstance(info, _Pairs):
        return buffer
    halved = strides and tuple(stride // 2 for stride in strides[:-1])
    return Buffer(TensorInfo(info.shape[:-1], complex_of(info.dtype)), halved)


def _in_memory(info: TensorInfo) -> TensorInfo:
    return _Pairs((*info.shape, 2), part_of(info.dtype)) if info.dtype.kind == "c" else info


class _Lowering:
    def __init__(self) -> None:
        self._parts: dict[Node, Parts] = {}
        self._stored: dict[Node, Node] = {}

    def stored(self, node: Node) -> Node:
        """The node as one real tensor."""
        if node not in self._stored:
            self._stored[node] = Node(Interleave(), self._parts[node], _in_memory(node.info))
        return self._stored[node]

    def visit(self, node: Node) -> None:
        workload, operands = node.workload, node.operands
        is_complex = any(each.info.dtype.kind == "c" for each in (node, *operands))
        lowered: Node | Parts
        if isinstance(workload, Part):
            lowered = self._parts[operands[0]][workload.index]
        elif is_complex and isinstance(workload, Elementwise):
            lowered = self._elementwise(node, workload.operation)
        elif is_complex and isinstance(workload, _LINEAR):
            lowered = self._partwise(node, workload)
        elif is_complex and isinstance(workload, MatMul):
            lowered = self._product(*operands)
        else:
            lowered = Node(workload, tuple(map(self.stored, operands)), _in_memory(node.info))
            if node.info.dtype.kind == "c":
                self._parts[node] = _pick(lowered, 0), _pick(lowered, 1)
        if isinstance(lowered, Node):
            self._stored[node] = lowered
        else:
            self._parts[node] = _spread(lowered[0], node), _spread(lowered[1], node)

    def _partwise(self, node: Node, workload: Any) -> Parts:
        pairs = [self._parts.get(each) or (self._stored[each],) * 2 for each in node.operands]
        real, imaginary = (apply(workload, *parts) for parts in zip(*pairs, strict=True))
        return real, imaginary

    def _elementwise(self, node: Node, operation: Operation) -> Node | Parts:
        dtype, ufunc = part_of(node.info.dtype), operation.function
        if operation is WHERE or ufunc in PARTWISE:
            return self._partwise(node, Elementwise(operation, dtype))
        parts = [
            part for each in node.operands for part in self._parts.get(each) or [self._stored[each]]
        ]
        if operation is COMPLEX:
            return parts[0], parts[1]
        if operation is CAST:
            real, imaginary = (_cast(part, dtype) for part in (*parts, _ZERO)[:2])
            return _compute(np.logical_or, real, imaginary) if dtype == _BOOL else (real, imaginary)
        if ufunc in BY_PART:
            real, imaginary = (apply(Elementwise(each, dtype), *parts) for each in BY_PART[ufunc])
            return real, imaginary
        if ufunc is np.conjugate:
            return parts[0], _compute(np.negative, parts[1])
        if ufunc is np.absolute:
            return _compute(np.hypot, *parts)
        return _predicate(ufunc, *parts)

    def _product(self, left: Node, right: Node) -> Parts:
        """Four real products, or two if a factor was real."""
        (a, b), (c, d) = self._parts[left], self._parts[right]
        ac, ad, bc, bd = (apply(MatMul(), x, y) for x in (a, b) for y in (c, d))
        if _was_real(left) or _was_real(right):
            return ac, ad if _was_real(left) else bc
        return _compute(np.subtract, ac, bd), _compute(np.add, ad, bc)


_ZERO = apply(Reshape(()), apply(Iota(1)))


def _was_real(node: Node) -> bool:
    while isinstance(node.workload, Reshape | View):
        node = node.operands[0]
    is_cast = node.workload == Elementwise(CAST, node.info.dtype)
    return is_cast and node.operands[0].info.dtype.kind != "c"


def _predicate(ufunc: Any, *parts: Node) -> Node:
    if ufunc in (np.isnan, np.isinf, np.isfinite):
        join = np.logical_and if ufunc is np.isfinite else np.logical_or
        return _compute(join, _test(ufunc, parts[0]), _test(ufunc, parts[1]))
    a, b, c, d = parts
    if ufunc is np.not_equal:
        return _compute(np.logical_or, _test(ufunc, a, c), _test(ufunc, b, d))
    on_a_tie = _compute(np.logical_and, _test(np.equal, a, c), _test(ufunc, b, d))
    if ufunc is np.equal:
        return on_a_tie
    # NumPy orders by the real parts first, unless an imaginary one is NaN.
    strictly = _test(np.less if ufunc in (np.less, np.less_equal) else np.greater, a, c)
    is_known = _compute(np.logical_and, _test(np.equal, b, b), _test(np.equal, d, d))
    return _compute(np.logical_or, _compute(np.logical_and, strictly, is_known), on_a_tie)


def _compute(ufunc: np.ufunc, *operands: Node) -> Node:
    return apply(Elementwise(UFUNCS[ufunc], operands[0].info.dtype), *operands)


def _test(ufunc: np.ufunc, *operands: Node) -> Node:
    return apply(Elementwise(UFUNCS[ufunc], _BOOL), *operands)


def _cast(node: Node, dtype: DType) -> Node:
    return node if node.info.dtype == dtype else apply(Elementwise(CAST, dtype), node)


def _pick(pairs: Node, index: int) -> Node:
    shape = pairs.info.shape[:-1]
    rank = len(shape)
    return apply(View(shape, (*[0] * rank, index), tuple(range(rank)), (1,) * rank), pairs)


def _spread(part: Node, whole: Node) -> Node:
    """A part in the whole's shape. Only a single value may lack it."""
    shape = whole.info.shape
    if part.info.shape == shape:
        return part
    return apply(View(shape, (), (None,) * len(shape), (1,) * len(shape)), part)
