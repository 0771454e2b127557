"""Collects a plan's operations, groups them into tasks, and gives their slots memory."""

from collections.abc import Iterable
from typing import NamedTuple

from ...devices.commands import Command, Launch, LoopEnd, LoopStart, Place, Transfer
from ...devices.device import Device
from ...memory.allocation.liveness import Allocation, LiveRange, plan_allocations
from ...memory.allocation.memory_space import MemorySpace
from ...memory.info import Strides, TensorInfo, dense_strides, reach
from ...workloads.ir.loop import USUAL_TURNS
from .plan import Task

#: Work that is briefer than this gains less from overlapping than a task of its own costs.
_JOINED_SECONDS = 0.001


class _Entry(NamedTuple):
    device: Device
    command: Command
    after: frozenset[int]
    #: For a chunk of a stream, its first operation: the chunk is one task.
    chunk: int | None


class Sequencer:
    def __init__(self, port_count: int, is_in_turn: bool) -> None:
        """If it `is_in_turn`, each operation waits for the one before."""
        self._is_in_turn = is_in_turn
        self.entries: list[_Entry] = []
        self._port_count = port_count
        self._slots: list[tuple[MemorySpace, int]] = []

    def new_place(
        self, space: MemorySpace, info: TensorInfo, strides: Strides | None = None
    ) -> Place:
        """Working memory for a tensor with these byte strides."""
        strides = dense_strides(info.shape, info.dtype.itemsize) if strides is None else strides
        low, high = reach(info.shape, strides, info.dtype.itemsize)
        self._slots.append((space, high - low))
        return Place(self._port_count + len(self._slots) - 1, space, -low, info, strides)

    def add(
        self, device: Device, command: Command, after: Iterable[int], chunk: int | None = None
    ) -> int:
        if self._is_in_turn and self.entries:
            after = [len(self.entries) - 1]
        self.entries.append(_Entry(device, command, frozenset(after), chunk))
        return len(self.entries) - 1

    def seconds(self) -> float:
        latency = max((entry.device.speed.latency for entry in self.entries), default=0.0)
        total, depth = latency, 0
        for entry in self.entries:
            depth += isinstance(entry.command, LoopStart) - isinstance(entry.command, LoopEnd)
            total += _seconds(entry) * USUAL_TURNS**depth
        return total

    def copying_share(self) -> float:
        copying = sum(_seconds(each) for each in self.entries if type(each.command) is not Launch)
        return copying / self.seconds() if copying else 0.0

    def finish(
        self, kept: Iterable[int], serial: bool
    ) -> tuple[tuple[Task, ...], list[Allocation], dict[int, int]]:
        """With `serial`, no branches overlap, which lets more slots share their memory."""
        groups, afters = self._group()
        if serial:
            afters = [{index - 1} if index else set[int]() for index in range(len(groups))]
        predecessors: list[list[int]] = []
        for group, after in zip(groups, afters, strict=True):
            predecessors.append([groups[task][-1] for task in after])
            predecessors.extend([earlier] for earlier in group[:-1])
        allocations, allocation_of = plan_allocations(
            self._live_ranges(frozenset(kept)), predecessors
        )
        tasks = tuple(
            Task(
                self.entries[group[0]].device,
                tuple(self.entries[index].command for index in group),
                frozenset(after),
            )
            for group, after in zip(groups, afters, strict=True)
        )
        return tasks, allocations, allocation_of

    def _group(self) -> tuple[list[list[int]], list[set[int]]]:
        """Runs of consecutive operations, and the runs that each waits for."""
        followers: list[set[int]] = [set() for _ in self.entries]
        for index, entry in enumerate(self.entries):
            for earlier in entry.after:
                followers[earlier].add(index)
        groups: list[list[int]] = []
        afters: list[set[int]] = []
        task_of: list[int] = []
        waiting: set[int] = set()  # the operations that wait for the last group
        all_short = False
        for index, entry in enumerate(self.entries):
            after = {task_of[earlier] for earlier in entry.after}
            is_short = _is_short(entry)
            last = len(groups) - 1
            previous = self.entries[index - 1]
            if not groups or previous.device is not entry.device or previous.chunk != entry.chunk:
                joins = False
            elif entry.chunk is not None:
                joins = True
            else:  # only if that holds up nothing that could have run meanwhile
                adds_no_wait = after <= afters[last] | {last}
                joins = adds_no_wait and ((is_short and all_short) or waiting == {index})
            if not joins:
                groups.append([])
                afters.append(set())
                waiting, all_short = set[int](), True
            groups[-1].append(index)
            task_of.append(len(groups) - 1)
            afters[-1] |= after - {task_of[-1]}
            waiting.discard(index)
            waiting |= followers[index]
            all_short &= is_short
        return groups, afters

    def _live_ranges(self, kept: frozenset[int]) -> dict[int, LiveRange]:
        users: dict[int, list[int]] = {}
        for index, entry in enumerate(self.entries):
            for place in entry.command.places:
                if place.slot >= self._port_count:
                    users.setdefault(place.slot, []).append(index)
        return {
            slot: LiveRange(*self._slots[slot - self._port_count], steps, slot in kept)
            for slot, steps in users.items()
        }


def _seconds(entry: _Entry) -> float:
    device, command = entry.device, entry.command
    if isinstance(command, Launch):
        return device.estimate(command.executable.workload)
    if not isinstance(command, Transfer):
        return 0.0
    return device.speed.command + command.source.info.nbytes / device.speed.copied_bytes_per_second


def _is_short(entry: _Entry) -> bool:
    command = entry.command
    is_known = not isinstance(command, Launch) or command.executable.workload.built_in
    return is_known and _seconds(entry) < _JOINED_SECONDS
