"""Functions that copy elements into a new arrangement: joins, repeats, rolls and padding."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ....memory.info import Array, as_shape
from ....runtime.pytree import kind_of
from ...ir.dataflow import Node
from ...ir.primitives import View
from ..registry import implements
from ..tracers import nodes
from ..tracers.recording import current
from ..tracers.refusals import BadType
from ..tracers.tracer import Tracer, as_tracer, fresh, fresh_array
from .indexing import assigned, take
from .pointwise import computable
from .reshaping import along

_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean}


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[Any], /, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tracer:
    parts: list[Any] = [as_tracer(array) for array in arrays]
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    dtypes = {part.dtype for part in parts}
    dtype = computable(np.result_type(*dtypes) if dtype is None else dtype)
    if not all(np.can_cast(each, dtype, casting) for each in dtypes):
        raise BadType(f"can't join {', '.join(map(str, dtypes))} as {dtype} without astype")
    axis = normalize_axis_index(axis, parts[0].ndim)
    return fresh(nodes.join([nodes.cast(part.node, dtype) for part in parts], axis))


def _each(function: Any, arrays: Iterable[Any]) -> list[Any]:
    return [function(as_tracer(array)) for array in arrays]


@implements(np.stack)
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Tracer:
    return concatenate(
        _each(functools.partial(np.expand_dims, axis=axis), arrays), axis, dtype=dtype
    )


@implements(np.vstack)
def vstack(arrays: Iterable[Any], *, dtype: Any = None) -> Tracer:
    return concatenate(_each(np.atleast_2d, arrays), 0, dtype=dtype)


@implements(np.hstack)
def hstack(arrays: Iterable[Any], *, dtype: Any = None) -> Tracer:
    parts = _each(np.atleast_1d, arrays)
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements(np.dstack)
def dstack(arrays: Iterable[Any]) -> Tracer:
    return concatenate(_each(np.atleast_3d, arrays), 2)


@implements(np.column_stack)
def column_stack(arrays: Iterable[Any]) -> Tracer:
    parts = _each(as_tracer, arrays)
    return concatenate([part.reshape(part.size, 1) if part.ndim < 2 else part for part in parts], 1)


@implements(np.append)
def append(x: Any, values: Any, axis: int | None = None) -> Tracer:
    return concatenate([x, values], axis)


@implements(np.delete)
def delete(x: Any, positions: Any, axis: int | None = None) -> Tracer:
    if isinstance(positions, Tracer):
        current().refuse("what it deletes depends on the data")
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis_index(axis, x.ndim)
    kept: Array = np.delete(np.arange(x.shape[axis], dtype=np.int64), positions)
    runs = np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1)
    if len(runs) > 2 or not kept.size:
        return take(x, kept, axis)
    return fresh(
        nodes.join([nodes.cut(x.node, axis, int(r[0]), int(r[-1]) + 1) for r in runs], axis)
    )


@implements(np.tile)
def tile(x: Tracer, reps: Any) -> Tracer:
    counts = as_shape(reps)
    rank = max(x.ndim, len(counts))
    shape, counts = (((1,) * rank + each)[len(each) :] for each in (x.shape, counts))
    return fresh(nodes.repeat(nodes.reshape(x.node, shape), [1] * rank, counts))


@implements(np.repeat)
def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tracer:
    if axis is None or x.ndim == 0:
        x, axis = x.ravel(), axis or 0
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(repeats):
        return take(x, np.repeat(range(x.shape[axis]), repeats), axis)
    counts = [operator.index(repeats) if each == axis else 1 for each in range(x.ndim)]
    return fresh(nodes.repeat(x.node, counts, [1] * x.ndim))


@implements(np.roll)
def roll(x: Any, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return fresh_array(nodes.reshape(roll(x.ravel(), shift, 0).node, x.shape))
    node = x.node
    pairs: Any = np.broadcast(shift, normalize_axis_tuple(axis, x.ndim, "axis", True))
    for distance, each in pairs:
        each, length = int(each), x.shape[each]
        seam = -int(distance) % max(length, 1)
        node = nodes.join(
            [nodes.cut(node, each, seam, length), nodes.cut(node, each, 0, seam)], each
        )
    return fresh(node)


@implements(np.pad)
def pad(x: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Tracer:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap", *_STATISTICS):
        x.recording.refuse(f"this form of pad, in mode {mode!r}, is not recorded")
    if mode != "constant" and constant_values is not None:
        raise ValueError(f"constant_values doesn't go with mode {mode!r}")
    if kind_of(pad_width) is dict:
        by_axis = {normalize_axis_index(axis, x.ndim): pad_width[axis] for axis in pad_width}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = np.broadcast_to(np.asarray(pad_width), (x.ndim, 2)).tolist()
    values: Any = 0 if constant_values is None else constant_values
    values = np.broadcast_to(values, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        before, after = as_shape(pair)
        if before == after == 0:
            continue
        if mode == "constant":
            first = _constant_margin(x, axis, before, values[axis, 0])
            last = _constant_margin(x, axis, after, values[axis, 1])
        elif mode in _STATISTICS:
            value = _STATISTICS[mode](x, axis, keepdims=True)
            value = np.rint(value) if mode == "mean" and x.dtype.kind in "iu" else value
            first, last = (_constant_margin(x, axis, width, value) for width in (before, after))
        else:
            sources: Array = np.pad(range(x.shape[axis]), (before, after), mode)
            first = _copied_margin(x, axis, sources[:before])
            last = _copied_margin(x, axis, sources[len(sources) - after :])
        x = fresh(nodes.join([first, x.node, last], axis))
    return fresh_array(x.node)


def _constant_margin(x: Tracer, axis: int, width: int, value: Any) -> Node:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    return nodes.broadcast(assigned(value, x.dtype), shape)


def _copied_margin(x: Any, axis: int, sources: Any) -> Node:
    """The elements at `sources` along an axis: a view if they are evenly spaced, or a gather."""
    steps = set(np.diff(sources).tolist())
    if len(sources) == 0:
        return x[along(axis, slice(0))].node
    if len(steps) > 1:
        return take(x, sources, axis).node
    starts = tuple(int(sources[0]) if each == axis else 0 for each in range(x.ndim))
    shape, axes, strides = list(x.shape), list[int | None](range(x.ndim)), [1] * x.ndim
    step = steps.pop() if steps else 1
    shape[axis], axes[axis], strides[axis] = len(sources), axis if step else None, step or 1
    return nodes.apply_view(x.node, View(tuple(shape), starts, tuple(axes), tuple(strides)))
