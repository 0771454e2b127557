"""Indexing and assignment: slices, integer arrays and masks."""

import functools
import math
import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ....memory.info import DType, Shape
from ....runtime.pytree import kind_of
from ...ir.dataflow import Node
from ...ir.primitives import View
from ...reference.dtypes import extremes
from ..registry import implements
from ..tracers import nodes
from ..tracers.recording import current
from ..tracers.tracer import ReadOnlyTracer, Tracer, as_tracer, fresh, node_of, open_loops
from .boolean_masks import Selection
from .ufuncs import require, store

#: An entry of a key: an int, `None`, `...`, or a slice as a hashable `(start, stop, step)`.
Entry: TypeAlias = Any

_ALL = (None, None, None)


def _parse(key: Any) -> tuple[list[Entry], dict[int, Any]]:
    """Splits a key into its entries and its index arrays by position. An array's entry is `:`."""
    entries: list[Entry] = []
    arrays: dict[int, Any] = {}
    for item in key if kind_of(key) is tuple else (key,):
        if kind_of(item) is int or item is None or item is ...:
            entries.append(item)
        elif kind_of(item) is slice:
            ends: tuple[Any, ...] = (item.start, item.stop, item.step)
            entries.append(tuple([end if end is None else operator.index(end) for end in ends]))
        elif issubclass(kind_of(item), np.integer):
            entries.append(operator.index(item))
        else:
            array = arrays[len(entries)] = _as_index_array(item)
            entries += [_ALL] * (array.ndim if array.dtype == nodes.BOOL else 1)
    return entries, arrays


def _as_index_array(item: Any) -> Any:
    array: Any = item if issubclass(kind_of(item), Tracer | np.ndarray) else np.asarray(item)
    if array is not item and array.size == 0:
        array = array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer, slice or mask, not {array.dtype}")
    if array.dtype == nodes.BOOL and array.ndim == 0:
        current().refuse("it indexes with a single bool")
    return array


@functools.lru_cache(maxsize=4096)
def _slicing(shape: Shape, *entries: Entry) -> tuple[View, tuple[int, ...]]:
    """The view for a basic index, and for each entry the first axis of the view that it gives."""
    spare = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    if entries.count(...) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    starts: list[int] = []
    moves: list[tuple[int, int | None, int]] = []
    landings: list[int] = []
    for entry in entries if ... in entries else (*entries, ...):
        landings.append(len(moves))
        for part in [_ALL] * spare if entry is ... else [entry]:
            axis = len(starts)
            if part is None:
                moves.append((1, None, 1))
            elif isinstance(part, int):
                if not -shape[axis] <= part < shape[axis]:
                    raise IndexError(f"index {part} is out of bounds for axis {axis} of {shape}")
                starts.append(part % shape[axis])
            else:
                span = range(shape[axis])[slice(*part)]
                starts.append(span.start if span else 0)
                moves.append((len(span), axis, span.step if len(span) > 1 else 1))
    lengths, axes, steps = zip(*moves, strict=True) if moves else ((), (), ())
    return View(lengths, tuple(starts), axes, steps), tuple(landings)


def _require_mask_fits(mask: Any, shape: Shape, axis: int) -> None:
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} doesn't match {shape} at axis {axis}")


def _at_positions(x: Tracer, key: Any) -> tuple[Tracer, tuple[Any, ...]] | None:
    """In a loop's body, the view at the traced integers of a basic key, and the rest of the key."""
    items: list[Any] = list(key) if kind_of(key) is tuple else [key]
    traced = [at for at, item in enumerate(items) if isinstance(item, Tracer) and item.is_scalar]
    if not (traced and open_loops.get()):
        return None
    entries, arrays = _parse(key)
    if list(arrays) != traced:
        return None
    _slicing(x.shape, *entries)
    takes_axis = [entry is not None and entry is not ... for entry in entries]
    spare = x.ndim - sum(takes_axis)
    for at in reversed(traced):
        axis = sum(takes_axis[:at]) + spare * (... in entries[:at])
        position = node_of(_in_range(arrays[at], x.shape[axis], axis))
        x = x.through(nodes.Indexed(axis, position))
        del items[at]
    return x, tuple(items)


@implements(np.ndarray.__getitem__)
def get_item(x: Tracer, key: Any) -> Tracer:
    if found := _at_positions(x, key):
        return get_item(*found)
    entries, arrays = _parse(key)
    view_op, landings = _slicing(x.shape, *entries)
    if not arrays:
        is_element = not view_op.shape and ... not in entries
        return fresh(nodes.apply_view(x.node, view_op)) if is_element else x.through(view_op)

    indices: dict[int, Any] = {}
    advanced = [position for position, entry in enumerate(entries) if type(entry) is int]
    for position, array in arrays.items():
        parts = [array]
        if array.dtype == nodes.BOOL:
            _require_mask_fits(array, view_op.shape, landings[position])
            if isinstance(array, Tracer):
                if position == 0 and len(arrays) == 1:
                    return Selection(fresh(nodes.apply_view(x.node, view_op)), node_of(array))
                x.recording.refuse("it selects with a mask, so a shape depends on the data")
            parts = array.nonzero()
        indices.update(enumerate(parts, landings[position]))
        advanced += range(position, position + len(parts))
    # NumPy puts the new axes first if a slice separates the arrays and integers.
    adjacent = max(advanced) - min(advanced) < len(advanced)
    result = _gather(nodes.apply_view(x.node, view_op), indices, min(indices) if adjacent else 0)
    if all(isinstance(array, Tracer) and array.is_scalar for array in arrays.values()):
        return _maybe_view(x, result)
    return fresh(result)


def _maybe_view(x: Tracer, picked: Node) -> Tracer:
    """The result of indexing with a traced integer. NumPy's is a view, which can't be tracked."""
    if picked.info.shape and type(x) is not ReadOnlyTracer:
        x.recording.refuse("it takes a view at a position that depends on the data")
    return ReadOnlyTracer(x.recording, picked) if picked.info.shape else fresh(picked)


def _gather(data: Node, indices: dict[int, Any], place: int) -> Node:
    """Indexes several axes at once, with arrays whose broadcast shape goes at axis `place`."""
    shape = data.info.shape
    flat = flat_index(indices, shape)
    others = [axis for axis in range(len(shape)) if axis not in indices]
    data = nodes.apply_view(
        data, nodes.transposition(shape, [*others[:place], *indices, *others[place:]])
    )
    merged = [shape[axis] for axis in others]
    merged.insert(place, math.prod(shape[axis] for axis in indices))
    return nodes.take(nodes.reshape(data, merged), node_of(flat), place)


def flat_index(indices: dict[int, Any], shape: Shape) -> Any:
    """The positions, in the C order of the indexed axes, that an index array for each picks."""
    try:
        np.broadcast_shapes(*(index.shape for index in indices.values()))
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices.values())
        raise IndexError(f"index arrays of shapes {shapes} don't broadcast together") from None
    flat: Any = None
    for axis, index in indices.items():
        index = _in_range(index, shape[axis], axis)
        flat = index if flat is None else flat * shape[axis] + index
    return flat


def leading_indices(key: Any, shape: Shape) -> dict[int, Any]:
    """An index array for each of the first axes. Any other kind of key is refused."""
    entries, arrays = _parse(key)
    _slicing(shape, *entries)
    arrays |= {at: np.array(entry) for at, entry in enumerate(entries) if type(entry) is int}
    is_leading = sorted(arrays) == list(range(len(arrays))) and {*entries[len(arrays) :]} <= {
        _ALL,
        ...,
    }
    if not (arrays and is_leading) or any(each.dtype == nodes.BOOL for each in arrays.values()):
        current().refuse("it updates positions that aren't integers along the first axes")
    return dict(sorted(arrays.items()))


def _in_range(index: Any, length: int, axis: int) -> Any:
    """Normalises an index to int64 in `range(length)`. A bad one raises now, or at run time."""
    is_traced = issubclass(kind_of(index), Tracer)
    low, high = nodes.bounds(index.node) if is_traced else extremes(index.dtype)
    index = index.astype(np.int64)
    if low >= 0 and high < length:
        return index
    outside = (index < -length) | (index >= length)
    message = f"an index is out of bounds for axis {axis} with size {length}"
    if is_traced and length:
        require(outside, IndexError, message)
    elif index.size and (length == 0 or outside.any()):
        raise IndexError(message)
    return np.where(outside, 0, index + (index < 0) * length)


@implements(np.take)
def take(x: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Tracer:
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis_index(axis, x.ndim)
    if issubclass(kind_of(indices), int | np.bool_):
        indices = np.int64(indices)
    indices = _as_index_array(indices)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    length = x.shape[axis]
    if mode == "raise" or length == 0:
        return fresh(_gather(x.node, {axis: indices}, axis))
    indices = indices.astype(np.int64)
    indices = indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)
    return fresh(nodes.take(x.node, node_of(indices), axis))


@implements(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tracer:
    x = as_tracer(x)
    if axis is None:
        x, axis = x.ravel(), 0
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices must have the array's {x.ndim} axes, not {indices.ndim}")
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, not {indices.dtype}")
    shape: Shape = x.shape
    grid: dict[int, Any] = dict(enumerate(np.indices(shape, sparse=True)))
    return fresh(_gather(x.node, grid | {axis: indices}, 0))


def assigned(value: Any, dtype: DType) -> Node:
    """`value`, converted as assignment to an array of `dtype` converts it."""
    if issubclass(kind_of(value), int | float | complex | list | tuple):
        value = np.array(value, dtype)
    return nodes.cast(node_of(value), dtype)


def _fit(value: Node, shape: Shape) -> Node:
    """Broadcasts `value` as assignment does, which first drops leading axes of length 1."""
    extra = value.info.ndim - len(shape)
    if extra > 0 and set(value.info.shape[:extra]) == {1}:
        value = nodes.reshape(value, value.info.shape[extra:])
    return nodes.broadcast(value, shape)


def _scatter(old: Node, positions: Any, axis: int, value: Node) -> Node:
    """`old`, with `value` at known positions along an axis. Of repeated ones, the last counts."""
    shape = old.info.shape
    value = _fit(value, (*shape[:axis], len(positions), *shape[axis + 1 :]))
    if len(positions) == 0:
        return old
    sources = np.full(shape[axis], -1)
    sources[positions] = np.arange(len(positions))
    written = node_of((sources >= 0).reshape(-1, *[1] * (len(shape) - axis - 1)))
    return nodes.select(written, nodes.take(value, node_of(np.maximum(sources, 0)), axis), old)


def _is_one_in_each_row(x: Tracer, rows: Any, columns: Any) -> bool:
    """Whether the key is like that of `x[np.arange(len(x)), labels]`."""
    if isinstance(rows, Tracer) or nodes.BOOL in (rows.dtype, columns.dtype):
        return False
    return columns.shape == x.shape[:1] and np.array_equal(rows, np.arange(x.shape[0]))


def _set_in_each_row(old: Node, columns: Any, value: Node) -> Node:
    height, width, *rest = old.info.shape
    chosen = fresh(nodes.iota(width)) == _in_range(columns, width, 1)[:, None]
    mask = nodes.reshape(node_of(chosen), (height, width, *[1] * len(rest)))
    return nodes.select(mask, nodes.reshape(_fit(value, (height, *rest)), (height, 1, *rest)), old)


@implements(np.ndarray.__setitem__)
def set_item(x: Tracer, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError("a NumPy scalar doesn't support item assignment")
    if found := _at_positions(x, key):
        set_item(*found, value)
        return
    entries, arrays = _parse(key)
    view_op, landings = _slicing(x.shape, *entries)
    target = x.through(view_op)
    if isinstance(value, Selection) and list(arrays) == [0] and arrays[0].dtype == nodes.BOOL:
        mask = node_of(arrays[0])
        _require_mask_fits(mask.info, target.shape, 0)
        node = assigned(Selection(target, mask).operand(value), x.dtype)
        mask = nodes.reshape(mask, mask.info.shape + (1,) * (target.ndim - mask.info.ndim))
        target.write(nodes.select(mask, nodes.broadcast(node, target.shape), target.node))
        return
    node = assigned(value, x.dtype)
    if not arrays:
        # `x[key] += y` ends by assigning the view to itself.
        if node is not target.node or type(x) is ReadOnlyTracer:
            target.write(_fit(node, target.shape))
        return
    (position, mask), *others = arrays.items()
    is_known_list = not isinstance(mask, Tracer) and mask.ndim == 1 and mask.dtype != nodes.BOOL
    # An integer beside the list could move its axis to the front.
    if is_known_list and not others and int not in map(type, entries):
        target.write(_scatter(target.node, mask, landings[position], node))
        return
    if list(arrays) == [0, 1] == list(range(len(entries))) and _is_one_in_each_row(
        x, *arrays.values()
    ):
        target.write(_set_in_each_row(target.node, arrays[1], node))
        return
    if others or mask.dtype != nodes.BOOL:
        x.recording.refuse("it assigns through an array of indices")
    axis = landings[position]
    _require_mask_fits(mask, target.shape, axis)
    row = target.shape[axis + mask.ndim :]
    if node.info.size != 1 and (node.info.ndim > len(row) or position > 0):
        x.recording.refuse("it assigns a value for each element of a mask")
    mask = nodes.reshape(node_of(mask), (*mask.shape, *[1] * len(row)))
    target.write(nodes.select(mask, _fit(node, row), target.node))


@implements(np.copyto)
def copy_to(dst: Any, src: Any, *, where: Any = True) -> None:
    if not isinstance(dst, Tracer):
        current().refuse("it writes into an ordinary array")
    if type(src) in (int, float, complex):
        src = np.result_type(dst.dtype, src).type(src)
    store(dst, fresh(_fit(node_of(src), dst.shape)), mask=where)


@implements(np.fill_diagonal)
def fill_diagonal(x: Any, value: Any) -> None:
    if not isinstance(x, Tracer) or x.ndim != 2 or np.ndim(value):
        current().refuse("fill_diagonal is recorded only for a matrix and a number")
    rows, columns = map(nodes.iota, x.shape)
    on_it = nodes.compute(np.equal, nodes.BOOL, nodes.reshape(rows, (x.shape[0], 1)), columns)
    x.write(nodes.select(on_it, assigned(value, x.dtype), x.node))


@implements(np.ndarray.fill)
def fill(x: Tracer, value: Any) -> None:
    x.write(nodes.broadcast(nodes.reshape(assigned(value, x.dtype), ()), x.shape))
