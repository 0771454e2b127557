"""Masked reductions: over the elements that `where=` selects, or those that aren't NaN."""

from typing import Any, cast

import numpy as np

from .....memory.info import FLOAT_DTYPES, DType
from ....reference.dtypes import widened
from ...registry import HANDLERS, VARIANTS, Handler, implements
from ...tracers import nodes
from ...tracers.tracer import as_tracer, fresh, node_of
from ..indexing import assigned
from ..ufuncs import require, where_mask
from .aggregates import mean_dtype, total_dtype


def _mask(where: Any, x: Any) -> Any:
    return fresh(where_mask(where, x.shape))


def _number(value: Any, dtype: DType) -> Any:
    return fresh(nodes.reshape(assigned(value, dtype), ()))


def _total(reduce: Handler, ufunc: np.ufunc) -> Handler:
    def total(
        x: Any,
        *,
        axis: Any = None,
        dtype: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        x = as_tracer(x)
        dtype = total_dtype(x, dtype)
        identity: Any = dtype.type(ufunc.identity)
        terms = cast(Any, np.where(_mask(where, x), x.astype(dtype), identity))
        result = reduce(terms, axis, dtype, keepdims=keepdims)
        return result if initial is None else ufunc(result, _number(initial, dtype))

    return total


def _extreme(reduce: Handler, ufunc: np.ufunc) -> Handler:
    def extreme(
        x: Any, *, axis: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        if initial is None and where is True:
            return reduce(x, axis, keepdims=keepdims)
        if initial is None:
            raise ValueError("where= needs initial=, for when it picks nothing")
        start = _number(initial, x.dtype)
        if x.size == 0:
            return fresh(nodes.broadcast(start.node, x.sum(axis, keepdims=keepdims).shape))
        return ufunc(reduce(np.where(_mask(where, x), x, start), axis, keepdims=keepdims), start)

    return extreme


def _any(x: Any, *, axis: Any = None, keepdims: bool = False, where: Any = True) -> Any:
    return (x.astype(bool) & _mask(where, x)).any(axis, keepdims=keepdims)


def _all(x: Any, *, axis: Any = None, keepdims: bool = False, where: Any = True) -> Any:
    return ~_any(~x.astype(bool), axis=axis, keepdims=keepdims, where=where)


def _share(terms: Any, mask: Any, axis: Any, keepdims: bool, ddof: float = 0) -> Any:
    """The mean of the terms that the mask selects, with `ddof` taken off their count."""
    count = np.maximum(mask.sum(axis, keepdims=keepdims) - ddof, 0)
    return terms.sum(axis, keepdims=keepdims, where=mask) / count.astype(terms.dtype)


def _mean(
    x: Any, *, axis: Any = None, dtype: Any = None, keepdims: bool = False, where: Any = True
) -> Any:
    dtype = mean_dtype(x, dtype)
    return _share(x.astype(widened(dtype)), _mask(where, x), axis, keepdims).astype(dtype)


def _spread(finish: np.ufunc) -> Handler:
    def spread(
        x: Any,
        *,
        axis: Any = None,
        dtype: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        if ddof and correction is not None:
            raise ValueError("give ddof or correction, not both")
        dtype, mask = mean_dtype(x, dtype), _mask(where, x)
        if mean is not None and np.result_type(dtype, mean) != dtype:
            x.recording.refuse("mean= is wider than the result")
        x = x.astype(widened(dtype))
        squares = np.square(x - (_share(x, mask, axis, True) if mean is None else mean))
        return finish(_share(squares, mask, axis, keepdims, correction or ddof)).astype(dtype)

    return spread


VARIANTS.update(
    {
        np.sum: _total(np.sum, np.add),
        np.prod: _total(np.prod, np.multiply),
        **dict.fromkeys([np.max, np.amax], _extreme(np.max, np.maximum)),
        **dict.fromkeys([np.min, np.amin], _extreme(np.min, np.minimum)),
        np.any: _any,
        np.all: _all,
        np.mean: _mean,
        np.var: _spread(np.positive),
        np.std: _spread(np.sqrt),
    }
)


def _without_nans(x: Any, instead: float) -> Any:
    return np.where(np.isnan(x), instead, x) if x.dtype.kind == "f" else x


def _nan_total(reduce: Handler, identity: int) -> Handler:
    def total(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
        return reduce(_without_nans(x, identity), axis, dtype, keepdims=keepdims)

    return total


@implements(np.nancumsum)
def nancumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return _without_nans(x, 0).cumsum(axis, dtype)


@implements(np.nanmean)
def nanmean(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    if x.dtype.kind != "f":
        return x.mean(axis, dtype, keepdims=keepdims)
    return _mean(x, axis=axis, dtype=dtype, keepdims=keepdims, where=~np.isnan(x))


def _nan_spread(spread: Handler) -> Handler:
    def handler(
        x: Any, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        if x.dtype.kind != "f":
            return spread(x, axis, dtype, ddof=ddof, keepdims=keepdims)
        known: Any = ~np.isnan(x)
        result = spread(x, axis, dtype, ddof=ddof, keepdims=keepdims, where=known)
        return fresh(node_of(np.where(known.sum(axis, keepdims=keepdims) > ddof, result, np.nan)))

    return handler


def _nan_extreme(extreme: Handler, loser: float) -> Handler:
    def handler(x: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if x.dtype not in FLOAT_DTYPES:
            return extreme(x, axis, keepdims=keepdims)
        missing = np.isnan(x)
        result = extreme(np.where(missing, loser, x), axis, keepdims=keepdims)
        return fresh(node_of(np.where(missing.all(axis, keepdims=keepdims), np.nan, result)))

    return handler


def _nan_position(position: Handler, loser: float) -> Handler:
    def handler(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        require(np.isnan(x).all(axis), ValueError, "All-NaN slice encountered")
        return position(_without_nans(x, loser), axis, keepdims=keepdims)

    return handler


HANDLERS.update(
    {
        np.nansum: _nan_total(np.sum, 0),
        np.nanprod: _nan_total(np.prod, 1),
        np.nanvar: _nan_spread(np.var),
        np.nanstd: _nan_spread(np.std),
        np.nanmax: _nan_extreme(np.max, -np.inf),
        np.nanmin: _nan_extreme(np.min, np.inf),
        np.nanargmax: _nan_position(np.argmax, -np.inf),
        np.nanargmin: _nan_position(np.argmin, np.inf),
    }
)
