"""Elementwise operators."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from ....memory.info import FLOAT_DTYPES
from ....workloads import functions as td
from ....workloads.functions.coercion import as_float
from .table import Data, Like, Type, Unlifted, is_known, operator

_UNARY: dict[str, Callable[[Any], Any]] = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Reciprocal": np.reciprocal,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Not": np.logical_not,
    "BitwiseNot": np.invert,
    "IsNaN": np.isnan,
    "Relu": td.relu,
    "Sigmoid": td.sigmoid,
    "Softplus": td.softplus,
    "HardSwish": td.hard_swish,
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
}
_VARIADIC: dict[str, Callable[[Any, Any], Any]] = {
    "Sum": np.add,
    "Max": np.maximum,
    "Min": np.minimum,
}


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(a, b)


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def fold(first: Data, *others: Data) -> Any:
        return functools.reduce(function, others, first)

    return fold


for _table, _adapt in (_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic):
    for _name, _function in _table.items():
        operator(_name)(_adapt(_function))  # pyright: ignore[reportArgumentType]


@operator("Mean")
def mean(first: Data, *others: Data) -> Any:
    total, dtype = as_float(first)
    return (functools.reduce(np.add, others, total) / (1 + len(others))).astype(dtype)


@operator("Div")
def divide(a: Data, b: Data) -> Any:
    # Integers round towards zero.
    return a / b if a.dtype in FLOAT_DTYPES else (a - np.fmod(a, b)) // b


@operator("Mod")
def modulo(a: Data, b: Data, *, fmod: int = 0) -> Any:
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@operator("Pow")
def power(x: Data, exponent: Unlifted) -> Any:
    if x.dtype not in FLOAT_DTYPES and exponent.dtype.kind == "i":
        # NumPy refuses negative exponents. Their results round towards zero, like a quotient.
        whole = td.cast(np.power(x, abs(exponent)), x.dtype)
        return where((exponent < 0) & (abs(x) != 1), x.dtype.type(0), whole)
    if x.dtype not in FLOAT_DTYPES:
        return td.cast(np.power(x, exponent), x.dtype)
    wide, dtype = as_float(x)
    exponent = exponent.astype(wide.dtype)
    if is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        exponent = exponent.item()
        if exponent == 3:  # GELU's, and far quicker than a general power.
            return (wide * wide * wide).astype(dtype)
    return np.power(wide, exponent).astype(dtype)


@operator("BitShift")
def shift(x: Data, by: Data, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return x << by if direction == "LEFT" else x >> by


@operator("IsInf")
def is_inf(x: Data, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return where(np.isinf(x), where(x < 0, bool(detect_negative), bool(detect_positive)), False)


@operator("Where")
def where(condition: Data, chosen: Data, other: Data) -> Any:
    return np.where(condition, chosen, other)  # pyright: ignore[reportUnknownVariableType]


@operator("Clip")
def clip(x: Data, min: Data = None, max: Data = None, *, largest: Any = None) -> Any:
    if x.dtype in FLOAT_DTYPES:  # A bound that is left out is still finite.
        largest = largest or np.nextafter(x.dtype.type(np.inf), x.dtype.type(0))
        min, max = -largest if min is None else min, largest if max is None else max
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


# `saturate` and `round_mode` apply only to 8-bit floats.
@operator("Cast")
def cast(x: Data, *, to: Type, saturate: int = 1, round_mode: str = "up") -> Any:
    return x if x.dtype == to else td.cast(x, to)


@operator("CastLike")
def cast_like(x: Data, like: Like, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, to=like.dtype)


@operator("Erf")
def erf(x: Data) -> Any:
    return cast(td.erf(x), to=x.dtype)


@operator("Gelu")
def gelu(x: Data, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return td.gelu(x, approximate == "tanh")


@operator("Elu")
def elu(x: Data, *, alpha: float = 1.0) -> Any:
    return td.elu(x, alpha)


@operator("Selu")
def selu(x: Data, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    wide, dtype = as_float(x)
    return (td.elu(wide, alpha) * gamma).astype(dtype)


@operator("Celu")
def celu(x: Data, *, alpha: float = 1.0) -> Any:
    wide, dtype = as_float(x)
    return where(wide > 0, wide, alpha * np.expm1(wide / alpha)).astype(dtype)


@operator("Shrink")
def shrink(x: Data, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    wide, _ = as_float(x)
    moved = td.cast(where(wide < -lambd, wide + bias, wide - bias), x.dtype) if bias else x
    return where(abs(wide) > lambd, moved, x.dtype.type(0))


@operator("LeakyRelu")
def leaky_relu(x: Data, *, alpha: float = 0.01) -> Any:
    return td.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Data, slope: Data) -> Any:
    return where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Data, *, alpha: float = 1.0) -> Any:
    return where(x > alpha, x, x.dtype.type(0))


@operator("HardSigmoid")
def hard_sigmoid(x: Data, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return td.hard_sigmoid(x, alpha, beta)
