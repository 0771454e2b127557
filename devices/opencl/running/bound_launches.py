"""Launches of generated kernels, with every argument that a plan fixes packed once."""

import operator
import struct
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ....memory.info import reach
from ...codegen import recipe
from ...commands import Launch, Place, Slots
from ..buffer_space import BufferSpace
from ..launches import GridLaunch
from ..program_cache import BuiltKernel, Sizes
from .command_batch import CommandBatch, Label

_pack_offset = struct.Struct("q").pack


class _BoundLaunch(NamedTuple):
    kernel: BuiltKernel
    #: These pick the kernel's arguments out of the registers.
    numbers: Callable[[list[Any]], tuple[Any, ...]]
    buffers: Callable[[list[Any]], tuple[Any, ...]]
    sizes: Sizes
    label: Label


class BoundLaunches:
    """Launches that are enqueued in one go. Once they are added, any thread may run them.

    Every argument, and its position, has a register. A run patches only its buffers and scalars.
    """

    def __init__(self, space: BufferSpace) -> None:
        #: How many workloads begin here, for the statistics.
        self._workload_count = 0
        self._space = space
        self._launches: list[_BoundLaunch] = []
        self._registers: list[Any] = []
        self._constants: dict[bytes | int | None, int] = {}
        # The registers of scalars by index, and of buffers by slot.
        self._scalars = defaultdict[int, int](self._new_register)
        self._buffers = defaultdict[int, int](self._new_register)
        #: By a host slot and where a buffer starts in it, its register and where it stops.
        self._ranges: dict[tuple[int, int], tuple[int, int]] = {}
        #: For each slot of a buffer, the registers of offsets into it, and their values.
        self._offsets: dict[int, list[tuple[int, int]]] = {}
        #: The host memory to write back, last written last: a register, an offset and a size.
        self._written: dict[tuple[int, int, int], None] = {}

    @classmethod
    def of(cls, space: BufferSpace, launch: Launch) -> "BoundLaunches":
        """All the grids of one launch."""
        bound = cls(space)
        for number, grid in enumerate(grid for phase in launch.executable.phases for grid in phase):
            bound.add(launch, grid, is_first=not number)
        return bound

    def add(self, launch: Launch, grid: GridLaunch, is_first: bool) -> None:
        self._workload_count += is_first
        numbers, buffers, places = list[int](), list[int](), launch.places

        def pass_as(kind: list[int], register: int) -> None:
            kind += (self._constant((len(numbers) + len(buffers)) // 2), register)

        for argument in grid.arguments:
            if isinstance(argument, recipe.Pointer):
                is_written = argument.operand >= len(launch.inputs)
                buffer, offset = self._pointer(places[argument.operand], is_written)
                pass_as(buffers, buffer)
                pass_as(numbers, offset)
            elif isinstance(argument, recipe.CallScalar):
                pass_as(numbers, self._scalars[argument.index])
            else:
                pass_as(numbers, self._constant(argument.tobytes()))
        executable = launch.executable
        self._launches.append(
            _BoundLaunch(
                executable.kernels[grid.source],
                operator.itemgetter(*numbers),
                operator.itemgetter(*buffers),
                (grid.global_size, grid.local_size),
                (executable.workload.name, "compute", launch.describe),
            )
        )

    def __call__(self, batch: CommandBatch, slots: Slots) -> None:
        registers = self._registers.copy()
        for index, register in self._scalars.items():
            registers[register] = slots.scalars[index].tobytes()
        slots.require(self._buffers)
        for slot, register in self._buffers.items():
            block, first, _, _ = slots.memory[slot]
            registers[register] = block.memory.buffer
            for register, offset in self._offsets[slot] if first else ():
                registers[register] = _pack_offset(first + offset)
        for (slot, start), (register, stop) in self._ranges.items():
            block, first, _, _ = slots.origin(slot)
            registers[register] = self._space.wrap(block.memory[first + start : first + stop])
        batch.held.append(registers)
        batch.queues.metrics.count_launch(self._workload_count)
        for kernel, numbers, buffers, sizes, label in self._launches:
            batch.launch(kernel, numbers(registers), buffers(registers), sizes, label)
        for register, offset, nbytes in self._written:
            batch.write_back(registers[register], offset, nbytes)

    def _pointer(self, place: Place, is_written: bool) -> tuple[int, int]:
        """The registers of a buffer that holds the tensor, and of its offset there."""
        slot, space, offset, info, strides = place
        if not info.size:
            return self._constant(None), self._constant(_pack_offset(0))
        if space is not self._space:
            low, high = (offset + end for end in reach(info.shape, strides, info.dtype.itemsize))
            # Tensors in one slot share a buffer, unless it would be too large.
            start = 0 if low >= 0 and high <= self._space.largest_block else low
            register, stop = self._ranges.get((slot, start)) or (self._new_register(), high)
            self._ranges[slot, start] = register, max(stop, high)
            if is_written and self._space.needs_write_back:
                part = register, low - start, high - low
                self._written[part] = self._written.pop(part, None)
            return register, self._constant(_pack_offset(offset - start))
        register = self._new_register(_pack_offset(offset))
        self._offsets.setdefault(slot, []).append((register, offset))
        return self._buffers[slot], register

    def _constant(self, value: bytes | int | None) -> int:
        if value not in self._constants:
            self._constants[value] = self._new_register(value)
        return self._constants[value]

    def _new_register(self, value: object = None) -> int:
        self._registers.append(value)
        return len(self._registers) - 1
