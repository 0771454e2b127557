"""Handlers that are formulas in other recorded functions, in NumPy's own order of operations."""

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from .....memory.info import as_shape, dense_strides
from ...registry import HANDLERS, Handler, implements
from ...tracers import nodes
from ...tracers.recording import current
from ...tracers.refusals import BadType
from ...tracers.tracer import Tracer, as_tracer, fresh, fresh_array
from ..reshaping import along
from ..ufuncs import require

#: `isin` is recorded as a comparison with every member, where NumPy would sort.
_MOST_MEMBERS = 256


@implements(np.isposinf)
def is_positive_infinity(x: Any) -> Any:
    return np.isinf(x) & (x > 0)


@implements(np.isneginf)
def is_negative_infinity(x: Any) -> Any:
    return np.isinf(x) & (x < 0)


@implements(np.fix)
def fix(x: Any) -> Any:
    return np.trunc(x)


@implements(np.sinc)
def sinc(x: Any) -> Any:
    exact = np.pi * x
    angle = cast(Any, np.where(exact, exact, cast(Any, np.finfo(exact.dtype)).eps))
    return np.sin(angle) / angle


@implements(np.select)
def select(conditions: Sequence[Any], choices: Sequence[Any], default: Any = 0) -> Tracer:
    if len(conditions) != len(choices) or not len(choices):
        raise ValueError("give a choice for each condition, and at least one")
    values = [v if type(v) in (int, float) else as_tracer(v) for v in (*choices, default)]
    dtype = np.result_type(*values)
    current().require_dtype(dtype)
    *chosen, result = (nodes.cast(as_tracer(value).node, dtype) for value in values)
    for condition, choice in zip(map(as_tracer, conditions[::-1]), chosen[::-1], strict=True):
        if condition.dtype != nodes.BOOL:
            raise BadType(f"a condition must be bool, not {condition.dtype}")
        result = nodes.select(condition.node, choice, result)
    return fresh_array(result)


@implements(np.polyval)
def polyval(coefficients: Any, x: Any) -> Any:
    terms: Any = as_tracer(coefficients)
    x = as_tracer(x)
    return functools.reduce(lambda total, term: total * x + term, terms, np.zeros_like(x))


@implements(np.gradient)
def gradient(x: Any, *spacings: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if any(map(np.ndim, spacings)) or len(spacings) not in (0, 1, len(axes)):
        current().refuse("gradient is recorded only for one spacing along each axis")
    x = x.astype(np.float64) if x.dtype.kind in "iu" else x
    slopes: list[Any] = []
    for each, step in zip(axes, (spacings or (1.0,)) * len(axes), strict=False):
        if x.shape[each] < 2:
            raise ValueError(f"axis {each} of {x.shape} must have at least two elements")
        spans = [((1, 2), (0, 1), 1), ((2, None), (0, -2), 2.0), ((-1, None), (-2, -1), 1)]
        parts = [
            (x[along(each, slice(*to))] - x[along(each, slice(*start))]) / (width * step)
            for to, start, width in spans
        ]
        slopes.append(np.concatenate([part.astype(x.dtype) for part in parts], each))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.correlate)
def correlate(signal: Any, taps: Any, mode: str = "valid") -> Any:
    signal, taps = as_tracer(signal), as_tracer(taps)
    if signal.ndim != 1 or taps.ndim != 1 or not signal.size or not taps.size:
        raise ValueError(f"give two vectors that aren't empty, not {signal.shape}, {taps.shape}")
    if taps.size > signal.size:
        return correlate(taps, signal, mode)[::-1].copy()
    count = taps.size
    margins = {"valid": (0, 0), "same": (count // 2, (count - 1) // 2), "full": (count - 1,) * 2}
    if mode not in margins:
        raise ValueError(f"mode must be 'valid', 'same' or 'full', not {mode!r}")
    before, after = margins[mode]
    terms = cast(Any, sliding_window_view(signal, count)) * taps
    parts = [terms.sum(1, terms.dtype)]
    if before:
        parts.insert(0, _overhanging(signal[: count - 1], taps, before, 0))
    if after:
        parts.append(_overhanging(signal[1 - count :], taps, 0, after))
    return np.concatenate(parts)


def _overhanging(end: Any, taps: Any, before: int, after: int) -> Any:
    """The outputs where the taps overhang the signal. Padding is masked, as 0 * inf is NaN."""
    windows: Any = sliding_window_view(np.pad(end, (before, after)), taps.size)
    positions: Any = sliding_window_view(
        cast(Any, fresh(nodes.iota(before + end.size + after))), taps.size
    )
    terms = windows * taps
    return terms.sum(1, terms.dtype, where=positions >= before if before else positions < end.size)


@implements(np.convolve)
def convolve(signal: Any, taps: Any, mode: str = "full") -> Any:
    pair: list[Any] = [np.atleast_1d(each) for each in (signal, taps)]
    longer, shorter = sorted(pair, key=len, reverse=True)
    return correlate(longer, shorter[::-1], mode)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_tracer(y)
    if x is not None:
        x = as_tracer(x)
        if x.ndim == 1:
            dx = np.diff(x).reshape(x.size - 1, *[1] * (y.ndim - 1 - axis % max(y.ndim, 1)))
        else:
            dx = np.diff(x, axis=axis)
    own = normalize_axis_index(axis, y.ndim)  # `dx` may have more axes than `y`.
    return (dx * (y[along(own, slice(1, None))] + y[along(own, slice(-1))]) / 2.0).sum(axis)


@implements(np.isin)
def isin(x: Any, members: Any, *, invert: bool = False) -> Any:
    x, members = as_tracer(x), as_tracer(members)
    if members.size > _MOST_MEMBERS:
        current().refuse(f"isin is recorded for at most {_MOST_MEMBERS} values")
    return fresh_array(((x[..., None] == members.ravel()).any(-1) != invert).node)


@implements(np.cross)
def cross(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    if a.shape[-1:] != (3,) or b.shape[-1:] != (3,):
        current().refuse("cross is recorded only for vectors of three elements")
    pairs = ((1, 2), (2, 0), (0, 1))
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], -1)


@implements(np.cov)
def cov(
    x: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Any:
    tables: list[Any] = [as_tracer(each) for each in (x, y) if each is not None]
    if any(table.ndim not in (1, 2) or not table.size for table in tables):
        current().refuse("cov is recorded only for vectors and matrices that aren't empty")
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof must be an integer, not {ddof}")
    if not rowvar and any(table.ndim == 2 and len(table) == 1 for table in tables):
        current().refuse("cov is not recorded for a single observation")
    rows: Any = np.vstack([table if rowvar else table.T for table in tables]).astype(np.float64)
    centred = rows - rows.mean(1, keepdims=True)
    freedom = rows.shape[1] - (int(not bias) if ddof is None else ddof)
    return (centred @ centred.T * (1 / freedom if freedom > 0 else np.inf)).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviations = np.sqrt(covariance.diagonal())
    return (covariance / deviations[:, None] / deviations).clip(-1, 1)


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = as_tracer(a), as_tracer(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - each.ndim) + each.shape for each in (a, b))
    blocks = a.reshape([n for length in left for n in (length, 1)])
    within = b.reshape([n for length in right for n in (1, length)])
    shape = [m * n for m, n in zip(left, right, strict=True)]
    return fresh(nodes.reshape((blocks * within).node, shape))


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    lengths = as_shape(shape)
    if indices.dtype.kind not in "iu" or not lengths or 0 in lengths:
        current().refuse("this form of unravel_index is not recorded")
    indices, size = indices.astype(np.int64), math.prod(lengths)
    require((indices < 0) | (indices >= size), ValueError, f"an index is outside shape {lengths}")
    return tuple(
        indices // step % n for step, n in zip(dense_strides(lengths), lengths, strict=True)
    )


@implements(np.trace)
def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return x.diagonal(offset, axis1, axis2).sum(-1, dtype)


@implements(np.diag)
def diag(x: Any, k: int = 0) -> Any:
    if x.ndim not in (1, 2):
        raise ValueError(f"give a vector or a matrix, not {x.shape}")
    if x.ndim == 2:
        return x.diagonal(k)
    columns = np.pad(x, (max(k, 0), max(-k, 0)))
    return np.triu(np.tril(columns, k), k)


@implements(np.meshgrid)
def meshgrid(*vectors: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines: list[Any] = [as_tracer(vector) for vector in vectors]
    grids = [
        line.reshape([line.size if each == axis else 1 for each in range(len(axes))])
        for line, axis in zip(lines, axes, strict=True)
    ]
    return tuple(grid.copy() for grid in (grids if sparse else np.broadcast_arrays(*grids)))


def _centring(sign: int) -> Handler:
    def shift(x: Any, axes: Any = None) -> Any:
        axes = range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], tuple(axes))

    return shift


def _splitting(axis: int, least: int) -> Handler:
    def split(x: Any, indices_or_sections: Any) -> Any:
        normalize_axis_index(least - 1, x.ndim)
        return np.split(x, indices_or_sections, min(axis, x.ndim - 1))

    return split


def _outer(ufunc: np.ufunc) -> Handler:
    def outer(a: Any, b: Any) -> Any:
        a, b = as_tracer(a), as_tracer(b)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)

    return outer


HANDLERS.update({np.fft.fftshift: _centring(1), np.fft.ifftshift: _centring(-1)})
HANDLERS.update(
    {np.vsplit: _splitting(0, 2), np.hsplit: _splitting(1, 1), np.dsplit: _splitting(2, 3)}
)
_TABULATED = (np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.equal)
HANDLERS.update({(ufunc, "outer"): _outer(ufunc) for ufunc in _TABULATED})
