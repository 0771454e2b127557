"""Operators that copy elements into a new arrangement."""

from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ....workloads.tracing.handlers.reshaping import along
from .arithmetic import where
from .table import Data, Known, Plain, Unlifted, is_known, operator


def positions(length: int, axis: int = 0, rank: int = 1) -> Any:
    """`range(length)` along one of `rank` axes."""
    return np.arange(length).reshape((length,) + (1,) * (rank - axis % rank - 1))


def numbered(x: Any) -> Any:
    """Each element's position in C order."""
    return positions(x.size).reshape(x.shape)


def _grid(shape: tuple[int, ...]) -> list[Any]:
    return [positions(length, axis, len(shape)) for axis, length in enumerate(shape)]


@operator("Concat")
def concatenate(*parts: Data, axis: int) -> Any:
    return np.concatenate(parts, axis)


@operator("Tile")
def tile(x: Data, repeats: Plain) -> Any:
    return np.tile(x, repeats)


@operator("Pad")
def pad(
    x: Data,
    pads: Plain,
    value: Plain = None,
    axes: Plain = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    margins = np.zeros((x.ndim, 2), np.int64)
    margins[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    added, removed = np.maximum(margins, 0), np.maximum(-margins, 0).tolist()
    kept = tuple(slice(first, -last or None) for first, last in removed)
    if mode != "constant":
        return np.pad(x[kept], added, mode)
    # Cutting last lets a cut at one end reach into the margin at the other.
    return np.pad(x, added, constant_values=0 if value is None else value)[kept]


@operator("Trilu")
def triangle(x: Data, k: Plain = 0, *, upper: int = 1) -> Any:
    return (np.triu if upper else np.tril)(x, int(np.reshape(k, ())))


@operator("OneHot")
def one_hot(indices: Data, depth: Plain, values: Data, *, axis: int = -1) -> Any:
    depth = int(np.reshape(depth, ()))
    chosen = np.expand_dims(indices.astype(np.int64), axis)
    is_hot = np.where(chosen < 0, chosen + depth, chosen) == positions(depth, axis, chosen.ndim)
    return where(is_hot, values[1], values[0])


@operator("OneHot", until=10)
def one_hot_without_wrapping(indices: Data, depth: Plain, values: Data, *, axis: int = -1) -> Any:
    chosen = indices.astype(np.int64)
    return one_hot(where(chosen < 0, int(np.reshape(depth, ())), chosen), depth, values, axis=axis)


@operator("Gather")
def gather(x: Data, indices: Unlifted, *, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim == 0 and is_known(indices):
        return x[along(axis, int(indices))]
    return np.take(x, indices, axis)


def _element_key(indices: Any, axis: int) -> tuple[Any, ...]:
    """Indexes with `indices` along `axis`, and with each element's own position along the rest."""
    key = _grid(indices.shape)
    key[axis] = indices
    return tuple(key)


def _slice_key(indices: Any, batch_axes: int = 0) -> tuple[Any, ...]:
    """Indexes the leading axes with the last axis of `indices`."""
    batch = _grid(indices.shape[:-1])[:batch_axes]
    return *batch, *(indices[..., axis] for axis in range(indices.shape[-1]))


@operator("GatherElements")
def gather_elements(x: Data, indices: Unlifted, *, axis: int = 0) -> Any:
    return x[_element_key(indices, axis)]


@operator("GatherND")
def gather_slices(x: Data, indices: Unlifted, *, batch_dims: int = 0) -> Any:
    if indices.shape[-1] == 0:
        raise ValueError("an index must have at least one coordinate")
    return x[_slice_key(indices, batch_dims)]


def _scatter(x: Any, key: tuple[Any, ...], updates: Any) -> Any:
    """With the indices known, this is a gather from `x` and `updates` laid end to end."""
    sources = numbered(x)
    sources[key] = x.size + numbered(updates)
    return np.take(np.concatenate([x, updates], axis=None), sources)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Data, indices: Known, updates: Data, *, axis: int = 0, reduction: Literal["none"] = "none"
) -> Any:
    return _scatter(x, _element_key(indices, axis), updates)


@operator("ScatterND")
def scatter_slices(
    x: Data, indices: Known, updates: Data, *, reduction: Literal["none"] = "none"
) -> Any:
    return _scatter(x, _slice_key(indices), updates)


@operator("Compress")
def compress(x: Data, condition: Known, *, axis: int | None = None) -> Any:
    return np.take(x, np.flatnonzero(condition), axis)


@operator("NonZero")
def nonzero(x: Known) -> Any:
    return np.argwhere(x).T.astype(np.int64)


@operator("ReverseSequence")
def reverse_sequence(x: Data, lengths: Data, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    times = positions(x.shape[time_axis], time_axis, x.ndim)
    lengths = lengths.reshape(positions(x.shape[batch_axis], batch_axis, x.ndim).shape)
    return np.take_along_axis(x, where(times < lengths, lengths - 1 - times, times), time_axis)
