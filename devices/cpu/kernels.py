"""Fused kernels on the pool."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...memory.info import Array
from ...workloads.ir.fused_step import Fused
from ...workloads.ir.grid import Grid
from ...workloads.passes.chunking import split_reductions
from ..stage import Stage
from .arena import aligned
from .evaluator import Evaluator, bytes_per_point
from .listing import Listing
from .routine import Routine
from .tiling import loop_order, tile


def prepare_kernel(kernel: Fused, threads: int) -> Routine:
    listing = Listing(kernel, loop_order(kernel), threads)
    grid = tile(kernel, bytes_per_point(listing), threads)
    parts = math.prod(grid.counts[len(kernel.rows) :])
    if parts == 1:
        return _WholeRows(listing, grid)
    first, second = split_reductions(kernel, parts)
    return _SplitRows(Listing(first, listing.order, threads), grid, parts, second, threads)


class _WholeRows:
    scratch_bytes = 0

    def __init__(self, listing: Listing, grid: Grid) -> None:
        self._evaluator, self._windows = Evaluator(listing, grid), grid.size

    def stages(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
        scratch: Array | None,
    ) -> Sequence[Stage]:
        return [Stage(self._windows, self._evaluator.bind([*inputs, *outputs], scalars))]


class _SplitRows:
    """Each window leaves its part of the folds in scratch memory, for a second kernel to join."""

    def __init__(self, first: Listing, grid: Grid, parts: int, second: Fused, threads: int) -> None:
        self._second = prepare_kernel(second, threads)
        self._shape = parts, math.prod(second.rows)
        self._dtypes = second.inputs[len(first.kernel.inputs) :]
        self._first, self._windows = Evaluator(first, grid, parts, len(self._dtypes)), grid.size
        self._sizes = [aligned(math.prod(self._shape) * each.itemsize) for each in self._dtypes]
        self.scratch_bytes = sum(self._sizes) + self._second.scratch_bytes

    def stages(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
        scratch: Array | None,
    ) -> Sequence[Stage]:
        assert scratch is not None
        partials: list[Array] = []
        for dtype, size in zip(self._dtypes, self._sizes, strict=True):
            partials.append(np.ndarray(self._shape, dtype, scratch))
            scratch = scratch[size:]
        run = self._first.bind([*inputs, *outputs, *partials], scalars)
        joining = self._second.stages([*inputs, *partials], outputs, scalars, scratch)
        return [Stage(self._windows, run), *joining]
