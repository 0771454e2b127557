"""The step that computes a scan: running sums or products."""

import math
from collections.abc import Hashable

import attrs
import numpy as np

from ....memory.info import DType
from ...reference.elementwise import UFUNCS, Operation


@attrs.frozen
class Scan:
    """An inclusive scan along the middle axis of one dense input, into one dense output."""

    dtype: DType
    shape: tuple[int, int, int]
    #: Add, or multiply for running products.
    operation: Operation = UFUNCS[np.add]

    built_in = True

    @property
    def name(self) -> str:
        return "cumsum" if self.operation.function is np.add else "cumprod"

    @property
    def structure(self) -> Hashable:
        return Scan, self.operation, self.dtype, self.shape[2] == 1

    @property
    def traffic(self) -> int:
        return 2 * math.prod(self.shape) * self.dtype.itemsize

    @property
    def arithmetic(self) -> int:
        return math.prod(self.shape)

    def may_share(self, input: int, output: int) -> bool:
        return False
