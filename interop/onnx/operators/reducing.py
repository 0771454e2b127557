"""Operators that fold or scan along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ....memory.info import FLOAT_DTYPES, Array, DType
from ....workloads import functions as td
from ....workloads.functions.coercion import as_float
from ....workloads.functions.normalizations import log_of_total
from ....workloads.tracing.handlers.host_steps import by_rows
from ....workloads.tracing.handlers.reshaping import along
from .table import Data, Plain, is_known, operator

#: From this length on, it is quicker to find a row's best elements than to sort it.
_LONG_ROW = 512
#: Folds the axes down to length 1.
Reduction = Callable[[Any, tuple[int, ...]], Any]


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return dtype.type(-np.inf if dtype in FLOAT_DTYPES else 0), dtype.type(np.inf)


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    return x.sum(axes, keepdims=True)


def _extreme(function: Callable[..., Any], of_nothing: int) -> Reduction:
    def fold(x: Any, axes: tuple[int, ...]) -> Any:
        if x.size:
            return function(x, axes, keepdims=True)
        return np.full_like(_sum(x, axes), extremes(x.dtype)[of_nothing], x.dtype)

    return fold


_max, _min = _extreme(np.max, 0), _extreme(np.min, 1)


def _log_sum_exp(x: Any, axes: tuple[int, ...]) -> Any:
    x, _ = as_float(x)
    peak = _max(x, axes)
    peak = np.where(np.isfinite(peak), peak, 0)
    return log_of_total(x - peak, axes) + peak


def _reduction(fold: Reduction) -> Callable[..., Any]:
    def reduce(
        x: Data, axes: Plain = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        everything = () if noop_with_empty_axes else range(x.ndim)
        chosen = normalize_axis_tuple(everything if axes in (None, []) else axes, x.ndim)
        result = fold(as_float(x)[0] if x.dtype in FLOAT_DTYPES else x, chosen)
        return td.cast(result if keepdims else np.squeeze(result, chosen), x.dtype)

    return reduce


_FOLDS: dict[str, Reduction] = {
    "ReduceSum": _sum,
    "ReduceMax": _max,
    "ReduceMin": _min,
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdims=True),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(as_float(x)[0]), axes)),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceLogSum": lambda x, axes: np.log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}
for _name, _fold in _FOLDS.items():
    operator(_name)(_reduction(_fold))


def _position(find: Callable[..., Any]) -> Callable[..., Any]:
    def position(x: Data, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - position(np.flip(x, axis), axis=axis, keepdims=keepdims)
        return find(x, axis, keepdims=bool(keepdims))

    return position


operator("ArgMax")(_position(np.argmax))
operator("ArgMin")(_position(np.argmin))


@operator("TopK")
def top(x: Data, k: Plain, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    count, length = int(np.reshape(k, ())), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"k is {count}, but the axis has {length} elements")
    rows = np.moveaxis(as_float(x)[0] if x.dtype in FLOAT_DTYPES else x, axis, -1)
    if not x.size * count:
        values, indices = rows[..., :count], np.zeros_like(rows, np.int64)[..., :count]
    elif is_known(x):
        found = top_of_rows(rows.reshape(-1, length), count, largest)
        values, indices = (each.reshape(*rows.shape[:-1], count) for each in found)
    else:
        options = {"count": count, "largest": largest}
        values, indices = by_rows(top_of_rows, [rows], rows.shape[:-1], options, reduces=False)
    return np.moveaxis(values, -1, axis).astype(x.dtype), np.moveaxis(indices, -1, axis)


def top_of_rows(rows: Array, count: int, largest: int) -> tuple[Array, Array]:
    """A host step. Of equal elements, the first wins."""

    def best(keys: Array) -> Array:
        if not largest:
            return keys.argsort(stable=True)[..., :count]
        return keys.shape[-1] - 1 - keys[..., ::-1].argsort(stable=True)[..., : -count - 1 : -1]

    if rows.shape[1] < _LONG_ROW:
        return np.take_along_axis(rows, indices := best(rows), 1), indices
    values, indices = (np.empty((len(rows), count), each) for each in (rows.dtype, np.int64))
    for number, row in enumerate(rows):
        last = np.partition(row, at := -count if largest else count - 1)[at]
        (near,) = (~(row < last if largest else row > last)).nonzero()  # with any NaN
        indices[number] = chosen = near[best(row[near])]
        values[number] = row[chosen]
    return values, indices


@operator("CumSum")
def running_sum(x: Data, axis: Plain, *, exclusive: int = 0, reverse: int = 0) -> Any:
    axis = normalize_axis_index(int(np.reshape(axis, ())), x.ndim)
    if reverse:
        return np.flip(running_sum(np.flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        first = np.zeros_like(x[along(axis, slice(1))])
        x = np.concatenate([first, x[along(axis, slice(-1))]], axis)
    return np.cumsum(x, axis, x.dtype)
