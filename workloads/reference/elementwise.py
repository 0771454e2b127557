"""The table of elementwise operations. To add one, add a row.

A row's code is given by the kind of its operands: `b`ool, signed `i`nteger, `u`nsigned or `f`loat.
It is the name of a function in `devices/codegen/maths`, or a function of that package, `k`, and of
the operands, which are values of the loop IR. 16-bit floats arrive as float32, and are rounded
after.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from ...memory.info import Array
from .astype import cast, saturate
from .bfloat16_pairs import pair
from .erf import erf

Code: TypeAlias = str | Callable[[Any, Any], Any] | Callable[[Any, Any, Any], Any]


@attrs.frozen(eq=False, repr=False)
class Operation:
    name: str
    #: The NumPy implementation, called like a ufunc: `function(*operands, out=array)`, where `out`
    #: has the result's dtype and may be left out, except for the two casts.
    function: Callable[..., Any]
    #: The cost of one element, in units of one addition.
    cost: int = 1
    #: The kernel code for each kind of operand. The casts and `where` have none: they mix dtypes.
    code: Mapping[str, Code] = attrs.field(factory=dict[str, Code])

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _row(function: Callable[..., Any], cost: int = 1, **codes: Code) -> Operation:
    by_kind = {kind: code for kinds, code in codes.items() for kind in kinds}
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
WHERE = _row(where)
ERF = _row(erf, 20, f="erf")
#: Of float32s alone.
PAIR = _row(pair, 8, f="pair")


def _same(k: Any, a: Any) -> Any:
    return a


def _radians(k: Any, a: Any) -> Any:
    return a * (math.pi / 180)


def _degrees(k: Any, a: Any) -> Any:
    return a * (180 / math.pi)


_ROWS = (
    # Arithmetic
    _row(np.add, b=lambda k, a, b: a | b, iuf=lambda k, a, b: a + b),
    _row(np.subtract, iuf=lambda k, a, b: a - b),
    _row(np.multiply, b=lambda k, a, b: a & b, iuf=lambda k, a, b: a * b),
    _row(np.divide, 4, f="divide"),
    _row(np.floor_divide, 10, iu="floor_quotient", f="floor_divide"),
    _row(np.remainder, 10, iu="floor_remainder", f="remainder"),
    _row(np.fmod, 10, iu="truncated_remainder", f="fmod"),
    _row(np.power, 40, iu="integer_power", f="pow"),
    _row(np.float_power, 40, f="pow"),
    _row(np.negative, iuf=lambda k, a: -a),
    _row(np.positive, biuf=_same),
    _row(np.conjugate, iuf=_same),
    _row(np.absolute, bu=_same, i=lambda k, a: k.select(a < 0, -a, a), f="fabs"),
    _row(np.fabs, f="fabs"),
    _row(np.sign, iuf=lambda k, a: k.select(a > 0, 1, k.select(a < 0, -1, a + 0))),
    _row(np.square, iuf=lambda k, a: a * a),
    _row(np.reciprocal, 4, iu="integer_reciprocal", f=lambda k, a: 1 / a),
    _row(np.sqrt, 4, f="sqrt"),
    _row(np.cbrt, 30, f="cbrt"),
    _row(np.hypot, 10, f="hypot"),
    _row(np.gcd, 40, iu="gcd"),
    _row(np.lcm, 40, iu="lcm"),
    # Bits
    _row(np.bitwise_and, biu=lambda k, a, b: a & b),
    _row(np.bitwise_or, biu=lambda k, a, b: a | b),
    _row(np.bitwise_xor, biu=lambda k, a, b: a ^ b),
    _row(np.invert, biu=lambda k, a: ~a),
    _row(np.left_shift, iu="shift_left"),
    _row(np.right_shift, iu="shift_right"),
    _row(np.bitwise_count, 4, iu="count_bits"),
    # Comparisons and logic
    _row(np.equal, b=lambda k, a, b: ~(a ^ b), iuf=lambda k, a, b: a == b),
    _row(np.not_equal, b=lambda k, a, b: a ^ b, iuf=lambda k, a, b: a != b),
    _row(np.less, b=lambda k, a, b: ~a & b, iuf=lambda k, a, b: a < b),
    _row(np.less_equal, b=lambda k, a, b: ~a | b, iuf=lambda k, a, b: a <= b),
    _row(np.greater, b=lambda k, a, b: a & ~b, iuf=lambda k, a, b: a > b),
    _row(np.greater_equal, b=lambda k, a, b: a | ~b, iuf=lambda k, a, b: a >= b),
    _row(np.logical_and, biuf=lambda k, a, b: k.truth(a) & k.truth(b)),
    _row(np.logical_or, biuf=lambda k, a, b: k.truth(a) | k.truth(b)),
    _row(np.logical_xor, biuf=lambda k, a, b: k.truth(a) ^ k.truth(b)),
    _row(np.logical_not, biuf=lambda k, a: ~k.truth(a)),
    _row(np.maximum, b=lambda k, a, b: a | b, iu="greater", f="maximum"),
    _row(np.minimum, b=lambda k, a, b: a & b, iu="lesser", f="minimum"),
    _row(np.fmax, b=lambda k, a, b: a | b, iu="greater", f="fmax"),
    _row(np.fmin, b=lambda k, a, b: a & b, iu="lesser", f="fmin"),
    # The parts of a float
    _row(np.floor, biu=_same, f="floor"),
    _row(np.ceil, biu=_same, f="ceil"),
    _row(np.trunc, biu=_same, f="trunc"),
    _row(np.rint, f="rint"),
    _row(np.copysign, f="copysign"),
    _row(np.signbit, f="signbit"),
    _row(np.isnan, biu="never", f=lambda k, a: a != a),
    _row(np.isinf, biu="never", f=lambda k, a: k.fabs(a) == math.inf),
    _row(np.isfinite, biu=lambda k, a: ~k.never(a), f="is_finite"),
    _row(np.heaviside, f="heaviside"),
    # Exponentials and logarithms
    _row(np.exp, 12, f="exp"),
    _row(np.exp2, 12, f="exp2"),
    _row(np.expm1, 15, f="expm1"),
    _row(np.log, 15, f="log"),
    _row(np.log2, 15, f="log2"),
    _row(np.log10, 15, f="log10"),
    _row(np.log1p, 20, f="log1p"),
    _row(np.logaddexp, 35, f="logaddexp"),
    _row(np.logaddexp2, 35, f="logaddexp2"),
    # Angles
    _row(np.sin, 20, f="sin"),
    _row(np.cos, 20, f="cos"),
    _row(np.tan, 30, f="tan"),
    _row(np.arcsin, 30, f="asin"),
    _row(np.arccos, 30, f="acos"),
    _row(np.arctan, 25, f="atan"),
    _row(np.arctan2, 30, f="atan2"),
    _row(np.sinh, 25, f="sinh"),
    _row(np.cosh, 25, f="cosh"),
    _row(np.tanh, 20, f="tanh"),
    _row(np.arcsinh, 35, f="asinh"),
    _row(np.arccosh, 35, f="acosh"),
    _row(np.arctanh, 30, f="atanh"),
    _row(np.deg2rad, f=_radians),
    _row(np.radians, f=_radians),
    _row(np.rad2deg, f=_degrees),
    _row(np.degrees, f=_degrees),
)

#: Operands arrive in the dtypes of the ufunc's loop, and all in the same one.
UFUNCS: dict[np.ufunc, Operation] = {getattr(np, row.name): row for row in _ROWS}
