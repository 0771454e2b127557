"""Opens a scheduler's devices."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import TreadleError, ValidationError
from ..memory.system import MemorySystem
from .cpu.device import CpuPool
from .cpu.options import Cpu
from .device import Device, LeftOut
from .opencl.options import OpenCL

logger = logging.getLogger("treadle")


class Roster(NamedTuple):
    devices: tuple[Device, ...]
    pool: CpuPool | None
    left_out: tuple[LeftOut, ...]


def check_entries(entries: Any) -> Sequence[Cpu | OpenCL] | None:
    if entries is None:
        return None
    given: Any = entries if type(entries) in (list, tuple) else ()
    if not given or not all(isinstance(entry, Cpu | OpenCL) for entry in given):
        raise ValidationError(
            f"devices must be a list like [td.Cpu(), td.OpenCL()], not {entries!r}"
        )
    return tuple(given)


def open_devices(
    entries: Sequence[Cpu | OpenCL] | None, system: MemorySystem, retry_failed: bool = False
) -> Roster:
    """Blocks. By default, the pool and each OpenCL device that works."""
    devices: list[Device] = []
    left_out: list[LeftOut] = []
    with contextlib.ExitStack() as on_failure:
        for device in _open_each(entries, system, retry_failed, left_out):
            on_failure.callback(device.close)
            devices.append(device)
        on_failure.pop_all()
    for each in left_out:
        logger.info("not using %s: %s", *each)
    pool = next((device for device in devices if isinstance(device, CpuPool)), None)
    return Roster(tuple(devices), pool, tuple(left_out))


def _open_each(
    entries: Sequence[Cpu | OpenCL] | None,
    system: MemorySystem,
    retry_failed: bool,
    left_out: list[LeftOut],
) -> Iterator[Device]:
    pools = 0
    for entry in entries or [Cpu()]:
        if isinstance(entry, Cpu):
            yield CpuPool(f"cpu:{pools}" if pools else "cpu", entry, system)
            pools += 1
        else:
            # Imported here, as pyopencl is slow to load and a pool alone needs no driver.
            from .opencl.opening import open_entry

            yield open_entry(entry, system)
    if entries is None:
        try:
            from .opencl.opening import open_working

            yield from open_working(system, retry_failed, left_out.append)
        except (ImportError, TreadleError) as error:
            left_out.append(LeftOut("OpenCL", str(error)))
