"""The tiling of a shape."""

import math
from collections.abc import Sequence

from ....memory.info import Shape
from .geometry import ceil_divide


class Grid:
    """A shape divided into tiles no larger than `block`, numbered in C order."""

    def __init__(self, shape: Shape, block: Sequence[int]) -> None:
        self.shape = shape
        self.counts = tuple(ceil_divide(n, most) for n, most in zip(shape, block, strict=True))
        # Tiles are evened out, so that the last is not much smaller than the rest.
        self.block = tuple(map(ceil_divide, shape, self.counts))
        self.size = math.prod(self.counts)

    def tile(self, number: int) -> list[slice]:
        slices: list[slice] = []
        for dimension in range(len(self.shape) - 1, -1, -1):
            number, position = divmod(number, self.counts[dimension])
            length = self.block[dimension]
            start = position * length
            slices.append(slice(start, min(start + length, self.shape[dimension])))
        slices.reverse()
        return slices
