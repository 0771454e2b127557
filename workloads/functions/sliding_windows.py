"""Windows that slide over any number of trailing axes, and convolution by means of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...memory.info import FLOAT_DTYPES, DType
from ..reference.dtypes import widened

#: An image with fewer output positions would leave much of a matrix product's tile empty.
_FEW_PLACES = 64


class Sliding(NamedTuple):
    """The geometry of a sliding window. Each field has an entry for each of the trailing axes."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    margins: Sequence[tuple[int, int]]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.size), 0))

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.size, self.dilations, strict=True))

    def windows(self, x: Any, fill: Any = 0) -> Any:
        """A view of shape `(..., *positions, *size)`, with `fill` in the margins."""
        rank = len(self.size)
        if x.ndim < rank:
            raise ValueError(f"x must have at least {rank} axes, but has shape {x.shape}")
        if any(map(any, self.margins)):
            x = np.pad(x, [*[(0, 0)] * (x.ndim - rank), *self.margins], constant_values=fill)
        spans, padded = self.spans, x.shape[-rank:]
        if any(span > length for span, length in zip(spans, padded, strict=True)):
            raise ValueError(f"a window spans {spans}, but the padded image is only {padded}")
        windows: Any = sliding_window_view(x, spans, self.axes)
        return windows[..., *(slice(None, None, n) for n in (*self.strides, *self.dilations))]

    def sums(self, x: Any) -> Any:
        return self.windows(x).sum(self.axes)


def lowest(dtype: DType) -> Any:
    return -np.inf if dtype in FLOAT_DTYPES else np.iinfo(dtype).min if dtype.kind == "i" else 0


def convolve(images: Any, filters: Any, bias: Any, sliding: Sliding, groups: int) -> Any:
    """Cross-correlates `(batch, channels, ...)` with `(filters, channels // groups, ...)`."""
    (batch, channels, *_), (count, depth, *size) = images.shape, filters.shape
    if groups < 1 or channels != depth * groups or count % groups:
        raise ValueError(f"weight {filters.shape} doesn't fit {channels} channels in {groups=}")
    dtype = np.result_type(images.dtype, filters.dtype)
    wide = widened(dtype) if dtype in FLOAT_DTYPES else np.result_type(dtype, np.int32)
    images, filters = images.astype(wide, copy=False), filters.astype(wide, copy=False)

    windows, rank = sliding.windows(images), len(size)
    places, per_filter = windows.shape[2:-rank], (count, *[1] * rank)
    if depth == 1 and count == groups:
        # A depthwise convolution needs no matrix product, and so no copy of the patches.
        result = (windows * filters.reshape(*per_filter, *size)).sum(sliding.axes, wide)
    else:
        inner, columns = depth * math.prod(size), math.prod(places)
        filters = filters.reshape(groups, count // groups, inner)
        patches = np.moveaxis(windows, sliding.axes, range(2, 2 + rank))
        if columns < min(inner, _FEW_PLACES):
            # Small images are laid side by side, to make one wide matrix.
            patches = np.moveaxis(patches, 0, 1 + rank).reshape(groups, inner, batch * columns)
            result = np.moveaxis((filters @ patches).reshape(count, batch, columns), 1, 0).copy()
        else:
            result = filters @ patches.reshape(batch, groups, inner, columns)
        result = result.reshape(batch, count, *places)
    if bias is not None:
        if bias.shape != (count,):
            raise ValueError(f"bias must have shape {(count,)}, not {bias.shape}")
        result = result + bias.astype(wide, casting="same_kind").reshape(per_filter)
    return result.astype(dtype, copy=False) if dtype in FLOAT_DTYPES else result
