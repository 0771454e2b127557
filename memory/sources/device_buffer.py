"""Memory that is on a device already."""

from ...errors import MemoryImportError
from ..allocation.memory_space import Borrowed
from ..kinds import MemorySource
from ..system import MemorySystem


def borrow(system: MemorySystem, obj: object, source: MemorySource | None) -> Borrowed | None:
    if not any(kind.__module__.startswith("pyopencl") for kind in type(obj).__mro__):
        return None
    if not system.device_spaces:
        system.open_all_devices()
    for space in system.device_spaces:
        if (borrowed := space.adopt(obj)) is not None:
            return borrowed
    raise MemoryImportError(
        f"this {type(obj).__name__} is no buffer in the context of any of the scheduler's devices:"
        " open the scheduler with devices=[td.Cpu(), td.OpenCL(your_context)]"
    )
