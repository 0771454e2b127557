"""Finds the OpenCL devices, and says why any is left out."""

import functools
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....errors import DeviceError
from ..abilities import target_of
from ..driver import cl, driver_errors, identity_of, is_cpu, label_of
from ..installed import Kinds
from ..quirks.fork import claim_drivers
from ..quirks.pocl_folder import private_pocl_folder
from ..quirks.unknown_cpu import name_the_processor
from .probe_results import ProbeResult, probe_result

_listing = threading.Lock()  # the environment is changed meanwhile


class FoundDevice(NamedTuple):
    device: Any
    #: Its platform's position, and its own there.
    position: tuple[int, int]

    @property
    def label(self) -> str:
        return label_of(self.device)

    def probe(self, fresh: bool = False) -> ProbeResult:
        return probe_result(identity_of(self.device), self.position, fresh)


def list_devices(kinds: Kinds = "all") -> list[FoundDevice]:
    """Every device of those kinds, the best first."""
    claim_drivers()
    with _listing, private_pocl_folder():
        found = _ask_the_drivers()
    if not found:
        raise DeviceError("no OpenCL driver has a device")
    if kinds != "all":
        found = [each for each in found if is_cpu(each.device) == (kinds == "cpus")]
    for each in found:
        name_the_processor(each.device)
    return sorted(found, key=_rank, reverse=True)


def survey(
    found: list[FoundDevice], fresh: bool = False
) -> Iterator[tuple[FoundDevice, ProbeResult]]:
    """Tries each physical device under one driver after another, until one works."""
    drivers: dict[str, FoundDevice] = {}
    for each in found:
        hardware = "the CPU" if is_cpu(each.device) else each.device.name
        other = drivers.get(hardware)
        if other is not None and other.position[0] != each.position[0]:
            yield each, ProbeResult(f"it is the same hardware as {other.label}")
            continue
        result = each.probe(fresh)
        if result.fault is None:
            drivers[hardware] = each
        yield each, result


def choose(match: Any) -> tuple[FoundDevice, ProbeResult]:
    """The device for one `td.OpenCL` entry."""
    found = list_devices()
    if isinstance(match, str):
        matching = [each for each in found if match.casefold() in each.label.casefold()]
    elif match is None:
        matching = found
    else:
        matching = [each for each in found if each.device in match.devices]
    faults: list[str] = []
    for each, result in survey(matching):
        if result.fault is None:
            return each, result
        faults.append(f"{each.label}: {result.fault}")
    reason = "; ".join(faults) or "there are only " + ", ".join(each.label for each in found)
    raise DeviceError(f"no working OpenCL device fits match={match!r}: {reason}")


@functools.cache
def context_of(device: Any, name: str) -> Any:
    """A context that lasts as long as the process, as a GPU's takes much of a second to make.

    Each name has its own: NVIDIA's driver runs the kernels of one context one at a time, whatever
    their queues, but shares the GPU between contexts.
    """
    with driver_errors(f"opening {device.name}"):
        return cl.Context([device])


def _ask_the_drivers() -> list[FoundDevice]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from None
    return [
        FoundDevice(device, (platform_index, device_index))
        for platform_index, platform in enumerate(platforms)
        for device_index, device in enumerate(_devices_of(platform))
    ]


def _devices_of(platform: Any) -> list[Any]:
    try:
        return platform.get_devices()
    except cl.Error:
        return []


def _rank(found: FoundDevice) -> tuple[Any, ...]:
    """GPUs first, then by what they can do. Versions only tell copies of one driver apart."""
    target = target_of(found.device)
    abilities = target.has_subnormals, target.rounds_correctly, target.has_float64
    version = [int(number) for number in re.findall(r"\d+", found.device.driver_version)]
    return not target.is_cpu, abilities, target.compute_units, version
