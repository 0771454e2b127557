"""OpenCL C's spelling of types, constants and pure instructions."""

import functools
import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from .. import ir
from ..ir import Type, Value

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_OPERATORS = {
    "divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_right": ">>",
    **_WRAPPING,
}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_BUILT_INS = {"leading_zeros": "clz", "multiply_high": "mul_hi"} | {
    name: name
    for name in ["fabs", "copysign", "sqrt", "floor", "ceil", "trunc", "rint", "fma", "popcount"]
}

# A driver's own `convert_` functions may go a lane at a time.
_CONVERT = """\
#ifdef __clang__
#define CONVERT(T, a) __builtin_convertvector(a, T)
#else
#define CONVERT(T, a) convert_##T(a)
#endif"""


@functools.cache
def spell(type_: Type) -> str:
    """A vector of conditions is one of `int`, with all of a lane's bits set where it is true."""
    dtype, lanes = type_.dtype, type_.lanes
    if type_.space:
        return f"{type_.space} {spell(Type(dtype))} *"
    if lanes not in (1, 2, 4, 8, 16):
        raise TypeError(f"OpenCL has no vector of {lanes} lanes")
    if dtype == ir.BOOL:
        return "bool" if lanes == 1 else f"int{lanes}"
    if dtype.kind == "f":
        element = "float" if dtype == ir.F32 else "double"
    else:
        element = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
    return element if lanes == 1 else f"{element}{lanes}"


def literal(number: Any, type_: Type) -> str:
    if type_.lanes > 1:
        numbers = cast("tuple[Any, ...]", number) if isinstance(number, tuple) else (number,)
        if type_.dtype == ir.BOOL:
            return _vector(type_, [str(-int(each)) for each in numbers])
        return _vector(type_, [literal(each, Type(type_.dtype)) for each in numbers])
    dtype = type_.dtype
    if dtype.kind == "f" and math.isfinite(number):
        return f"({float(number).hex()}{'f' * (dtype == ir.F32)})"
    if dtype.kind == "f":
        bits = np.array(number, dtype).view(f"u{dtype.itemsize}")
        return f"as_{spell(type_)}({literal(int(bits), Type(bits.dtype))})"
    if dtype == ir.I32 and number >= 0:
        return str(number)
    # C has no negative literals, and the lowest long has no positive.
    text = f"({number + 1}L - 1)" if number < 0 else f"{int(number)}UL"
    return f"(({spell(type_)}){text})"


def name(value: Value) -> str:
    return literal(value.attribute, value.type) if value.op == "constant" else f"v{value.number}"


def lane(value: Value, position: int) -> str:
    return f"({name(value)}).s{position:x}"


def _vector(type_: Type, lanes: Iterable[str]) -> str:
    return f"(({spell(type_)})({', '.join(lanes)}))"


def _integers(kind: str, like: Value) -> Type:
    """Integers with the size and the lanes of a value."""
    size = 4 if like.dtype == ir.BOOL else like.dtype.itemsize
    return Type(np.dtype(f"{kind}{size}"), like.lanes)


class OpenCLValuePrinter:
    """A method for each instruction gives its expression."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        #: What must come before the kernel, in order.
        self.definitions: dict[str, None] = {}

    def define(self, text: str) -> None:
        self.definitions[text] = None

    def expression(self, value: Value) -> str | None:
        op, operands = value.op, value.operands
        if op in _OPERATORS:
            return self._arithmetic(value, *operands)
        if op in _COMPARISONS:
            return self._comparison(value, *operands)
        if op in _BUILT_INS:
            return f"{_BUILT_INS[op]}({', '.join(map(name, operands))})"
        return getattr(self, f"print_{op}")(value, *operands)

    def print_negate(self, value: Value, operand: Value) -> str:
        return f"-{name(operand)}"

    def print_multiply_add(self, value: Value, *operands: Value) -> str:
        form = "fma({}, {}, {})" if self.function.target.has_fma else "{} * {} + {}"
        return form.format(*map(name, operands))

    def print_library(self, value: Value, *operands: Value) -> str:
        if value.lanes == 1:
            return f"{value.attribute}({', '.join(map(name, operands))})"
        # A call for each lane: on some vectors of doubles, PoCL's `fmod` never returns.
        arguments = [", ".join(lane(each, at) for each in operands) for at in range(value.lanes)]
        return _vector(value.type, [f"{value.attribute}({each})" for each in arguments])

    def print_select(self, value: Value, condition: Value, chosen: Value, other: Value) -> str:
        test = name(condition)
        if value.lanes > 1:  # Rusticl 22 misreads the sign of a widened mask, so it is compared.
            mask = _integers("i", value)
            test = f"{self._converted(test, condition.type, mask)} != {literal(0, mask)}"
        return f"{test} ? {name(chosen)} : {name(other)}"

    def print_convert(self, value: Value, operand: Value) -> str:
        is_mask = operand.dtype == ir.BOOL and operand.lanes > 1
        return self._converted("-" * is_mask + name(operand), operand.type, value.type)

    def print_bitcast(self, value: Value, operand: Value) -> str:
        if value.type.space:
            return f"({spell(value.type)}){name(operand)}"
        return f"as_{spell(value.type)}({name(operand)})"

    def print_offset(self, value: Value, pointer: Value, elements: Value) -> str:
        return f"{name(pointer)} + {name(elements)}"

    def print_address(self, value: Value, pointer: Value) -> str:
        return f"(size_t){name(pointer)}"

    def print_splat(self, value: Value, *scalars: Value) -> str:
        sign = "-(int)" * (value.dtype == ir.BOOL)
        return _vector(value.type, [sign + name(each) for each in scalars])

    print_vector = print_splat

    def print_lane(self, value: Value, vector: Value) -> str:
        return lane(vector, value.attribute)

    def print_shuffle(self, value: Value, *vectors: Value) -> str:
        picks = [divmod(int(position), vectors[0].lanes) for position in value.attribute]
        return _vector(value.type, [lane(vectors[which], within) for which, within in picks])

    def print_any_lane(self, value: Value, condition: Value) -> str:
        """As one test of a word: a driver's own `any` may branch for each lane."""
        text, lanes = name(condition), min(condition.lanes, 8)
        if condition.lanes > lanes:
            text = f"({text}.lo | {text}.hi)"
        narrow = self._converted(text, Type(ir.BOOL, lanes), Type(ir.I8, lanes))
        return f"as_{_INTEGERS[lanes]}({narrow}) != 0"

    def print_widen_half(self, value: Value, bits: Value) -> str:
        n = value.lanes if value.lanes > 1 else ""
        body = f"return vload_half{n}(0, (const half *)&bits);"
        self.define(f"static inline float{n} widen_half{n}(ushort{n} bits) {{ {body} }}")
        return f"widen_half{n}({name(bits)})"

    def print_narrow_half(self, value: Value, single: Value) -> str:
        n = value.lanes if value.lanes > 1 else ""
        body = f"ushort{n} bits; vstore_half{n}_rte(a, 0, (half *)&bits); return bits;"
        self.define(f"static inline ushort{n} narrow_half{n}(float{n} a) {{ {body} }}")
        return f"narrow_half{n}({name(single)})"

    def _arithmetic(self, value: Value, left: Value, right: Value) -> str:
        symbol, a, b = _OPERATORS[value.op], name(left), name(right)
        if value.dtype.kind == "f" and value.op == "remainder":
            return f"fmod({a}, {b})"
        if value.op not in _WRAPPING or value.dtype.kind not in "iu" or value.type.is_index:
            return f"{a} {symbol} {b}"
        if value.lanes == 1:  # C would promote a narrow one to `int`, whose overflow is undefined.
            unsigned = "ulong" if value.dtype.itemsize == 8 else "uint"
            return f"({unsigned}){a} {symbol} ({unsigned}){b}"
        unsigned = spell(_integers("u", value))
        return f"as_{spell(value.type)}(as_{unsigned}({a}) {symbol} as_{unsigned}({b}))"

    def _comparison(self, value: Value, left: Value, right: Value) -> str:
        if value.lanes > 1 and left.dtype == ir.BOOL:  # True is -1, and so the lesser.
            left, right = right, left
        text = f"{name(left)} {_COMPARISONS[value.op]} {name(right)}"
        return self._converted(text, _integers("i", left), value.type) if value.lanes > 1 else text

    def _converted(self, text: str, given: Type, wanted: Type) -> str:
        if spell(given) == spell(wanted):
            return text
        if wanted.lanes == 1:
            return f"({spell(wanted)}){text}"
        self.define(_CONVERT)
        return f"CONVERT({spell(wanted)}, {text})"
