"""Turns what discovery found into devices."""

from collections.abc import Sequence

from ...errors import DeviceError
from ...memory.system import MemorySystem
from ..device import Device, LeftOut, next_name
from .device import OpenCLDevice
from .discovery import choose, context_of, list_devices, survey
from .installed import Kinds
from .options import OpenCL


def open_entry(entry: OpenCL, system: MemorySystem, earlier: Sequence[Device]) -> OpenCLDevice:
    name, (found, result) = next_name("opencl", earlier), choose(entry.match)
    is_named = isinstance(entry.match, str | None)
    context = context_of(found.device, name) if is_named else entry.match
    return OpenCLDevice(name, entry, context, found, result, system)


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
            opened.append(OpenCLDevice(name, OpenCL(), context, found, result, system))
        except DeviceError as error:
            left_out.append(LeftOut(found.label, str(error)))
    return opened, left_out
