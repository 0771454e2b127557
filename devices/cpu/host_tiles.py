"""Host steps on the pool, a few rows at a time."""

from collections.abc import Sequence
from typing import Any

from ...memory.info import Array
from ...workloads.ir.host_step import HostStep
from ..phase import Phase

#: A tile's operands and NumPy's copies of them stay in a core's cache.
_TILE_BYTES = 512 << 10


class HostTiles:
    """Immutable, so any number of jobs may use it at once."""

    def __init__(self, step: HostStep, threads: int) -> None:
        self._step = step
        row_bytes = max(step.traffic // step.rows, 1)
        self._rows = min(max(_TILE_BYTES // row_bytes, 1), step.rows)
        self._count = -(-step.rows // self._rows)
        #: What NumPy allocates meanwhile, which counts as working memory: about a tile each.
        self.scratch_bytes = min(threads, self._count) * self._rows * row_bytes // 2

    def phases(
        self, inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]
    ) -> Sequence[Phase]:
        def run(number: int) -> None:
            rows = slice(number * self._rows, (number + 1) * self._rows)
            self._step.run_cpu([x[rows] for x in inputs], [x[rows] for x in outputs], scalars)

        return [Phase(self._count, run)]
