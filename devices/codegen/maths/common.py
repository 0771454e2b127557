"""What the approximate functions are built from."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple

from .. import ir
from ..ir import F32, Operand, Value

_T = TypeVar("_T")
_Operands = TypeVarTuple("_Operands")


def for_cpus(function: Callable[[*_Operands], Value]) -> Callable[[*_Operands], Value]:
    """Leaves the function to OpenCL's of the same name on a GPU, whose hardware helps that one."""

    @functools.wraps(function)
    def dispatch(*operands: *_Operands) -> Value:
        values = [each for each in operands if isinstance(each, Value)]
        if values[0].function.target.is_cpu:
            return function(*operands)
        return ir.library(function.__name__, *values)

    return dispatch


def by_width(a: Value, single: _T, double: _T) -> _T:
    return single if a.dtype == F32 else double


def bits_of(a: Value) -> Value:
    return a.bitcast(by_width(a, ir.U32, ir.U64))


def fraction_bits(a: Value) -> int:
    return by_width(a, 23, 52)


def rounder(a: Value) -> float:
    """Added to a float, this rounds it to a whole number, which lands in the lowest bits."""
    return 1.5 * 2.0 ** fraction_bits(a)


def clamp(a: Value, low: float, high: float) -> Value:
    """Keeps a NaN."""
    return ir.lesser(high, ir.greater(low, a))


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """The highest power comes first. Those in this package are minimax fits."""
    first, second, *others = coefficients
    total = ir.multiply_add(x, first, second)
    for coefficient in others:
        total = ir.multiply_add(total, x, coefficient)
    return total


def unless_rare(usual: Value, is_rare: Value, exact: Callable[[], Value]) -> Value:
    """`usual`, but `exact()` in the rare lanes. That is computed only if there are any."""
    function = usual.function
    result = function.variable(usual)
    with function.when(ir.any_lane(is_rare), is_rare=True):
        result.set(ir.select(is_rare, exact(), usual))
    return result.get()
