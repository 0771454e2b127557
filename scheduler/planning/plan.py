"""A plan: immutable launches and copies over numbered slots. It runs on any tensors that fit it.

The first slots are the ports; the rest are working memory.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ...devices.commands import Command, Launch, Place
from ...devices.device import Device, Executable
from ...memory.allocation.liveness import Allocation
from ...memory.allocation.memory_space import MemorySpace
from ...memory.info import TensorInfo
from ...memory.system import MemorySystem
from ...runtime.completion import DONE, Completion, spawn
from ...workloads.ir.steps.program import cached
from .bound_plan import BoundPlan
from .port import Port

_NONE: Mapping[int, int] = {}


class Task(NamedTuple):
    """Operations that one device runs in order. Tasks overlap unless one is after another."""

    device: Device
    commands: tuple[Command, ...]
    after: frozenset[int]


@attrs.define(eq=False, kw_only=True, slots=False, on_setattr=attrs.setters.NO_OP)
class Plan:
    """Only building changes it. Any thread may start that: two that race wait for the same."""

    tasks: tuple[Task, ...]
    input_count: int
    #: The type of each port.
    infos: tuple[TensorInfo, ...]
    ports: Sequence[Port]
    system: MemorySystem
    #: For each port, the space in which the plan uses it, if it does.
    locations: tuple[MemorySpace | None, ...]
    #: The ports that must be brought to the host first.
    fetches: tuple[int, ...]
    #: For each port that stays on a device afterwards, its slot.
    kept: Mapping[int, int] = _NONE
    #: The fresh results that a device downloads into, which are better pinned.
    downloads: frozenset[int] = frozenset()
    allocations: tuple[Allocation, ...] = ()
    allocation_of: Mapping[int, int] = _NONE
    chunk_count: int = 0
    #: Why some workloads aren't on a device that was preferred.
    fallbacks: tuple[str, ...] = ()
    #: A first guess at its seconds.
    estimate: float
    #: The share of that for which the host's cores are busy staging its data.
    host_share: float = 0.0
    #: Equal for the same work on the same kinds of device at any size; and its size in bytes.
    structure: Hashable
    traffic: int
    #: What its devices made of each task. It is empty until the plan is built.
    prepared: tuple[Any, ...] = attrs.field(default=(), init=False)
    _building: Completion[None] | None = attrs.field(default=None, init=False)

    @cached
    def devices(self) -> tuple[Device, ...]:
        """Those that compute, or else those that copy."""
        computing = [
            task for task in self.tasks if any(type(each) is Launch for each in task.commands)
        ]
        return tuple(dict.fromkeys(task.device for task in computing or self.tasks))

    @cached
    def needs(self) -> Mapping[MemorySpace, int]:
        needs = Counter[MemorySpace]()
        for space, nbytes in self.allocations:
            needs[space] += nbytes
        return +needs

    @cached
    def bound(self) -> BoundPlan:
        ports = list(zip(self.ports, self.infos, self.locations, strict=True))
        return BoundPlan(
            self.system,
            ports,
            self.input_count,
            self.kept,
            self.downloads,
            self.allocations,
            self.needs,
        )

    @property
    def is_built_in(self) -> bool:
        return all(each.workload.built_in for each in self.executables)

    @cached
    def may_run_inline(self) -> bool:
        if not self.is_built_in or any(port.may_stall for port in self.ports):
            return False
        return len(self.tasks) == 1 and self.tasks[0].device.allows_inline

    def running_slot(self, slot: int) -> int:
        return (
            len(self.locations) + self.allocation_of[slot] if slot in self.allocation_of else slot
        )

    @property
    def total_bytes(self) -> int:
        return sum(self.needs.values())

    @cached
    def followers(self) -> tuple[tuple[int, ...], ...]:
        followers: list[list[int]] = [[] for _ in self.tasks]
        for index, task in enumerate(self.tasks):
            for earlier in task.after:
                followers[earlier].append(index)
        return tuple(map(tuple, followers))

    @cached
    def executables(self) -> tuple[Executable, ...]:
        commands = (each for task in self.tasks for each in task.commands)
        return tuple(dict.fromkeys(each.executable for each in commands if type(each) is Launch))

    @property
    def is_built(self) -> bool:
        """Whether it can start at once, or has failed to build."""
        return self._building is not None and self._building.done

    @property
    def build_error(self) -> BaseException | None:
        return self._building and self._building.error

    def build(self) -> Completion[None]:
        """After a failure, it tries again."""
        if self._building is None or self._building.error is not None:
            self._building = spawn(self._build())
        return self._building

    async def _build(self) -> None:
        for build in [executable.build() for executable in self.executables]:
            await build
        await self.system.background.call(self.prepare)

    def prepare(self) -> None:
        """Its executables are built. It takes as long as it has commands.

        The slots of working memory become the allocations, so that a job has few to fill.
        """

        def move(place: Place) -> Place:
            slot = self.running_slot(place.slot)
            return place if slot == place.slot else place._replace(slot=slot)

        self.prepared = tuple(
            task.device.prepare([command.moved(move) for command in task.commands])
            for task in self.tasks
        )
        self._building = self._building or DONE
