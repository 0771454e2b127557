"""Powers and roots."""

import math

from .. import ir
from ..ir import F32, F64, Value, copysign, fabs, fma, multiply_add, select
from .common import by_width, clamp, for_cpus, polynomial
from .exponentials import EXP2_SINGLE, EXPM1_DOUBLE, LN2_PARTS, LOG2_E, Exponent, exp2
from .floats import rint
from .logarithms import log2, split

# 2 atanh(s) / (s ln 2) in powers of s², for a float32 result.
_LOG2 = (
    *(0.3483929272921307, 0.4112062799320122, 0.5770923468343895, 0.9617966217195923),
    2.885390081836089,
)
# The series of 2 atanh(s) from its third term on, over s^5, in powers of s².
_LOG_TAIL = (
    *(0.12571264840694188, 0.1159238739401272, 0.1334114245819867, 0.1538440672105665),
    *(0.18181821524711578, 0.22222222191259677, 0.2857142857157728, 0.39999999999999725),
)


@for_cpus
def pow(a: Value, b: Value) -> Value:
    """So close that a power that a float can hold, such as 10³, comes out exactly."""
    function, square = a.function, a * a
    is_small = (b == 2) | (b == 3) | (b == 4)
    product = square * select(b == 2, 1, select(b == 3, a, square))
    if b.lanes > 1 or a.lanes == 1:
        return select(is_small, product, _any_power(a, b))
    result = function.variable(product)
    with function.when(~is_small):
        result.set(_any_power(a, b))
    return result.get()


def _any_power(a: Value, b: Value) -> Value:
    target = a.function.target
    if not (target.has_float64 if a.dtype == F32 else target.has_fma):
        return ir.library("pow", a, b)
    size = by_width(a, _single_power, _double_power)(fabs(a), b)
    size = select((b == 0) | (fabs(a) == 1), 1, size)
    is_whole = rint(b) == b
    is_odd = is_whole & (rint(0.5 * b) != 0.5 * b)
    is_complex = (a < 0) & (a > -math.inf) & ~is_whole
    return select(is_complex, math.nan, select(is_odd, copysign(size, a), size))


def _single_power(a: Value, b: Value) -> Value:
    k, f = (each.convert(F64) for each in split(a))
    s = f / (f + 2)
    power = clamp(multiply_add(s, polynomial(s * s, _LOG2), k) * b.convert(F64), -200, 200)
    whole = Exponent.for_halved(power, 1)
    doubled = polynomial(power - whole.whole, [2 * each for each in EXP2_SINGLE])
    return (doubled * whole.halved()).convert(F32)


def _double_power(a: Value, b: Value) -> Value:
    high, low = _long_log(a)
    power = b * high
    lost = select(fabs(power) < 750, fma(b, low, fma(b, high, -power)), 0)
    k = Exponent.for_scaling(power := clamp(power, -750, 750), LOG2_E)
    ln2, ln2_low = LN2_PARTS[1]
    r, r_low = _two_sum(fma(k.whole, -ln2, power), fma(k.whole, -ln2_low, lost))
    head, tail = _two_sum(1, r)
    return k.scale(head + fma(r * r, polynomial(r, EXPM1_DOUBLE), fma(r_low, head, tail)))


def _long_log(a: Value) -> tuple[Value, Value]:
    """The logarithm, and some ten more bits of it. It is k ln 2 + 2 atanh(f / (f + 2))."""
    (k, f), (ln2, ln2_low) = split(a), LN2_PARTS[1]
    two_thirds, two_thirds_low = 2 / 3, 2.0**-53 / 3
    inverse = 1 / (f + 2)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square = s * s
    cube = square * s
    cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube))
    term = cube * two_thirds
    part, part_low = _two_sum(s + s, term)
    total, total_low = _two_sum(k * ln2, part)
    rest = fma(cube_low, two_thirds, fma(cube, two_thirds, -term))
    rest = fma(fma(s_low, square, s_low), 2, rest) + fma(k, ln2_low, part_low + total_low)
    high, low = _two_sum(total, fma(cube, polynomial(square, (*_LOG_TAIL, two_thirds_low)), rest))
    return select(fabs(k) < math.inf, high, total), low


def _two_sum(larger: Value | int, smaller: Value) -> tuple[Value, Value]:
    """A sum, and what it rounds away."""
    total = larger + smaller
    return total, smaller - (total - larger)


@for_cpus
def cbrt(a: Value) -> Value:
    """One step of Newton's method follows the estimate. The scale keeps its cube in range."""
    size = fabs(a)
    root, scale = exp2(log2(size) * (1 / 3)), select(size > 1, 0.5, _number(a, 2.0**20))
    near = root * scale
    square = near * near
    excess = multiply_add(square, near, size * -(scale * scale * scale))
    excess = multiply_add(multiply_add(near, near, -square), near, excess)
    better = copysign(root - excess / (3 * square * scale), a)
    return select((size > 0) & (size < math.inf), better, a)


@for_cpus
def hypot(a: Value, b: Value) -> Value:
    """A power of two keeps the squares in range."""
    limit, step = by_width(a, (2.0**50, 2.0**100), (2.0**500, 2.0**700))
    larger, one = ir.greater(fabs(a), fabs(b)), _number(a, 1)
    scale = select(larger > limit, 1 / step, select(larger < 1 / limit, step, one))
    back = select(larger > limit, step, select(larger < 1 / limit, 1 / step, one))
    x, y = a * scale, b * scale
    length = ir.sqrt(multiply_add(x, x, y * y)) * back
    return select((fabs(a) == math.inf) | (fabs(b) == math.inf), math.inf, length)


def _number(like: Value, number: float) -> Value:
    return like.function.constant(number, like.type)
