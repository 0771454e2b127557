"""A point on a GPU: it may lie beyond an axis's end, and it divides by multiplying."""

from collections.abc import Sequence

from .....workloads.ir.steps.fused_step import Compute, Store
from .....workloads.reference.dtypes import widened
from ... import ir, operations
from ...ir import Value
from ...maths.floats import CloseQuotient
from ..points import Point


class ItemPoint(Point):
    #: If set, the condition that the point exists. If it doesn't, it repeats another.
    guard: Value | None = None
    #: If set, values may take shortcuts, and add the conditions on which those are right.
    assumptions: list[Value] | None = None

    def guarded(self, guard: Value) -> "ItemPoint":
        point = self.at({})
        point.guard = guard
        return point

    def store(self, store: Store, element: Value) -> None:
        self.kernel.store(self.pointer(store), element, self.guard)

    def compute(self, compute: Compute, operands: Sequence[Value]) -> Value:
        if compute.operation.name == "divide" and widened(compute.dtype) == ir.F32:
            above, below = (self.space.fused.varying[each] for each in compute.operands)
            if self.space.along in above - below:
                a, b = (operations.widen(each, compute.dtype) for each in operands)
                return operations.narrow(self._divide_by_shared(a, b), compute.dtype)
        return super().compute(compute, operands)

    def _divide_by_shared(self, a: Value, b: Value) -> Value:
        kernel, estimate = self.kernel, CloseQuotient(a, b)
        close, inverse, is_normal = estimate.value, estimate.inverse, estimate.is_normal
        if self.assumptions is not None:
            self.assumptions.append(estimate.is_exact())
            return close
        if close.block is not kernel.block:  # It leaves the loop, which a branch couldn't.
            return a / b
        quotient = kernel.variable(close)
        with kernel.when(~is_normal):
            with kernel.when((a == 0) & (inverse == inverse)):
                quotient.set(a * inverse)
            with kernel.otherwise():
                quotient.set(a / b)
        return quotient.get()


def load_if(condition: Value, pointer: Value, otherwise: ir.Operand) -> Value:
    """An element, which is not touched unless the condition holds."""
    return ir.select(condition, pointer.function.load(pointer, 1, condition), otherwise)
