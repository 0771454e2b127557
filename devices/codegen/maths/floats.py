"""The functions of floats whose results are exact."""

import math

from .. import ir
from ..ir import Value, copysign, fabs, select
from .common import for_cpus, fraction_bits, unless_rare


class CloseQuotient:
    """Float32 `a / b` from `1 / b`, for a `b` that many share.

    One correction rounds correctly, short of underflow, and of overflow, which gives NaN.
    """

    def __init__(self, a: Value, b: Value) -> None:
        self._a = a
        #: NaN for a divisor so large or small that this could fail.
        self.inverse = select((fabs(b) > 2.0**-40) & (fabs(b) < 2.0**40), 1 / b, math.nan)
        estimate = a * self.inverse
        self.value = ir.fma(-ir.fma(b, estimate, -a), self.inverse, estimate)
        self.is_normal = fabs(self.value) > 2.0**-60

    def is_exact(self) -> Value:
        """A zero keeps its sign only through a positive divisor."""
        return self.is_normal | (self._a == select(self.inverse > 0, self.inverse * 0, math.nan))


def divide(a: Value, b: Value) -> Value:
    function = a.function
    shares_in_loop = b.lanes == 1 and a.lanes > 1 and a.block is function.block
    if not (shares_in_loop and a.dtype == ir.F32 and function.target.divides_slowly):
        return a / b
    close = CloseQuotient(a, b)
    return unless_rare(close.value, ~close.is_exact(), lambda: a / b)


def rint(a: Value) -> Value:
    if _can_round(a):
        return ir.rint(a)
    size, large = fabs(a), 2.0 ** fraction_bits(a)
    return select(size < large, copysign(size + large - large, a), a)


def floor(a: Value) -> Value:
    return ir.floor(a) if _can_round(a) else select(rint(a) > a, rint(a) - 1, rint(a))


def ceil(a: Value) -> Value:
    return ir.ceil(a) if _can_round(a) else -floor(-a)


def trunc(a: Value) -> Value:
    return ir.trunc(a) if _can_round(a) else copysign(floor(fabs(a)), a)


def _can_round(a: Value) -> bool:
    """A processor too old for `fma` may need a call for each lane."""
    target = a.function.target
    return target.has_fma or not target.is_cpu


@for_cpus
def fmod(a: Value, b: Value) -> Value:
    if not a.function.target.has_fma:
        return ir.library("fmod", a, b)
    # Unless it is huge, the quotient is right or 1 too high, and what is left is exact.
    whole = ir.trunc(fabs(a) / fabs(b))
    rest = ir.fma(-whole, fabs(b), fabs(a))
    usual = copysign(select(rest < 0, rest + fabs(b), rest), a)
    is_rare = (whole >= 2.0 ** fraction_bits(a)) | (fabs(b) == math.inf)
    return unless_rare(usual, is_rare, lambda: ir.library("fmod", a, b))


def maximum(a: Value, b: Value) -> Value:
    a, b = _outer_first(a, b)
    return select(a != a, a, ir.greater(a, b))


def minimum(a: Value, b: Value) -> Value:
    a, b = _outer_first(a, b)
    return select(a != a, a, ir.lesser(a, b))


def _outer_first(a: Value, b: Value) -> tuple[Value, Value]:
    """So that the test for NaN may leave the loop."""
    return (b, a) if b.block.depth < a.block.depth else (a, b)


def signbit(a: Value) -> Value:
    return a.bitcast(ir.I32 if a.dtype == ir.F32 else ir.I64) < 0


def is_finite(a: Value) -> Value:
    return fabs(a) < math.inf


def heaviside(a: Value, b: Value) -> Value:
    return select(a > 0, 1, select(a < 0, 0, select(a == 0, b, a)))


def floor_divide(a: Value, b: Value) -> Value:
    rest, quotient = fmod(a, b), a / b
    exact = (a - rest) / b
    exact = select((rest != 0) & ((rest < 0) ^ (b < 0)), exact - 1, exact)
    whole = floor(exact)
    whole = select(exact - whole > 0.5, whole + 1, whole)
    return select(b == 0, quotient, select(exact == 0, copysign(0, quotient), whole))


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return select(rest == 0, copysign(0, b), select((rest < 0) ^ (b < 0), rest + b, rest))


def fmax(a: Value, b: Value) -> Value:
    return select(b != b, a, ir.greater(a, b))


def fmin(a: Value, b: Value) -> Value:
    return select(b != b, a, ir.lesser(a, b))
