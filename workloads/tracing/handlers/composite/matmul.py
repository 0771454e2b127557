"""Matrix products."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .....memory.info import DType
from ....ir.dataflow import Node, apply
from ....ir.primitives import PRODUCT_DTYPES, MatMul
from ....reference.dtypes import widened
from ...registry import implements
from ...tracers import nodes
from ...tracers.tracer import Tracer, as_tracer, fresh, node_of
from ..pointwise import computable


def _multiply(a: Node, b: Node, dtype: DType) -> Node:
    """Multiplies stacks of matrices, of any ranks from 2 up."""
    # Narrow integers wrap to the same bits from int32, and for bools any nonzero sum is true.
    wide = widened(dtype) if widened(dtype) in PRODUCT_DTYPES else np.dtype(np.int32)
    a, b = (nodes.cast(nodes.cast(each, dtype), wide) for each in (a, b))
    rank = max(a.info.ndim, b.info.ndim)
    a, b = (nodes.reshape(n, (1,) * (rank - n.info.ndim) + n.info.shape) for n in (a, b))
    product = apply(MatMul(), a, b)
    if a.info.shape[-1] == 0:
        return nodes.broadcast(node_of(dtype.type(0)), product.info.shape)
    return nodes.cast(product, dtype)


@implements(np.matmul, np.linalg.matmul)
def matmul(first: Any, second: Any) -> Tracer:
    a, b = node_of(first), node_of(second)
    left, right = a.info.shape, b.info.shape
    if not left or not right:
        raise ValueError("an operand has no axes: use * to multiply by a number")
    dtype = computable(np.matmul.resolve_dtypes((a.info.dtype, b.info.dtype, None))[-1])
    a = nodes.reshape(a, (1, *left)) if len(left) == 1 else a
    b = nodes.reshape(b, (*right, 1)) if len(right) == 1 else b
    product = _multiply(a, b, dtype)
    columns = right[-1:] if len(right) > 1 else ()
    return fresh(nodes.reshape(product, (*product.info.shape[:-2], *left[-2:-1], *columns)))


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = as_tracer(a), as_tracer(b)
    pair = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    inner_a, inner_b = (normalize_axis_tuple(p, x.ndim) for p, x in zip(pair, (a, b), strict=True))
    if [a.shape[axis] for axis in inner_a] != [b.shape[axis] for axis in inner_b]:
        raise ValueError(f"axes {inner_a} of {a.shape} don't match axes {inner_b} of {b.shape}")
    outer_a = [axis for axis in range(a.ndim) if axis not in inner_a]
    outer_b = [axis for axis in range(b.ndim) if axis not in inner_b]
    rows, columns = [a.shape[axis] for axis in outer_a], [b.shape[axis] for axis in outer_b]
    depth = math.prod(a.shape[axis] for axis in inner_a)
    left = a.transpose(*outer_a, *inner_a).reshape(math.prod(rows), depth)
    right = b.transpose(*inner_b, *outer_b).reshape(depth, math.prod(columns))
    product = _multiply(left.node, right.node, computable(np.result_type(a.dtype, b.dtype)))
    return fresh(nodes.reshape(product, (*rows, *columns)))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return dot(a.conj().ravel(), b.ravel())


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    a, b = np.moveaxis(a.conj(), axis, -1), np.moveaxis(b, axis, -1)
    return (a[..., None, :] @ b[..., None])[..., 0, 0][()]


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    return a.reshape(a.size, 1) * b.ravel()
