"""Which work is too cheap to plan, and so runs on the spot with plain NumPy."""

from collections import Counter

from ...workloads.dataflow import Dataflow

#: Work with a lower `Dataflow.cost` takes plain NumPy less time than the pool, or than a kernel.
_BELOW_POOL, _BELOW_KERNEL = 250_000, 80_000
#: Between those, a kernel repays its planning only for work that keeps coming back.
_REPEATS = 8
_KEPT_COUNTS = 4096


class Inlining:
    """Any thread may call: a lost count only puts a plan off."""

    def __init__(self, has_kernels: bool) -> None:
        """`has_kernels` says that a device could run kernels on the host's memory instead."""
        self._always = _BELOW_KERNEL if has_kernels else _BELOW_POOL
        self._runs = Counter[Dataflow]()

    def suits(self, dataflow: Dataflow) -> bool:
        cost = dataflow.cost
        return cost <= self._always or (cost <= _BELOW_POOL and self._runs[dataflow] < _REPEATS)

    def count(self, dataflow: Dataflow) -> None:
        if dataflow.cost > self._always:
            if len(self._runs) >= _KEPT_COUNTS:
                self._runs.clear()
            self._runs[dataflow] += 1
