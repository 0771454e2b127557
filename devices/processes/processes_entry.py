"""How users ask for worker processes."""

from collections.abc import Sequence

import attrs

from ...memory.system import MemorySystem
from ...runtime.validation import check_count
from ..device import Device, DeviceEntry, next_name
from .process_pool import ProcessPool


@attrs.frozen
class Processes(DeviceEntry):
    """Worker processes, as an entry of `open_scheduler(devices=[...])`.

    They run the plain functions that ask for `device="process"`. There are up to `workers`, by
    default one for each core that this process may use, and each starts when it is first needed.
    """

    workers: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.workers is not None:
            check_count("workers", self.workers)

    def open(self, system: MemorySystem, earlier: Sequence[Device]) -> Device:
        name = next_name("process", earlier).removesuffix(":0")
        return ProcessPool(name, self.workers, system)
