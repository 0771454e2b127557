"""Elementwise operations and casts, as C expressions."""

import functools
from collections.abc import Sequence

import numpy as np

from ....memory.info import FLOAT_DTYPES, HALF_DTYPES, DType, is_bfloat16
from ....workloads.dtypes import widened
from ....workloads.elementwise import CAST, SATURATE, WHERE, Operation
from .code import Term, innermost
from .kernel import Kernel, ctype
from .library import Function, Library
from .spellings import SPELLINGS


def widen(kernel: Kernel, text: str, dtype: DType) -> str:
    return kernel.call(f"widen_{_short_name(dtype)}", text) if dtype in HALF_DTYPES else text


def narrow(kernel: Kernel, text: str, dtype: DType) -> str:
    return kernel.call(f"narrow_{_short_name(dtype)}", text) if dtype in HALF_DTYPES else text


def apply(
    kernel: Kernel, operation: Operation, operands: Sequence[str], given: DType, result: DType
) -> str:
    """The operation on operands of the dtype `given`, but for the condition of a `where`."""
    if operation is CAST or operation is SATURATE:
        return _cast(kernel, operands[0], given, result, clamps=operation is SATURATE)
    if operation is WHERE:
        return "{} ? {} : {}".format(*operands)
    function = function_of(kernel.library, operation, len(operands), given, result)
    arguments = [widen(kernel, operand, given) for operand in operands]
    return narrow(kernel, kernel.call(function, *arguments), result)


def divide_by_shared(
    kernel: Kernel, dividend: Term, divisor: Term, dtype: DType, hopes: list[str] | None
) -> str:
    """Float32 division that takes the divisor's reciprocal only once.

    With `hopes` it has no branch for extreme operands, and adds the condition that there are none.
    """
    a, b = widen(kernel, dividend.text, dtype), widen(kernel, divisor.text, dtype)
    inverse = divisor.scope.define("float", kernel.call("inverse_float", b), "inverse")
    if hopes is None:
        return narrow(kernel, kernel.call("divide_by_float", a, b, inverse), dtype)
    scope = innermost([dividend.scope, divisor.scope])
    close = scope.define("float", kernel.call("close_quotient_float", a, b, inverse))
    hopes.append(kernel.call("is_exact_float", close, a, inverse))
    return narrow(kernel, close.text, dtype)


@functools.cache
def function_of(
    library: Library, operation: Operation, arity: int, given: DType, result: DType
) -> Function:
    """A row of the table as a C function of widened types."""
    given = widened(given)
    spelling = SPELLINGS[operation.name][given.kind]
    statements = spelling if "return" in spelling else f"return {spelling};"
    name = f"{operation.name}_{given.kind}_{ctype(given)}"
    parameters = ", ".join(f"T {letter}" for letter in "abc"[:arity])
    signature = f"INLINE {ctype(widened(result))} {name}({parameters})"
    return library.make(name, f"{signature} {{ {statements} }}")


def literal(value: int, dtype: DType) -> str:
    # C has no negative literals, and the lowest long has no positive.
    text = f"({value + 1}L - 1)" if value < 0 else f"{value}UL"
    return f"({ctype(dtype)}){text}"


def _cast(kernel: Kernel, text: str, given: DType, result: DType, clamps: bool) -> str:
    if given == result:
        return text
    text, given = widen(kernel, text, given), widened(given)
    if result.kind == "b":
        return f"{text} != 0"
    if result in HALF_DTYPES:
        if _rounds_twice(given, result):
            text = kernel.call(f"round_to_odd_{ctype(given)}", text)
        return narrow(kernel, text, result)
    converted = f"({ctype(result)}){text}"
    if result in FLOAT_DTYPES:
        return converted
    limits = np.iinfo(result)
    low, high = literal(limits.min, result), literal(limits.max, result)
    if given.kind == "f" and result.itemsize <= 2 and kernel.target.is_cpu:
        return f"({ctype(result)})" + kernel.call(f"saturate_{ctype(given)}", text, low, high)
    if given.kind == "f":
        inside = f"{text} > {limits.min}.0f ? {converted} : {text} < 0 ? {low} : 0"
        return f"{text} >= {limits.max + 1}.0f ? {high} : {inside}"
    if clamps and given.kind != "b":
        if np.iinfo(given).min < limits.min:
            converted = f"{text} < {literal(limits.min, given)} ? {low} : {converted}"
        if np.iinfo(given).max > limits.max:
            converted = f"{text} > {literal(limits.max, given)} ? {high} : {converted}"
    return converted


def _rounds_twice(given: DType, result: DType) -> bool:
    """Whether going through float32 could change the result. Large integers overflow a float16."""
    if given.kind == "f":
        return given.itemsize == 8
    return is_bfloat16(result) and given.itemsize >= 4


def _short_name(dtype: DType) -> str:
    """A 16-bit float, as the C functions that widen and narrow it are named."""
    return "bfloat" if is_bfloat16(dtype) else "half"
