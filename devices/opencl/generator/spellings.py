"""The rows of the elementwise table in OpenCL C.

A row's OpenCL C is given by the kind of its operands: `b`ool, signed `i`nteger, `u`nsigned or
`f`loat. It is an expression, or statements that `return`, in these terms:

- `a`, `b`, `c`: the operands, of type `T`. 16-bit floats arrive as `float`, and are rounded after.
- `U`: an unsigned type that holds an integer `T`, in which arithmetic wraps. `BITS`: `T`'s width.
- OpenCL's functions, which the generator may replace with quicker ones, and `quotient(a, b)`:
  C's integer division, but 0 for a divisor of 0 and wrapping for -1.
"""

import math


def _by_kind(**spellings: str) -> dict[str, str]:
    return {kind: code for kinds, code in spellings.items() for kind in kinds}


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

SPELLINGS = {
    "erf": _by_kind(f="erf(a)"),
    # Arithmetic
    "add": _by_kind(b="a | b", iu="(U)a + (U)b", f="a + b"),
    "subtract": _by_kind(iu="(U)a - (U)b", f="a - b"),
    "multiply": _by_kind(b="a & b", iu="(U)a * (U)b", f="a * b"),
    "divide": _by_kind(f="a / b"),
    "floor_divide": _by_kind(i=_INTEGER_FLOOR_DIVIDE, u="quotient(a, b)", f=_FLOAT_FLOOR_DIVIDE),
    "remainder": _by_kind(iu=_INTEGER_REMAINDER, f=_FLOAT_REMAINDER),
    "fmod": _by_kind(iu="b == 0 ? 0 : (U)a - (U)quotient(a, b) * (U)b", f="fmod(a, b)"),
    "power": _by_kind(iu=_INTEGER_POWER, f="pow(a, b)"),
    "float_power": _by_kind(f="pow(a, b)"),
    "negative": _by_kind(iu="-(U)a", f="-a"),
    "positive": _by_kind(biuf="a"),
    "conjugate": _by_kind(iuf="a"),
    "absolute": _by_kind(bu="a", i="a < 0 ? -(U)a : a", f="fabs(a)"),
    "fabs": _by_kind(f="fabs(a)"),
    "sign": _by_kind(iu="(a > 0) - (a < 0)", f="a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a"),
    "square": _by_kind(iu="(U)a * (U)a", f="a * a"),
    "reciprocal": _by_kind(i="a == 1 || a == -1 ? a : 0", u="a == 1", f="1 / a"),
    "sqrt": _by_kind(f="sqrt(a)"),
    "cbrt": _by_kind(f="cbrt(a)"),
    "hypot": _by_kind(f="hypot(a, b)"),
    "gcd": _by_kind(iu=f"{_EUCLID} return divisor;"),
    "lcm": _by_kind(iu=f"{_EUCLID} return divisor ? x / divisor * y : 0;"),
    # Bits
    "bitwise_and": _by_kind(biu="a & b"),
    "bitwise_or": _by_kind(biu="a | b"),
    "bitwise_xor": _by_kind(biu="a ^ b"),
    "invert": _by_kind(b="!a", iu="~a"),
    "left_shift": _by_kind(iu="(U)b < BITS ? (U)a << b : 0"),
    "right_shift": _by_kind(i="a >> ((U)b < BITS ? b : BITS - 1)", u="b < BITS ? a >> b : 0"),
    "bitwise_count": _by_kind(iu="popcount((U)(a < 0 ? -(U)a : a))"),
    # Comparisons and logic
    "equal": _by_kind(biuf="a == b"),
    "not_equal": _by_kind(biuf="a != b"),
    "less": _by_kind(biuf="a < b"),
    "less_equal": _by_kind(biuf="a <= b"),
    "greater": _by_kind(biuf="a > b"),
    "greater_equal": _by_kind(biuf="a >= b"),
    "logical_and": _by_kind(biuf="(a != 0) & (b != 0)"),
    "logical_or": _by_kind(biuf="(a != 0) | (b != 0)"),
    "logical_xor": _by_kind(biuf="(a != 0) ^ (b != 0)"),
    "logical_not": _by_kind(biuf="a == 0"),
    "maximum": _by_kind(biu="a > b ? a : b", f="a != a ? a : a > b ? a : b"),
    "minimum": _by_kind(biu="a < b ? a : b", f="a != a ? a : a < b ? a : b"),
    "fmax": _by_kind(biu="a > b ? a : b", f="b != b ? a : a > b ? a : b"),
    "fmin": _by_kind(biu="a < b ? a : b", f="b != b ? a : a < b ? a : b"),
    # The parts of a float
    "floor": _by_kind(biu="a", f="floor(a)"),
    "ceil": _by_kind(biu="a", f="ceil(a)"),
    "trunc": _by_kind(biu="a", f="trunc(a)"),
    "rint": _by_kind(f="rint(a)"),
    "copysign": _by_kind(f="copysign(a, b)"),
    "signbit": _by_kind(f="copysign((T)1, a) < 0"),
    "isnan": _by_kind(biu="false", f="a != a"),
    "isinf": _by_kind(biu="false", f="fabs(a) == INFINITY"),
    "isfinite": _by_kind(biu="true", f="fabs(a) < INFINITY"),
    "heaviside": _by_kind(f="a > 0 ? 1 : a < 0 ? 0 : a == 0 ? b : a"),
    # Exponentials and logarithms
    "exp": _by_kind(f="exp(a)"),
    "exp2": _by_kind(f="exp2(a)"),
    "expm1": _by_kind(f="expm1(a)"),
    "log": _by_kind(f="log(a)"),
    "log2": _by_kind(f="log2(a)"),
    "log10": _by_kind(f="log10(a)"),
    "log1p": _by_kind(f="log1p(a)"),
    "logaddexp": _by_kind(f=_LOG_OF_SUM.format("exp")),
    "logaddexp2": _by_kind(f=f"{_LOG_OF_SUM.format('exp2')} * (T){1 / math.log(2)}"),
    # Angles
    "sin": _by_kind(f="sin(a)"),
    "cos": _by_kind(f="cos(a)"),
    "tan": _by_kind(f="tan(a)"),
    "arcsin": _by_kind(f="asin(a)"),
    "arccos": _by_kind(f="acos(a)"),
    "arctan": _by_kind(f="atan(a)"),
    "arctan2": _by_kind(f="atan2(a, b)"),
    "sinh": _by_kind(f="sinh(a)"),
    "cosh": _by_kind(f="cosh(a)"),
    "tanh": _by_kind(f="tanh(a)"),
    "arcsinh": _by_kind(f="asinh(a)"),
    "arccosh": _by_kind(f="acosh(a)"),
    "arctanh": _by_kind(f="atanh(a)"),
    "deg2rad": _by_kind(f=_RADIANS),
    "radians": _by_kind(f=_RADIANS),
    "rad2deg": _by_kind(f=_DEGREES),
    "degrees": _by_kind(f=_DEGREES),
}
