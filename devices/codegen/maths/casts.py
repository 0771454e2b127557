"""Conversions between dtypes, as `workloads/reference/astype.py` defines them."""

import numpy as np

from ....memory.info import HALF_DTYPES, DType, is_bfloat16
from ....workloads.reference.dtypes import extremes
from .. import ir
from ..ir import F32, F64, I32, U16, U32, U64, Value, select
from .integers import magnitude


def cast(a: Value, given: DType, result: DType, clamps: bool) -> Value:
    if given == result:
        return a
    a = widen(a, given)
    if result in HALF_DTYPES:
        return narrow(_single(a, result), result)
    if result.kind in "iu" and a.dtype.kind == "f":
        return _truncate(a, result)
    if result.kind in "iu" and given.kind in "iu" and clamps:
        (lowest, highest), (low, high) = extremes(given), extremes(result)
        a = ir.greater(a, low) if lowest < low else a
        a = ir.lesser(a, high) if highest > high else a
    return a.convert(result)


def widen(a: Value, dtype: DType) -> Value:
    """A 16-bit float as a float32. Anything else stays as it is."""
    if dtype not in HALF_DTYPES:
        return a
    if is_bfloat16(dtype):
        return (a.convert(U32) << 16).bitcast(F32)
    if a.function.target.has_half_conversions:
        return ir.widen_half(a)
    bits = a.convert(I32)
    size = bits & 0x7FFF
    normal = (size << 13) + (112 << 23)
    normal = select(size < 0x7C00, normal, normal | 0x7F800000)
    subnormal = (size.convert(F32) * 2.0**-24).bitcast(I32)
    return (select(size < 0x400, subnormal, normal) | (bits ^ size) << 16).bitcast(F32)


def narrow(a: Value, dtype: DType) -> Value:
    """The reverse of `widen`, to the nearest."""
    if dtype not in HALF_DTYPES:
        return a
    if is_bfloat16(dtype):
        return (_bfloat16_above(a) >> 16).convert(U16)
    if a.function.target.has_half_conversions:
        return ir.narrow_half(a)
    size = ir.lesser(65536, ir.fabs(a))
    bits = size.bitcast(I32)
    normal = (bits + (0xFFF - (112 << 23)) + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).bitcast(I32) - 0x3F000000  # The last bit of 0.5 is worth 2^-24.
    rounded = select(a != a, 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return (rounded | a.bitcast(I32) >> 16 & 0x8000).convert(U16)


def pair(low: Value, high: Value) -> Value:
    return (_bfloat16_above(low) >> 16 | _bfloat16_above(high) & 0xFFFF0000).bitcast(F32)


def _bfloat16_above(a: Value) -> Value:
    """Bits whose upper half is the nearest bfloat16."""
    bits = a.bitcast(U32)
    return select(a != a, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))


def _truncate(a: Value, result: DType) -> Value:
    low, high = extremes(result)
    inside = ir.greater(select(a == a, a, 0) if low else a, low)
    if result.itemsize < a.dtype.itemsize:  # The float holds both limits exactly.
        # On Arm, `greater` with a constant lets a signalling NaN through.
        inside = ir.lesser(inside, high) if low else select(a > 0, ir.lesser(a, high), 0)
        return inside.convert(I32 if high < 2**31 else result).convert(result)
    return select(a >= high + 1, high, inside.convert(result))


def _single(a: Value, result: DType) -> Value:
    """A float32 that rounds to the same 16-bit float as `a` does.

    Where rounding twice could differ, the first is to the neighbour whose last bit is odd.
    """
    if a.dtype == F64:
        nearest = a.convert(F32)
        back = nearest.convert(F64)
        toward_zero = nearest.bitcast(U32) - (ir.fabs(back) > ir.fabs(a)).convert(U32)
        return (toward_zero | (back != a).convert(U32)).bitcast(F32)
    # Large integers overflow a float16.
    if a.dtype.kind == "f" or a.dtype.itemsize < 4 or not is_bfloat16(result):
        return a.convert(F32)
    size = magnitude(a)
    ones = np.iinfo(U32 if a.dtype.itemsize == 4 else U64).max
    lost = (ones >> 24) >> ir.leading_zeros(size | 1)
    rounded = ((size | (size & lost) + lost) & ~lost).convert(F32)
    return select(a < 0, -rounded, rounded) if a.dtype.kind == "i" else rounded
