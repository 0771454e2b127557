"""Exponentials, and what is made of them. Each splits its argument into k ln 2 + r, with k whole
and r at most ln 2 / 2.
"""

import math
from typing import NamedTuple

from ....workloads.reference.erf import DOUBLE, SINGLE
from .. import ir
from ..ir import F32, Value, copysign, fabs, multiply_add, select
from .common import bits_of, by_width, clamp, for_cpus, fraction_bits, polynomial, rounder

LN2, LOG2_E = math.log(2), math.log2(math.e)
#: ln 2 in two parts, for float32 and float64. Multiples of the first are exact.
LN2_PARTS = (
    (0.693145751953125, 1.4286068203094173e-06),
    (0.6931471803691238, 1.9082149292705877e-10),
)

# (exp(r) - 1 - r) / r².
_EXPM1_SINGLE = (0.00138825155, 0.00836653821, 0.0416672006, 0.166665435, 0.49999997)
EXPM1_DOUBLE = (
    *(2.506326274878407e-08, 2.7625925043125353e-07, 2.7557372190251985e-06),
    *(2.4801505523051065e-05, 0.00019841269766888235, 0.0013888888931455612),
    *(0.008333333333361854, 0.04166666666657612, 0.16666666666666646, 0.5000000000000006),
)
# exp(r), for float32 and float64.
_EXP = (*_EXPM1_SINGLE, 1, 1), (*EXPM1_DOUBLE, 1, 1)
# 2^r, for r up to 1/2.
EXP2_SINGLE = (
    *(0.00015353370033171048, 0.0013398875232023789, 0.009618437329932483, 0.05550332468344776),
    *(0.24022647913834635, 0.693147202857122, 1),
)
_EXP2_DOUBLE = tuple(each * LN2 ** (11 - place) for place, each in enumerate(_EXP[1]))
# r / tanh(r), in powers of r², for half the range.
_COTH_SINGLE = (-0.02213378, 0.3333325, 1)
_COTH_DOUBLE = (
    *(2.118715934496513e-05, -0.00021163394146173366, 0.0021164020227012574),
    *(-0.022222222221610924, 0.33333333333333204, 1),
)


class Exponent(NamedTuple):
    """A whole number k, as a float and, with a bias, in the lowest bits of an integer."""

    whole: Value
    biased: Value

    @classmethod
    def nearest(cls, a: Value, factor: float, bias: int) -> "Exponent":
        shift = rounder(a) + bias
        shifted = a + shift if factor == 1 else multiply_add(a, factor, shift)
        return cls(shifted - shift, bits_of(shifted))

    @classmethod
    def for_halved(cls, a: Value, factor: float) -> "Exponent":
        return cls.nearest(a, factor, by_width(a, 126, 1022))

    @classmethod
    def for_scaling(cls, a: Value, factor: float) -> "Exponent":
        return cls.nearest(a, factor, 2 * by_width(a, 127, 1023))

    def halved(self) -> Value:
        """2^k / 2, which must be a normal number."""
        return self._power(self.biased)

    def scale(self, a: Value) -> Value:
        """a 2^k. Two factors reach both overflow and the subnormals."""
        if ir.has_exponent_instructions(a):
            return ir.scale(a, self.whole)
        half = self.biased >> 1
        return a * self._power(half) * self._power(self.biased - half)

    def rest(self, a: Value) -> Value:
        """a - k ln 2."""
        high, low = by_width(a, *LN2_PARTS)
        return multiply_add(self.whole, -low, multiply_add(self.whole, -high, a))

    def _power(self, biased: Value) -> Value:
        return (biased << fraction_bits(self.whole)).bitcast(self.whole.dtype)


@for_cpus
def exp(a: Value) -> Value:
    limit = by_width(a, 110, 750)
    k = Exponent.for_scaling(a := clamp(a, -limit, limit), LOG2_E)
    return k.scale(polynomial(k.rest(a), by_width(a, *_EXP)))


@for_cpus
def exp2(a: Value) -> Value:
    limit = by_width(a, 160, 1100)
    k = Exponent.for_scaling(a := clamp(a, -limit, limit), 1)
    return k.scale(polynomial(a - k.whole, by_width(a, EXP2_SINGLE, _EXP2_DOUBLE)))


@for_cpus
def expm1(a: Value) -> Value:
    k = Exponent.for_halved(near := clamp(a, -40, by_width(a, 89, 710)), LOG2_E)
    r, half = k.rest(near), k.halved()
    small = multiply_add(r * r, polynomial(r, by_width(a, _EXPM1_SINGLE, EXPM1_DOUBLE)), r)
    return copysign(select(k.whole == 0, small, 2 * multiply_add(small, half, half - 0.5)), a)


@for_cpus
def tanh(a: Value) -> Value:
    return copysign(_positive_tanh(ir.lesser(20, fabs(a))), a)


def _positive_tanh(size: Value) -> Value:
    """exp(2 size) is 2^k (c + r) / (c - r), with c = r / tanh(r), so one division does for both."""
    k = Exponent.for_halved(size, 2 * LOG2_E)
    r = multiply_add(k.whole, -LN2 / 2, size)
    c = polynomial(r * r, by_width(size, _COTH_SINGLE, _COTH_DOUBLE))
    growth, total = k.halved() - 0.5, c + r
    return multiply_add(growth, total, r) / multiply_add(growth, total, c)


@for_cpus
def sinh(a: Value) -> Value:
    """From the root of the exponential, which itself overflows too soon."""
    root = expm1(0.5 * fabs(a))
    part = multiply_add(0.5 * root, root, root)
    size = part + select(part < 2.0**60, part / multiply_add(part, 2, 1), 0)
    return select(fabs(a) < 2.0**-30, a, copysign(size, a))


@for_cpus
def cosh(a: Value) -> Value:
    k = Exponent.for_scaling(size := ir.lesser(by_width(a, 110, 750), fabs(a)), LOG2_E)
    half = k.scale(polynomial(k.rest(size), [each / 2 for each in by_width(a, *_EXP)]))
    return ir.greater(1, half + 0.25 / half)


@for_cpus
def erf(a: Value) -> Value:
    if a.dtype == F32:
        size = ir.lesser(4, fabs(a))
        return copysign(_positive_tanh(size * polynomial(size * size, SINGLE)), a)
    size = ir.lesser(6, fabs(a))
    return copysign(expm1(-size * (size + polynomial(size / (size + 3), DOUBLE))), a)
