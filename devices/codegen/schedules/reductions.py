"""How a reduction's values are combined, on scalars or lane by lane."""

import math
from collections.abc import Sequence

import numpy as np

from ....workloads.ir.steps.fused_step import Reduction
from ....workloads.reference.dtypes import widened
from .. import ir, operations
from ..ir import Value
from .points import Point


class Reducer:
    """Combines one reduction's operands, in a dtype that is never a 16-bit float."""

    def __init__(self, kernel: ir.Function, reduction: Reduction) -> None:
        self.kernel, self.reduction = kernel, reduction
        self.dtype = widened(reduction.dtype)
        #: Whether a long run of these needs its rounding errors kept.
        self.is_float_sum = self.dtype.kind == "f" and reduction.operation.name == "add"

    def identity(self, lanes: int = 1) -> Value:
        if self.dtype.kind in "iu":
            lowest, highest = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        else:
            lowest, highest = (-math.inf, math.inf) if self.dtype.kind == "f" else (0, 1)
        identities = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}
        identity = identities[self.reduction.operation.name]
        return self.kernel.constant(identity, ir.Type(self.dtype, lanes))

    def operand(self, point: Point) -> Value:
        return operations.widen(point.value(self.reduction.operand), self.reduction.dtype)

    def combine(self, *values: Value) -> Value:
        """Pairwise."""
        if len(values) == 1:
            return values[0]
        middle = len(values) // 2
        halves = [self.combine(*values[:middle]), self.combine(*values[middle:])]
        return operations.apply(self.reduction.operation, halves, self.dtype, self.dtype)

    def result(self, total: Value) -> Value:
        """The reduction's value, in its own dtype."""
        return operations.narrow(total, self.reduction.dtype)


class Accumulator:
    """A running total in variables. That of a float sum keeps what it rounds away."""

    def __init__(self, reducer: Reducer, lanes: int = 1) -> None:
        self.reducer, kernel, identity = reducer, reducer.kernel, reducer.identity(lanes)
        self._total = kernel.variable(identity)
        self._error = kernel.variable(identity) if reducer.is_float_sum else None

    def add(self, value: Value) -> None:
        if self._error is None:
            self._total.set(self.reducer.combine(self._total.get(), value))
        else:
            total, error = two_sum(self._total.get(), value)
            self._total.set(total)
            self._error.set(self._error.get() + error)

    def total(self) -> Value:
        total = self._total.get()
        return total if self._error is None else settle(total, self._error.get())


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what was rounded away (Knuth)."""
    total = a + b
    added = total - a
    return total, (a - (total - added)) + (b - added)


def settle(total: Value, error: Value) -> Value:
    """A compensated sum's value. After an infinity the error is NaN, and the total is right."""
    return ir.select(error - error == 0, total + error, total)


def reduce_unrolled(row: Point, elements: Sequence[Point]) -> None:
    """Reduces a row all of whose `elements` have code of their own."""
    for index, reduction in row.space.reductions.items():
        reducer = Reducer(row.kernel, reduction)
        total = reducer.combine(*map(reducer.operand, elements))
        if reducer.is_float_sum:
            total = reducer.combine(reducer.identity(), total)  # As in NumPy, no sum is -0.
        for point in (row, *elements):
            point.known[index] = reducer.result(total)
