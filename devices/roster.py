"""Opens a scheduler's devices."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import TreadleError, ValidationError
from ..memory.system import MemorySystem
from .cpu.device import CpuPool
from .cpu.options import Cpu
from .device import Device, DeviceEntry, LeftOut
from .opencl.quirks import fork  # noqa: F401  # pyright: ignore[reportUnusedImport]

logger = logging.getLogger("treadle")


class Roster(NamedTuple):
    devices: tuple[Device, ...]
    pool: CpuPool | None
    left_out: tuple[LeftOut, ...]


def check_entries(entries: Any) -> Sequence[DeviceEntry] | None:
    if entries is None:
        return None
    given: Any = entries if type(entries) in (list, tuple) else ()
    if not given or not all(isinstance(entry, DeviceEntry) for entry in given):
        raise ValidationError(
            f"devices must be a list like [td.Cpu(), td.OpenCL()], not {entries!r}"
        )
    return tuple(given)


def open_devices(
    entries: Sequence[DeviceEntry] | None, system: MemorySystem, retry_failed: bool = False
) -> Roster:
    """Blocks. By default, the pool and each OpenCL device that works."""
    devices: list[Device] = []
    left_out: list[LeftOut] = []
    with contextlib.ExitStack() as on_failure:
        for device in _open_each(entries, system, devices, retry_failed, left_out):
            on_failure.callback(device.close)
            devices.append(device)
        on_failure.pop_all()
    for each in left_out:
        logger.info("not using %s: %s", *each)
    pool = next((device for device in devices if isinstance(device, CpuPool)), None)
    return Roster(tuple(devices), pool, tuple(left_out))


def _open_each(
    entries: Sequence[DeviceEntry] | None,
    system: MemorySystem,
    earlier: Sequence[Device],
    retry_failed: bool,
    left_out: list[LeftOut],
) -> Iterator[Device]:
    for entry in entries or [Cpu()]:
        yield entry.open(system, earlier)
    if entries is None:
        try:
            from .opencl.opening import open_working

            yield from open_working(system, earlier, retry_failed, left_out.append)
        except (ImportError, TreadleError) as error:
            left_out.append(LeftOut("OpenCL", str(error)))
