"""The layouts that NumPy would give a body's arrays, which decide whether a reshape is a view."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....memory.info import Array, Shape, Strides, dense_strides
from ...ir.dataflow import Node, in_order
from ...ir.primitives import Concatenate, CumSum, Elementwise, Input, Part, Reduce, Reshape, View
from ...ir.update import Update
from .nodes import Indexed

_BYTE = np.empty(1, np.uint8)


def _unbacked_array(shape: Sequence[int], strides: Sequence[int]) -> Array:
    """An array to ask NumPy about. It has no memory, and must never be read."""
    return as_strided(_BYTE, shape, strides, writeable=False)


def is_dense(shape: Shape, strides: Strides) -> bool:
    return _unbacked_array(shape, strides).flags.c_contiguous


def viewed(view_op: object, shape: Shape, strides: Strides) -> Strides | None:
    """The element strides of a view of such an array, or `None` if NumPy has to copy."""
    if isinstance(view_op, View):
        moves = zip(view_op.axes, view_op.steps, strict=True)
        return tuple([0 if axis is None else step * strides[axis] for axis, step in moves])
    if isinstance(view_op, Indexed):
        return (*strides[: view_op.axis], *strides[view_op.axis + 1 :])
    if not isinstance(view_op, Reshape):
        return tuple([2 * stride for stride in strides])
    try:
        return _unbacked_array(shape, strides).reshape(view_op.shape, copy=False).strides
    except ValueError:
        return None


def axis_order(shape: Shape, strides: Strides) -> tuple[int, ...]:
    """The axes from the slowest to the quickest. Those that don't move keep their places."""
    moving = [axis for axis, length in enumerate(shape) if length > 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple([next(ordered) if axis in moving else axis for axis in range(len(shape))])


def packed(shape: Shape, order: Sequence[int]) -> Strides:
    """The element strides of a new array whose axes lie in this order."""
    strides = dict(zip(order, dense_strides(tuple([shape[axis] for axis in order])), strict=True))
    return tuple([strides[axis] for axis in range(len(shape))])


def infer_strides(roots: Sequence[Node], tensor_of: Callable[[Node], Any]) -> dict[Node, Strides]:
    """The element strides of each node, had NumPy computed it."""
    found: dict[Node, Strides] = {}
    for node in in_order(roots):
        workload, shape, strides = node.workload, node.info.shape, None
        operands = [(each.info.shape, found[each]) for each in node.operands]
        if isinstance(workload, Input):
            if isinstance(tensor := tensor_of(node), np.ndarray):
                strides = tuple([stride // tensor.itemsize for stride in tensor.strides])
        elif isinstance(workload, View | Reshape | Part):
            strides = viewed(workload, *operands[0])
            if isinstance(workload, Reshape) and shape == operands[0][0]:
                strides = None  # see `nodes.in_c_order`
        elif isinstance(workload, Elementwise | Concatenate | Reduce | CumSum | Update):
            strides = _like(shape, operands[:1] if isinstance(workload, Update) else operands)
        found[node] = dense_strides(shape) if strides is None else strides
    return found


@functools.lru_cache(maxsize=1024)
def may_reorder(roots: tuple[Node, ...]) -> bool:
    """Whether any array could be in another order than C's, although the inputs are in that."""
    for node in in_order(roots):
        if isinstance(view := node.workload, View):
            moves = zip(view.axes, view.shape, strict=True)
            axes = [axis for axis, length in moves if axis is not None and length > 1]
            if axes != sorted(set(axes)):
                return True
    return False


def _like(shape: Shape, operands: Sequence[tuple[Shape, Strides]]) -> Strides | None:
    """The layout of a ufunc's result, which follows its operands as far as they agree."""
    if len(shape) < 2 or 0 in shape or all(is_dense(*each) for each in operands):
        return None
    small = [
        _unbacked_array([min(n, 2) for n in lengths], strides) for lengths, strides in operands[:30]
    ]
    result = np.nditer([*small, None], ["zerosize_ok"]).operands[-1]
    return packed(shape, axis_order(result.shape, result.strides))
