"""The memory of one stress program, and the operations that add to it."""

import contextlib
import random
from collections.abc import Sequence

import numpy as np

from ...devices.device import Device
from ...errors import MemoryImportError
from ...memory.handle import ITensorHandle
from ...memory.info import Array, TensorInfo, reach
from ...memory.kinds import UNAVAILABLE, MemorySource
from ...scheduler.api import Scheduler
from .oracle import Arena, Mismatch, Operand
from .owners import MemoryOwner, Order, kinds_at_hand
from .report import Cell, Report

_GUARD = 4096


class Stock:
    """Every operand has the same shape and dtype, so that any may be combined."""

    def __init__(
        self,
        scheduler: Scheduler,
        devices: Sequence[Device],
        info: TensorInfo,
        rng: random.Random,
        report: Report,
    ) -> None:
        self.arenas: list[Arena] = []
        self.operands: list[Operand] = []
        self.info = info
        self._scheduler = scheduler
        self._devices = devices
        self._rng = rng
        self._bits = np.random.default_rng(rng.getrandbits(64))
        self._report = report

    def noise(self, nbytes: int) -> Array:
        return np.frombuffer(self._bits.bytes(nbytes), np.uint8)

    def random_tensor(self) -> Array:
        return self.noise(self.info.nbytes).view(self.info.dtype).reshape(self.info.shape)

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        """Gets memory from a few owners, who keep it until the stack closes."""
        rng, nbytes = self._rng, 3 * _GUARD + 4 * self.info.nbytes
        opencl = [d.name for d in self._devices if MemorySource.CL_BUFFER in d.import_flags]
        for kind in rng.choices(kinds_at_hand(bool(opencl)), k=rng.randint(2, 4)):
            device = rng.choice(opencl or [self._devices[0].name])
            owner = await stack.enter_async_context(kind(Order(self._scheduler, nbytes, device)))
            suspect = Cell(str(owner.source.name), "page", device)
            arena = Arena(self.noise(nbytes).copy(), _GUARD, suspect, owner, owner.access)
            async with owner.access() as memory:
                memory[...] = arena.twin
            self.arenas.append(arena)

    def import_(self, device: str) -> Cell:
        rng, memory, info = self._rng, self._scheduler.memory, self.info
        arena, owner = rng.choice(
            [(each, each.origin) for each in self.arenas if isinstance(each.origin, MemoryOwner)]
        )
        obj, source = rng.choice(owner.aliases), owner.source
        if rng.random() < 0.02:
            source = rng.choice(list(UNAVAILABLE))
        alignment, offset, strides = self._lay_out(arena)
        twin = np.ndarray(info.shape, info.dtype, arena.twin, offset, strides)
        cell = Cell(str(source.name), alignment, device)
        layout = {"shape": info.shape, "dtype": info.dtype, "offset": offset, "strides": strides}
        is_impossible = source in UNAVAILABLE or (
            source is MemorySource.CL_BUFFER and alignment == "misaligned"
        )
        try:
            handle = memory.import_(
                obj, source, shape=info.shape, dtype=info.dtype, offset=offset, strides=strides
            )
        except MemoryImportError as error:
            if not is_impossible:
                raise Mismatch(f"an import was refused: {error}", cell) from None
            self._report.cells[cell].handling.add("refused")
            return cell
        if is_impossible:
            raise Mismatch("an impossible import succeeded", cell)
        for each in self._devices:
            tally = self._report.cells[cell._replace(device=each.name)]
            if not tally.handling or each.name == device:
                is_in_place = memory.can_import(obj, source, device=each.name, **layout)
                tally.handling.add("in place" if is_in_place else "copied")
        self.operands.append(Operand(handle, twin, arena, cell.source, alignment))
        if isinstance(obj, np.ndarray):  # the same bytes, with no handle
            array = np.ndarray(info.shape, info.dtype, owner.aliases[1], offset, strides)
            self.operands.append(Operand(array, twin, arena, cell.source, alignment))
        return cell

    def allocate(self, device: str) -> Cell:
        """A handle that is used whole, or one that is used in parts between two guard rows."""
        rng, (rows, columns), dtype = self._rng, self.info.shape, self.info.dtype
        source = rng.choice([MemorySource.MALLOC] * 3 + [MemorySource.SHARED])
        if rng.random() < 0.6:
            handle = self._scheduler.memory.allocate((rows, columns), dtype, source)
            return self._add_own(handle, np.zeros(handle.shape, dtype), [slice(None)], 0, device)
        handle = self._scheduler.memory.allocate((2 * rows + 2, columns), dtype, source)
        starts = [1, rows + 1, rng.randint(1, rows)]
        parts = [slice(start, start + rows) for start in starts] + [slice(1, -1, 2)]
        guard = columns * dtype.itemsize
        return self._add_own(handle, np.zeros(handle.shape, dtype), parts, guard, device)

    def snapshot(self, device: str) -> Cell:
        array = self.random_tensor()
        original = array.copy()
        handle = self._scheduler.memory.import_(original, copy=True)
        original.fill(0)
        return self._add_own(handle, array.copy(), [slice(None)], 0, device)

    def _add_own(
        self, handle: ITensorHandle, twin: Array, parts: Sequence[slice], guard: int, device: str
    ) -> Cell:
        cell = Cell(f"allocated {handle.source.name}", "element", device)
        arena = Arena(twin.reshape(-1).view(np.uint8), guard, cell, handle)
        self.arenas.append(arena)
        self.operands += [Operand(handle[part], twin[part], arena, *cell[:2]) for part in parts]
        for each in self._devices:
            handling = "in place" if handle.source in each.import_flags else "copied"
            self._report.cells[cell._replace(device=each.name)].handling.add(handling)
        return cell

    def _lay_out(self, arena: Arena) -> tuple[str, int, tuple[int, int]]:
        """An alignment's name, and an offset and strides that stay between the guards."""
        rng, size = self._rng, self.info.dtype.itemsize
        row = self.info.shape[1] * size
        dense, padded = (row, size), (row + 3 * size, size)
        strides = rng.choice([dense, dense, padded, (-row, size), (2 * row, 2 * size)])
        low, high = reach(self.info.shape, strides, size)
        step, extra, alignment = rng.choice(
            [(4096, 0, "page"), (128, 64, "64 bytes"), (4 * size, size, "element")]
            + [(size, 1, "misaligned")] * (size > 1)
        )
        first, last = _GUARD - low, arena.twin.size - _GUARD - high - extra
        return alignment, rng.randint(-(-first // step), last // step) * step + extra, strides
