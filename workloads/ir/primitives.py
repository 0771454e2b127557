"""The primitive workloads, of which every built-in operation is composed."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...errors import ValidationError
from ...memory.info import FLOAT_DTYPES, Array, DType, Shape, TensorInfo, known_info
from ..reference.axis_reduction import REDUCTIONS, reduce_axes
from ..reference.bfloat16_pairs import unpair
from ..reference.clamping import BOUNDS, clips_quickly
from ..reference.dtypes import part_of
from ..reference.elementwise import CAST, UFUNCS, Operation
from ..reference.numpy_costs import (
    BYTE_COST,
    CALL_COST,
    ROW_COST,
    SINGLY_COST,
    element_cost,
    reduction_cost,
)
from .dataflow import ARRAYS, SCALARS, Workload

#: The dtypes that `MatMul` computes in.
PRODUCT_DTYPES: frozenset[DType] = frozenset(
    map(np.dtype, ["f4", "f8", "c8", "c16", "i4", "i8", "u4", "u8"])
)
#: Below this many elements, the overhead of `clip` outweighs its faster loop.
_LEAST_CLIPPED = 4096


@functools.lru_cache(maxsize=4096)
def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    if len(distinct := {*shapes} - {()}) < 2:
        return distinct.pop() if distinct else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValidationError(f"{name}: shapes {listed} don't broadcast together") from None


def _rows(shape: Sequence[int]) -> int:
    """How many inner loops NumPy enters, if it can merge no axes."""
    return math.prod([length for length in shape if length != 1][:-1])


def _runs(shape: Shape, target: Shape) -> int:
    """How many inner loops NumPy enters, to broadcast a dense array."""
    if shape in ((), target):
        return 1
    padded = (1,) * (len(target) - len(shape)) + shape
    long = [
        (ours == length, length) for ours, length in zip(padded, target, strict=True) if length != 1
    ]
    while len(long) > 1 and long[-2][0] == long[-1][0]:
        long.pop()
    return _rows([length for _, length in long])


def _require_axis(name: str, axis: int, info: TensorInfo) -> None:
    if not 0 <= axis < info.ndim:
        raise ValidationError(f"{name}: {info} has no axis {axis}")


@attrs.frozen
class Input(Workload):
    """A tensor argument or constant: `Call.tensors[index]`."""

    index: int
    info: TensorInfo

    reads = (ARRAYS,)
    allocates = False

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return self.info

    def evaluate(self, *operands: Sequence[Array]) -> Array:
        return np.asarray(operands[0][self.index], self.info.dtype)


@attrs.frozen
class Scalar(Workload):
    """`Call.scalars[index]`, a NumPy scalar of this dtype, as a tensor of shape `()`."""

    index: int
    dtype: DType

    reads = (SCALARS,)
    allocates = False

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo((), self.dtype)

    def evaluate(self, *operands: Sequence[Any]) -> Array:
        return np.asarray(operands[0][self.index])

    def prepare(self, *operands: TensorInfo) -> Callable[..., Any]:
        return operator.itemgetter(self.index)

    def shift_scalars(self, offset: int) -> Workload:
        return Scalar(self.index + offset, self.dtype)


@attrs.frozen
class Iota(Workload):
    """`np.arange(length)`, as int64."""

    length: int

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo((self.length,), np.int64)

    def evaluate(self, *operands: Array) -> Array:
        return np.arange(self.length, dtype=np.int64)


@attrs.frozen(cache_hash=True)
class Elementwise(Workload):
    """An operation on operands that broadcast, and that already have the dtypes it computes in."""

    operation: Operation
    dtype: DType

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        shapes = [operand.shape for operand in operands]
        return known_info(broadcast_shapes(self.operation.name, *shapes), self.dtype)

    def evaluate(self, *operands: Array) -> Array:
        result = np.empty(np.broadcast(*operands).shape, self.dtype)
        self.operation.function(*map(np.asarray, operands), out=result)
        return result

    def prepare(self, *operands: TensorInfo) -> Callable[..., Any]:
        function = self.operation.function
        is_bound = function in BOUNDS and not operands[1].shape and clips_quickly(self.dtype)
        if is_bound and operands[0].size >= _LEAST_CLIPPED:
            return BOUNDS[function]
        if isinstance(function, np.ufunc):
            return function
        saturates = operands[0].dtype in FLOAT_DTYPES and self.dtype.kind in "iu"
        if self.operation is CAST and not saturates:
            return operator.methodcaller("astype", self.dtype)
        return self.evaluate

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        each = element_cost(self.operation, operands[-1].dtype, result.dtype)
        is_one_call = self.prepare(*operands) != self.evaluate
        rows = max(_runs(operand.shape, result.shape) for operand in operands)
        return CALL_COST * (1 if is_one_call else 8) + ROW_COST * rows + each * result.size


@attrs.frozen(cache_hash=True)
class Reshape(Workload):
    shape: Shape

    allocates = False

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        (operand,) = operands
        if math.prod(self.shape) != operand.size:
            raise ValidationError(f"can't reshape {operand} into {self.shape}")
        return TensorInfo(self.shape, operand.dtype)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(self.shape)


@attrs.frozen(cache_hash=True)
class View(Workload):
    """A strided view: any transposition, slice, flip, broadcast or sliding window.

    Element 0 is the operand's at `starts`. One step along axis `k` is `steps[k]` steps along the
    operand's axis `axes[k]`; where that is `None`, the element repeats.
    """

    shape: Shape
    starts: tuple[int, ...]
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]

    allocates = False

    @property
    def repeats(self) -> bool:
        """Whether an element of the operand may appear more than once."""
        long = [axis for axis, length in zip(self.axes, self.shape, strict=True) if length > 1]
        return None in long or len(set(long)) < len(long)

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        (operand,) = operands
        if len(self.starts) != operand.ndim:
            raise ValidationError(f"{self} doesn't have a start for each axis of {operand}")
        low, high = list(self.starts), list(self.starts)
        for length, axis, step in zip(self.shape, self.axes, self.steps, strict=True):
            if axis is not None:
                _require_axis("view", axis, operand)
                (low if step < 0 else high)[axis] += (length - 1) * step
        outside = min(low, default=0) < 0 or any(map(operator.ge, high, operand.shape))
        if outside and 0 not in self.shape:
            raise ValidationError(f"{self} reaches outside {operand}")
        return TensorInfo(self.shape, operand.dtype)

    def evaluate(self, *operands: Array) -> Array:
        array = np.asarray(operands[0])
        if 0 in self.shape:
            return np.empty(self.shape, array.dtype)
        strides = [
            0 if axis is None else step * array.strides[axis]
            for axis, step in zip(self.axes, self.steps, strict=True)
        ]
        corner = array[(*(slice(start, None) for start in self.starts), ...)]
        # `as_strided` loses dtypes that NumPy doesn't define, so it is given plain bits.
        bits = corner.view(f"V{array.itemsize}")
        return as_strided(bits, self.shape, strides, writeable=False).view(array.dtype)

    def prepare(self, *operands: TensorInfo) -> Callable[..., Any]:
        moving = [axis for axis in self.axes if axis is not None]
        if self.repeats or 0 in self.shape or len(set(moving)) < len(moving) or 0 in self.steps:
            return self.evaluate
        index: list[int | slice] = list(self.starts)
        for length, axis, step in zip(self.shape, self.axes, self.steps, strict=True):
            if axis is not None:
                stop = self.starts[axis] + length * step
                index[axis] = slice(self.starts[axis], stop if stop >= 0 else None, step)
        key, shape = (*index, ...), self.shape
        order = [sorted(moving).index(axis) for axis in moving]

        def slice_and_transpose(array: Array) -> Array:
            return array[key].transpose(order).reshape(shape)

        return slice_and_transpose

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        """The cost of the view, including what its reader pays for a layout that isn't dense."""
        inner = [
            each for each in zip(self.shape, self.axes, self.steps, strict=True) if each[0] > 1
        ]
        is_contiguous = not inner or inner[-1][1:] == (operands[0].ndim - 1, 1)
        reading = ROW_COST * _rows(self.shape) + (0 if is_contiguous else SINGLY_COST * result.size)
        return CALL_COST * (8 if self.repeats else 1) + reading


@attrs.frozen
class Part(Workload):
    """A view of a complex tensor's real parts, if `index` is 0, or else its imaginary ones."""

    index: int

    allocates = False

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo(operands[0].shape, part_of(operands[0].dtype))

    def evaluate(self, *operands: Array) -> Array:
        return np.imag(operands[0]) if self.index else np.real(operands[0])


@attrs.frozen
class Interleave(Workload):
    """Stacks operands of one type along a new last axis, as memory holds a complex tensor."""

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo((*operands[0].shape, len(operands)), operands[0].dtype)

    def evaluate(self, *operands: Array) -> Array:
        return np.stack(operands, -1)


@attrs.frozen
class Reduce(Workload):
    """Reduces the sorted, non-empty `axes` to length 1. The dtype stays the operand's.

    The operation is add, multiply, maximum or minimum. Sums and products of 16-bit floats are cast
    to float32 first, and float sums are as accurate as pairwise summation along any axes.
    """

    operation: Operation
    axes: tuple[int, ...]

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        (operand,) = operands
        name = self.operation.name
        if self.operation not in REDUCTIONS:
            raise ValidationError(f"can't reduce with {name}")
        shape = list(operand.shape)
        for axis in self.axes:
            _require_axis(name, axis, operand)
            if shape[axis] == 0:
                raise ValidationError(f"can't take the {name} over empty axis {axis} of {operand}")
            shape[axis] = 1
        return TensorInfo(shape, operand.dtype)

    def evaluate(self, *operands: Array) -> Array:
        return reduce_axes(self.operation, operands[0], self.axes)

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        (operand,) = operands
        each = reduction_cost(result.dtype)
        if self.operation.function is np.multiply:  # Each product depends on the last.
            each = max(each, 1.0)
        is_by_rows = math.prod(operand.shape[self.axes[-1] + 1 :]) == 1
        # A short row is reduced by one strided call for each column.
        entering = ROW_COST * (1 if self.operation.function is np.add else 3)
        row_cost = min(SINGLY_COST * operand.size / max(result.size, 1), entering)
        return 8 * CALL_COST + each * operand.size + is_by_rows * row_cost * result.size


@attrs.frozen
class Concatenate(Workload):
    """Joins operands of one dtype."""

    axis: int

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        first, axis = operands[0], self.axis
        _require_axis("concatenate", axis, first)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for other in operands:
            kind = (other.dtype, other.ndim, other.shape[:axis], other.shape[axis + 1 :])
            if kind != (first.dtype, first.ndim, before, after):
                raise ValidationError(f"can't join {first} and {other} along axis {axis}")
        length = sum(operand.shape[axis] for operand in operands)
        return TensorInfo((*before, length, *after), first.dtype)

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        rows = math.prod(result.shape[: self.axis])
        starts = min(ROW_COST * rows * len(operands), 2 * SINGLY_COST * result.size)
        return CALL_COST * len(operands) + starts + BYTE_COST * result.nbytes


@attrs.frozen
class Take(Workload):
    """`np.take(data, indices, axis)`, for int64 indices in `range(data.shape[axis])`."""

    axis: int

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        data, indices = operands
        _require_axis("take", self.axis, data)
        if indices.dtype != np.int64:
            raise ValidationError(f"take: indices must be int64, not {indices.dtype}")
        shape = (*data.shape[: self.axis], *indices.shape, *data.shape[self.axis + 1 :])
        return TensorInfo(shape, data.dtype)

    def evaluate(self, *operands: Array) -> Array:
        data, indices = operands
        return np.asarray(data.take(indices, self.axis))

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        runs = math.prod(result.shape[: self.axis + operands[1].ndim])
        return 2 * CALL_COST + 2 * SINGLY_COST * runs + BYTE_COST * result.nbytes


@attrs.frozen
class MatMul(Workload):
    """`a @ b`, for operands of one dtype and one rank, at least 2, whose batch axes broadcast.

    The dtype is one of `PRODUCT_DTYPES`, and the inner length is not 0.
    """

    #: Whether each element is a pair of bfloat16s, and adds the dot product of the two pairs.
    is_paired: bool = False

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        a, b = operands
        if a.dtype != b.dtype or a.dtype not in PRODUCT_DTYPES or not a.ndim == b.ndim >= 2:
            raise ValidationError(f"matmul: can't multiply {a} by {b}")
        if a.shape[-1] != b.shape[-2]:
            raise ValidationError(f"matmul: the inner lengths of {a} and {b} differ")
        batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        return TensorInfo((*batch, a.shape[-2], b.shape[-1]), a.dtype)

    def evaluate(self, *operands: Array) -> Array:
        if self.is_paired:
            return np.add(*map(np.matmul, *map(unpair, operands)))
        return np.matmul(operands[0], operands[1])

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        # BLAS has no integers.
        each = {"f": 0.006, "c": 0.012}.get(result.dtype.kind, 0) * result.dtype.itemsize or 1.0
        moved = sum(info.nbytes for info in (result, *operands))
        return 3 * CALL_COST + BYTE_COST * moved / 2 + each * result.size * operands[0].shape[-1]


@attrs.frozen
class CumSum(Workload):
    """`np.cumsum` along an axis, in the operand's dtype. With multiply, `np.cumprod`."""

    axis: int
    operation: Operation = UFUNCS[np.add]

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        _require_axis("cumsum", self.axis, operands[0])
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        ufunc: Any = self.operation.function
        return ufunc.accumulate(operands[0], self.axis, operands[0].dtype)

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        return 2 * CALL_COST + 3 * result.size
