"""Complex functions, on the real and imaginary parts of their operands.

Each gives both parts of its result. Infinities, NaNs and the signs of zeros follow C99's annex G
in the functions, and NumPy's formulas in the arithmetic.
"""

import math
from typing import TypeAlias

from .. import ir
from ..ir import Value, copysign, fabs, multiply_add, select
from . import angles, exponentials, logarithms
from .common import by_width
from .floats import is_finite
from .powers import hypot

Parts: TypeAlias = tuple[Value, Value]


def multiply(a: Value, b: Value, c: Value, d: Value) -> Parts:
    return multiply_add(a, c, -(b * d)), multiply_add(a, d, b * c)


def square(x: Value, y: Value) -> Parts:
    return multiply(x, y, x, y)


def divide(a: Value, b: Value, c: Value, d: Value) -> Parts:
    """Smith's method, which squares nothing."""
    is_wide, ratio, length = _slope(c, d)
    is_zero = (c == 0) & (d == 0)
    scale = 1 / select(is_zero, 0, length)
    real = select(is_wide, a + b * ratio, a * ratio + b)
    imaginary = select(is_wide, b - a * ratio, b * ratio - a)
    return select(is_zero, a, real) * scale, select(is_zero, b, imaginary) * scale


def reciprocal(x: Value, y: Value) -> Parts:
    is_wide, ratio, length = _slope(x, y)
    return select(is_wide, 1, ratio) / length, -select(is_wide, ratio, 1) / length


def _slope(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """Whether `x` is the larger; the smaller over the larger; and `x² + y²` over the larger."""
    is_wide = fabs(x) >= fabs(y)
    larger, smaller = select(is_wide, x, y), select(is_wide, y, x)
    ratio = smaller / larger
    return is_wide, ratio, larger + smaller * ratio


def sqrt(x: Value, y: Value) -> Parts:
    scale = _into_range(x, y)
    doubled = ir.sqrt(2 * (fabs(x * scale) + hypot(x * scale, y * scale))) / ir.sqrt(scale)
    is_infinite = fabs(y) == math.inf
    larger = select(is_infinite, math.inf, doubled * 0.5)
    smaller = select(is_infinite | (doubled == 0), fabs(y), fabs(y) / doubled)
    return select(x < 0, smaller, larger), copysign(select(x < 0, larger, smaller), y)


def log(x: Value, y: Value) -> Parts:
    scale = _into_range(x, y)
    length = hypot(x * scale, y * scale)
    shift = select(scale > 1, math.log(2**60), select(scale < 1, -math.log(16), _like(x, 0)))
    real = logarithms.log(length) - shift
    # Near 1, the length has rounded away what its logarithm consists of.
    larger, smaller = ir.greater(fabs(x), fabs(y)), ir.lesser(fabs(x), fabs(y))
    near = 0.5 * logarithms.log1p(multiply_add(larger - 1, larger + 1, smaller * smaller))
    return select((larger > 0.5) & (larger < 2) & (length < 2), near, real), angles.atan2(y, x)


def _into_range(x: Value, y: Value) -> Value:
    """An even power of two that keeps a length from overflowing, and from being subnormal."""
    larger, limit = ir.greater(fabs(x), fabs(y)), by_width(x, 2.0**100, 2.0**1000)
    return select(larger > limit, 1 / 16, select(larger < 1 / limit, 2.0**60, _like(x, 1)))


def exp(x: Value, y: Value) -> Parts:
    is_large = x > _highest_exponent(x)
    first = exponentials.exp(select(is_large, x * 0.5, x))
    second = select(is_large, first, 1)
    has_no_angle = (fabs(x) == math.inf) & ~is_finite(y)
    real = select(has_no_angle, first, angles.cos(y) * first * second)
    is_zero = (y == 0) | (has_no_angle & (x < 0))
    return real, select(is_zero, copysign(0, y), angles.sin(y) * first * second)


def sin(x: Value, y: Value) -> Parts:
    real, imaginary = _times_cosh_and_sinh(angles.sin(x), angles.cos(x), y)
    return real, select(~is_finite(x) & (fabs(y) == math.inf), math.inf, imaginary)


def cos(x: Value, y: Value) -> Parts:
    real, imaginary = _times_cosh_and_sinh(angles.cos(x), -angles.sin(x), y)
    return select(~is_finite(x) & (fabs(y) == math.inf), math.inf, real), imaginary


def _times_cosh_and_sinh(a: Value, b: Value, y: Value) -> Parts:
    """`a cosh y` and `b sinh y`, which may be finite where `cosh y` is not. A zero factor wins."""
    is_large = fabs(y) > _highest_exponent(y)
    reduced = select(is_large, y * 0.5, y)
    cosh, sinh = exponentials.cosh(reduced), exponentials.sinh(reduced)
    rest = select(is_large, 2 * cosh, 1)
    zero = select(b == 0, b * copysign(1, y), select(b < 0, -y, y))
    return select(a == 0, a, a * cosh * rest), select((b == 0) | (y == 0), zero, b * sinh * rest)


def _highest_exponent(like: Value) -> float:
    """The highest whole number whose exponential is finite."""
    return by_width(like, 88.0, 709.0)


def _like(like: Value, number: float) -> Value:
    return like.function.constant(number, like.type)
