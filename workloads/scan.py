"""The step that takes running sums."""

import math
from collections.abc import Hashable

import attrs

from ..memory.info import DType


@attrs.frozen
class Scan:
    """Running sums along the middle axis of one dense input, into one dense output."""

    dtype: DType
    shape: tuple[int, int, int]

    name = "cumsum"
    built_in = True

    @property
    def structure(self) -> Hashable:
        return Scan, self.dtype, self.shape[2] == 1

    @property
    def traffic(self) -> int:
        return 2 * math.prod(self.shape) * self.dtype.itemsize

    @property
    def arithmetic(self) -> int:
        return math.prod(self.shape)

    def may_share(self, input: int, output: int) -> bool:
        return False
