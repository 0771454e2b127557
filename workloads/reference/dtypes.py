"""Facts about dtypes on which tracing, the functions and the devices must agree."""

import functools

import numpy as np

from ...memory.info import FLOAT_DTYPES, HALF_DTYPES, DType

_FLOAT32: DType = np.dtype(np.float32)


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done, and its sums are kept."""
    return _FLOAT32 if dtype in HALF_DTYPES else dtype


def part_of(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_of(dtype: DType) -> DType:
    return np.dtype(f"c{dtype.itemsize * 2}")


@functools.cache
def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a dtype."""
    if dtype in FLOAT_DTYPES:
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
