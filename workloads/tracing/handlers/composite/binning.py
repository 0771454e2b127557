"""Functions that reduce values into bins: `ufunc.at`, `bincount` and `histogram`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .....memory.info import DType, is_bfloat16
from ....ir.dataflow import Node, apply
from ....ir.scatter import ScatterReduce
from ....reference.dtypes import widened
from ....reference.elementwise import UFUNCS
from ...registry import HANDLERS, TAKES_COMPLEX, Handler, dispatch, implements
from ...tracers import nodes
from ...tracers.recording import Recording, current
from ...tracers.tracer import Tracer, as_tracer, fresh, node_of
from ..indexing import flat_index, leading_indices
from ..pointwise import where
from ..ufuncs import require
from .searching import searchsorted, sorts_before

#: `ufunc.at` is recorded as a pass over its whole array. NumPy is quicker if that has more elements
#: than the first, and is so many times longer than the update.
_LARGE, _SPARSE = 1 << 16, 32


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tracer)


def _binned(ufunc: np.ufunc, indices: Any, values: Node, length: int) -> Any:
    """The rows of a matrix, reduced into `length` bins."""
    narrowest = np.min_scalar_type(length - 1)
    indices = nodes.reshape(nodes.cast(node_of(indices), narrowest), values.info.shape[:1])
    bins = apply(ScatterReduce(UFUNCS[ufunc], length), indices, values)
    return fresh(nodes.reshape(bins, bins.info.shape[1:]))


def _totals(indices: Any, weights: Any, length: int, dtype: DType) -> Any:
    """The sum of the weights in each bin. Without weights, each element counts once."""
    terms = nodes.cast(node_of(1 if weights is None else weights), dtype)
    if not indices.size:
        return fresh(nodes.broadcast(node_of(dtype.type(0)), (length,)))
    terms = nodes.broadcast(nodes.reshape(terms, (terms.info.size, 1)), (indices.size, 1))
    return fresh(nodes.reshape(_binned(np.add, indices, terms, length).node, (length,)))


def _at(ufunc: np.ufunc) -> Handler:
    def at(x: Any, key: Any, values: Any, /) -> Any:
        recording, values = current(), as_tracer(values)
        if not issubclass(x.__class__, np.ndarray):
            raise TypeError("the first operand must be an array")
        if not _is_traced(x):
            recording.require_plain(x)
        dtype = ufunc.resolve_dtypes((x.dtype, values.dtype, None))[-1]
        # NumPy casts back after each row. Only if that commutes can it be done once.
        wraps = ufunc not in (np.maximum, np.minimum) and {x.dtype.kind, dtype.kind} <= {"i", "u"}
        rounds = x.dtype.kind == dtype.kind and dtype.kind in "fc"
        if not (x.dtype == dtype or wraps or rounds) or not x.size:
            recording.refuse(f"{ufunc.__name__}.at is not recorded for {values.dtype} in {x.dtype}")
        indices = leading_indices(key, x.shape)
        flat, row = flat_index(indices, x.shape), x.shape[len(indices) :]
        wide = np.dtype(np.uint8) if dtype == nodes.BOOL else widened(dtype)
        terms = nodes.cast(nodes.cast(values.node, dtype), wide)
        terms = nodes.broadcast(terms, (*flat.shape, *row))
        if not flat.size:
            return None
        if x.size > max(_LARGE, _SPARSE * terms.info.size):
            recording.refuse(f"{ufunc.__name__}.at changes only a small part of a large array")
        terms = nodes.reshape(terms, (flat.size, math.prod(row)))
        length = math.prod(x.shape[: len(indices)])
        bins = _binned(_reducer(ufunc, dtype), flat, terms, length).reshape(x.shape)
        if dtype == nodes.BOOL:
            bins = np.minimum(bins, 1).astype(dtype)
        # Subtracting a zero leaves a -0 as it is, which adding one doesn't.
        new = x - (0 - bins) if ufunc is np.add and dtype.kind in "fc" else ufunc(x, bins)
        if not _is_traced(x):  # Storing it is a break, which no handler can make.
            return new.astype(x.dtype)
        x[...] = new.astype(x.dtype)
        return None

    return at


def _reducer(ufunc: np.ufunc, dtype: DType) -> np.ufunc:
    if dtype == nodes.BOOL:
        return np.maximum if ufunc in (np.add, np.maximum) else np.minimum
    return np.add if ufunc is np.subtract else ufunc


_SCATTERED = (np.add, np.subtract, np.multiply, np.maximum, np.minimum)
HANDLERS.update({(ufunc, "at"): _at(ufunc) for ufunc in _SCATTERED})
TAKES_COMPLEX.update([(np.add, "at"), (np.subtract, "at")])


def sized_bincount(recording: Recording, x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    """Where the data decide its length, a break finds that, and the counting is still recorded."""
    bounds, length = None, operator.index(minlength)
    is_vector = _is_traced(x) and x.ndim == 1 and x.size and x.dtype.kind in "iu"
    # Asking a selection for its size may have made it a proxy.
    if is_vector and _is_traced(x) and recording.job is not None and length >= 0:
        low, high = nodes.bounds(x.node)
        if low < 0 or high >= length:
            bounds = np.stack([x.min(), x.max()]).tolist()
            if bounds[1] < _LARGE or recording.job.runner().memory_limit is not None:
                length = max(length, bounds[1] + 1)

    def plain(*args: Any, **_: Any) -> Any:
        return np.bincount(*args)

    return dispatch(recording, np.bincount, (x, weights, length), {"bounds": bounds}, plain)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any, minlength: int, bounds: Sequence[int] | None) -> Any:
    x, length = as_tracer(x), operator.index(minlength)
    if x.ndim != 1 or not x.size or not np.can_cast(x.dtype, np.intp):
        current().refuse("bincount is recorded only for a vector of integers that isn't empty")
    if length < 0:
        raise ValueError("minlength must not be negative")
    if weights is not None and (weights := as_tracer(weights)).shape != x.shape:
        raise ValueError(f"the weights have shape {weights.shape}, and the values {x.shape}")
    low, high = bounds or nodes.bounds(x.node)
    if low < 0 or high >= length:
        current().refuse("the length of a bincount depends on the data (np.add.at's doesn't)")
    dtype = np.dtype(np.intp if weights is None else np.float64)
    return _totals(x, weights, length, dtype)


@implements(np.histogram)
def histogram(
    x: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    x, dtype = as_tracer(x), np.dtype(np.intp)
    if weights is not None:
        if (weights := as_tracer(weights)).shape != x.shape:
            raise ValueError(f"the weights have shape {weights.shape}, and the values {x.shape}")
        dtype = weights.dtype
    if isinstance(bins, str) or not x.size or not {x.dtype.kind, dtype.kind} <= {"i", "u", "f"}:
        current().refuse("this form of histogram is not recorded")
    if np.ndim(bins) == 0:
        edges, indices, is_inside = _among_equal_bins(x, operator.index(bins), range)
    else:
        edges, indices, is_inside = _among_edges(x, bins)
    count, wide = edges.size - 1, np.dtype(np.float64 if dtype.kind == "f" else np.int64)
    # What lies outside goes to one more bin.
    totals = _totals(np.where(is_inside, indices, count), weights, count + 1, wide)
    totals = totals[:count].astype(dtype)
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals, edges


def _among_edges(x: Any, bins: Any) -> tuple[Any, Any, Any]:
    """The edges, the bin of each value, and whether it is in any. The last bin is closed."""
    edges: Any = as_tracer(bins)
    if edges.ndim != 1 or edges.size < 2 or is_bfloat16(edges.dtype):
        current().refuse("histogram is recorded only for a vector of at least two edges")
    require(edges[:-1] > edges[1:], ValueError, "`bins` must increase monotonically, when an array")
    dtype = np.result_type(x.dtype, edges.dtype)
    passed, last = searchsorted(edges[:-1], x, "right"), edges[-1].astype(dtype)
    is_inside = (passed > 0) & ~sorts_before(last, x.astype(dtype))
    return edges if isinstance(bins, Tracer) else edges.copy(), passed - 1, is_inside


def _among_equal_bins(x: Any, count: int, limits: Any) -> tuple[Any, Any, Any]:
    """As `_among_edges`. It is NumPy's arithmetic: an estimate, which the edges then correct."""
    if count < 1:
        raise ValueError("`bins` must be positive, when an integer")
    first, last = (x.min(), x.max()) if limits is None else limits
    is_known = not (_is_traced(first) or _is_traced(last))
    if is_known:
        np.histogram_bin_edges(np.empty(0, x.dtype), count, limits)  # This validates them.
        first, last = (first - 0.5, last + 0.5) if first == last else (first, last)
    else:
        first, last = _checked_range(first, last, x.dtype)
    spanned, dtype = np.result_type(first, last, 1.0), np.result_type(first, last, x.dtype, 1.0)
    ends: list[Any] = [
        e.astype(spanned) if _is_traced(e) else spanned.type(e) for e in (first, last)
    ]
    start, stop = ends
    width: Any = stop - start

    def edge(number: Any) -> Any:
        """As `np.linspace` has it. Computing an edge again is quicker than a gather."""
        return (number.astype(spanned) * (width / count) + start).astype(dtype)

    numbers: Any = fresh(nodes.iota(count + 1))
    edges: Any = where(numbers == count, stop.astype(dtype), edge(numbers))
    if not is_known:
        too_many = f"Too many bins for data range. Cannot create {count} finite-sized bins."
        require(edges[:-1] >= edges[1:], ValueError, too_many)
    is_inside, x = (x >= first) & (x <= last), x.astype(dtype)
    whole = np.promote_types(np.int32, np.min_scalar_type(count))
    guess = np.minimum(((x - first) / width * count).astype(whole), count - 1)
    guess = guess - (x < edge(guess))
    return edges, np.minimum(guess + (x >= edge(guess + 1)), count - 1).clip(0), is_inside


def _checked_range(first: Any, last: Any, given: DType) -> tuple[Any, Any]:
    """The ends of a range that depends on the data, as floats that differ."""
    dtype = np.result_type(first, last, 1.0)
    if np.result_type(first, last).kind != "f" and np.result_type(given, 1.0) != np.float64:
        current().refuse("the dtype of its histogram's edges depends on the data")
    ends: list[Any] = [as_tracer(end) for end in (first, last)]
    first, last = (end.astype(dtype) for end in ends)
    require(first > last, ValueError, "max must be larger than min in range parameter.")
    require(~(np.isfinite(first) & np.isfinite(last)), ValueError, "the range is not finite")
    margin = (first == last).astype(dtype) / 2
    return first - margin, last + margin
