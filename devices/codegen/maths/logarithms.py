"""Logarithms, and what is made of them."""

import math
from collections.abc import Callable

from .. import ir
from ..ir import F32, I32, Value, copysign, fabs, multiply_add, select
from .common import bits_of, by_width, for_cpus, fraction_bits, polynomial, unless_rare
from .exponentials import LN2, LOG2_E, exp, exp2

# (log(1 + f) - f) / f².
_SINGLE = (
    *(0.054173112, -0.120700195, 0.14983046, -0.16822088, 0.19977105, -0.24993494, 0.3333355),
    -0.5000006,
)
# (2 atanh(s) - 2 s) / s³, in powers of s².
_DOUBLE = (
    *(0.1536823280378136, 0.15250182485434655, 0.18186356421620933, 0.22222138491352675),
    *(0.285714293954435, 0.3999999999616057, 0.6666666666667271),
)
# log10(2) in two parts, for float32 and float64. Multiples of the first are exact.
_LOG10_2 = (0.301025390625, 4.605038981195214e-06), (0.30102999566361177, 3.694239077158931e-13)
#: Beyond this a square could overflow, and `asinh` and `acosh` are the logarithm of 2 a.
_FAR = 2.0**60


def split(a: Value) -> tuple[Value, Value]:
    """k and f, where a = 2^k (1 + f), k is whole and f is between -1/4 and 1/2.

    Where the logarithm isn't finite, k is that logarithm, or f is NaN.
    """
    if ir.has_exponent_instructions(a):
        mantissa = ir.mantissa(a)
        return ir.exponent(a) - ir.exponent(mantissa), mantissa - 1
    k, f = _split_normal(a)
    is_rare = ~((a >= by_width(a, 2.0**-126, 2.0**-1022)) & (a < math.inf))

    def rare_k() -> Value:
        limit = select(a == 0, -math.inf, select(a < 0, math.nan, a))
        return select((a > 0) & (a < math.inf), _split_normal(a * 2.0**64)[0] - 64, limit)

    def rare_f() -> Value:
        return _split_normal(a * 2.0**64)[1]

    if a.block is not a.function.block:  # It can leave the loop, which a branch would prevent.
        return select(is_rare, rare_k(), k), select(is_rare, rare_f(), f)
    return unless_rare(k, is_rare, rare_k), unless_rare(f, is_rare, rare_f)


def _split_normal(a: Value) -> tuple[Value, Value]:
    width, three_quarters = fraction_bits(a), by_width(a, 0x3F400000, 0x3FE8 << 48)
    bits = bits_of(a) - three_quarters
    mantissa = ((bits & (1 << width) - 1) + three_quarters).bitcast(a.dtype)
    upper = bits if a.dtype == F32 else bits >> 32
    return (upper.convert(I32) >> width % 32).convert(a.dtype), mantissa - 1


def _log_mantissa(f: Value) -> Value:
    """log(1 + f)."""
    if f.dtype == F32:
        return multiply_add(f * f, polynomial(f, _SINGLE), f)
    s = f / (f + 2)
    return multiply_add(s, polynomial(s * s, (*_DOUBLE, -f)), f)


@for_cpus
def log(a: Value) -> Value:
    k, f = split(a)
    return multiply_add(k, LN2, _log_mantissa(f))


@for_cpus
def log2(a: Value) -> Value:
    k, f = split(a)
    return multiply_add(_log_mantissa(f), LOG2_E, k)


@for_cpus
def log10(a: Value) -> Value:
    """So close that powers of ten give whole numbers."""
    (k, f), (high, low) = split(a), by_width(a, *_LOG10_2)
    return multiply_add(k, high, multiply_add(_log_mantissa(f), math.log10(math.e), k * low))


@for_cpus
def log1p(a: Value) -> Value:
    total = 1 + a
    lost = (a - (total - 1)) / total
    return select(total == 1, a, log(total) + select(lost == lost, lost, 0))


def logaddexp(a: Value, b: Value) -> Value:
    return ir.greater(a, b) + log1p(_ratio(a, b, exp, 1))


def logaddexp2(a: Value, b: Value) -> Value:
    total = 1 + (ratio := _ratio(a, b, exp2, LN2))
    return multiply_add((ratio - (total - 1)) / total, LOG2_E, ir.greater(a, b) + log2(total))


def _ratio(a: Value, b: Value, power: Callable[[Value], Value], log_of_base: float) -> Value:
    """Of the lesser power to the greater. It would magnify what the difference rounds away."""
    low, high = ir.lesser(b, a), ir.greater(a, b)
    gap = low - high
    kept = gap + high
    ratio, lost = power(select(a == b, 0, gap)), (low - kept) + ((kept - gap) - high)
    return select(fabs(lost) < 1, multiply_add(ratio, lost * log_of_base, ratio), ratio)


@for_cpus
def asinh(a: Value) -> Value:
    size, square = fabs(a), a * a
    return copysign(_log_near_or_far(size, size + square / (1 + ir.sqrt(1 + square))), a)


@for_cpus
def acosh(a: Value) -> Value:
    over = a - 1
    return select(a < 1, math.nan, _log_near_or_far(a, over + ir.sqrt(over * (a + 1))))


def _log_near_or_far(size: Value, near: Value) -> Value:
    logarithm = log1p(select(size > _FAR, size, near))
    return select(size > _FAR, logarithm + LN2, logarithm)


@for_cpus
def atanh(a: Value) -> Value:
    return copysign(0.5 * log1p(2 * fabs(a) / (1 - fabs(a))), a)
