"""Elementwise operations in the loop IR, on scalars or on vectors of any lanes.

In registers a bool is a condition, and a 16-bit float is its bits.
"""

from collections.abc import Sequence

from ...memory.info import DType
from ...workloads.reference.elementwise import CAST, SATURATE, WHERE, Operation
from . import ir, maths
from .ir import Value
from .maths.casts import cast, narrow, widen

__all__ = ["apply", "loaded", "narrow", "to_store", "widen"]


def apply(operation: Operation, operands: Sequence[Value], given: DType, result: DType) -> Value:
    """The operation on operands of the dtype `given`, but for the condition of a `where`.

    Leave an operand that all lanes share a scalar: division, for one, is quicker for it.
    """
    if operation is CAST or operation is SATURATE:
        return cast(operands[0], given, result, clamps=operation is SATURATE)
    if operation is WHERE:
        return ir.select(*operands)
    values = [widen(operand, given) for operand in operands]
    code = operation.code[values[0].dtype.kind]
    value = getattr(maths, code)(*values) if isinstance(code, str) else code(maths, *values)
    return narrow(value, result).splat(max(each.lanes for each in operands))


def loaded(value: Value, dtype: DType) -> Value:
    """An element as registers hold it, from how memory does."""
    return value.convert(ir.BOOL) if dtype == ir.BOOL else value


def to_store(value: Value, dtype: DType) -> Value:
    return value.convert(ir.U8) if dtype == ir.BOOL else value
