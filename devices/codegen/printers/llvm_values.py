"""LLVM's spelling of types, constants and pure instructions."""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, cast

from .. import ir
from ..ir import Type, Value

#: For signed integers, for unsigned ones and conditions, and for floats.
_OPERATORS = {
    "add": ("add", "add", "fadd"),
    "subtract": ("sub", "sub", "fsub"),
    "multiply": ("mul", "mul", "fmul"),
    "divide": ("sdiv", "udiv", "fdiv"),
    "remainder": ("srem", "urem", "frem"),
    "and": ("and", "and"),
    "or": ("or", "or"),
    "xor": ("xor", "xor"),
    "shift_left": ("shl", "shl"),
    "shift_right": ("ashr", "lshr"),
    "equal": ("icmp eq", "icmp eq", "fcmp oeq"),
    "not_equal": ("icmp ne", "icmp ne", "fcmp une"),
    "less": ("icmp slt", "icmp ult", "fcmp olt"),
    "less_equal": ("icmp sle", "icmp ule", "fcmp ole"),
}
_KINDS = {"i": 0, "u": 1, "b": 1, "f": 2}
_INTRINSICS = {
    **{
        name: name for name in ["fabs", "copysign", "sqrt", "floor", "ceil", "trunc", "rint", "fma"]
    },
    "multiply_add": "fmuladd",
    "popcount": "ctpop",
}


@functools.cache
def spell(type_: Type) -> str:
    dtype = type_.dtype
    if type_.space:
        return "ptr"
    if dtype.kind == "f":
        return vector_of("float" if dtype == ir.F32 else "double", type_.lanes)
    return vector_of("i1" if dtype == ir.BOOL else f"i{8 * dtype.itemsize}", type_.lanes)


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def suffix(type_: Type) -> str:
    """How an intrinsic's name says which type it is for."""
    element = f"{'f' if type_.dtype.kind == 'f' else 'i'}{8 * type_.dtype.itemsize}"
    return element if type_.lanes == 1 else f"v{type_.lanes}{element}"


def literal(number: Any, type_: Type) -> str:
    if type_.lanes > 1:
        scalar = type_.with_lanes(1)
        if not isinstance(number, tuple):
            return f"splat ({spell(scalar)} {literal(number, scalar)})"
        numbers = cast("tuple[Any, ...]", number)
        return f"<{', '.join(f'{spell(scalar)} {literal(each, scalar)}' for each in numbers)}>"
    if type_.dtype.kind == "f":
        return "0x" + struct.pack(">d", number).hex()
    return str(int(number))


def name(value: Value) -> str:
    return literal(value.attribute, value.type) if value.op == "constant" else f"%v{value.number}"


def typed(value: Value) -> str:
    return f"{spell(value.type)} {name(value)}"


class LlvmValuePrinter:
    """A method for each instruction gives its text, after writing any steps that lead to it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.numbers = itertools.count()

    def instruction(self, value: Value) -> None:
        op, operands = value.op, value.operands
        if op in _OPERATORS:
            left, right = operands
            text = f"{_OPERATORS[op][_KINDS[left.dtype.kind]]} {typed(left)}, {name(right)}"
        elif op in _INTRINSICS:
            text = self._intrinsic(_INTRINSICS[op], value)
        else:
            text = getattr(self, f"print_{op}")(value, *operands)
        if text:
            self.lines.append(f"%v{value.number} = {text}" if value.lanes else text)

    def step(self, text: str) -> str:
        self.lines.append(f"{(step := f'%t{next(self.numbers)}')} = {text}")
        return step

    def call(self, result: str, function: str, arguments: Sequence[str]) -> str:
        """Each argument is a type and a name."""
        if function not in self.declarations:
            types = [
                each[: each.index(">") + 1] if each[0] == "<" else each.split()[0]
                for each in arguments
            ]
            self.declarations[function] = f"declare {result} @{function}({', '.join(types)})"
        return f"call {result} @{function}({', '.join(arguments)})"

    def spread(self, element: str, scalar: str, lanes: int) -> str:
        vector = vector_of(element, lanes)
        first = self.step(f"insertelement {vector} poison, {element} {scalar}, i32 0")
        return f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"

    def print_negate(self, value: Value, operand: Value) -> str:
        return f"fneg {typed(operand)}"

    def print_select(self, value: Value, *operands: Value) -> str:
        return f"select {', '.join(map(typed, operands))}"

    def print_convert(self, value: Value, operand: Value) -> str:
        given, wanted = operand.dtype, value.dtype
        ends = f"{typed(operand)} to {spell(value.type)}"
        if given.kind == wanted.kind == "f":
            return f"{'fpext' if given == ir.F32 else 'fptrunc'} {ends}"
        if wanted.kind == "f":
            return f"{'sitofp' if given.kind == 'i' else 'uitofp'} {ends}"
        if given.kind == "f":  # Out of range it is poison, which would spread.
            whole = self.step(f"{'fptosi' if wanted.kind == 'i' else 'fptoui'} {ends}")
            return f"freeze {spell(value.type)} {whole}"
        if given == ir.BOOL or given.itemsize < wanted.itemsize:
            return f"{'sext' if given.kind == 'i' else 'zext'} {ends}"
        return f"{'trunc' if given.itemsize > wanted.itemsize else 'bitcast'} {ends}"

    def print_bitcast(self, value: Value, operand: Value) -> str:
        return f"bitcast {typed(operand)} to {spell(value.type)}"

    def print_offset(self, value: Value, pointer: Value, elements: Value) -> str:
        return f"getelementptr {spell(Type(pointer.dtype))}, {typed(pointer)}, {typed(elements)}"

    def print_address(self, value: Value, pointer: Value) -> str:
        return f"ptrtoint {typed(pointer)} to i64"

    def print_pointer(self, value: Value, address: Value) -> str:
        return f"inttoptr {typed(address)} to ptr"

    def print_splat(self, value: Value, scalar: Value) -> str:
        return self.spread(spell(scalar.type), name(scalar), value.lanes)

    def print_lane(self, value: Value, vector: Value) -> str:
        return f"extractelement {typed(vector)}, i32 {value.attribute}"

    def print_shuffle(self, value: Value, first: Value, second: Value) -> str:
        positions = Type(ir.I32, value.lanes)
        picks = f"{spell(positions)} {literal(value.attribute, positions)}"
        return f"shufflevector {typed(first)}, {typed(second)}, {picks}"

    def print_vector(self, value: Value, *scalars: Value) -> str:
        return self._join(value.type, list(map(name, scalars)))

    def print_any_lane(self, value: Value, condition: Value) -> str:
        return self.call("i1", f"llvm.vector.reduce.or.v{condition.lanes}i1", [typed(condition)])

    def print_leading_zeros(self, value: Value, operand: Value) -> str:
        return self._intrinsic("ctlz", value, "i1 false")

    def print_multiply_high(self, value: Value, *factors: Value) -> str:
        bits, extend = 8 * value.dtype.itemsize, "sext" if value.dtype.kind == "i" else "zext"
        wide = vector_of(f"i{2 * bits}", value.lanes)
        a, b = (self.step(f"{extend} {typed(each)} to {wide}") for each in factors)
        shift = bits if value.lanes == 1 else f"splat (i{2 * bits} {bits})"
        upper = self.step(f"lshr {wide} {self.step(f'mul {wide} {a}, {b}')}, {shift}")
        return f"trunc {wide} {upper} to {spell(value.type)}"

    def print_widen_half(self, value: Value, bits: Value) -> str:
        half = vector_of("half", value.lanes)
        return (
            f"fpext {half} {self.step(f'bitcast {typed(bits)} to {half}')} to {spell(value.type)}"
        )

    def print_narrow_half(self, value: Value, single: Value) -> str:
        half = vector_of("half", value.lanes)
        rounded = self.step(f"fptrunc {typed(single)} to {half}")
        return f"bitcast {half} {rounded} to {spell(value.type)}"

    def print_dot_pairs(self, value: Value, a: Value, b: Value, total: Value) -> str:
        pairs = vector_of("bfloat", 2 * value.lanes)
        factors = [f"{pairs} {self.step(f'bitcast {typed(each)} to {pairs}')}" for each in (a, b)]
        function = f"llvm.x86.avx512bf16.dpbf16ps.{32 * value.lanes}"
        return self.call(spell(value.type), function, [typed(total), *factors])

    def print_scale(self, value: Value, *operands: Value) -> str:
        return self._avx512("scalef", value)

    def print_exponent(self, value: Value, operand: Value) -> str:
        return self._avx512("getexp", value)

    def print_mantissa(self, value: Value, operand: Value) -> str:
        return self._avx512("getmant", value, "i32 15")

    def _avx512(self, mnemonic: str, value: Value, *further: str) -> str:
        """On every lane of one register, rounding as usual."""
        function = f"llvm.x86.avx512.mask.{mnemonic}.{'ps' if value.dtype == ir.F32 else 'pd'}.512"
        unmasked = f"{spell(value.type)} poison", f"i{value.lanes} -1", "i32 4"
        arguments = [*map(typed, value.operands), *further, *unmasked]
        return self.call(spell(value.type), function, arguments)

    def _intrinsic(self, function: str, value: Value, *further: str) -> str:
        arguments = [*map(typed, value.operands), *further]
        return self.call(spell(value.type), f"llvm.{function}.{suffix(value.type)}", arguments)

    def _join(self, type_: Type, scalars: Sequence[str]) -> str:
        element, text = spell(Type(type_.dtype)), ""
        for lane, scalar in enumerate(scalars):
            so_far = self.step(text) if lane else "poison"
            text = f"insertelement {spell(type_)} {so_far}, {element} {scalar}, i32 {lane}"
        return text
