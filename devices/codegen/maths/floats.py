"""The functions of floats whose results are exact."""

import functools
import math

from .. import ir
from ..ir import Value, copysign, fabs, select

fmod = functools.partial(ir.library, "fmod")
floor, ceil, trunc, rint = ir.floor, ir.ceil, ir.trunc, ir.rint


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


def logaddexp(a: Value, b: Value) -> Value:
    gap = select(a == b, 0, -fabs(a - b))
    return ir.greater(a, b) + ir.library("log1p", ir.library("exp", gap))


def logaddexp2(a: Value, b: Value) -> Value:
    gap = select(a == b, 0, -fabs(a - b))
    return ir.greater(a, b) + ir.library("log1p", ir.library("exp2", gap)) * (1 / math.log(2))
