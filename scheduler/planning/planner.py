"""Turns a job's `device=` into preferences, and remembers the plans that come of them."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from ...devices.cpu.cpu_pool import CpuPool
from ...devices.device import HOST_CORES, Device
from ...devices.executor import HostExecutor
from ...devices.roster import Roster
from ...errors import UnsupportedError, ValidationError
from ...memory.system import MemorySystem
from ...runtime.cache import Cache
from ...workloads.ir.dataflow import Dataflow
from ..placement import Placement
from .builder import Site
from .drafting import Preference, plan_candidates, plan_reference
from .plan import Plan
from .plan_set import PlanSet
from .port import Port

_KEPT_PLANS = 1024
#: NumPy serves a job while its kernels build if that takes less time than a build, in seconds.
_LONGEST_INTERIM = 0.15
#: The same under a memory limit or on a small host, as NumPy's temporaries aren't counted.
_LONGEST_UNCOUNTED = 250e-6


class Choice:
    """What a job's `device=` allows. There is one instance for each, which keys plans."""

    def __init__(
        self,
        devices: tuple[Device, ...],
        preferences: Sequence[Preference],
        executor: HostExecutor | None,
        names: str | tuple[str, ...] | None = None,
        *,
        is_limited: bool,
    ) -> None:
        """`is_limited` says that there is a `memory_limit`."""
        self.devices = devices
        self.names = names
        self.preferences = preferences
        #: Whether the scheduler may go elsewhere when a device fails, or has yet to build.
        self.is_free = names is None
        #: Where plain functions run.
        self.executor = executor
        candidates = devices if self.is_free else devices[:1]
        is_off_pool = not any(isinstance(each, CpuPool) for each in candidates)
        self.has_accelerator = self.is_free and any(x.hardware != HOST_CORES for x in devices)
        self.may_leave_pool = is_off_pool or self.has_accelerator
        self.is_on_pool = all(isinstance(each, CpuPool) for each in candidates)
        #: Whether a foreign call's body must replace its library, whose memory can't be counted.
        self.prefers_bodies = is_off_pool or is_limited


class Planner:
    def __init__(self, system: MemorySystem, roster: Roster, placement: Placement) -> None:
        self._roster = roster
        self._system = system
        self._placement = placement
        self._is_limited = system.budget.limit is not None
        self._site = Site(system.host, roster.devices, system)
        self._names = {"cpu", "opencl", "process", *(each.name for each in self._expected())}
        self._choose = functools.lru_cache(64)(self._choose_anew)
        self.free_choice = functools.lru_cache(16)(self._free_choice)
        self.anywhere = self.free_choice(frozenset[Device]())
        self._plans = Cache[tuple[object, ...], PlanSet](_KEPT_PLANS)

    def choice(self, device: Any) -> Choice:
        if device is None:
            return self.anywhere
        if type(device) is str and device in self._names:
            return self._choose(device)
        if isinstance(device, list | tuple) and device:
            return self._choose(tuple(map(self._name_of, cast("Sequence[Any]", device))))
        return self._choose(self._name_of(device))

    def plans(self, dataflow: Dataflow, ports: Sequence[Port], choice: Choice) -> PlanSet:
        key = dataflow, choice, *ports
        return self._plans.get(key) or self._plans.put(key, self._plan_set(dataflow, ports, choice))

    def forget(self) -> None:
        self._plans.clear()

    def _plan_set(self, dataflow: Dataflow, ports: Sequence[Port], choice: Choice) -> PlanSet:
        site, budget = self._site, self._system.budget
        pool = self._roster.pool if self._roster.pool in choice.devices else None
        plain = dataflow.rival or dataflow
        has_room = budget.limit is None and _numpy_bytes(plain, pool) < site.host.capacity
        seconds = plain.cost * 1e-9
        # A library needs no plan for a new shape, wherever the job asked for the pool.
        is_allowed = choice.is_free or (plain.foreign and not choice.prefers_bodies)

        def make_reference() -> Plan | None:
            is_on_host = all(site.host in port.spaces or not port.spaces for port in ports)
            fits = has_room or seconds < _LONGEST_UNCOUNTED
            if not (is_allowed and pool and is_on_host and fits):
                return None
            return plan_reference(site, plain, ports, pool)

        make = functools.partial(self._candidates, dataflow, ports, choice)
        plans = PlanSet(make, make_reference, self._placement, self._system.background, seconds)
        if seconds < _LONGEST_INTERIM:
            plans.allow_numpy()
        return plans

    def _candidates(self, dataflow: Dataflow, ports: Sequence[Port], choice: Choice) -> list[Plan]:
        """Opens the devices that wait for demand if the job names one, or can't do without."""
        plans = functools.partial(plan_candidates, self._site, self._system.budget, dataflow, ports)
        roster, names = self._roster, choice.names
        if all(device in (*roster.devices, *roster.by_name) for device in choice.devices):
            try:
                return plans(choice.preferences)
            except UnsupportedError:
                if not (roster.on_demand if names is None else _named(names, roster.on_demand)):
                    raise
        devices = roster.open_all()
        if names is not None:
            return plans(self._choice_of(names, _named(names, devices)).preferences)
        return plans(
            [Preference((*each.devices, *roster.on_demand)) for each in choice.preferences]
        )

    def _free_choice(self, avoided: frozenset[Device]) -> Choice:
        devices = tuple(device for device in self._roster.at_start if device not in avoided)
        devices = devices or self._roster.at_start
        preferences = [
            Preference((first, *(other for other in devices if other is not first)))
            for first in devices
        ]
        on_host = tuple(device for device in devices if device.space is self._site.host)
        if len(on_host) > 1:  # between these, changing device costs no copy
            preferences.append(Preference(on_host, by_speed=True))
        executor = next(iter(self._roster.executors), None)
        return Choice(devices, tuple(preferences), executor, is_limited=self._is_limited)

    def _choose_anew(self, names: str | tuple[str, ...]) -> Choice:
        """Beside a GPU, "opencl" means the CPU's driver only for what the GPU refuses."""
        roster, devices = self._roster, list[Device]()
        at_hand = *roster.at_start, *roster.by_name
        for name in [names] if isinstance(names, str) else names:
            devices += _named(name, at_hand) or _named(name, roster.on_demand)
        return self._choice_of(names, tuple(dict.fromkeys(devices)))

    def _choice_of(self, names: str | tuple[str, ...], devices: tuple[Device, ...]) -> Choice:
        if not devices:
            reasons = "".join(f"; {what}: {why}" for what, why in self._roster.left_out)
            raise UnsupportedError(
                f"device={names!r} asks for a device that this scheduler doesn't have:"
                f" {self._listing()}{reasons}. `treadle devices` says what was found"
            )
        orders = [(device,) for device in devices] if isinstance(names, str) else [devices]
        preferences, executor = tuple(map(Preference, orders)), self._executor_among(devices)
        return Choice(devices, preferences, executor, names, is_limited=self._is_limited)

    def _executor_among(self, devices: Sequence[Device]) -> HostExecutor | None:
        executors = self._roster.executors
        return next((each for device in devices for each in executors if each is device), None)

    def _name_of(self, device: Any) -> str:
        name = device.name if isinstance(device, Device) else device
        if isinstance(name, str) and (name in self._names or _named(name, self._roster.listing())):
            return name
        raise ValidationError(
            f"device must be a name, or a list of names, not {device!r}: {self._listing()}"
        )

    def _expected(self) -> list[Device]:
        roster = self._roster
        return list(dict.fromkeys((*roster.at_start, *roster.on_demand, *roster.by_name)))

    def _listing(self) -> str:
        return "it has " + ", ".join(repr(device.name) for device in self._expected())


def _numpy_bytes(dataflow: Dataflow, pool: HostExecutor | None) -> int:
    """A bound on what NumPy allocates, with a job of this dataflow on every worker."""
    nodes = [node for node in dataflow.order if node.workload.allocates]
    return sum(node.info.nbytes for node in nodes) * pool.workers.count if pool else 0


def _named(names: str | tuple[str, ...], devices: Sequence[Device]) -> tuple[Device, ...]:
    """Those of the devices that have such a name, or are of such a kind, in the names' order."""
    return tuple(
        dict.fromkeys(
            device
            for name in ([names] if isinstance(names, str) else names)
            for device in devices
            if name in (device.name, device.name.partition(":")[0])
        )
    )
