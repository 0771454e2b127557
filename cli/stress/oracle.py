"""The oracle: a NumPy twin of all memory, on which each operation happens at once, in order."""

from typing import Any

import attrs
import numpy as np

from ...memory.handle import ITensorHandle
from ...memory.info import Array
from ...scheduler.jobs.job import Job
from .owners import Access, MemoryOwner
from .report import Cell


class Mismatch(Exception):
    def __init__(self, message: str, cell: Cell) -> None:
        super().__init__(f"{message} ({', '.join(cell)})")
        self.cell = cell


@attrs.define(eq=False)
class Arena:
    """One allocation. Its tensors alias each other, and none touches the guard at either end."""

    #: Its bytes as they will be when every job so far is done.
    twin: Array
    guard: int
    #: The cell of the last operation that wrote it.
    suspect: Cell
    #: Imported memory has an owner; allocated memory, a handle.
    origin: MemoryOwner | ITensorHandle
    #: Allocated memory has none until it is exported.
    access: Access | None = None
    jobs: list[Job[Any]] = attrs.field(factory=list[Job[Any]])

    def check(self, actual: Array) -> None:
        actual, guard = actual.reshape(-1).view(np.uint8), self.guard
        if guard:
            for edge in slice(guard), slice(-guard, None):
                compare("the guard around a buffer", actual[edge], self.twin[edge], self.suspect)
        compare("the owner's memory", actual, self.twin, self.suspect)


@attrs.frozen(eq=False)
class Operand:
    #: A handle, or the owner's own array.
    value: ITensorHandle | Array
    #: A view of the arena's twin.
    twin: Array
    arena: Arena
    source: str
    alignment: str

    def cell(self, device: str) -> Cell:
        return Cell(self.source, self.alignment, device)


def compare(what: str, actual: Array, expected: Array, cell: Cell) -> None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(f"{what} is {actual.dtype}{actual.shape}, not {expected.dtype}", cell)
    got, wanted = actual.tobytes(), expected.tobytes()
    if got != wanted:
        wrong = np.flatnonzero(np.frombuffer(got, np.uint8) != np.frombuffer(wanted, np.uint8))
        first = int(wrong[0])
        raise Mismatch(
            f"{what} has {wrong.size:,} wrong bytes of {len(got):,}: the first, at {first:,},"
            f" is {got[first]:#04x}, not {wanted[first]:#04x}",
            cell,
        )
