"""Operators that make constants, ask for shapes, or give another view of the same elements."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ....workloads.tracing.handlers.reshaping import along
from .movement import positions
from .table import Data, Known, Like, OptionalType, OutputCount, Plain, operator


@operator("Constant")
def constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@operator("ConstantOfShape")
def constant_of_shape(shape: Plain, *, value: Any = None) -> Any:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@operator("EyeLike")
def eye_like(x: Like, *, dtype: OptionalType = None, k: int = 0) -> Any:
    return np.eye(*x.shape, k=k, dtype=x.dtype if dtype is None else dtype)


@operator("Range")
def range_(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Any:
    first, step = start.item(), delta.item()
    count = max(math.ceil((limit.item() - first) / step), 0)
    return (first + positions(count) * step).astype(start.dtype)


@operator("Shape")
def shape_of(x: Like, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Like) -> Any:
    return np.int64(x.size)


@operator("Identity")
def identity(x: Data) -> Any:
    return x


@operator("Reshape")
def reshape(x: Data, shape: Plain, *, allowzero: int = 0) -> Any:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Data, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Data, axes: Plain = None) -> Any:
    return np.squeeze(x, None if axes is None else tuple(np.ravel(axes).tolist()))


@operator("Unsqueeze")
def unsqueeze(x: Data, axes: Plain) -> Any:
    return np.expand_dims(x, tuple(np.ravel(axes).tolist()))


@operator("Transpose")
def transpose(x: Data, *, perm: list[int] | None = None) -> Any:
    return np.transpose(x, perm)


@operator("Expand")
def expand(x: Data, shape: Plain) -> Any:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@operator("Slice")
def slice_(x: Data, starts: Plain, ends: Plain, axes: Plain = None, steps: Plain = None) -> Any:
    axes = range(len(starts)) if axes is None else axes
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(starts), strict=True):
        axis = normalize_axis_index(axis, x.ndim)
        # Going backwards from before the first element, Python takes nothing, and ONNX that one.
        x = x[along(axis, slice(max(start, -x.shape[axis]), end, step))]
    return x


@operator("Split")
def split(
    x: Data, split: Plain = None, *, axis: int = 0, num_outputs: int = 0, count: OutputCount
) -> Any:
    length = x.shape[axis]
    if split is not None and (sum(split) != length or len(split) != count):
        raise ValueError(f"can't split a length of {length} into {count} parts of {split}")
    return np.split(x, np.cumsum(split or [-(-length // count)] * count)[:-1].tolist(), axis)


@operator("DepthToSpace")
def depth_to_space(x: Data, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(x: Data, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, depth, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, depth, height // side, side, width // side, side)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, depth * side**2, height // side, width // side)
