"""Describes the OpenCL devices that a default scheduler hasn't opened yet, without loading them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ....errors import DeviceError
from ....memory.allocation.memory_space import MemorySpace
from ....memory.kinds import MemorySource
from ...device import Device
from ..installed import Kinds, driver_files, may_have_driver
from . import probe_results


class Unopened(Device):
    """Stands for a device in `scheduler.devices` and `device=`. Plans use the real one."""

    def __init__(
        self,
        name: str,
        open_all: Callable[[], Sequence[Device]],
        description: str = "not loaded yet",
        sources: int = 0,
    ) -> None:
        self.name = name
        self.description = description
        self.import_flags = self.export_flags = MemorySource(sources)
        self._open_all = open_all

    def reaches(self, space: MemorySpace) -> bool:
        return any(each.name == self.name and each.reaches(space) for each in self._open_all())

    def _is_not_open(self, *arguments: Any, **options: Any) -> NoReturn:
        raise DeviceError(f"{self.name} isn't open")

    refusal = compile = launch = _is_not_open

    def close(self) -> None:
        pass


def summaries(kinds: Kinds) -> list[tuple[str, int]]:
    """The description and the sources of each device. Unless they are remembered, this blocks."""
    if not may_have_driver():
        return []
    if (known := probe_results.recall(_subject(kinds))) is not None:
        return known
    try:  # it may wait for the probes of several drivers
        seconds = 4 * probe_results.PROBE_SECONDS
        return probe_results.ask_script("listing", (kinds,), seconds)
    except DeviceError:
        return []


def remember(kinds: Kinds, devices: Sequence[Device]) -> None:
    probe_results.remember(_subject(kinds), summarise(devices), is_failure=not devices)


def summarise(devices: Sequence[Device]) -> list[tuple[str, int]]:
    return [(each.description, each.import_flags.value) for each in devices]


def _subject(kinds: Kinds) -> str:
    return repr(("devices", kinds, driver_files()))
