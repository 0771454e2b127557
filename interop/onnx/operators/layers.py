"""Products, normalisations and the other layers of networks."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from ....errors import UnsupportedError
from ....memory.info import FLOAT_DTYPES
from ....workloads import functions as td
from ....workloads.functions.coercion import as_float
from .movement import positions
from .pairs import paired, paired_matmul
from .shapes import flatten
from .table import Data, OutputCount, Plain, Type, operator

_FLOAT32 = np.dtype(np.float32)
_LARGEST_FLOAT16 = 65504


@operator("MatMul")
def matmul(a: Data, b: Data, *, is_paired: bool = False) -> Any:
    if is_paired:
        product = paired_matmul(paired(flatten(a, axis=-1), 1), b)
        return product.reshape(*a.shape[:-1], b.shape[-1])
    if a.ndim > 2 and b.ndim == 2:  # One tall product reads the weights once.
        return matmul(flatten(a, axis=-1), b).reshape(*a.shape[:-1], b.shape[-1])
    return np.matmul(a, b).astype(a.dtype, copy=False)


@operator("Gemm")
def gemm(
    a: Data,
    b: Data,
    c: Data = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    is_paired: bool = False,
) -> Any:
    dtype = a.dtype
    if dtype in FLOAT_DTYPES:
        a, b, c = (each if each is None else as_float(each)[0] for each in (a, b, c))
    result = matmul(a.mT if transA and a.ndim > 1 else a, b.T if transB else b, is_paired=is_paired)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta != 0:
        result = result + np.broadcast_to(c if beta == 1 else c * beta, result.shape)
    return td.cast(result, dtype)


def _softmax(x: Any, axis: int) -> Any:
    # Along an axis that long, a float16 total could overflow.
    if x.dtype != np.float16 or x.size == 0 or x.shape[axis] > _LARGEST_FLOAT16:
        return td.softmax(x, axis)
    # Inside an operator that the specification defines, it rounds each step, and its tests notice.
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _hardmax(x: Any, axis: int) -> Any:
    if x.size == 0:
        return x
    winner = np.argmax(x, axis, keepdims=True)
    return (winner == positions(x.shape[axis], axis, x.ndim)).astype(x.dtype)


def _register_along_axis(name: str, function: Callable[[Any, int], Any]) -> None:
    def along_one(x: Data, *, axis: int = -1) -> Any:
        return function(x, axis)

    def along_the_rest(x: Data, *, axis: int = 1) -> Any:
        return function(flatten(x, axis=axis), 1).reshape(x.shape)

    operator(name)(along_one)
    operator(name, until=12)(along_the_rest)


_register_along_axis("Softmax", _softmax)
_register_along_axis("LogSoftmax", td.log_softmax)
_register_along_axis("Hardmax", _hardmax)


def _axes_from(axis: int, x: Any) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


def per_channel(vector: Any, x: Any) -> Any:
    return vector.reshape((-1,) + (1,) * (x.ndim - 2))


@operator("LayerNormalization")
def layer_norm(
    x: Data,
    scale: Data,
    bias: Data = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Type = _FLOAT32,
    count: OutputCount,
) -> Any:
    axes, (wide, _) = _axes_from(axis, x), as_float(x)
    result = td.layer_norm(x, scale, bias, axes, epsilon)
    if count == 1:
        return result
    inverse_deviation = 1 / np.sqrt(wide.var(axes, keepdims=True) + epsilon)
    mean = wide.mean(axes, keepdims=True)
    return result, mean.astype(stash_type), inverse_deviation.astype(stash_type)


@operator("RMSNormalization")
def rms_norm(
    x: Data, scale: Data, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Type = _FLOAT32
) -> Any:
    return td.rms_norm(x, scale, _axes_from(axis, x), epsilon).astype(scale.dtype)


@operator("InstanceNormalization")
def instance_norm(x: Data, scale: Data, bias: Data, *, epsilon: float = 1e-5) -> Any:
    axes = tuple(range(2, x.ndim))
    return td.layer_norm(x, per_channel(scale, x), per_channel(bias, x), axes, epsilon)


@operator("BatchNormalization")
def batch_norm(
    x: Data,
    scale: Data,
    bias: Data,
    mean: Data,
    variance: Data,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Any:
    wide, dtype = as_float(x)
    scale, bias, mean, variance = (
        per_channel(each.astype(wide.dtype), x) for each in (scale, bias, mean, variance)
    )
    return ((wide - mean) * (scale / np.sqrt(variance + epsilon)) + bias).astype(dtype)


@operator("LpNormalization")
def unit_norm(x: Data, *, axis: int = -1, p: Literal[1, 2] = 2) -> Any:
    wide, dtype = as_float(x)
    norm = np.linalg.norm(wide, p, axis, keepdims=True)
    return np.where(norm == 0, 0, wide / norm).astype(dtype)


@operator("LRN")
def local_response_norm(
    x: Data, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    wide, dtype = as_float(x)
    margins = [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2)
    nearby: Any = sliding_window_view(np.pad(wide * wide, margins), size, 1)
    return (wide / (bias + alpha / size * nearby.sum(-1)) ** beta).astype(dtype)


@operator("Dropout")
def dropout(x: Data, ratio: Plain = 0.5, training: Plain = False, *, seed: int = 0) -> Any:
    if training and ratio != 0:
        raise UnsupportedError("in training mode it needs random numbers")
    return x, np.broadcast_to(True, x.shape)


@operator("Dropout", until=9)
def dropout_with_float_mask(x: Data, *, ratio: float = 0.5) -> Any:
    return x, np.broadcast_to(x.dtype.type(1), x.shape)
