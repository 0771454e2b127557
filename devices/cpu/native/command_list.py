"""Compiled launches with their arguments, flattened into the words that a leader walks."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....errors import UnsupportedError
from ...codegen import recipe
from ...codegen.templates import PrintedLaunch
from ...commands import Launch, LoopEnd, LoopStart
from ..compiler import MachineCode
from .words import BoardWord, CommandWord

#: A thread repays joining in with so many seconds of work if it is polling, and if it is asleep.
_POLLING_SHARE, _SLEEPING_SHARE = 2.5e-6, 25e-6
#: The same in a loop, where each thread finds its share of the data in its own cache again.
_LOOPING_SHARE = 0.7e-6
#: The work in one claim. Priorities and cancellation act between claims.
_LEAST_CLAIM, _MOST_CLAIM = 2e-6, 100e-6
_LOOP_SECONDS = 0.001


class CompiledLaunch(NamedTuple):
    """One of the launches of a step's recipe."""

    step: Launch
    launch: PrintedLaunch
    code: MachineCode


class CommandList:
    """Immutable, so any number of jobs may run it at once."""

    #: The position of the first command.
    FIRST = 1

    def __init__(
        self, commands: Sequence[CompiledLaunch | LoopStart | LoopEnd], threads: int
    ) -> None:
        launches = [each for each in commands if isinstance(each, CompiledLaunch)]
        self.step_count = len({id(each.step) for each in launches})
        steps = [each.step if isinstance(each, CompiledLaunch) else each for each in commands]
        self.slots = tuple({place.slot: None for step in steps for place in step.places})
        #: By the position of its command. This keeps the code loaded, too.
        self.launches: dict[int, CompiledLaunch] = {}
        # A loop may take any time.
        extra = _LOOP_SECONDS if len(launches) < len(commands) else 0.0
        seconds = sum(each.launch.seconds for each in launches) + extra
        words, starts = [0], list[int]()
        #: The most threads that any launch can use, and about how long they take for them all.
        self.threads, self.seconds = 1, extra
        for each in commands:
            if not isinstance(each, CompiledLaunch):
                _add_jump(words, starts, each)
                continue
            header = _header(each, threads, seconds, _LOOPING_SHARE if starts else _POLLING_SHARE)
            self.launches[len(words)] = each
            self.threads = max(self.threads, header[CommandWord.THREADS])
            self.seconds += each.launch.seconds / header[CommandWord.THREADS]
            words += header
            for argument in each.launch.arguments:
                words += _binding(argument, each.step)
            seconds -= each.launch.seconds
        self.words = np.array([len(words), *words[1:]], np.int64)


def _add_jump(words: list[int], starts: list[int], command: LoopStart | LoopEnd) -> None:
    """`starts` has the position of each loop that is open."""
    header = [0] * CommandWord.HEADER
    if isinstance(command, LoopEnd):
        start = starts.pop()
        header[CommandWord.DEPTH] = len(starts)
        header[CommandWord.TARGET] = start + CommandWord.HEADER + 2
        words += header
        words[start + CommandWord.TARGET] = len(words)
        return
    if len(starts) == BoardWord.MAX_DEPTH:
        raise UnsupportedError(f"loops can be nested at most {BoardWord.MAX_DEPTH} deep")
    header[CommandWord.DEPTH], header[CommandWord.ARGUMENT_COUNT] = len(starts), 1
    header[CommandWord.SHIFT], header[CommandWord.MASK] = command.shift, command.mask
    starts.append(len(words))
    words += [*header, command.counter.slot, command.counter.offset]


def _header(compiled: CompiledLaunch, threads: int, seconds_left: float, share: float) -> list[int]:
    launch = compiled.launch
    if len(launch.arguments) > BoardWord.MAX_ARGUMENTS or launch.tiles >= 1 << 31:
        raise UnsupportedError(f"{compiled.step.executable.workload.name} is too large a kernel")
    tile = max(launch.seconds, 1e-9) / launch.tiles
    threads = max(1, min(threads, launch.tiles, int(launch.seconds / share)))
    most = min(math.ceil(_MOST_CLAIM / tile), launch.tiles)
    header = [0] * CommandWord.HEADER
    header[CommandWord.FUNCTION] = compiled.code.address
    header[CommandWord.TILES] = launch.tiles
    header[CommandWord.THREADS] = threads
    header[CommandWord.FEWEST] = min(math.ceil(_LEAST_CLAIM / tile), most) if threads > 1 else most
    header[CommandWord.MOST] = most
    header[CommandWord.WORTH_WAKING] = max(0, min(threads, int(seconds_left / _SLEEPING_SHARE)) - 1)
    header[CommandWord.ARGUMENT_COUNT] = len(launch.arguments)
    return header


def _binding(argument: recipe.Argument, step: Launch) -> Iterator[int]:
    if isinstance(argument, recipe.Pointer):
        place = step.places[argument.operand]
        yield from (place.slot, place.offset + step.executable.shifts.get(argument.operand, 0))
    elif isinstance(argument, recipe.CallScalar):
        index = step.executable.scalars.get(argument.index, argument.index)
        yield from (CommandWord.CONSTANT - 1 - index, 0)
    else:
        yield CommandWord.CONSTANT
        yield int(np.frombuffer(argument.tobytes().ljust(8, b"\0"), np.int64)[0])
