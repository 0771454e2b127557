"""Users' workloads on the pool, split as their hints allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...memory.info import Array, Shape
from ...workloads.ir.extern import Custom
from ...workloads.ir.hints import Hints, Strategy
from ..phase import Phase

_DYNAMIC_TILES_A_THREAD = 8


class UserTiles:
    """A user's workload, cut into tiles. Immutable, so jobs may share it."""

    def __init__(self, custom: Custom, threads: int) -> None:
        if not custom.definition.has_cpu:
            raise UnsupportedError(f"{custom.name} has only an OpenCL kernel: give it cpu=")
        self._custom = custom
        self._shape, hints = custom.output_infos[0].shape, custom.definition.hints
        #: The number of tiles along each split axis.
        self._counts = {} if hints is None else _counts(hints, self._shape, threads)

    def phases(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
    ) -> Sequence[Phase]:
        # Several tiles may write to an output that some split leaves whole, so none may zero it.
        shared = [
            output
            for output in outputs
            if not all(self._is_split(output, axis) for axis in self._counts)
        ]
        is_own = [not any(output is each for each in shared) for output in outputs]

        def run(number: int) -> None:
            tile = self._tile(number)
            arguments = [self._part(array, tile) for array in inputs]
            parts = [self._part(array, tile) for array in outputs]
            for part, own in zip(parts, is_own, strict=True):
                if own:
                    part[...] = np.zeros((), part.dtype)
            self._custom.run_cpu(arguments, parts, scalars)

        def zero(number: int) -> None:
            shared[number][...] = np.zeros((), shared[number].dtype)

        work = Phase(math.prod(self._counts.values()), run)
        return [Phase(len(shared), zero), work] if shared else [work]

    def _tile(self, number: int) -> dict[int, slice]:
        tile: dict[int, slice] = {}
        for axis, count in reversed(self._counts.items()):
            number, position = divmod(number, count)
            length, longer = divmod(self._shape[axis], count)
            start = position * length + min(position, longer)
            tile[axis] = slice(start, start + length + (position < longer))
        return tile

    def _is_split(self, array: Array, axis: int) -> bool:
        return axis < array.ndim and array.shape[axis] == self._shape[axis]

    def _part(self, array: Array, tile: dict[int, slice]) -> Array:
        key = [
            tile[axis] if axis in tile and self._is_split(array, axis) else slice(None)
            for axis in range(array.ndim)
        ]
        return array[*key, ...]


def _counts(hints: Hints, shape: Shape, threads: int) -> dict[int, int]:
    """The grid with the most tiles that the strategy allows, and among those the squarest."""
    wanted = threads * (_DYNAMIC_TILES_A_THREAD if hints.strategy is Strategy.DYNAMIC else 1)
    axes = hints.axes(len(shape))
    grids: list[tuple[int, ...]] = [()]
    for axis in axes:
        most = max(1, shape[axis] // hints.min_size)
        grids = [
            (*grid, count)
            for grid in grids
            for top in [min(most, wanted // math.prod(grid))]
            for count in range(top if axis == axes[-1] else 1, top + 1)
        ]

    def merit(grid: tuple[int, ...]) -> tuple[int, float]:
        sides = [shape[axis] / count for axis, count in zip(axes, grid, strict=True)]
        return math.prod(grid), -sum(sides)

    best = max(grids, key=merit)
    return {axis: count for axis, count in zip(axes, best, strict=True) if count > 1}
