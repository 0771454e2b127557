"""Operators on 8- and 16-bit integers that stand for floats."""

from typing import Any, Literal

import numpy as np

from ....workloads import functions as td
from .layers import matmul, per_channel
from .spatial import convolution
from .table import Data, OptionalType, operator


@operator("QuantizeLinear")
def quantize(
    x: Data,
    scale: Data,
    zero_point: Data = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: OptionalType = None,
    precision: Literal[0] = 0,
    saturate: int = 1,
) -> Any:
    if zero_point is None:
        zero_point = np.zeros((), np.uint8 if output_dtype is None else output_dtype)
    return td.quantize(x, scale, zero_point, zero_point.dtype, axis)


@operator("DequantizeLinear")
def dequantize(
    x: Data,
    scale: Data,
    zero_point: Data = 0,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: OptionalType = None,
) -> Any:
    dtype = scale.dtype if output_dtype is None else output_dtype
    return td.dequantize(x, scale, zero_point, dtype, axis)


def _centred(x: Any, zero_point: Any) -> Any:
    wide = x.astype(np.int32)
    return wide if zero_point is None else wide - zero_point


def _per_row(value: Any) -> Any:
    return value[:, None] if value is not None and value.ndim == 1 and value.size > 1 else value


def _requantized(sums: Any, factor: Any, zero_point: Any) -> Any:
    steps = np.rint(sums.astype(np.float32) * factor)
    return td.cast(steps + zero_point.astype(np.float32), zero_point.dtype)


def _factor(a_scale: Any, b_scale: Any, scale: Any) -> Any:
    return a_scale.astype(np.float32) * b_scale.astype(np.float32) / scale.astype(np.float32)


@operator("MatMulInteger")
def integer_matmul(a: Data, b: Data, a_zero: Data = None, b_zero: Data = None) -> Any:
    return matmul(_centred(a, _per_row(a_zero)), _centred(b, b_zero))


@operator("QLinearMatMul")
def quantized_matmul(
    a: Data,
    a_scale: Data,
    a_zero: Data,
    b: Data,
    b_scale: Data,
    b_zero: Data,
    scale: Data,
    zero: Data,
) -> Any:
    factor = _factor(_per_row(a_scale), b_scale, scale)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), factor, zero)


@operator("ConvInteger")
def integer_convolution(
    x: Data, weight: Data, x_zero: Data = None, weight_zero: Data = None, **attributes: Any
) -> Any:
    if weight_zero is not None:
        weight_zero = per_channel(weight_zero, weight)[..., None]
    return convolution(_centred(x, x_zero), _centred(weight, weight_zero), **attributes)


@operator("QLinearConv")
def quantized_convolution(
    x: Data,
    x_scale: Data,
    x_zero: Data,
    weight: Data,
    weight_scale: Data,
    weight_zero: Data,
    scale: Data,
    zero: Data,
    bias: Data = None,
    **attributes: Any,
) -> Any:
    sums = integer_convolution(x, weight, x_zero, weight_zero, **attributes)
    if bias is not None:
        sums = sums + per_channel(bias, x)
    return _requantized(sums, _factor(x_scale, per_channel(weight_scale, x), scale), zero)
