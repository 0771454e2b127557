"""Trigonometry."""

import functools
import math
from collections.abc import Callable

from .. import ir
from ..ir import F32, Value, copysign, fabs, multiply_add, select
from .common import bits_of, by_width, for_cpus, polynomial, rounder, unless_rare
from .floats import signbit

#: π / 2, times 2^192.
_RIGHT_ANGLE = 0x1_921FB54442D18469_898CC51701B839A2_52049C1114CF98E8

# sin(r) / r and cos(r), in powers of r², for a little more than an eighth of a turn.
_SINE_SINGLE = (-0.00019481334, 0.008331911, -0.16666651, 1)
_SINE_DOUBLE = (
    *(1.5917412836707387e-10, -2.5051121875169608e-08, 2.755731605459391e-06),
    *(-0.0001984126983666588, 0.008333333333330887, -0.16666666666666666, 1),
)
_COSINE_SINGLE = (-0.0013564278, 0.04165376, -0.49999854, 1)
_COSINE_DOUBLE = (
    *(-1.1367476269782768e-11, 2.087587785361131e-09, -2.7557315510146373e-07),
    *(2.4801587293531266e-05, -0.0013888888888880567, 0.04166666666666664, -0.5, 1),
)
# (atan(r) - r) / r³, in powers of r²: up to 1 for float32, and to tan(π / 8) for float64.
_ARCTANGENT_SINGLE = (
    *(0.00297454302, -0.016580997, 0.0435532406, -0.07580553, 0.106789291, -0.142142057),
    *(0.199941367, -0.333331674),
)
_ARCTANGENT_DOUBLE = (
    *(-0.019174543572021332, 0.03922974453661223, -0.05085383488842831, 0.058581362519061465),
    *(-0.06664509989818045, 0.07692183087342026, -0.0909090457366906, 0.11111111015146714),
    *(-0.1428571428466518, 0.19999999999995513, -0.3333333333333333),
)


@for_cpus
def sin(a: Value) -> Value:
    return _periodic("sin", a, _turned_sine)


@for_cpus
def cos(a: Value) -> Value:
    return _periodic("cos", a, lambda sine, cosine, turns: _turned_sine(sine, cosine, turns + 1))


@for_cpus
def tan(a: Value) -> Value:
    def ratio(sine: Value, cosine: Value, turns: Value) -> Value:
        is_even = (turns & 1) == 0
        return select(is_even, sine, -cosine) / select(is_even, cosine, sine)

    return _periodic("tan", a, ratio)


def _periodic(name: str, a: Value, finish: Callable[[Value, Value, Value], Value]) -> Value:
    """Takes whole right angles from `a`. `finish` gets the rest's sine and cosine, and their count.

    The C library does the angles that are too large for that.
    """
    if a.function.target.has_fma:
        limit, widths = by_width(a, (2.0**20, (24, 24, 24)), (2.0**40, (53, 53, 53)))
    else:  # Products must be exact.
        limit, widths = by_width(a, (2.0**13, (11, 11, 11, 11, 24)), (2.0**26, (27, 27, 27, 53)))
    shifted = multiply_add(a, 2 / math.pi, rounder(a))
    whole, r = shifted - rounder(a), a
    for part in _right_angle_parts(widths):
        r = multiply_add(whole, -part, r)
    sine = r * polynomial(r * r, by_width(a, _SINE_SINGLE, _SINE_DOUBLE))
    cosine = polynomial(r * r, by_width(a, _COSINE_SINGLE, _COSINE_DOUBLE))
    usual = finish(sine, cosine, bits_of(shifted))
    return unless_rare(usual, fabs(a) > limit, lambda: ir.library(name, a))


@functools.cache
def _right_angle_parts(widths: tuple[int, ...]) -> tuple[float, ...]:
    """Positive floats of so many bits, which add up to π / 2."""
    parts: list[float] = []
    rest = _RIGHT_ANGLE
    for width in widths:
        dropped = rest.bit_length() - width
        leading, rest = divmod(rest, 1 << dropped)
        parts.append(math.ldexp(leading, dropped - 192))
    return tuple(parts)


def _turned_sine(sine: Value, cosine: Value, turns: Value) -> Value:
    width = 8 * turns.dtype.itemsize
    size = select((turns & 1) == 0, sine, cosine)
    return (bits_of(size) ^ (turns << width - 2) & 1 << width - 1).bitcast(size.dtype)


@for_cpus
def atan2(a: Value, b: Value) -> Value:
    rise, run = fabs(a), fabs(b)
    # Two zeros or two infinities have no ratio.
    is_level = (rise == run) & (rise == 0)
    rise = select(rise == run, 1, rise)
    run = select(fabs(a) == run, 1, run)
    angle = select(is_level, 0, _slope_angle(rise, run))
    return copysign(select(signbit(b), math.pi - angle, angle), a)


@for_cpus
def atan(a: Value) -> Value:
    return copysign(_slope_angle(*ir.unify(fabs(a), 1)), a)


@for_cpus
def asin(a: Value) -> Value:
    return copysign(_slope_angle(fabs(a), _other_side(a)), a)


@for_cpus
def acos(a: Value) -> Value:
    angle = _slope_angle(_other_side(a), fabs(a))
    return select(a < 0, math.pi - angle, angle)


def _other_side(a: Value) -> Value:
    """Of a right triangle whose longest is 1."""
    return ir.sqrt(ir.fma(a, -a, 1) if a.function.target.has_fma else (1 - a) * (1 + a))


def _slope_angle(rise: Value, run: Value) -> Value:
    """Neither is negative."""
    is_steep = rise > run
    r = select(is_steep, run, rise) / select(is_steep, rise, run)
    if r.dtype == F32:
        angle = multiply_add(r * (r * r), polynomial(r * r, _ARCTANGENT_SINGLE), r)
    else:
        is_wide = r > math.sqrt(2) - 1
        r = select(is_wide, (r - 1) / (r + 1), r)
        angle = multiply_add(r * (r * r), polynomial(r * r, _ARCTANGENT_DOUBLE), r)
        angle = select(is_wide, angle + math.pi / 4, angle)
    return select(is_steep, math.pi / 2 - angle, angle)
