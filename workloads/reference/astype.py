"""Conversions between dtypes, with a defined answer where NumPy's `astype` has none."""

import numpy as np

from ...memory.info import FLOAT_DTYPES, Array
from .dtypes import extremes


def cast(source: Array, *, out: Array) -> Array:
    """`astype`, except that a float beyond an integer's range saturates, and NaN gives 0."""
    if out.dtype.kind in "iu" and source.dtype in FLOAT_DTYPES and out.size:
        _truncate(source if source.itemsize > 2 else source.astype(np.float32), out)
    else:
        np.copyto(out, source, casting="unsafe")
    return out


def saturate(source: Array, *, out: Array) -> Array:
    """As `cast`, and integers clamp instead of wrapping."""
    if out.dtype.kind in "iu" and source.dtype.kind in "iu":
        given, wanted = np.iinfo(source.dtype), np.iinfo(out.dtype)
        source = np.clip(source, max(given.min, wanted.min), min(given.max, wanted.max))
    return cast(source, out=out)


def _truncate(source: Array, out: Array) -> None:
    lowest, highest = extremes(out.dtype)
    # Both are exact in any float, being powers of two. `highest` is not.
    low, beyond = float(lowest), float(highest + 1)
    if source.min() >= low and source.max() < beyond:
        np.copyto(out, source, casting="unsafe")
        return
    too_high = source >= beyond
    in_range = np.where(too_high | np.isnan(source), 0, np.maximum(source, low))
    np.copyto(out, in_range, casting="unsafe")
    np.copyto(out, highest, where=too_high)
