"""How users ask for a CPU pool."""

from collections.abc import Sequence

import attrs

from ...memory.system import MemorySystem
from ..device import Device, DeviceEntry, next_name
from .cpu_pool import CpuPool
from .pool_settings import PoolSettings


@attrs.frozen
class Cpu(PoolSettings, DeviceEntry):
    """The CPU pool, as an entry of `open_scheduler(devices=[...])`.

    `THREADS` has a worker for each core that the process may use, unless `threads` says otherwise.
    `SINGLE` has one, so jobs run in a repeatable order. `OPENMP` has one too, and gives `threads`
    to the BLAS and OpenMP runtimes. `CUSTOM` runs everything on `executor`, which stays yours to
    shut down. `affinity` lists the cores that workers may run on.
    """

    def open(self, system: MemorySystem, earlier: Sequence[Device]) -> Device:
        return CpuPool(next_name("cpu", earlier).removesuffix(":0"), self, system)
