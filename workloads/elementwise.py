"""The table of elementwise operations. To add one, add a row.

A row's OpenCL C is given by the kind of its operands: `b`ool, signed `i`nteger, `u`nsigned or
`f`loat. It is an expression, or statements that `return`, in these terms:

- `a`, `b`, `c`: the operands, of type `T`. 16-bit floats arrive as `float`, and are rounded after.
- `U`: an unsigned type that holds an integer `T`, in which arithmetic wraps. `BITS`: `T`'s width.
- OpenCL's functions, which the generator may replace with quicker ones, and `quotient(a, b)`:
  C's integer division, but 0 for a divisor of 0 and wrapping for -1.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from ..memory.info import Array
from .casts import cast, saturate
from .erf import erf


@attrs.frozen(eq=False, repr=False)
class Operation:
    name: str
    #: The NumPy implementation, called like a ufunc: `function(*operands, out=array)`, where `out`
    #: has the result's dtype and may be left out, except for the two casts.
    function: Callable[..., Any]
    #: Work per element, in additions.
    cost: int = 1
    #: OpenCL C for each kind of operand. The casts have none: they depend on two dtypes.
    opencl: Mapping[str, str] = attrs.field(factory=dict[str, str])

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _row(function: Callable[..., Any], cost: int = 1, **spellings: str) -> Operation:
    by_kind = {kind: code for kinds, code in spellings.items() for kind in kinds}
    return Operation(function.__name__, function, cost, by_kind)


def where(condition: Array, chosen: Array, other: Array, *, out: Array | None = None) -> Array:
    result = np.where(condition, chosen, other)
    if out is None:
        return result
    np.copyto(out, result)
    return out


#: `astype`, but a float out of an integer's range saturates, and NaN gives 0.
CAST = _row(cast)
#: As `CAST`, and integers clamp instead of wrapping.
SATURATE = _row(saturate, 2)
#: Its first operand is a bool.
WHERE = _row(where, biuf="a ? b : c")
ERF = _row(erf, 20, f="erf(a)")

_INTEGER_POWER = """
    U power = 1, square = a;
    for (U rest = b; rest; rest >>= 1, square *= square) power *= rest & 1 ? square : 1;
    return power;"""
_INTEGER_FLOOR_DIVIDE = """
    T whole = quotient(a, b), rest = (U)a - (U)whole * (U)b;
    return (U)whole - (b != 0 && rest != 0 && (rest < 0) != (b < 0));"""
_INTEGER_REMAINDER = """
    T rest = (U)a - (U)quotient(a, b) * (U)b;
    return b == 0 ? 0 : rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;"""
_FLOAT_FLOOR_DIVIDE = """
    T rest = fmod(a, b), exact = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    T whole = floor(exact);
    return b == 0 ? a / b : exact == 0 ? copysign((T)0, a / b) : whole + (exact - whole > 0.5f);"""
_FLOAT_REMAINDER = """
    T rest = fmod(a, b);
    return rest == 0 ? copysign((T)0, b) : (rest < 0) != (b < 0) ? rest + b : rest;"""
_EUCLID = """
    U x = a < 0 ? -(U)a : a, y = b < 0 ? -(U)b : b, divisor = x;
    for (U next = y; next;) { U rest = divisor % next; divisor = next; next = rest; }"""
_LOG_OF_SUM = "(a > b ? a : b) + log1p({}(a == b ? 0 : -fabs(a - b)))"
_RADIANS, _DEGREES = f"a * (T){math.pi / 180}", f"a * (T){180 / math.pi}"

_ROWS = (
    # Arithmetic
    _row(np.add, b="a | b", iu="(U)a + (U)b", f="a + b"),
    _row(np.subtract, iu="(U)a - (U)b", f="a - b"),
    _row(np.multiply, b="a & b", iu="(U)a * (U)b", f="a * b"),
    _row(np.divide, 4, f="a / b"),
    _row(np.floor_divide, 10, i=_INTEGER_FLOOR_DIVIDE, u="quotient(a, b)", f=_FLOAT_FLOOR_DIVIDE),
    _row(np.remainder, 10, iu=_INTEGER_REMAINDER, f=_FLOAT_REMAINDER),
    _row(np.fmod, 10, iu="b == 0 ? 0 : (U)a - (U)quotient(a, b) * (U)b", f="fmod(a, b)"),
    _row(np.power, 40, iu=_INTEGER_POWER, f="pow(a, b)"),
    _row(np.float_power, 40, f="pow(a, b)"),
    _row(np.negative, iu="-(U)a", f="-a"),
    _row(np.positive, biuf="a"),
    _row(np.conjugate, iuf="a"),
    _row(np.absolute, bu="a", i="a < 0 ? -(U)a : a", f="fabs(a)"),
    _row(np.fabs, f="fabs(a)"),
    _row(np.sign, iu="(a > 0) - (a < 0)", f="a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a"),
    _row(np.square, iu="(U)a * (U)a", f="a * a"),
    _row(np.reciprocal, 4, i="a == 1 || a == -1 ? a : 0", u="a == 1", f="1 / a"),
    _row(np.sqrt, 4, f="sqrt(a)"),
    _row(np.cbrt, 30, f="cbrt(a)"),
    _row(np.hypot, 10, f="hypot(a, b)"),
    _row(np.gcd, 40, iu=f"{_EUCLID} return divisor;"),
    _row(np.lcm, 40, iu=f"{_EUCLID} return divisor ? x / divisor * y : 0;"),
    # Bits
    _row(np.bitwise_and, biu="a & b"),
    _row(np.bitwise_or, biu="a | b"),
    _row(np.bitwise_xor, biu="a ^ b"),
    _row(np.invert, b="!a", iu="~a"),
    _row(np.left_shift, iu="(U)b < BITS ? (U)a << b : 0"),
    _row(np.right_shift, i="a >> ((U)b < BITS ? b : BITS - 1)", u="b < BITS ? a >> b : 0"),
    _row(np.bitwise_count, 4, iu="popcount((U)(a < 0 ? -(U)a : a))"),
    # Comparisons and logic
    _row(np.equal, biuf="a == b"),
    _row(np.not_equal, biuf="a != b"),
    _row(np.less, biuf="a < b"),
    _row(np.less_equal, biuf="a <= b"),
    _row(np.greater, biuf="a > b"),
    _row(np.greater_equal, biuf="a >= b"),
    _row(np.logical_and, biuf="(a != 0) & (b != 0)"),
    _row(np.logical_or, biuf="(a != 0) | (b != 0)"),
    _row(np.logical_xor, biuf="(a != 0) ^ (b != 0)"),
    _row(np.logical_not, biuf="a == 0"),
    _row(np.maximum, biu="a > b ? a : b", f="a != a ? a : a > b ? a : b"),
    _row(np.minimum, biu="a < b ? a : b", f="a != a ? a : a < b ? a : b"),
    _row(np.fmax, biu="a > b ? a : b", f="b != b ? a : a > b ? a : b"),
    _row(np.fmin, biu="a < b ? a : b", f="b != b ? a : a < b ? a : b"),
    # The parts of a float
    _row(np.floor, biu="a", f="floor(a)"),
    _row(np.ceil, biu="a", f="ceil(a)"),
    _row(np.trunc, biu="a", f="trunc(a)"),
    _row(np.rint, f="rint(a)"),
    _row(np.copysign, f="copysign(a, b)"),
    _row(np.signbit, f="copysign((T)1, a) < 0"),
    _row(np.isnan, biu="false", f="a != a"),
    _row(np.isinf, biu="false", f="fabs(a) == INFINITY"),
    _row(np.isfinite, biu="true", f="fabs(a) < INFINITY"),
    _row(np.heaviside, f="a > 0 ? 1 : a < 0 ? 0 : a == 0 ? b : a"),
    # Exponentials and logarithms
    _row(np.exp, 12, f="exp(a)"),
    _row(np.exp2, 12, f="exp2(a)"),
    _row(np.expm1, 15, f="expm1(a)"),
    _row(np.log, 15, f="log(a)"),
    _row(np.log2, 15, f="log2(a)"),
    _row(np.log10, 15, f="log10(a)"),
    _row(np.log1p, 20, f="log1p(a)"),
    _row(np.logaddexp, 35, f=_LOG_OF_SUM.format("exp")),
    _row(np.logaddexp2, 35, f=f"{_LOG_OF_SUM.format('exp2')} * (T){1 / math.log(2)}"),
    # Angles
    _row(np.sin, 20, f="sin(a)"),
    _row(np.cos, 20, f="cos(a)"),
    _row(np.tan, 30, f="tan(a)"),
    _row(np.arcsin, 30, f="asin(a)"),
    _row(np.arccos, 30, f="acos(a)"),
    _row(np.arctan, 25, f="atan(a)"),
    _row(np.arctan2, 30, f="atan2(a, b)"),
    _row(np.sinh, 25, f="sinh(a)"),
    _row(np.cosh, 25, f="cosh(a)"),
    _row(np.tanh, 20, f="tanh(a)"),
    _row(np.arcsinh, 35, f="asinh(a)"),
    _row(np.arccosh, 35, f="acosh(a)"),
    _row(np.arctanh, 30, f="atanh(a)"),
    _row(np.deg2rad, f=_RADIANS),
    _row(np.radians, f=_RADIANS),
    _row(np.rad2deg, f=_DEGREES),
    _row(np.degrees, f=_DEGREES),
)

#: Operands arrive in the dtypes of the ufunc's loop, and all in the same one.
UFUNCS: dict[np.ufunc, Operation] = {getattr(np, row.name): row for row in _ROWS}
