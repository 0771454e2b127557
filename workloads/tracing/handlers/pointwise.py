"""Elementwise functions that aren't ufuncs: casts, choices, rounding and filled arrays."""

import functools
from typing import Any

import numpy as np

from ....memory.info import FLOAT_DTYPES, DType, as_shape
from ....runtime.pytree import kind_of
from ...ir.dataflow import Node
from ...ir.primitives import Reshape
from ..registry import HANDLERS, Handler, implements
from ..tracers import nodes
from ..tracers.promotion import SCALAR_TYPES, promotes_as
from ..tracers.recording import current
from ..tracers.refusals import BadType
from ..tracers.tracer import Tracer, as_tracer, fresh, fresh_array, node_of
from .indexing import assigned
from .ufuncs import call

_NUMBERS = SCALAR_TYPES | {complex}


def computable(dtype: Any) -> DType:
    dtype = np.dtype(dtype)
    current().require_dtype(dtype)
    return dtype


@implements(np.ndarray.astype, np.astype)
def astype(
    x: Tracer, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Tracer:
    dtype, node = computable(dtype), x.node
    if casting == "same_value":
        x.recording.refuse("casting='same_value' depends on the data")
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise BadType(f"can't cast {x.dtype} to {dtype} under the rule {casting!r}")
    if not copy and dtype == x.dtype:
        return x if order == "K" else x.through(Reshape(x.shape), certain=False, needs_dense=True)
    node = nodes.cast(node, dtype)
    node = nodes.in_c_order(node) if order == "C" else node
    return fresh(node) if x.is_scalar else fresh_array(node)


def _operand(value: Any) -> Any:
    return value if value is None or type(value) in _NUMBERS else as_tracer(value)


def _kind(value: Any) -> Any:
    return value.dtype if isinstance(value, Tracer) else promotes_as(kind_of(value))


@functools.lru_cache(maxsize=1024, typed=True)
def _result_dtype(function: Any, *kinds: Any) -> DType:
    """The dtype that NumPy's own function returns for operands of these kinds."""
    return function(
        *(kind(0) if isinstance(kind, type) else np.zeros(1, kind) for kind in kinds)
    ).dtype


@implements(np.where)
def where(condition: Any, chosen: Any, other: Any, /) -> Tracer:
    values = _operand(chosen), _operand(other)
    if values[0] is None or values[1] is None:
        current().refuse("it uses None as an element")
    dtype = computable(_result_dtype(np.where, nodes.BOOL, *map(_kind, values)))

    def convert(value: Any) -> Node:
        if isinstance(value, Tracer):
            return nodes.cast(value.node, dtype)
        # NumPy's `where` has its own rule for a number that is out of range.
        return nodes.cast(node_of(np.where(True, value, dtype.type(0))), dtype)

    return fresh_array(nodes.select(node_of(condition), *map(convert, values)))


@implements(np.clip)
def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = as_tracer(x)
    low, high = _operand(min if a_min is None else a_min), _operand(max if a_max is None else a_max)
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is None and high is None:
        return +x
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return call(x.recording, ufunc, (x, bound))
    dtype = computable(_result_dtype(np.clip, x.dtype, _kind(low), _kind(high)))
    raised = call(x.recording, np.maximum, (x, low), dtype)
    return call(x.recording, np.minimum, (raised, high), dtype)


@implements(np.round, np.around)
def round_(x: Any, decimals: int = 0) -> Any:
    if x.dtype.kind in "iu" and decimals >= 0:
        return x.copy()
    if decimals == 0:
        return np.rint(x)
    if x.dtype.kind not in "iuf" or abs(decimals) > 22:
        x.recording.refuse(f"rounding {x.dtype} to {decimals} decimals is not recorded")
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return rounded.astype(x.dtype)


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x.copy()
    limits = np.finfo(x.dtype)
    result = x.node
    for found, value in (
        (np.isnan(x), nan),
        (x == np.inf, limits.max if posinf is None else posinf),
        (x == -np.inf, limits.min if neginf is None else neginf),
    ):
        result = nodes.select(node_of(found), assigned(value, x.dtype), result)
    return fresh(result)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    if type(b) is int:
        b = float(b)
    elif type(b) is not float and as_tracer(b).dtype not in FLOAT_DTYPES:
        b = astype(as_tracer(b), np.float64)
    close = ((abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b)) | np.equal(a, b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.full_like)
def full_like(
    x: Tracer, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tracer:
    if type(fill_value) is complex:  # Unlike assignment, filling may drop its imaginary part.
        fill_value = np.complex128(fill_value)
    value = assigned(fill_value, x.dtype if dtype is None else computable(dtype))
    return fresh_array(nodes.broadcast(value, x.shape if shape is None else as_shape(shape)))


def _filler(value: int) -> Any:
    def like(x: Tracer, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tracer:
        return full_like(x, value, dtype, shape=shape)

    return like


HANDLERS.update({np.zeros_like: _filler(0), np.empty_like: _filler(0), np.ones_like: _filler(1)})


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    """Records `np.full`. NumPy dispatches it, like the next few, only when given `like=`."""
    return fresh_array(nodes.broadcast(array(fill_value, dtype).node, as_shape(shape)))


def _blank(value: float) -> Handler:
    def blank(shape: Any, dtype: Any = None, order: str = "C") -> Tracer:
        return full(shape, value, dtype)

    return blank


HANDLERS.update({np.zeros: _blank(0.0), np.empty: _blank(0.0), np.ones: _blank(1.0)})


@implements(np.array)
def array(value: Any, dtype: Any = None) -> Tracer:
    if not isinstance(value, Tracer):
        value = np.array(value, dtype)
    return fresh_array(node_of(value) if dtype is None else assigned(value, computable(dtype)))


def _triangle(keeps: Handler) -> Any:
    def handler(x: Any, k: int = 0) -> Tracer:
        rows, columns = (x.shape * 2)[-2:]
        row: Any = fresh(nodes.reshape(nodes.iota(rows), (rows, 1)))
        return where(keeps(fresh(nodes.iota(columns)), row + k), x, x.dtype.type(0))

    return handler


HANDLERS.update({np.tril: _triangle(np.less_equal), np.triu: _triangle(np.greater_equal)})
