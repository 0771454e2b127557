"""Python's and NumPy's numbers in a kernel, and the promotion between them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ....memory.info import DType
from ....runtime.pytree import kind_of
from ....workloads.reference.dtypes import extremes
from ....workloads.reference.elementwise import UFUNCS
from .. import ir, operations
from ..ir import BOOL, F64, I64, U64, Type, Value
from ..maths.casts import cast
from .nest import LARGEST_INT, Untranslatable, active, all_of

Kinds: TypeAlias = frozenset[type]

PYTHONS = frozenset([bool, int, float])
DTYPES = tuple(map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]))
#: The types of number, each after those that a variable may start as. A tag is a place in this.
KINDS: tuple[type, ...] = (bool, int, float, *(dtype.type for dtype in DTYPES))

_INT: Kinds = frozenset([int])
_LOGICAL = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
_GROWING = (np.add, np.subtract, np.multiply, np.power, np.left_shift, np.invert, *_LOGICAL)


@attrs.frozen(eq=False)
class Number:
    """A sum that starts as `0` has either of two types, so the kernel keeps its present one."""

    #: In the dtype that `holder` gives for the kinds.
    value: Value
    kinds: Kinds
    tag: Value

    @property
    def known(self) -> Any:
        return self.value.known if self.kinds <= PYTHONS and len(self.kinds) == 1 else None


def holder(kinds: Iterable[type]) -> DType:
    """The dtype that holds a number of any of these types."""
    dtypes = {np.dtype(kind) for kind in kinds}
    if len(dtypes) == 1:
        return dtypes.pop()
    return F64 if any(each.kind == "f" for each in dtypes) else I64


def number(value: Value, kind: type | None = None) -> Number:
    """One of NumPy's, unless `kind` says otherwise."""
    kind = kind or value.dtype.type
    return Number(value, frozenset([kind]), value.function.as_index(KINDS.index(kind)))


def is_number(value: Any) -> bool:
    return type(value) in KINDS and (type(value) is not int or abs(value) < LARGEST_INT)


def constant(value: Any) -> Number:
    if not is_number(value):
        raise Untranslatable(f"it uses the number {value!r}")
    kind = kind_of(value)
    return number(active.get().constant(np.array(value).item(), Type(np.dtype(kind))), kind)


def narrowed(x: Number) -> Number:
    """The number as the last of its types. The kernel gives up if it has another."""
    kind = max(x.kinds, key=KINDS.index)
    if len(x.kinds) > 1:
        active.get().require(x.tag == KINDS.index(kind))
    return number(x.value.convert(np.dtype(kind)), kind)


def widened(x: Number, kinds: Kinds) -> Number:
    """The same number, as one of more types."""
    dtype = holder(kinds)
    if dtype != x.value.dtype and x.value.dtype in (I64, U64) and x.kinds != _INT:
        _require_within(x.value, 1 - LARGEST_INT, LARGEST_INT - 1)
    return Number(x.value.convert(dtype), kinds, x.tag)


def converted(x: Number, dtype: DType) -> Value:
    """The kernel gives up if an integer dtype can't hold it, as NumPy may raise then."""
    if dtype.kind in "iu":
        _require_within(x.value, *extremes(dtype))
    return cast(x.value, x.value.dtype, dtype, clamps=False)


def as_int(x: Any, *, truncates: bool = False) -> Value:
    """As `operator.index`, or `int` if it `truncates`."""
    if not (isinstance(x, Number) and (truncates or all(map(_is_integer, x.kinds)))):
        raise Untranslatable("it needs an integer, and has something else")
    if x.kinds != _INT:
        _require_within(x.value, 1 - LARGEST_INT, LARGEST_INT - 1)
    return x.value.convert(I64)


def _is_integer(kind: type) -> bool:
    return np.dtype(kind).kind in "iu"


def _require_within(value: Value, low: float, high: float) -> None:
    if value.known is not None and low <= value.known <= high:
        return
    if value.dtype.kind == "f":
        value = value.convert(F64)
    lowest, highest = extremes(value.dtype)
    if low > lowest:
        active.get().require(value >= low)
    if high < highest:
        active.get().require(value < high + 1)


def _loop(ufunc: np.ufunc, kinds: Sequence[type], is_operator: bool) -> tuple[DType, type]:
    """The dtype that the operands are converted to, and the type of the result."""
    is_pythons = is_operator and PYTHONS.issuperset(kinds)
    if is_pythons and ufunc not in _LOGICAL:
        kinds = [int if kind is bool else kind for kind in kinds]
    is_weak = not PYTHONS.issuperset(kinds)
    given = [kind if is_weak and kind in (int, float) else np.dtype(kind) for kind in kinds]
    *operands, result = ufunc.resolve_dtypes((*given, None))
    if len(set(operands)) > 1 or operands[0] not in DTYPES:
        raise Untranslatable(f"it computes {ufunc.__name__} in {operands[0]}")
    return operands[0], {"b": bool, "i": int, "f": float}[
        result.kind
    ] if is_pythons else result.type


def loops(
    ufunc: np.ufunc, kinds: Sequence[Kinds], is_operator: bool = False
) -> dict[tuple[type, ...], tuple[DType, type]]:
    """NumPy's loop for each combination of the operands' types."""
    if ufunc not in UFUNCS or len(kinds) != ufunc.nin:
        raise Untranslatable(f"it uses this form of {ufunc.__name__}")
    ordered = [sorted(each, key=KINDS.index) for each in kinds]
    return {each: _loop(ufunc, each, is_operator) for each in itertools.product(*ordered)}


def formula(ufunc: np.ufunc, given: DType, result: DType, last: Any) -> Callable[..., Value]:
    """The ufunc on values of the dtype `given`. `last` is its last operand."""
    if ufunc is np.power and isinstance(last, Number):
        if last.known == 2:
            return lambda *values: values[0] * values[0]
        if given.kind == "i":
            active.get().require(converted(last, given) >= 0)
        if given.kind == "f" and last.known == 0.5:
            return lambda *values: ir.sqrt(values[0])
        if given.kind == "f" and last.known is None:
            return lambda *x: _or_root(operations.apply(UFUNCS[ufunc], x, given, result), *x)
    elif ufunc is np.power and given.kind == "i":
        raise Untranslatable("it raises integers to an array of powers")
    return lambda *values: operations.apply(UFUNCS[ufunc], values, given, result)


def _or_root(power: Value, base: Value, exponent: Value) -> Value:
    """NumPy's loop takes the square root for a scalar 0.5, which differs for -0 and -inf."""
    return ir.select(exponent == 0.5, ir.sqrt(base), power)


def calculate(ufunc: np.ufunc, operands: Sequence[Number], is_operator: bool) -> Number:
    found = loops(ufunc, [each.kinds for each in operands], is_operator)
    if len({given for given, _ in found.values()}) > 1:
        return calculate(ufunc, list(map(narrowed, operands)), is_operator)
    (given, first), kinds = next(iter(found.values())), frozenset(x for _, x in found.values())
    values = [converted(each, given) for each in operands]
    if ufunc is np.power and given.kind == "f" and operands[1].known != 2:
        value = ir.library("pow", *values)
        value = value if is_operator else _or_root(value, *values)
    else:
        value = formula(ufunc, given, np.dtype(first), operands[-1])(*values)
    if kinds & PYTHONS:
        _require_pythons_answer(ufunc, values, value)
    tag = number(value, first).tag
    for combination, (_, kind) in found.items():
        if kind is not first:
            pairs = zip(operands, combination, strict=True)
            is_it = all_of([x.tag == KINDS.index(k) for x, k in pairs])
            tag = ir.select(is_it, KINDS.index(kind), tag)
    return Number(value, kinds, tag)


def _require_pythons_answer(ufunc: np.ufunc, operands: Sequence[Value], result: Value) -> None:
    """Python raises where NumPy gives an infinity or a zero, and its integers don't wrap."""
    require, last = active.get().require, operands[-1]
    if ufunc in _DIVISIONS and not last.known:
        require(last != 0)
    if ufunc in (np.left_shift, np.right_shift):
        require(last >= 0)
    if result.dtype == F64 and ufunc is np.power:
        require(ir.fabs(result) < np.inf)
    if result.dtype == I64 and ufunc in _GROWING:
        a, b = operands[0].convert(F64), last.convert(F64)
        if ufunc is np.multiply or (ufunc is np.power and last.known == 2):
            require(ir.fabs(a * (b if ufunc is np.multiply else a)) < float(LARGEST_INT))
        elif ufunc is np.power:
            require(ir.fabs(ir.library("pow", a, b)) < float(LARGEST_INT))
        else:
            if ufunc is np.left_shift:
                require((last < 64) & (result >> (last & 63) == operands[0]))
            require((result + (LARGEST_INT - 1)).bitcast(U64) < 2 * LARGEST_INT - 1)


def truth(x: Any) -> Value:
    if x is None:
        return constant(False).value
    if not isinstance(x, Number):
        raise Untranslatable("it branches on something other than a number")
    return x.value.convert(BOOL) if x.known is None else constant(bool(x.known)).value
