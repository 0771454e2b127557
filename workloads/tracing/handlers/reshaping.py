"""Handlers that give views: reshapes, transpositions, flips, broadcasts and sliding windows."""

import functools
import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from ....memory.info import Shape, as_shape
from ...ir.primitives import Reshape, View, broadcast_shapes
from ..registry import HANDLERS, Handler, implements, shape_only
from ..tracers import nodes
from ..tracers.recording import current
from ..tracers.tracer import ArrayTracer, Tracer, as_tracer, fresh, fresh_array


def _reshaping(
    function: Handler, shape: Shape, /, *args: Any, **kwargs: Any
) -> tuple[Reshape, bool]:
    """The reshape, and whether it only splits axes, which NumPy does without copying."""
    target = function(shape_only(shape), *args, **kwargs).shape
    old, new = ({1, *itertools.accumulate(lengths, operator.mul)} for lengths in (shape, target))
    return Reshape(target), old <= new or 0 in target


def _transposing(function: Handler, shape: Shape, /, *args: Any, **kwargs: Any) -> View:
    # Where each axis is as long as its number, the result's shape is the order of axes.
    order = function(shape_only(tuple(range(len(shape)))), *args, **kwargs).shape
    return nodes.transposition(shape, order)


def _reshaper(function: Handler) -> Handler:
    def handler(x: Any, /, *args: Any, **kwargs: Any) -> Tracer:
        x = as_tracer(x)
        view_op, certain = _reshaping(function, x.shape, *args, **kwargs)
        return x.through(view_op, certain=certain)

    return handler


def _transposer(function: Handler) -> Handler:
    def handler(x: Any, /, *args: Any, **kwargs: Any) -> Tracer:
        return x.through(_transposing(function, x.shape, *args, **kwargs))

    return handler


def _each(handler: Handler) -> Handler:
    def for_each(*arrays: Any) -> Any:
        return handler(*arrays) if len(arrays) == 1 else tuple(map(handler, arrays))

    return for_each


HANDLERS.update({function: _reshaper(function) for function in (np.squeeze, np.expand_dims)})
HANDLERS.update({f: _each(_reshaper(f)) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})
HANDLERS.update(
    {
        function: _transposer(function)
        for function in (
            *(np.transpose, np.ndarray.transpose, np.swapaxes, np.moveaxis, np.rollaxis),
            np.matrix_transpose,
        )
    }
)
_reshape = _reshaper(np.ndarray.reshape)


def _require_c_order(x: Tracer, order: str) -> None:
    if order != "C":
        x.recording.refuse(f"order={order!r} is not recorded")


def _in_fortran_order(x: Any, reversed_shape: Shape) -> Tracer:
    return x.T.through(Reshape(reversed_shape), certain=False).T


@implements(np.reshape, np.ndarray.reshape)
def reshape(x: Tracer, /, *lengths: Any, shape: Any = None, order: str = "C") -> Tracer:
    if lengths and isinstance(lengths[-1], str):
        lengths, order = lengths[:-1], lengths[-1]
    if order == "F":
        turned = reshape(x, *lengths, shape=shape).shape[::-1]
        return _in_fortran_order(x, turned)
    _require_c_order(x, order)
    return _reshape(x, *lengths) if shape is None else _reshape(x, shape)


@implements(np.ravel)
def ravel(x: Tracer, order: str = "C") -> Tracer:
    if order == "F":
        return _in_fortran_order(x, (x.size,))
    _require_c_order(x, order)
    certain = type(x) is ArrayTracer and x.ndim == 1 and not x.recording.written
    return x.through(Reshape((x.size,)), certain=certain, needs_dense=True)


@implements(np.ndarray.flatten)
def flatten(x: Tracer, order: str = "C") -> Tracer:
    return fresh(ravel(x, order).node)


@implements(np.copy)
def copy(x: Tracer, order: str = "K") -> Tracer:
    node = nodes.in_c_order(x.node) if order == "C" else x.node
    return fresh(node) if x.is_scalar else fresh_array(node)


@implements(np.ndarray.copy)
def copy_method(x: Tracer, order: str = "C") -> Tracer:
    return copy(x, order)


@implements(np.flip)
def flip(x: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


HANDLERS[np.flipud] = functools.partial(flip, axis=0)
HANDLERS[np.fliplr] = functools.partial(flip, axis=1)


@implements(np.rot90)
def rot90(x: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, x.ndim)
    turned = flip(x, [(), second, (first, second), first][k % 4])
    return turned.swapaxes(first, second) if k % 2 else turned


@implements(np.diagonal)
def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    matrices: Any = np.moveaxis(x, (axis1, axis2), (-2, -1))
    corner = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    *batch, rows, columns = corner.shape
    line = corner.reshape(*batch, rows * columns)[..., :: columns + 1][..., : min(rows, columns)]
    return broadcast_to(line, line.shape)


@implements(np.broadcast_to)
def broadcast_to(x: Tracer, shape: Any) -> Tracer:
    return x.through(nodes.broadcasting(x.shape, as_shape(shape)), read_only=True)


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any) -> tuple[Tracer, ...]:
    if not all(isinstance(array, Tracer) or np.isscalar(array) for array in arrays):
        current().refuse("it takes a view of an ordinary array, which may change")
    shape = broadcast_shapes("broadcast_arrays", *map(np.shape, arrays))
    return tuple(broadcast_to(as_tracer(array), shape) for array in arrays)


@implements(sliding_window_view)
def sliding_windows(x: Tracer, window_shape: Any, axis: Any = None) -> Tracer:
    lengths = as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis", True)
    if len(lengths) != len(axes):
        raise ValueError(f"window_shape {lengths} must have a length for each of {len(axes)} axes")
    shape = list(x.shape)
    for each, length in zip(axes, lengths, strict=True):
        if length > shape[each]:
            raise ValueError(f"window_shape {lengths} is larger than the array's {x.shape}")
        shape[each] -= length - 1
    steps = (1,) * (x.ndim + len(axes))
    view_op = View((*shape, *lengths), (0,) * x.ndim, (*range(x.ndim), *axes), steps)
    return x.through(view_op, read_only=True)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


@implements(np.array_split)
def array_split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, x.ndim)
    if np.ndim(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        parts = np.array_split(shape_only((x.shape[axis],)), indices_or_sections)
        cuts = list(itertools.accumulate(map(len, parts[:-1])))
    return [x[along(axis, slice(*ends))] for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = array_split(x, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and x.shape[axis] % indices_or_sections:
        raise ValueError(f"{x.shape[axis]} doesn't divide into {indices_or_sections} equal parts")
    return parts


@implements(np.unstack)
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


def _inquiry(function: Handler) -> Handler:
    def handler(*args: Any, **kwargs: Any) -> Any:
        def stand_in(value: Any) -> Any:
            is_tracer = isinstance(value, Tracer)
            return np.broadcast_to(value.dtype.type(0), value.shape) if is_tracer else value

        return function(*map(stand_in, args), **{k: stand_in(v) for k, v in kwargs.items()})

    return handler


# These look at nothing but shapes and dtypes.
HANDLERS.update(
    {
        function: _inquiry(function)
        for function in (
            *(np.shape, np.ndim, np.size, np.result_type, np.can_cast),
            *(np.iscomplexobj, np.isrealobj),
        )
    }
)
