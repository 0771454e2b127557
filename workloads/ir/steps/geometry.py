"""Arithmetic on lengths and strides."""

import math
from collections.abc import Iterable, Sequence

from ....memory.info import Shape, Strides


def ceil_divide(total: int, size: int) -> int:
    return -(-total // size)


def pick(items: Sequence[int], dimensions: Iterable[int]) -> tuple[int, ...]:
    return tuple([items[dimension] for dimension in dimensions])


def by_stride(strides: Strides) -> list[int]:
    """The dimensions along which an access moves, from its longest stride to its shortest."""
    moving = [dimension for dimension, stride in enumerate(strides) if stride]
    return sorted(moving, key=lambda dimension: -abs(strides[dimension]))


def counting(shape: Shape, dimensions: Sequence[int]) -> Strides:
    """Dense strides over `dimensions`, the last one fastest, and 0 for all other dimensions."""
    strides, stride = [0] * len(shape), 1
    for dimension in reversed(dimensions):
        strides[dimension] = stride
        stride *= shape[dimension]
    return tuple(strides)


def coalesce(
    shape: Shape, dimensions: Iterable[int], layouts: Sequence[Strides]
) -> tuple[list[int], list[int]]:
    """Drops lengths of 1 from `dimensions`, and merges neighbours contiguous in every layout.

    Returns the lengths that remain, and for each the dimension whose strides it has.
    """
    lengths: list[int] = []
    kept: list[int] = []
    for dimension in dimensions:
        length = shape[dimension]
        if length == 1:
            continue
        if kept and all(strides[kept[-1]] == strides[dimension] * length for strides in layouts):
            lengths[-1] *= length
            kept[-1] = dimension
        else:
            lengths.append(length)
            kept.append(dimension)
    return lengths, kept


def touched(shape: Shape, strides: Strides) -> int:
    """How many elements an access visits, counting broadcast ones once."""
    return math.prod(length for length, stride in zip(shape, strides, strict=True) if stride)
