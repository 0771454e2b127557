"""Opens the devices that passed their probe."""

from collections.abc import Sequence
from typing import Any

from ....errors import DeviceError
from ....memory.system import MemorySystem
from ...device import Device, LeftOut, next_name
from ..abilities import target_of
from ..installed import Kinds
from ..opencl_device import OpenCLDevice
from ..quirks import host_memory
from .probe_results import ProbeResult
from .survey import FoundDevice, choose, context_of, list_devices, survey


def open_matching(
    match: Any,
    queues: int | None,
    unified: bool | None,
    system: MemorySystem,
    earlier: Sequence[Device],
) -> OpenCLDevice:
    """The device for one `td.OpenCL` entry."""
    name, (found, result) = next_name("opencl", earlier), choose(match)
    context = context_of(found.device, name) if isinstance(match, str | None) else match
    return _open(name, context, found, result, system, queues, unified)


def open_working(
    system: MemorySystem, earlier: Sequence[Device], kinds: Kinds, fresh: bool
) -> tuple[list[Device], list[LeftOut]]:
    opened, left_out = list[Device](), list[LeftOut]()
    for found, result in survey(list_devices(kinds), fresh):
        if result.fault is not None:
            left_out.append(LeftOut(found.label, result.fault))
            continue
        try:
            context = context_of(found.device, name := next_name("opencl", [*earlier, *opened]))
            opened.append(_open(name, context, found, result, system))
        except DeviceError as error:
            left_out.append(LeftOut(found.label, str(error)))
    return opened, left_out


def _open(
    name: str,
    context: Any,
    found: FoundDevice,
    result: ProbeResult,
    system: MemorySystem,
    queues: int | None = None,
    unified: bool | None = None,
) -> OpenCLDevice:
    can_share = result.is_coherent and host_memory.has_host_memory(found.device)
    if unified and not can_share:
        raise DeviceError(f"unified=True, but {found.label} doesn't share the host's memory")
    target = target_of(found.device, result.divides_exactly)
    unified = can_share if unified is None else unified
    return OpenCLDevice(name, context, found.device, target, system, queues, unified)
