"""Constructors of dataflow nodes. They do no type promotion, and leave out no-ops."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ....errors import ValidationError
from ....memory.info import DType, Shape
from ...ir.dataflow import Node, apply
from ...ir.primitives import Concatenate, Elementwise, Iota, Part, Reduce, Reshape, Take, View
from ...reference.dtypes import extremes
from ...reference.elementwise import CAST, UFUNCS, WHERE

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)


class Indexed(NamedTuple):
    """The view at a computed position along an axis, which is an int64 in range."""

    axis: int
    position: Node


ViewOp: TypeAlias = View | Reshape | Part | Indexed


@functools.lru_cache(maxsize=4096)
def cast(node: Node, dtype: DType) -> Node:
    if node.info.dtype.kind == "c" and dtype.kind not in "bc":
        node = apply(Part(0), node)
    return node if node.info.dtype == dtype else apply(Elementwise(CAST, dtype), node)


def compute(ufunc: np.ufunc, dtype: DType, *operands: Node) -> Node:
    return apply(Elementwise(UFUNCS[ufunc], dtype), *operands)


@functools.lru_cache(maxsize=4096)
def select(condition: Node, chosen: Node, other: Node) -> Node:
    return apply(Elementwise(WHERE, chosen.info.dtype), cast(condition, BOOL), chosen, other)


def iota(length: int) -> Node:
    return apply(Iota(length))


def reshape(node: Node, shape: Sequence[int]) -> Node:
    return apply_view(node, Reshape(tuple(shape)))


@functools.lru_cache(maxsize=4096)
def apply_view(node: Node, view_op: ViewOp) -> Node:
    if isinstance(view_op, Indexed):
        return take(node, view_op.position, view_op.axis)
    shape = node.info.shape
    if isinstance(view_op, Part):
        return apply(view_op, node)
    if view_op.shape == shape and (
        isinstance(view_op, Reshape) or view_op == transposition(shape, range(len(shape)))
    ):
        return node
    return apply(view_op, node)


def take(data: Node, indices: Node, axis: int) -> Node:
    """A gather. Its source must be stored, so a widening cast of that is moved after the gather."""
    return cast(apply(Take(axis), _before_widening(data), indices), data.info.dtype)


def _before_widening(node: Node) -> Node:
    source, view_ops = node, list[View | Reshape]()
    while isinstance(source.workload, View | Reshape):
        view_ops.append(source.workload)
        source = source.operands[0]
    if source.workload != Elementwise(CAST, node.info.dtype):
        return node
    (source,) = source.operands
    if source.info.dtype.itemsize > node.info.dtype.itemsize:
        return node
    return functools.reduce(apply_view, reversed(view_ops), source)


def bounds(node: Node) -> tuple[float, float]:
    """The range of an integer node's values, whatever the data: an `argmin`'s, or its dtype's."""
    source = _viewed(node)
    if isinstance(source.workload, Reduce) and source.workload.operation is UFUNCS[np.minimum]:
        source = source.operands[0]
    if source.workload == Elementwise(WHERE, INT64):
        chosen, other = (_viewed(each).workload for each in source.operands[1:])
        if isinstance(chosen, Iota) and chosen == other:
            return 0, chosen.length - 1
    return extremes(node.info.dtype)


def _viewed(node: Node) -> Node:
    while isinstance(node.workload, View | Reshape):
        node = node.operands[0]
    return node


def transposition(shape: Shape, order: Sequence[int]) -> View:
    rank = len(shape)
    return View(tuple(shape[axis] for axis in order), (0,) * rank, tuple(order), (1,) * rank)


def broadcasting(shape: Shape, target: Shape) -> View:
    extra = len(target) - len(shape)
    if extra < 0 or any(
        old not in (1, new) for old, new in zip(shape, target[extra:], strict=True)
    ):
        raise ValidationError(f"can't broadcast shape {shape} to {target}")
    kept = (axis if length == target[extra + axis] else None for axis, length in enumerate(shape))
    return View(target, (0,) * len(shape), (*(None,) * extra, *kept), (1,) * len(target))


@functools.lru_cache(maxsize=4096)
def broadcast(node: Node, shape: Shape) -> Node:
    return apply_view(node, broadcasting(node.info.shape, shape))


@functools.lru_cache(maxsize=4096)
def cut(node: Node, axis: int, start: int, stop: int) -> Node:
    """The slice `start:stop` along one axis."""
    shape, starts = list(node.info.shape), [0] * node.info.ndim
    shape[axis], starts[axis] = stop - start, start
    rank = len(shape)
    return apply_view(node, View(tuple(shape), tuple(starts), tuple(range(rank)), (1,) * rank))


def join(parts: Sequence[Node], axis: int) -> Node:
    """Concatenates, leaving out the parts that are empty along `axis`."""
    apply(Concatenate(axis), *parts)  # This validates the empty parts too.
    filled = [part for part in parts if part.info.shape[axis]]
    if len(filled) > 1:
        return apply(Concatenate(axis), *filled)
    return filled[0] if filled else parts[0]


def repeat(node: Node, inner: Sequence[int], outer: Sequence[int]) -> Node:
    """Repeats each element `inner` times along each axis, and then the whole `outer` times."""
    lengths: list[int] = []
    axes: list[int | None] = []
    merged: list[int] = []
    for axis, (length, each, whole) in enumerate(zip(node.info.shape, inner, outer, strict=True)):
        if min(each, whole) < 0:
            raise ValidationError(f"can't repeat {min(each, whole)} times")
        for count, source in ((whole, None), (length, axis), (each, None)):
            if count != 1:
                lengths.append(count)
                axes.append(source)
        merged.append(whole * length * each)
    if tuple(merged) == node.info.shape:
        return node
    spread = View(tuple(lengths), (0,) * node.info.ndim, tuple(axes), (1,) * len(axes))
    return reshape(apply_view(node, spread), merged)


@functools.lru_cache(maxsize=4096)
def in_c_order(node: Node) -> Node:
    """The same values, marked as a copy in C order: by a reshape that changes nothing."""
    return apply(Reshape(node.info.shape), node) if node.info.ndim > 1 else node
