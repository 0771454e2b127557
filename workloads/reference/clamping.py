"""`maximum` and `minimum` against a scalar, through `clip`, whose loop for that is vectorised."""

import functools
from collections.abc import Callable

import numpy as np

from ...memory.info import Array, DType
from .dtypes import extremes


def clips_quickly(dtype: DType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize > 2)


def at_least(x: Array, low: Array, out: Array | None = None) -> Array:
    return x.clip(low, _limits(x.dtype)[1], out)


def at_most(x: Array, high: Array, out: Array | None = None) -> Array:
    return x.clip(_limits(x.dtype)[0], high, out)


BOUNDS: dict[object, Callable[..., Array]] = {np.maximum: at_least, np.minimum: at_most}


@functools.cache
def _limits(dtype: DType) -> list[Array]:
    return [np.asarray(each, dtype) for each in extremes(dtype)]
