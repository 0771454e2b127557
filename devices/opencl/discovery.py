"""Finds the OpenCL devices, and says why any is left out."""

import functools
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ...errors import ClosedError, DeviceError
from .caches import private_pocl_cache
from .driver import cl, driver_errors, is_cpu
from .driver_threads import spread, step_back, stepped_back
from .unknown_cpu import name_the_processor
from .verdicts import Verdict, verdict_on

# The process that first used a driver: drivers' threads and state don't survive a fork.
_first_user = os.getpid()
_listing = threading.Lock()  # the environment is changed meanwhile


class Found(NamedTuple):
    device: Any
    #: Its platform's position, and its own there.
    position: tuple[int, int]

    @property
    def label(self) -> str:
        platform = self.device.platform.name.strip()
        return f"{self.device.name.strip()} ({platform} {self.device.driver_version})"

    def verdict(self, fresh: bool = False) -> Verdict:
        return verdict_on(f"{self.label} {self.device.platform.version}", self.position, fresh)


def list_devices() -> list[Found]:
    """Every device, the most promising first."""
    if os.getpid() != _first_user:
        raise ClosedError('OpenCL does not survive a fork: use the "spawn" start method')
    # On a thread of its own, since a raised niceness can't be lowered again.
    with _listing, private_pocl_cache(), ThreadPoolExecutor(1, initializer=step_back) as thread:
        found = thread.submit(_ask_the_drivers).result()
    if not found:
        raise DeviceError("no OpenCL driver has a device")
    for each in found:
        name_the_processor(each.device)
    return sorted(found, key=_promise, reverse=True)


def survey(found: list[Found], fresh: bool = False) -> Iterator[tuple[Found, Verdict]]:
    """Tries each physical device under one driver after another, until one works."""
    drivers: dict[str, Found] = {}
    for each in found:
        hardware = "the CPU" if is_cpu(each.device) else each.device.name
        other = drivers.get(hardware)
        if other is not None and other.position[0] != each.position[0]:
            yield each, Verdict(f"it is the same hardware as {other.label}")
            continue
        verdict = each.verdict(fresh)
        if verdict.fault is None:
            drivers[hardware] = each
        yield each, verdict


def choose(match: Any) -> tuple[Found, Verdict]:
    """The device for one `td.OpenCL` entry."""
    found = list_devices()
    if isinstance(match, str):
        matching = [each for each in found if match.casefold() in each.label.casefold()]
    elif match is None:
        matching = found
    else:
        matching = [each for each in found if each.device in match.devices]
    faults: list[str] = []
    for each, verdict in survey(matching):
        if verdict.fault is None:
            return each, verdict
        faults.append(f"{each.label}: {verdict.fault}")
    reason = "; ".join(faults) or "there are only " + ", ".join(each.label for each in found)
    raise DeviceError(f"no working OpenCL device fits match={match!r}: {reason}")


@functools.cache
def context_of(device: Any, name: str) -> Any:
    """It lasts as long as the process, as a GPU's takes a good part of a second to make.

    Each name has its own: NVIDIA's driver runs the kernels of one context one at a time, whatever
    their queues, but shares the GPU between contexts.
    """
    with driver_errors(f"opening {device.name}"):
        return cl.Context([device])


def _ask_the_drivers() -> list[Found]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from None
    return [
        Found(device, (platform_index, device_index))
        for platform_index, platform in enumerate(platforms)
        for device_index, device in enumerate(_devices_of(platform))
    ]


def _devices_of(platform: Any) -> list[Any]:
    earlier = stepped_back()
    try:
        devices = platform.get_devices()
    except cl.Error:
        return []
    if all(map(is_cpu, devices)):
        spread(stepped_back() - earlier)
    return devices


def _promise(found: Found) -> tuple[bool, int, list[int]]:
    device = found.device
    version = [int(number) for number in re.findall(r"\d+", device.driver_version)]
    return not is_cpu(device), device.max_compute_units, version
