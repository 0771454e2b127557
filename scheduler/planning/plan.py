"""A plan: immutable launches and copies over numbered slots. It runs on any tensors that fit it.

The first slots are the ports; the rest are working memory.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import attrs

from ...devices.device import Device, Executable
from ...devices.operations import Launch, Operation, Place
from ...memory.allocation.liveness import Allocation
from ...memory.allocation.memory_space import MemorySpace
from ...memory.info import Strides
from ...runtime.completion import Completion, spawn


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

    def needs_fetch(self, home: MemorySpace | None) -> bool:
        """Whether its bytes must first be brought to the space where a plan uses it."""
        return home is not None and home not in self.spaces and not self.is_fresh


class Task(NamedTuple):
    """Operations that one device runs in order. Tasks overlap unless one is after another."""

    device: Device
    operations: tuple[Operation, ...]
    after: frozenset[int]


@attrs.frozen(eq=False)
class Plan:
    tasks: tuple[Task, ...]
    input_count: int
    #: For each port, the space in which the plan uses it, if it does.
    homes: tuple[MemorySpace | None, ...]
    #: The ports that must be brought to the host first.
    fetches: tuple[int, ...]
    #: For each port that stays on a device afterwards, its slot.
    kept: Mapping[int, int]
    #: The fresh results that a device downloads into, which are better pinned.
    downloads: frozenset[int]
    bins: tuple[Allocation, ...]
    bin_of: Mapping[int, int]
    piece_count: int
    #: Why some workloads aren't on a device that was preferred.
    fallbacks: tuple[str, ...]
    #: A first guess at its seconds.
    estimate: float
    #: The share of that for which the host's cores are busy staging its data.
    host_share: float
    #: Equal for plans whose first guesses are wrong in the same way.
    kind: Hashable
    # Any thread may replace its one entry: two that race wait for the same kernels.
    _built: list[Completion[None]] = attrs.field(factory=list[Completion[None]], init=False)

    @functools.cached_property
    def devices(self) -> tuple[Device, ...]:
        """Those that compute, or else those that copy."""
        computing = [
            task for task in self.tasks if any(type(each) is Launch for each in task.operations)
        ]
        return tuple(dict.fromkeys(task.device for task in computing or self.tasks))

    @functools.cached_property
    def needs(self) -> Mapping[MemorySpace, int]:
        needs = Counter[MemorySpace]()
        for space, nbytes in self.bins:
            needs[space] += nbytes
        return +needs

    @functools.cached_property
    def used_ports(self) -> tuple[tuple[int, MemorySpace], ...]:
        return tuple((port, home) for port, home in enumerate(self.homes) if home is not None)

    @functools.cached_property
    def scripts(self) -> tuple[Any, ...]:
        """Their slots of working memory are the bins, so that a job has few to fill."""

        def move(place: Place) -> Place:
            return place._replace(slot=self.running_slot(place.slot))

        return tuple(
            task.device.prepare([operation.moved(move) for operation in task.operations])
            for task in self.tasks
        )

    def running_slot(self, slot: int) -> int:
        return len(self.homes) + self.bin_of[slot] if slot in self.bin_of else slot

    @functools.cached_property
    def is_only_kernels(self) -> bool:
        """Whether it is one burst of kernels, on tensors that stay where they are."""
        if len(self.tasks) != 1 or self.fetches or self.kept:
            return False
        return self.tasks[0].device.is_only_kernels(self.scripts[0])

    @property
    def total_bytes(self) -> int:
        return sum(self.needs.values())

    @functools.cached_property
    def followers(self) -> tuple[tuple[int, ...], ...]:
        followers: list[list[int]] = [[] for _ in self.tasks]
        for index, task in enumerate(self.tasks):
            for earlier in task.after:
                followers[earlier].append(index)
        return tuple(map(tuple, followers))

    @functools.cached_property
    def executables(self) -> tuple[Executable, ...]:
        operations = (each for task in self.tasks for each in task.operations)
        return tuple(dict.fromkeys(each.executable for each in operations if type(each) is Launch))

    @property
    def is_built(self) -> bool:
        """Whether it can start at once, or has failed to build. Asking builds nothing."""
        if not self._built and all(executable.is_built for executable in self.executables):
            self.build()
        return bool(self._built) and self._built[0].done

    @property
    def build_error(self) -> BaseException | None:
        return self._built[-1].error if self._built else None

    def build(self) -> Completion[None]:
        """After a failure, it tries again."""
        if not self._built or self.build_error is not None:
            self._built[:] = [spawn(self._build())]
        return self._built[0]

    async def _build(self) -> None:
        for build in [executable.build() for executable in self.executables]:
            await build
