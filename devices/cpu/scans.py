"""Running sums on the pool, added in NumPy's order so that they are bit for bit NumPy's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...memory.info import Array
from ...workloads.ir.grid import Grid
from ...workloads.ir.scan_step import Scan
from ..stage import Stage

#: About two milliseconds of `np.cumsum`.
WINDOW_POINTS = 1 << 19
#: From this width on, adding row to row beats `np.cumsum`, which goes down one column at a time.
WIDE = 256
#: NumPy keeps the GIL while it sums up to this many lines, unless it is given one that is longer.
_FEW_LINES = 500


class ScanRoutine:
    scratch_bytes = 0

    def __init__(self, scan: Scan, threads: int) -> None:
        self._ufunc: Any = scan.operation.function
        self._shape = outer, length, inner = scan.shape
        width = min(inner, max(8 * WIDE, min(WINDOW_POINTS // length, inner // threads)))
        self._run_length = max(1, min(length, WINDOW_POINTS // width))
        height = max(1, WINDOW_POINTS // (self._run_length * width))
        self._grid = Grid((outer, inner), (height, width))

    def stages(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
        scratch: Array | None,
    ) -> Sequence[Stage]:
        source, target = inputs[0].reshape(self._shape), outputs[0].reshape(self._shape)

        def run(start: int, number: int) -> None:
            outer, inner = self._grid.tile(number)
            terms, sums = source[outer, :, inner], target[outer, :, inner]
            stop = min(start + self._run_length, self._shape[1])
            _accumulate(self._ufunc, terms, sums, start, stop)

        starts = range(0, self._shape[1], self._run_length)
        return [Stage(self._grid.size, functools.partial(run, start)) for start in starts]


def _accumulate(ufunc: np.ufunc, terms: Array, sums: Array, start: int, stop: int) -> None:
    """Fills `sums[:, start:stop]`, going on from the sums before them."""
    if terms.shape[2] >= WIDE:
        if start == 0:
            sums[:, 0] = terms[:, 0]
        for row in range(max(start, 1), stop):
            ufunc(sums[:, row - 1], terms[:, row], out=sums[:, row])
        return
    run, target = terms[:, start:stop], sums[:, start:stop]
    if start:
        run = run.copy()
        run[:, 0] = ufunc(sums[:, start - 1], run[:, 0])
    outer, length, inner = run.shape
    if outer * inner > _FEW_LINES or length <= _FEW_LINES:
        ufunc.accumulate(run, 1, sums.dtype, target)
    else:
        for row, column in np.ndindex(outer, inner):
            ufunc.accumulate(run[row, :, column], 0, sums.dtype, target[row, :, column])
