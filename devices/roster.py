"""Opens a scheduler's devices."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from ..errors import TreadleError, ValidationError
from ..memory.system import MemorySystem
from .cpu.cpu_entry import Cpu
from .cpu.cpu_pool import CpuPool
from .device import Device, DeviceEntry, LeftOut, next_name
from .executor import HostExecutor
from .opencl.discovery import on_demand
from .opencl.installed import Kinds, may_have_gpu

# These two register handlers, which must be there before any fork or scheduler.
from .opencl.quirks import fork, pocl_folder  # noqa: F401  # pyright: ignore[reportUnusedImport]
from .processes.processes_entry import Processes

logger = logging.getLogger("treadle")


def check_entries(entries: Any) -> Sequence[DeviceEntry] | None:
    if entries is None:
        return None
    given: Any = entries if type(entries) in (list, tuple) else ()
    if not given or not all(isinstance(entry, DeviceEntry) for entry in given):
        raise ValidationError(
            f"devices must be a list like [td.Cpu(), td.OpenCL()], not {entries!r}"
        )
    return tuple(given)


class Roster:
    """By default, the pool and each GPU that works. A CPU's OpenCL driver is opened on demand.

    The lock guards that opening, which only appends to `devices`.
    """

    def __init__(
        self, entries: Sequence[DeviceEntry] | None, system: MemorySystem, fresh: bool = False
    ) -> None:
        """Blocks. With `fresh`, no remembered probe result is used."""
        #: The devices that are open.
        self.devices: list[Device] = []
        self.left_out: list[LeftOut] = []
        self._system = system
        self._fresh = fresh
        self._lock = threading.Lock()
        self._deferred: Kinds = "all"
        try:
            for entry in entries or [Cpu()]:
                self.devices.append(entry.open(system, self.devices))
            if entries is None and may_have_gpu():
                self._open_opencl("gpus")
                self._deferred = "cpus"
        except BaseException:
            for device in self.devices:
                device.close()
            raise
        #: Those that the scheduler may choose by itself.
        self.at_start = tuple(each for each in self.devices if each.is_automatic)
        #: Those that a job has to name. A default scheduler has them without listing them.
        self.by_name = tuple(each for each in self.devices if not each.is_automatic)
        if entries is None:
            self.by_name = (Processes().open(system, ()),)
        #: Those that run plain functions, in the order in which a job that names none gets them.
        self.executors = [
            each for each in (*self.at_start, *self.by_name) if isinstance(each, HostExecutor)
        ]
        self.at_start = self.at_start or self.by_name
        self.pool = next((each for each in self.devices if isinstance(each, CpuPool)), None)
        self._is_default = self._may_open_more = self._needs_listing = entries is None
        #: The devices that open on demand: placeholders, until `open_all` replaces them.
        self.on_demand: Sequence[Device] = ()
        if entries is None:
            name = next_name("opencl", self.devices)
            self.on_demand = [on_demand.Unopened(name, self.open_all)]
        system.open_all_devices = self.open_all

    def listing(self) -> tuple[Device, ...]:
        """Every device, open or not. It blocks while a driver is probed for the first time."""
        if self._needs_listing:
            found = [] if fork.is_inherited() else on_demand.summaries(self._deferred)
            listed = list(self.at_start)
            for summary in found:
                name = next_name("opencl", listed)
                listed.append(on_demand.Unopened(name, self.open_all, *summary))
            with self._lock:
                if self._needs_listing:
                    self.on_demand, self._needs_listing = listed[len(self.at_start) :], False
        return (*self.at_start, *self.on_demand) if self._is_default else tuple(self.devices)

    def open_all(self) -> Sequence[Device]:
        """Every device that works. The first call blocks while drivers load."""
        with self._lock:
            if self._may_open_more:
                opened = self._open_opencl(self._deferred)
                if not fork.is_inherited():
                    on_demand.remember(self._deferred, opened)
                self.on_demand = self.devices[len(self.at_start) :]
                self._may_open_more = self._needs_listing = False
        return self.devices

    def stop_opening(self) -> Sequence[Device]:
        """Blocks until `devices` is final, and returns all that have to be closed."""
        with self._lock:
            self._may_open_more = False
        return list(dict.fromkeys((*self.devices, *self.by_name)))

    def _open_opencl(self, kinds: Kinds) -> list[Device]:
        try:
            from .opencl.discovery.opening import open_working

            opened, left_out = open_working(self._system, self.devices, kinds, self._fresh)
        except (ImportError, TreadleError) as error:
            opened, left_out = [], [LeftOut("OpenCL", str(error))]
        for each in left_out:
            if each not in self.left_out:
                logger.info("not using %s: %s", *each)
                self.left_out.append(each)
        self.devices += opened
        return opened
