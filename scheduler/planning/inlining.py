"""Work that is too cheap to plan, and so runs on the spot with plain NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices.cpu.device import CpuPool, quietly
from ...memory.info import Array
from ...runtime.cache import Cache
from ...runtime.metrics import Metrics, now
from ...workloads.ir.dataflow import Call, Dataflow
from ..operands import as_array_at_hand
from .placement import Placement

#: Work with a lower `Dataflow.cost` takes plain NumPy less time than the pool, or than a kernel.
_BELOW_POOL, _BELOW_KERNEL = 250_000, 50_000
#: Between those, a kernel repays its planning only for work that keeps coming back, and only
#: while it wouldn't wait behind long work.
_REPEATS = 8
_KEPT_COUNTS = 4096


class Inlining:
    """Any thread may call: a lost count only puts a plan off."""

    def __init__(
        self, pool: CpuPool | None, has_kernels: bool, placement: Placement, metrics: Metrics
    ) -> None:
        """`has_kernels` says that a device could run kernels on the host's memory instead."""
        #: On whose behalf it runs. With none, nothing does.
        self.pool = pool
        self._always = _BELOW_KERNEL if has_kernels else _BELOW_POOL
        self._placement = placement
        self._metrics = metrics
        self._runs = Cache[Dataflow, list[int]](_KEPT_COUNTS)

    def takes(self, call: Call, outs: Sequence[Any] = ()) -> bool:
        cost = call.dataflow.cost
        if cost > _BELOW_POOL or self.pool is None:
            return False
        is_regular = cost > self._always and self._runs.get(call.dataflow, (0,))[0] >= _REPEATS
        if is_regular and not self._placement.is_host_busy:
            return False
        for tensor in (*call.tensors, *outs):
            is_plain = type(tensor) is np.ndarray and tensor.base is None
            if not is_plain and as_array_at_hand(tensor) is None:
                return False
        return True

    def evaluate(self, call: Call, name: str) -> list[Array]:
        dataflow, metrics, start = call.dataflow, self._metrics, now()
        arrays = [t if type(t) is np.ndarray else as_array_at_hand(t) for t in call.tensors]
        results = quietly(dataflow.evaluate, arrays, call.scalars)
        metrics.count_launch()
        if metrics.listeners and self.pool:
            metrics.report_since(start, name, self.pool.name, "compute", {"inline": "yes"})
        if dataflow.cost > self._always:
            self._runs.put(dataflow, [0])[0] += 1
        return results
