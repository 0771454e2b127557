"""Integer arithmetic as NumPy defines it: everything wraps, and a divisor of 0 gives 0."""

import numpy as np

from .. import ir
from ..ir import F32, F64, I32, U64, Value, select


def magnitude(a: Value) -> Value:
    """The absolute value, unsigned so that it always fits."""
    return _unsigned(select(a < 0, -a, a)) if a.dtype.kind == "i" else a


def shift_left(a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    return select(_unsigned(b) <= last, a << (b & last), 0)


def shift_right(a: Value, b: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    if a.dtype.kind == "i":
        return a >> ir.lesser(_unsigned(b), last).convert(a.dtype)
    return select(b <= last, a >> (b & last), 0)


def count_bits(a: Value) -> Value:
    return ir.popcount(magnitude(a)).convert(ir.U8)


def floor_quotient(a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return select(b == 0, 0, _quotient(a, b))
    # Below zero, the floor of n / d is ~(~n / d). Both operands change sign where `b` is negative.
    last = 8 * a.dtype.itemsize - 1
    flip = b >> last
    dividend = (a ^ flip) - flip
    below = (dividend & (a ^ flip)) >> last  # The lowest integer is its own negative.
    whole = _quotient(_unsigned(dividend ^ below), magnitude(b)).convert(a.dtype)
    return select(b == 0, 0, whole ^ below)


def floor_remainder(a: Value, b: Value) -> Value:
    return select(b == 0, 0, a - floor_quotient(a, b) * b)


def truncated_remainder(a: Value, b: Value) -> Value:
    rest = floor_remainder(magnitude(a), magnitude(b)).convert(a.dtype)
    return select(a < 0, -rest, rest) if a.dtype.kind == "i" else rest


def integer_power(a: Value, b: Value) -> Value:
    function, lanes = a.function, max(a.lanes, b.lanes)
    power = function.variable(function.constant(1, ir.Type(a.dtype, lanes)))
    square, rest = function.variable(a), function.variable(_unsigned(b))
    with function.forever():
        factor, bits = square.get(), rest.get()
        power.set(power.get() * select((bits & 1) != 0, factor, 1))
        function.break_if(~ir.any_lane(bits > 1))
        square.set(factor * factor)
        rest.set(bits >> 1)
    return power.get()


def gcd(a: Value, b: Value) -> Value:
    function = a.function
    divisor, rest = map(function.variable, ir.unify(magnitude(a), magnitude(b)))
    with function.forever():
        x, y = divisor.get(), rest.get()
        function.break_if(~ir.any_lane(y != 0))
        divisor.set(select(y != 0, y, x))
        rest.set(floor_remainder(x, y))
    return divisor.get().convert(a.dtype)


def lcm(a: Value, b: Value) -> Value:
    return (_quotient(magnitude(a), _unsigned(gcd(a, b))) * magnitude(b)).convert(a.dtype)


def _unsigned(a: Value) -> Value:
    return a.convert(np.dtype(f"u{a.dtype.itemsize}"))


def _quotient(a: Value, b: Value) -> Value:
    """Of unsigned integers, with 1 for a divisor of 0. No CPU divides vectors of them."""
    target, size = a.function.target, a.dtype.itemsize
    b = ir.greater(b, 1)
    if not target.is_cpu or a.lanes == b.lanes == 1:
        return a // b
    if b.lanes == 1:
        whole = _multiply_high(a, -1 // b)
    elif size <= 2:  # With bits to spare, an inverse that is a little high gives the quotient.
        inverse = (1 + 2.0**-20) / b.convert(F32)
        return (a.convert(F32) * inverse).convert(I32).convert(a.dtype)
    elif not target.has_float64 or (size == 8 and target.vector_bytes < 64):
        return a // b
    elif size == 4:
        return (a.convert(F64) / b.convert(F64)).convert(a.dtype)
    else:  # Both estimates are a little low, so what is left is never negative.
        inverse = (1 - 2.0**-50) / b.convert(F64)
        whole = (a.convert(F64) * inverse).convert(U64)
        whole += ((a - whole * b).convert(F64) * inverse).convert(U64)
    return select(a - whole * b >= b, whole + 1, whole)  # It was at most 1 too low.


def _multiply_high(a: Value, b: Value) -> Value:
    if a.dtype != U64:
        return ir.multiply_high(a, b)
    # Vectors multiply only 32 bits by 32.
    (a0, a1), (b0, b1) = ((each & 0xFFFFFFFF, each >> 32) for each in ir.unify(a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def integer_reciprocal(a: Value) -> Value:
    return select(magnitude(a) == 1, a, 0)


def truth(a: Value) -> Value:
    return a.convert(ir.BOOL)


def never(a: Value) -> Value:
    return a.function.constant(False, ir.Type(ir.BOOL, a.lanes))
