"""One seeded random program. Its operations depend on the seed alone, and never on timing."""

import contextlib
import mmap
import os
import random
import signal
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import trio

from ...devices.device import Device
from ...errors import ClosedError, DeviceError, JobCancelled
from ...memory.handle import ITensorHandle
from ...memory.info import Array, TensorInfo
from ...memory.kinds import MemorySource
from ...runtime.priority import Priority
from ...scheduler.api import Scheduler
from ...scheduler.jobs.job import Job
from . import stress_jobs
from .oracle import Arena, Mismatch, Operand, compare
from .owners import MemoryOwner, direct
from .report import Cell, Report
from .stock import Stock

#: Every other program runs under this `memory_limit`.
TIGHT_LIMIT = 48 << 10

_DTYPES = ["u1", "i2", "f4", "i8"]
# Rows, and bytes in a row. The second fills the limit by spilling, and the last must stream.
_SIZES = [(5, 56)] * 4 + [(24, 328)] * 3 + [(72, 1000)]
_MODES: list[Literal["r", "w", "rw"]] = ["r", "w", "rw"]
_PROCESS = "process"
_MOST_OPERANDS = 24
_MOST_JOBS = 96
# Far beyond what one operation takes, even if it waits for builds on a slow board.
_HANG_SECONDS = 120


class _Submitted(NamedTuple):
    job: Job[Any]
    cell: Cell
    #: Its result, if it has one of its own.
    expected: Array | None
    #: The error that it may end with, as it is cancelled or its worker is killed.
    excused: type[Exception] | None = None


class RandomProgram:
    def __init__(
        self, scheduler: Scheduler, devices: Sequence[Device], seed: int, report: Report
    ) -> None:
        self._scheduler = scheduler
        self._names = [device.name for device in devices if device.is_automatic]
        self._rng = rng = random.Random(seed)
        self._uses_processes = any(device.name == _PROCESS for device in devices)
        self._report = report
        dtype, (rows, row_bytes) = np.dtype(rng.choice(_DTYPES)), rng.choice(_SIZES)
        if dtype.kind == "f" and any(device.refused_work for device in devices):
            dtype = np.dtype("i4")  # what devices refuse is always float work
        info = TensorInfo((rows, row_bytes // dtype.itemsize), dtype)
        self._stock = Stock(scheduler, devices, info, rng, report)
        self._submitted = deque[_Submitted]()

    async def run(self, operations: int) -> None:
        """Raises `Mismatch` at the first difference from the oracle, or `TimeoutError`."""
        with trio.move_on_after(_HANG_SECONDS) as watchdog:
            await self._run(operations, watchdog)
        if watchdog.cancelled_caught:
            raise TimeoutError(f"an operation hung for {_HANG_SECONDS} seconds")

    async def _run(self, operations: int, watchdog: trio.CancelScope) -> None:
        rng, stock, report = self._rng, self._stock, self._report
        # Programs that seldom wait have many jobs in flight.
        waits = rng.choice([0.1, 1, 1])
        weights = {
            self._import: 5,
            self._allocate: 2,
            self._mix_into: 6,
            self._mix_in_place: 4,
            self._chain: 1,
            self._cancel: 1,
            self._map: 7 * waits,
            self._export: waits,
            self._let_owner_write: 2 * waits,
            self._close: 2 * waits,
        }
        if self._uses_processes:
            weights |= {self._mix_in_process: 10, self._kill: 0.1}
        async with contextlib.AsyncExitStack() as owners:
            await stock.open(owners)
            for chosen in rng.choices(list(weights), list(weights.values()), k=operations):
                watchdog.deadline = trio.current_time() + _HANG_SECONDS
                device = self._device()
                is_adding = chosen in (self._import, self._allocate)
                if len(stock.operands) < 4:
                    chosen = self._import
                elif is_adding and len(stock.operands) > _MOST_OPERANDS:
                    chosen = self._close if waits == 1 else self._mix_in_place
                try:
                    cell = await chosen(device)
                except Mismatch:
                    await self._collect(keep=0)  # an earlier job's failure would be the cause
                    raise
                report.cells[cell].operations += 1
                report.operations += 1
                await self._collect(keep=_MOST_JOBS)
            await self._collect(keep=0)
            while stock.operands:
                await self._retire(stock.operands[-1])
            for arena in stock.arenas:
                await self._inspect(arena)

    async def _import(self, device: str) -> Cell:
        return self._stock.import_(device)

    async def _allocate(self, device: str) -> Cell:
        stock = self._stock
        return stock.allocate(device) if self._rng.random() < 0.8 else stock.snapshot(device)

    async def _mix_into(self, device: str, cancel: bool = False) -> Cell:
        a, b, out = self._rng.choices(self._stock.operands, k=3)
        if self._stock.info.nbytes > TIGHT_LIMIT // 4:
            # An output that overlaps an input takes working memory of its full size.
            others = [each for each in self._stock.operands if each.arena is not out.arena]
            a, b = self._rng.choices(others or [out], k=2)
        mix = stress_jobs.mix_plainly if device == _PROCESS else stress_jobs.mix
        return await self._submit(mix, [a, b, self._scalar()], device, out, cancel)

    async def _mix_in_place(self, device: str) -> Cell:
        target, other = self._rng.choices(self._stock.operands, k=2)
        scalar, cell = self._scalar(), target.cell(device)
        arguments = target.value, other.value, scalar
        job = await self._scheduler.submit(
            stress_jobs.mix_in_place,
            *arguments,
            writes=[target.value],
            device=device if device == _PROCESS else None,
        )
        stress_jobs.mix_in_place(target.twin, other.twin, scalar)
        target.arena.suspect = cell
        self._note(_Submitted(job, cell, None), [target, other])
        return cell

    async def _mix_in_process(self, device: str) -> Cell:
        steps = [self._mix_into, self._mix_in_place, self._cancel]
        return await self._rng.choices(steps, [10, 10, 1])[0](_PROCESS)

    async def _kill(self, device: str) -> Cell:
        """Kills a worker process, among the jobs of the others or while all are idle."""
        target = self._rng.choice(self._stock.operands)
        cell, value = target.cell(_PROCESS), target.value
        if self._rng.random() < 0.3:
            await self._collect(keep=0)
            os.kill(await self._scheduler.run(os.getpid, device=_PROCESS), signal.SIGKILL)
            return cell
        job = await self._scheduler.submit(
            stress_jobs.die_while_writing, value, writes=[value], device=_PROCESS
        )
        self._note(_Submitted(job, cell, None, DeviceError), [target])
        await self._submit(stress_jobs.copy, [self._stock.random_tensor()], device, target)
        return cell

    async def _chain(self, device: str) -> Cell:
        """A result that stays on one device, and feeds a job on another."""
        a, b, out = self._rng.choices(self._stock.operands, k=3)
        await self._submit(stress_jobs.count_wins, [a, b], device)
        return await self._submit(stress_jobs.copy, [self._submitted[-1]], self._device(), out)

    async def _cancel(self, device: str) -> Cell:
        return await self._mix_into(device, cancel=True)

    async def _map(self, device: str) -> Cell:
        operand, handle = self._with_handle()
        mode, cell = self._rng.choice(_MODES), operand.cell(device)
        async with handle.map(mode) as array:
            compare("a map", array, operand.twin, operand.arena.suspect)
            if "w" in mode:
                array[...] = operand.twin[...] = self._stock.random_tensor()
        return cell

    async def _export(self, device: str) -> Cell:
        operand, handle = self._with_handle()
        arena, source = operand.arena, handle.source
        if source is MemorySource.MALLOC:
            compare("an export", await handle.export(source), operand.twin, arena.suspect)
            if isinstance(arena.origin, ITensorHandle):
                arena.access = direct((await arena.origin.export()).reshape(-1).view(np.uint8))
        elif source is MemorySource.SHARED:
            with await handle.export(source) as shared:
                info, memory = shared.info, mmap.mmap(shared.fd, 0)
            array = np.ndarray(info.shape, info.dtype, memory, shared.offset, shared.strides)
            compare("an export", array, operand.twin, arena.suspect)
        elif source is MemorySource.DMA_BUF:
            with await handle.export(source) as shared:
                again = self._scheduler.memory.import_(shared)
            async with again, again.map("r") as array:
                compare("an export", array, operand.twin, arena.suspect)
        else:  # a buffer can't describe strides, and this one was itself an export
            return await self._map(device)
        return operand.cell(device)

    async def _let_owner_write(self, device: str) -> Cell:
        """Later jobs must see what the owner writes behind the scheduler's back."""
        operand = self._rng.choice(self._stock.operands)
        await self._inspect(operand.arena)
        if (access := operand.arena.access) is not None:
            operand.twin[...] = self._stock.random_tensor()
            async with access() as memory:
                memory[...] = operand.arena.twin
        return operand.cell(device)

    async def _close(self, device: str) -> Cell:
        operand = self._rng.choice(self._stock.operands)
        await self._retire(operand)
        if isinstance(operand.value, ITensorHandle):
            with contextlib.suppress(ClosedError):
                await self._scheduler.run(stress_jobs.copy, operand.value)
                raise Mismatch("a job ran on a closed handle", operand.cell(device))
        return operand.cell(device)

    async def _submit(
        self,
        pipeline: Callable[..., Array],
        arguments: Sequence[Operand | _Submitted | np.generic | Array],
        device: str,
        out: Operand | None = None,
        cancel: bool = False,
    ) -> Cell:
        operands = [each for each in (out, *arguments) if isinstance(each, Operand)]
        values, twins = zip(*map(_both_sides, arguments), strict=True)
        cell, priority = operands[0].cell(device), self._rng.choice(list(Priority))
        job = await self._scheduler.submit(
            pipeline, *values, out=out and out.value, device=device, priority=priority
        )
        with np.errstate(all="ignore"):
            expected = pipeline(*twins)
        excused = JobCancelled if cancel else None
        self._note(_Submitted(job, cell, None if out else expected, excused), operands)
        if out is not None:
            out.twin[...], out.arena.suspect = expected, cell
        if cancel:
            # Nobody knows how much it wrote, so another job overwrites all of that.
            await self._submit(stress_jobs.copy, [self._stock.random_tensor()], self._device(), out)
            job.cancel()
        return cell

    def _note(self, submitted: _Submitted, operands: Sequence[Operand]) -> None:
        self._submitted.append(submitted)
        for operand in operands:
            operand.arena.jobs.append(submitted.job)

    async def _collect(self, keep: int) -> None:
        while len(self._submitted) > keep:
            job, cell, expected, excused = self._submitted.popleft()
            try:
                result = await job.result()
            except Exception as error:
                if type(error) is excused:
                    continue
                raise Mismatch(f"a job raised {error!r}", cell) from error
            if expected is not None:
                compare("a result", result, expected, cell)

    async def _inspect(self, arena: Arena) -> None:
        """Checks all of its bytes, as its owner sees them if it has one."""
        while arena.jobs:
            await arena.jobs.pop().wait()
        access = arena.access
        if access is None:
            assert isinstance(arena.origin, ITensorHandle)
            access = arena.origin.map
        async with access() as memory:
            arena.check(memory)

    async def _retire(self, operand: Operand) -> None:
        stock, arena = self._stock, operand.arena
        stock.operands.remove(operand)
        if isinstance(operand.value, ITensorHandle):
            await operand.value.aclose()
        is_last = all(each.arena is not arena for each in stock.operands)
        if is_last and not isinstance(arena.origin, MemoryOwner):
            await self._inspect(arena)
            await arena.origin.aclose()
            stock.arenas.remove(arena)

    def _with_handle(self) -> tuple[Operand, ITensorHandle]:
        stock = self._stock
        while not (
            found := [(o, o.value) for o in stock.operands if isinstance(o.value, ITensorHandle)]
        ):
            stock.import_(self._device())
        return self._rng.choice(found)

    def _device(self) -> str:
        return self._rng.choice(self._names)

    def _scalar(self) -> np.generic:
        return self._stock.info.dtype.type(self._rng.randint(1, 127))


def _both_sides(argument: Operand | _Submitted | np.generic | Array) -> tuple[Any, Any]:
    """An argument as the scheduler gets it, and as the oracle does."""
    if isinstance(argument, Operand):
        return argument.value, argument.twin
    if isinstance(argument, _Submitted):
        return argument.job, argument.expected
    return argument, argument
