"""Handlers for reductions, statistics and scans."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .....memory.info import FLOAT_DTYPES, DType, is_bfloat16
from .....runtime.pytree import kind_of
from ....ir.dataflow import apply
from ....ir.primitives import CumSum, Reduce
from ....reference.dtypes import widened
from ....reference.elementwise import UFUNCS
from ...registry import HANDLERS, Handler, dispatch, implements
from ...tracers import nodes
from ...tracers.recording import current
from ...tracers.tracer import Tracer, as_tracer, fresh, node_of
from ..pointwise import computable
from ..reshaping import along
from ..ufuncs import require

_FLOAT64: DType = np.dtype(np.float64)


def _axes(x: Tracer, axis: Any) -> tuple[int, ...]:
    if axis is None or (x.ndim == 0 and axis in (0, -1)):
        return tuple(range(x.ndim))
    axes: Any = axis if kind_of(axis) is tuple else (operator.index(axis),)
    return tuple(sorted(normalize_axis_tuple(axes, x.ndim)))


def _count(x: Tracer, axis: Any) -> int:
    return math.prod(x.shape[each] for each in _axes(x, axis))


def _require_real_unless_sum(ufunc: np.ufunc, dtype: DType) -> None:
    if dtype.kind == "c" and ufunc is not np.add:
        current().refuse(f"a complex reduction by {ufunc.__name__} is not recorded")


def _reduce_in_dtype(ufunc: np.ufunc, x: Tracer, axis: Any, dtype: DType, keepdims: bool) -> Any:
    """Reduces `x` with `ufunc`, accumulating in `dtype`."""
    axes = _axes(x, axis)
    kept = tuple(1 if each in axes else length for each, length in enumerate(x.shape))
    node = nodes.cast(x.node, dtype)
    _require_real_unless_sum(ufunc, dtype)
    if _count(x, axis) == 0 and ufunc.identity is not None:
        node = nodes.broadcast(node_of(dtype.type(ufunc.identity)), kept)
    elif long := tuple(each for each in axes if x.shape[each] != 1):
        if dtype == nodes.BOOL:
            ufunc = np.maximum if ufunc in (np.add, np.maximum) else np.minimum
        node = apply(Reduce(UFUNCS[ufunc], long), node)
    dropped = [length for each, length in enumerate(x.shape) if each not in axes]
    return fresh(node if keepdims else nodes.reshape(node, dropped))


def total_dtype(x: Tracer, dtype: Any) -> DType:
    if dtype is not None:
        return computable(dtype)
    return x.dtype if x.dtype.kind not in "biu" else np.dtype("u8" if x.dtype.kind == "u" else "i8")


def _total(ufunc: np.ufunc) -> Handler:
    def total(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
        dtype = total_dtype(x, dtype)
        return _reduce_in_dtype(ufunc, x.astype(dtype), axis, widened(dtype), keepdims).astype(
            dtype
        )

    return total


def _extreme(ufunc: np.ufunc, dtype: DType | None = None) -> Handler:
    def extreme(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
        return _reduce_in_dtype(ufunc, x, axis, x.dtype if dtype is None else dtype, keepdims)

    return extreme


sum_ = implements(np.sum)(_total(np.add))
max_ = implements(np.max, np.amax)(_extreme(np.maximum))
min_ = implements(np.min, np.amin)(_extreme(np.minimum))
HANDLERS[np.prod] = _total(np.multiply)
HANDLERS.update({np.any: _extreme(np.add, nodes.BOOL), np.all: _extreme(np.multiply, nodes.BOOL)})


def mean_dtype(x: Tracer, dtype: Any) -> DType:
    if dtype is None:
        dtype = _FLOAT64 if x.dtype.kind in "biu" else x.dtype
    dtype = computable(dtype)
    if dtype not in FLOAT_DTYPES:
        x.recording.refuse(f"a mean in {dtype} is not recorded")
    return dtype


@implements(np.mean)
def mean(x: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    dtype = x.dtype if dtype is None and x.dtype.kind == "c" else mean_dtype(x, dtype)
    return (_reduce_in_dtype(np.add, x, axis, widened(dtype), keepdims) / _count(x, axis)).astype(
        dtype
    )


def _wide_variance(x: Any, axis: Any, dtype: DType, ddof: float, keepdims: bool) -> Any:
    if isinstance(ddof, Tracer):
        x.recording.refuse("ddof depends on the data")
    x = x.astype(widened(dtype))
    squares = np.square(x - mean(x, axis, keepdims=True))
    return sum_(squares, axis, keepdims=keepdims) / float(max(_count(x, axis) - ddof, 0))


@implements(np.var)
def var(
    x: Tracer, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tracer:
    dtype = mean_dtype(x, dtype)
    return _wide_variance(x, axis, dtype, ddof, keepdims).astype(dtype)


@implements(np.std)
def std(
    x: Tracer, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tracer:
    dtype = mean_dtype(x, dtype)
    return np.sqrt(_wide_variance(x, axis, dtype, ddof, keepdims)).astype(dtype)


@implements(np.ptp)
def peak_to_peak(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return max_(x, axis, keepdims=keepdims) - min_(x, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(x: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return sum_(x.astype(bool), axis, keepdims=keepdims)


@implements(np.average)
def average(x: Any, axis: int | None = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    x, weights = as_tracer(x), as_tracer(weights)
    if weights.shape != x.shape:
        if not isinstance(axis, int) or weights.shape != (x.shape[axis],):
            current().refuse("its weights match neither the array nor one axis")
        weights = weights.reshape((weights.size,) + (1,) * (x.ndim - axis % x.ndim - 1))
        weights = np.broadcast_to(weights, x.shape)
    dtype = np.result_type(mean_dtype(x, None), weights.dtype)
    scale = sum_(weights, axis, dtype, keepdims=keepdims)
    require(scale == 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return sum_(np.multiply(x, weights, dtype=dtype), axis, keepdims=keepdims) / scale


def _position_of(extreme: Handler) -> Handler:
    def position(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tracer:
        axis = axis if axis is None else operator.index(axis)
        count, axes = _count(x, axis), _axes(x, axis)
        shape = [length if each in axes else 1 for each, length in enumerate(x.shape)]
        found = x == extreme(x, axis, keepdims=True)
        if x.dtype in FLOAT_DTYPES:
            found |= np.isnan(x)  # If there is a NaN, the extreme is NaN and equals nothing.
        positions: Any = fresh(nodes.reshape(nodes.iota(count), shape))
        last = positions.ravel()[-1]  # This lets `nodes.bounds` see the result's range.
        return min_(np.where(found, positions, last), axis, keepdims=keepdims)

    return position


HANDLERS.update({np.argmax: _position_of(max_), np.argmin: _position_of(min_)})


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = abs(x) if x.dtype.kind == "c" else x
    dtype = _FLOAT64 if is_bfloat16(x.dtype) else mean_dtype(x, None)
    rank = len(_axes(x, axis))
    if rank not in (1, 2) and not (axis is None and ord is None):
        raise ValueError(f"a norm is taken over one or two axes, not {rank}")
    x = x.astype(widened(dtype))
    result: Any
    if ord is None or (rank, ord) in ((1, 2), (2, "fro")):
        result = np.sqrt(sum_(np.square(x), axis, keepdims=keepdims))
    elif rank == 2 and ord in (1, -1, np.inf, -np.inf) and x.size:
        axes = (0, 1) if axis is None else axis
        sums = sum_(abs(x), axes[abs(ord) != 1], keepdims=True)
        result = (max_ if ord > 0 else min_)(sums, axes, keepdims=keepdims)
    elif rank == 2 or isinstance(ord, str | Tracer) or x.size == 0:
        current().refuse(f"the norm of order {ord!r} of {x!r} is not recorded")
    elif ord in (np.inf, -np.inf):
        result = (max_ if ord > 0 else min_)(abs(x), axis, keepdims=keepdims)
    elif ord == 0:
        result = count_nonzero(x, axis, keepdims=keepdims)
    else:
        result = sum_(abs(x) ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))
    return result.astype(dtype)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    axes = _axes(x, axis)
    rest = [length for each, length in enumerate(x.shape) if each not in axes]
    vectors = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*rest, _count(x, axis))
    result = norm(vectors, ord, -1)
    return np.expand_dims(result, axes) if keepdims else result


def _running(ufunc: np.ufunc) -> Handler:
    def running(x: Any, axis: int | None = None, dtype: Any = None) -> Tracer:
        dtype = total_dtype(x, dtype)
        _require_real_unless_sum(ufunc, dtype)
        if axis is None or x.ndim == 0:
            x, axis = x.ravel(), axis or 0
        wide = x.astype(dtype).astype(nodes.INT64 if dtype == nodes.BOOL else widened(dtype))
        scan = CumSum(normalize_axis_index(axis, x.ndim), UFUNCS[ufunc])
        return fresh(nodes.cast(apply(scan, wide.node), dtype))

    return running


HANDLERS.update({np.cumsum: _running(np.add), np.cumprod: _running(np.multiply)})


@implements(np.diff)
def diff(x: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tracer:
    if n < 0:
        raise ValueError(f"n can't be negative: {n}")
    axis = normalize_axis_index(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        parts: list[Any] = [as_tracer(part) for part in (prepend, x, append) if part is not None]
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    differ = np.not_equal if x.dtype == nodes.BOOL else np.subtract
    for _ in range(n):
        x = differ(x[along(axis, slice(1, None))], x[along(axis, slice(-1))])
    return x


def _along_first_axis(function: Handler) -> Handler:
    def method(x: Tracer, axis: Any = 0, **options: Any) -> Tracer:
        return dispatch(current(), function, (x, axis), options)

    return method


HANDLERS.update(
    {
        key: _along_first_axis(function)
        for key, function in [
            ((np.add, "reduce"), np.sum),
            ((np.multiply, "reduce"), np.prod),
            ((np.maximum, "reduce"), np.max),
            ((np.minimum, "reduce"), np.min),
            ((np.logical_or, "reduce"), np.any),
            ((np.logical_and, "reduce"), np.all),
            ((np.add, "accumulate"), np.cumsum),
            ((np.multiply, "accumulate"), np.cumprod),
        ]
    }
)
