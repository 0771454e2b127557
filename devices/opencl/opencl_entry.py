"""How users ask for an OpenCL device. Importing this loads no driver."""

from collections.abc import Sequence
from typing import Any

import attrs

from ...errors import ValidationError
from ...memory.system import MemorySystem
from ...runtime.validation import check_count
from ..device import Device, DeviceEntry


@attrs.frozen
class OpenCL(DeviceEntry):
    """An OpenCL device, as an entry of `open_scheduler(devices=[...])`.

    `match` is part of a device's name, or your own `pyopencl.Context`; without it, the best device
    is taken. `queues` is how many kernels may be in flight. `unified=False` treats the device as
    having separate memory, and `unified=True` insists that it uses the host's in place.
    """

    match: Any = None
    queues: int | None = None
    unified: bool | None = None

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.match, str | None) and not hasattr(self.match, "devices"):
            raise ValidationError(
                f"match must be part of a device's name or a pyopencl.Context, not {self.match!r}"
            )
        if self.queues is not None:
            check_count("queues", self.queues)
        if self.unified not in (None, False, True):
            raise ValidationError(f"unified must be None, False or True, not {self.unified!r}")

    def open(self, system: MemorySystem, earlier: Sequence[Device]) -> Device:
        # Here, as pyopencl is slow to load and a pool needs no driver.
        from .discovery.opening import open_matching

        return open_matching(self.match, self.queues, self.unified, system, earlier)
