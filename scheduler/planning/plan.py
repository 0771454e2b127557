"""A plan: immutable launches and copies over numbered slots. It runs on any tensors that fit it.

The first slots are the ports; the rest are working memory.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ...devices.commands import Command, Launch, Place
from ...devices.device import Device, Executable
from ...memory.allocation.liveness import Allocation
from ...memory.allocation.memory_space import MemorySpace, View
from ...memory.info import Strides, TensorInfo
from ...memory.system import MemorySystem
from ...runtime.completion import DONE, Completion, spawn
from ...workloads.ir.program import cached


class Port(NamedTuple):
    """All that planning knows about one of a job's inputs or outputs, besides its type."""

    #: Where its bytes are: nowhere, for a fresh result or a handle that was never used.
    spaces: frozenset[MemorySpace]
    #: In bytes; `None` is C order.
    strides: Strides | None = None
    #: Why no device can compute on it as it lies.
    misfit: str | None = None
    #: Whether it may be brought to the host.
    is_movable: bool = False
    #: Whether a device's copy of it may stay there after the job.
    is_keepable: bool = False
    is_fresh: bool = False
    #: For an output, the inputs that share bytes with it, and whether each is the very same view.
    overlaps: tuple[tuple[int, bool], ...] = ()
    #: Whether it is large and in ordinary memory, so that threads must stage it for a device.
    needs_staging: bool = False
    #: Whether it is a tensor in a storage, and not an array.
    is_stored: bool = False

    def needs_fetch(self, location: MemorySpace | None) -> bool:
        """Whether its bytes must first be brought to the space where a plan uses it."""
        return location is not None and location not in self.spaces and not self.is_fresh


class Task(NamedTuple):
    """Operations that one device runs in order. Tasks overlap unless one is after another."""

    device: Device
    commands: tuple[Command, ...]
    after: frozenset[int]


@attrs.define(eq=False, slots=False, on_setattr=attrs.setters.NO_OP)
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
    kept: Mapping[int, int]
    #: The fresh results that a device downloads into, which are better pinned.
    downloads: frozenset[int]
    allocations: tuple[Allocation, ...]
    allocation_of: Mapping[int, int]
    chunk_count: int
    #: Why some workloads aren't on a device that was preferred.
    fallbacks: tuple[str, ...]
    #: A first guess at its seconds.
    estimate: float
    #: The share of that for which the host's cores are busy staging its data.
    host_share: float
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
    def given_ports(self) -> tuple[tuple[int, MemorySpace], ...]:
        """Those that the job supplies and the plan uses, each with the space that it is used in."""
        pairs = zip(self.ports, self.locations, strict=True)
        return tuple(
            (n, location)
            for n, (port, location) in enumerate(pairs)
            if location and not port.is_fresh
        )

    @cached
    def needs_claims(self) -> bool:
        """Whether any of those is an output or a tensor in a storage."""
        return any(n >= self.input_count or self.ports[n].is_stored for n, _ in self.given_ports)

    @cached
    def allocators(self) -> Mapping[int, Callable[[], Any]]:
        """By slot, what allocates a job's results on the host, and its working memory."""
        system, allocators = self.system, dict[int, Callable[[], Any]]()
        for number, (port, info) in enumerate(zip(self.ports, self.infos, strict=True)):
            if not port.is_fresh or number in self.kept:
                continue
            if number in self.downloads:
                allocators[number] = functools.partial(system.array_for_transfers, info)
            else:
                allocators[number] = system.host.array_maker(info)
        for slot, (space, nbytes) in enumerate(self.allocations, len(self.locations)):
            info = TensorInfo(nbytes, "u1")
            if space is system.host:
                allocators[slot] = system.host.array_maker(info, is_aligned=True)
            else:
                allocators[slot] = functools.partial(_new_view, space, info)
        return allocators

    @cached
    def empty_slots(self) -> tuple[None, ...]:
        """One for each slot that the job doesn't supply."""
        return (None,) * (sum(port.is_fresh for port in self.ports) + len(self.allocations))

    @cached
    def empty_results(self) -> tuple[int, ...]:
        """The fresh results that have no elements, so that no task asks for them."""
        return tuple(
            n for n, info in enumerate(self.infos) if n in self.allocators and not info.size
        )

    @cached
    def may_run_inline(self) -> bool:
        is_built_in = all(each.workload.built_in for each in self.executables)
        return is_built_in and len(self.tasks) == 1 and self.tasks[0].device.allows_inline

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
            return place._replace(slot=self.running_slot(place.slot))

        self.prepared = tuple(
            task.device.prepare([command.moved(move) for command in task.commands])
            for task in self.tasks
        )
        self._building = self._building or DONE


def _new_view(space: MemorySpace, info: TensorInfo) -> View:
    return View.dense(space.allocate(info.nbytes), info)
