"""Look-ups in a sorted table, recorded as an unrolled binary search."""

from typing import Any

import numpy as np

from .....memory.info import FLOAT_DTYPES
from ...registry import implements
from ...tracers.recording import current
from ...tracers.tracer import Tracer, as_tracer, fresh
from ..pointwise import computable, where


def sorts_before(a: Any, b: Any) -> Any:
    """`a < b` in NumPy's sort order, where NaN comes last."""
    return (a < b) | (np.isnan(b) & ~np.isnan(a)) if a.dtype in FLOAT_DTYPES else a < b


@implements(np.searchsorted)
def searchsorted(table: Any, values: Any, side: str = "left") -> Any:
    table, values = as_tracer(table), as_tracer(values)
    if table.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f"give a vector and 'left' or 'right', not {table.shape} and {side!r}")
    dtype = computable(np.result_type(table.dtype, values.dtype))
    table, values = table.astype(dtype), values.astype(dtype)
    position: Any = np.zeros_like(values, np.int64)
    span: int = table.size
    while span:
        step = (span + 1) // 2
        entry = table[step - 1 :].take(position, mode="clip")
        passes = sorts_before(entry, values) if side == "left" else ~sorts_before(values, entry)
        position, span = position + passes * step, span - step
    return fresh(position.node)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    if isinstance(bins, Tracer):
        current().refuse("the order of its bins depends on the data")
    bins, side = np.asarray(bins), "left" if right else "right"
    # NumPy checks the bins, and puts NaN, which sorts last, in the first if they descend.
    if np.digitize(np.nan, bins) == 0:
        return len(bins) - searchsorted(bins[::-1], x, side)
    return searchsorted(bins, x, side)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tracer:
    vectors: list[Any] = [as_tracer(each) for each in (x, xp, fp)]
    x, xp, fp = (each.astype(np.float64) for each in vectors)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"xp and fp must be vectors of one length, not {xp.shape}, {fp.shape}")
    if xp.size == 1:
        current().refuse("interp is recorded only for two points or more")
    at = searchsorted(xp[1:-1], x, "right")
    tables = xp, fp, xp[1:], fp[1:], np.diff(fp) / np.diff(xp)
    x0, y0, x1, y1, slope = (table.take(at, mode="clip") for table in tables)
    line: Any = slope * (x - x0) + y0
    # If that gives NaN, NumPy tries from the other end, and then checks for a level line.
    line = where(np.isnan(line), slope * (x - x1) + y1, line)
    line = where(np.isnan(line) & (y0 == y1) & ~np.isnan(x), y0, line)
    inside = where(x == x1, y1, where(x == x0, y0, line))
    result = where(x < xp[0], fp[0] if left is None else float(left), inside)
    return fresh(where(x > xp[-1], fp[-1] if right is None else float(right), result).node)
