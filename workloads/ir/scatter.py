"""Scatter-reductions, as in a histogram: the primitive, and the step that runs it."""

from collections.abc import Hashable

import attrs
import numpy as np

from ...errors import ValidationError
from ...memory.info import Array, DType, TensorInfo
from ..reference.axis_reduction import REDUCTIONS
from ..reference.dtypes import extremes
from ..reference.elementwise import Operation
from ..reference.numpy_costs import BYTE_COST, CALL_COST
from .dataflow import Workload
from .steps.fused_step import TINY, AffineAccess
from .steps.geometry import touched


@attrs.frozen
class ScatterReduce(Workload):
    """Reduces the rows of `(count, width)` values into `(1, length, width)`, by an index for each.

    The indices are integers in `range(length)`. A bin that gets no row holds the identity. The
    operation is add, multiply, maximum or minimum, and the dtype no bool or 16-bit float.
    """

    operation: Operation
    length: int

    #: As for `Reduce`: the results for parts of this axis combine into the whole's.
    axes = (0,)

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        indices, values = operands
        if values.ndim != 2 or indices.shape != values.shape[:1] or not values.size:
            raise ValidationError(f"can't scatter {values} by {indices}")
        return TensorInfo((1, self.length, values.shape[1]), values.dtype)

    def evaluate(self, *operands: Array) -> Array:
        (indices, values), ufunc = operands, REDUCTIONS[self.operation]
        identity = ufunc.identity
        if identity is None:
            identity = extremes(values.dtype)[ufunc is np.minimum]
        bins = np.full((1, self.length, values.shape[1]), identity, values.dtype)
        if values.shape[1] == 1:  # NumPy has a quick loop only for vectors.
            ufunc.at(bins[0, :, 0], indices, values[:, 0])
        else:
            ufunc.at(bins[0], indices, values)
        return bins

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        each = 3 if result.shape[2] == 1 else 10
        return 4 * CALL_COST + each * operands[1].size + BYTE_COST * result.nbytes


@attrs.frozen
class Scatter:
    """A `ScatterReduce` of dense indices, the first input, and strided values, the second."""

    dtype: DType
    index_dtype: DType
    operation: Operation
    count: int
    length: int
    width: int
    #: Over `(count, width)`.
    values: AffineAccess

    built_in = True

    @property
    def name(self) -> str:
        return f"{self.operation.name}.at"

    @property
    def structure(self) -> Hashable:
        return Scatter, self.operation, self.dtype, min(self.width, TINY + 1)

    @property
    def traffic(self) -> int:
        elements = touched((self.count, self.width), self.values.strides) + self.length * self.width
        return self.count * self.index_dtype.itemsize + elements * self.dtype.itemsize

    @property
    def arithmetic(self) -> int:
        """A row waits for the last one in its bin, so it takes as long as many additions."""
        return self.count * (16 + self.width)

    def may_share(self, input: int, output: int) -> bool:
        return False
