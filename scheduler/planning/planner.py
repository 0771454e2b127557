"""Turns a job's `device=` into preferences, and remembers the plans that come of them."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from ...devices.cpu.device import CpuPool
from ...devices.device import Device
from ...errors import UnsupportedError, ValidationError
from ...memory.system import MemorySystem
from ...runtime.cache import Cache
from ...workloads.dataflow import Dataflow
from .builder import Site
from .candidates import Preference, plan_candidates
from .inlining import Inlining
from .placement import Contest, Placement
from .plan import Port

_KEPT_PLANS = 1024


class Choice:
    """What a job's `device=` allows. There is one instance for each, which keys plans."""

    def __init__(
        self,
        system: MemorySystem,
        placement: Placement,
        devices: tuple[Device, ...],
        preferences: Sequence[Preference],
        is_free: bool = False,
    ) -> None:
        self.devices = devices
        self.preferences = preferences
        #: Whether the scheduler may go elsewhere when a device fails.
        self.is_free = is_free
        #: Where plain functions run.
        self.pool = pool = next((each for each in devices if isinstance(each, CpuPool)), None)
        is_preferred = is_free or pool is devices[0]
        inline_pool = pool if is_preferred and pool and pool.allows_inline else None
        has_kernels = is_free and any(
            each is not pool and each.space is system.host for each in devices
        )
        self.inlining = Inlining(inline_pool, has_kernels, placement, system.meter)


class Planner:
    def __init__(
        self, system: MemorySystem, devices: Sequence[Device], placement: Placement
    ) -> None:
        self._system = system
        self._placement = placement
        self._site = Site(system.host, devices)
        self._names = {"cpu", "opencl", *(device.name for device in devices)}
        self._choose = functools.lru_cache(64)(self._choose_anew)
        self.free_choice = functools.lru_cache(16)(self._free_choice)
        self._anywhere = self.free_choice(frozenset[Device]())
        self._plans = Cache[tuple[Dataflow, tuple[Port, ...], Choice], Contest](_KEPT_PLANS)

    def choice(self, device: Any) -> Choice:
        if device is None:
            return self._anywhere
        if isinstance(device, list | tuple) and device:
            return self._choose(tuple(map(self._name_of, cast("Sequence[Any]", device))))
        return self._choose(self._name_of(device))

    def known(self, dataflow: Dataflow, ports: tuple[Port, ...], choice: Choice) -> Contest | None:
        return self._plans.get((dataflow, ports, choice))

    def plan(self, dataflow: Dataflow, ports: tuple[Port, ...], choice: Choice) -> Contest:
        """It takes as long as the graph is large, so never call it on a loop."""
        if (contest := self.known(dataflow, ports, choice)) is None:
            budget = self._system.budget
            plans = plan_candidates(self._site, budget, dataflow, ports, choice.preferences)
            for plan in plans:
                _ = plan.scripts  # so that no loop has to prepare them
            contest = self._plans.put((dataflow, ports, choice), self._placement.enter(plans))
        return contest

    def forget(self) -> None:
        self._plans.clear()

    def _free_choice(self, avoided: frozenset[Device]) -> Choice:
        devices = tuple(device for device in self._site.devices if device not in avoided)
        devices = devices or tuple(self._site.devices)
        preferences = [
            Preference((first, *(other for other in devices if other is not first)))
            for first in devices
        ]
        on_host = tuple(device for device in devices if device.space is self._site.host)
        if len(on_host) > 1:  # between these, changing device costs no copy
            preferences.append(Preference(on_host, by_speed=True))
        return Choice(self._system, self._placement, devices, tuple(preferences), is_free=True)

    def _choose_anew(self, names: str | tuple[str, ...]) -> Choice:
        wanted = [names] if isinstance(names, str) else names
        devices = tuple(
            dict.fromkeys(
                device
                for name in wanted
                for device in self._site.devices
                if name in (device.name, device.name.partition(":")[0])
            )
        )
        if not devices:
            raise UnsupportedError(
                f"device={names!r} asks for a device that this scheduler doesn't have:"
                f" {self._listing()}. `treadle devices` says what was found"
            )
        if isinstance(names, str):
            return Choice(
                self._system,
                self._placement,
                devices,
                tuple(Preference((device,)) for device in devices),
            )
        return Choice(self._system, self._placement, devices, (Preference(devices),))

    def _name_of(self, device: Any) -> str:
        name = device.name if isinstance(device, Device) else device
        if not isinstance(name, str) or name not in self._names:
            raise ValidationError(
                f"device must be a name, or a list of names, not {device!r}: {self._listing()}"
            )
        return name

    def _listing(self) -> str:
        return "it has " + ", ".join(repr(device.name) for device in self._site.devices)
