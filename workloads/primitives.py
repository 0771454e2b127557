"""The primitive workloads, of which every built-in operation is composed."""

import attrs

from ..memory.info import DType, Shape, TensorInfo
from .dataflow import Workload
from .elementwise import Operation


@attrs.frozen
class Input(Workload):
    """`Call.tensors[index]`."""

    index: int
    info: TensorInfo


@attrs.frozen
class Scalar(Workload):
    """`Call.scalars[index]`, a NumPy scalar of this dtype, as a tensor of shape `()`."""

    index: int
    dtype: DType


@attrs.frozen
class Iota(Workload):
    """`np.arange(length)`, as int64."""

    length: int


@attrs.frozen
class Elementwise(Workload):
    """An operation on operands that broadcast, and that already have the dtypes it computes in."""

    operation: Operation
    dtype: DType


@attrs.frozen
class Reshape(Workload):
    shape: Shape


@attrs.frozen
class View(Workload):
    """Any transposition, slice, flip, broadcast or sliding window.

    Element 0 is the operand's at `starts`. One step along axis `k` is `steps[k]` steps along the
    operand's axis `axes[k]`; where that is `None`, the element repeats.
    """

    shape: Shape
    starts: tuple[int, ...]
    axes: tuple[int | None, ...]
    steps: tuple[int, ...]


@attrs.frozen
class Reduce(Workload):
    """Folds sorted `axes`, none of them empty, down to length 1. The dtype stays the operand's.

    The operation is add, multiply, maximum or minimum. Sums and products of 16-bit floats are
    cast to float32 first, and float sums are as tight as pairwise summation along any axes.
    """

    operation: Operation
    axes: tuple[int, ...]


@attrs.frozen
class Concatenate(Workload):
    """Joins operands of one dtype."""

    axis: int


@attrs.frozen
class Take(Workload):
    """`np.take(data, indices, axis)`, for int64 indices in `range(data.shape[axis])`."""

    axis: int


@attrs.frozen
class MatMul(Workload):
    """`a @ b`, for operands of one dtype and one rank, at least 2, whose batch axes broadcast.

    The dtype is float32, float64 or a 32- or 64-bit integer, and the inner length is not 0.
    """


@attrs.frozen
class CumSum(Workload):
    """`np.cumsum` along an axis, in the operand's dtype."""

    axis: int
