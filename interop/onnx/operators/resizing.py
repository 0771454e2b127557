"""Resampling. Where each element comes from, and with what weight, is worked out on the host."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ....memory.info import FLOAT_DTYPES, Array
from ....workloads import functions as td
from ....workloads.functions.coercion import as_float
from .table import Data, Plain, operator

Transformation: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _origins(
    how: Transformation, old: int, new: int, scale: float, start: float, end: float
) -> Array:
    """Where on the old axis each element of the new one lies."""
    places = np.arange(new, dtype=np.float64)
    centred = (places + 0.5) / scale - 0.5
    match how:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - new / (old * scale))
        case "pytorch_half_pixel":
            return centred if new > 1 else places
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "align_corners":
            return places * (old - 1) / (new - 1) if new > 1 else places
        case "asymmetric":
            return places / scale
        case "tf_crop_and_resize":
            share = places / (new - 1) if new > 1 else places + 0.5
            return (start + share * (end - start)) * (old - 1)


def _nearest(origins: Array, rounding: Rounding) -> Array:
    origins = origins.round(9)  # or an origin that is exactly on a boundary may fall short of it
    match rounding:
        case "round_prefer_floor":
            return np.ceil(origins - 0.5)
        case "round_prefer_ceil":
            return np.floor(origins + 0.5)
        case "floor":
            return np.floor(origins)
        case "ceil":
            return np.ceil(origins)


def _taps(origins: Array, stretch: float, cubic: float | None) -> tuple[Array, Array]:
    """For each origin, a row of its neighbours and a row of their weights."""
    reach = math.ceil(stretch * (1 if cubic is None else 2))
    neighbours = np.floor(origins)[:, None] + np.arange(1 - reach, 1 + reach)
    d = abs(neighbours - origins[:, None]) / stretch
    if cubic is None:
        return neighbours, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return neighbours, np.where(d <= 1, near, np.where(d < 2, far, 0))


def _targets(
    lengths: list[int], scales: Any, sizes: Any, policy: str
) -> tuple[list[int], list[float]]:
    if not sizes:
        return [math.floor(n * scale) for n, scale in zip(lengths, scales, strict=True)], scales
    scales = [size / n if n else 1.0 for n, size in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [math.floor(n * scale + 0.5) for n in lengths], [scale] * len(lengths)


@operator("Resize")
def resize(
    x: Data,
    roi: Plain = None,
    scales: Plain = None,
    sizes: Plain = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Any:
    chosen = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    sizes, scales = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    ranges = np.reshape(roi, (2, -1)).T.tolist() if crops and roi else [(0, 1)] * len(chosen)
    result, is_outside = x, np.False_
    for axis, old, new, scale, ends in zip(chosen, lengths, sizes, scales, ranges, strict=True):
        origins = _origins(coordinate_transformation_mode, old, new, scale, *ends)
        if origins.tolist() == list(range(old)):
            continue
        trailing = (1,) * (x.ndim - axis - 1)
        is_outside = is_outside | ((origins < 0) | (origins > old - 1)).reshape(new, *trailing)
        if mode == "nearest":
            picks = _nearest(origins, nearest_mode).astype(np.int64)
            result = np.take(result, picks, axis, mode="clip")
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        neighbours, weights = _taps(origins, stretch, cubic_coeff_a if mode == "cubic" else None)
        if exclude_outside:
            weights = np.where((neighbours < 0) | (neighbours >= old), 0, weights)
        weights = (weights / weights.sum(1, keepdims=True)).reshape(*weights.shape, *trailing)
        nearby, _ = as_float(np.take(result, neighbours.astype(np.int64), axis, mode="clip"))
        result = (nearby * weights.astype(nearby.dtype)).sum(axis + 1)
    if crops:
        result = np.where(is_outside, result.dtype.type(extrapolation_value), result)
    is_rounded = x.dtype not in FLOAT_DTYPES and result.dtype in FLOAT_DTYPES
    return td.cast(np.rint(result) if is_rounded else result, x.dtype)


@operator("Resize", until=10)
@operator("Upsample")
def upsample(x: Data, scales: Plain, *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    options: Any = {"coordinate_transformation_mode": "asymmetric", "mode": mode}
    for axis, scale in enumerate(scales):
        rounding = "floor" if scale >= 1 else "ceil"
        x = resize(x, None, [scale], axes=[axis], nearest_mode=rounding, **options)
    return x
