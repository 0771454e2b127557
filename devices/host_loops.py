"""Loops that the host drives, for a task whose commands a device can't repeat by itself."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..memory.allocation.memory_space import JobContext
from ..runtime.completion import Completion, spawn
from .commands import Command, LoopEnd, LoopStart, Slots
from .device import Device

#: A short body is launched several turns at a time, in tasks of about so many commands.
_UNROLLED_COMMANDS = 64


class _Loop(NamedTuple):
    start: LoopStart
    #: How many turns each takes, and its parts. The last takes one.
    bodies: list[tuple[int, list[Any]]]


class HostLoops:
    """A task as the device's own tasks, which have no loops. Any number of jobs may run it."""

    def __init__(self, device: Device, commands: Sequence[Command]) -> None:
        self._device = device
        self._parts = self._prepare(commands)

    def launch(self, slots: Slots, job_context: JobContext) -> Completion[None]:
        return spawn(self._run(self._parts, slots, job_context))

    def _prepare(self, commands: Sequence[Command]) -> list[Any]:
        parts: list[Any] = []
        for start, run in _outermost(commands):
            if start is None:
                parts.append(self._device.prepare(run))
                continue
            most = 1 if has_loops(run) else max(_UNROLLED_COMMANDS // max(len(run), 1), 1)
            counts = dict.fromkeys([most, 1])
            parts.append(_Loop(start, [(each, self._prepare(run * each)) for each in counts]))
        return parts

    async def _run(self, parts: Sequence[Any], slots: Slots, job_context: JobContext) -> None:
        for part in parts:
            if not isinstance(part, _Loop):
                await self._device.launch(part, slots, job_context)
                continue
            count, shift, mask = part.start
            left = slots.array(count, writable=False).item() >> shift & mask
            for turns, body in part.bodies:
                rounds, left = divmod(left, turns)
                for _ in range(rounds):
                    await self._run(body, slots, job_context)


def has_loops(commands: Sequence[Command]) -> bool:
    return LoopStart in map(type, commands)


def _outermost(commands: Sequence[Command]) -> Iterator[tuple[LoopStart | None, list[Command]]]:
    """The body of each loop with its start, and the runs of commands between the loops."""
    start, run, depth = None, list[Command](), 0
    for command in commands:
        depth -= isinstance(command, LoopEnd)
        if depth or not isinstance(command, LoopStart | LoopEnd):
            run.append(command)
        else:
            if run:
                yield start, run
            start, run = command if isinstance(command, LoopStart) else None, []
        depth += isinstance(command, LoopStart)
    if run:
        yield start, run
