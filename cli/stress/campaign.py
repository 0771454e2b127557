"""Runs stress programs one after another, until enough have run or one fails."""

import itertools
import shlex
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...devices.cpu.cpu_entry import Cpu
from ...devices.opencl.opencl_entry import OpenCL
from ...devices.processes.processes_entry import Processes
from ...devices.processes.segment_pool import SEGMENT_NAME
from ...errors import ValidationError
from ...memory.kinds import MemorySource
from ...scheduler.api import Scheduler, open_scheduler
from . import leaks
from .oracle import Mismatch
from .random_program import TIGHT_LIMIT, RandomProgram
from .report import Fault, Report

PROGRAM_LENGTH = 500
_WORKERS = 2


class Settings(NamedTuple):
    seed: int
    seconds: float
    operations: float
    device: str | None


class _Leak(Exception):
    def __init__(self, excess: Counter[str]) -> None:
        super().__init__("leaked " + ", ".join(f"{n:,} {what}" for what, n in excess.items()))
        self.excess = excess


async def stress(request: Settings, progress: Callable[[Report], object]) -> Report:
    entries, tests_pool = await _devices_under_test(request.device)
    threads, segments = set(threading.enumerate()), leaks.files([SEGMENT_NAME])
    report = Report(request.seed, {})
    seed, length, start = request.seed, 0, time.perf_counter()
    try:
        async with open_scheduler(entries) as roomy, open_scheduler(entries, TIGHT_LIMIT) as tight:
            # The pool is always there, for plain functions, but may not be under test.
            tested = slice(0 if tests_pool else 1, None)
            report.devices = {each.name: each.description for each in roomy.devices[tested]}
            for seed in itertools.count(request.seed):
                length = int(min(PROGRAM_LENGTH, request.operations - report.operations))
                # A killed worker process takes longer to replace than a whole program takes.
                used = tested if request.device or seed % 5 == 0 else slice(-1)
                await _run_program(tight if seed % 2 else roomy, used, seed, length, report)
                report.seconds = time.perf_counter() - start
                progress(report)
                if report.operations >= request.operations or report.seconds >= request.seconds:
                    break
        if left := set(threading.enumerate()) - threads:
            raise _Leak(Counter(threads=len(left)))
        if excess := leaks.files([SEGMENT_NAME]) - segments:
            raise _Leak(excess)
    except Exception as error:
        if isinstance(error, Mismatch):
            report.cells[error.cell].failures += 1
        elif isinstance(error, _Leak):
            report.leaks |= error.excess
        message = str(error) if isinstance(error, Mismatch | _Leak) else repr(error)
        device = f" --device {shlex.quote(request.device)}" if request.device else ""
        report.fault = Fault(message, f"treadle stress --seed {seed} --operations {length}{device}")
    report.seconds = time.perf_counter() - start
    return report


async def _run_program(
    scheduler: Scheduler, tested: slice, seed: int, length: int, report: Report
) -> None:
    before = leaks.held(scheduler)
    await RandomProgram(scheduler, scheduler.devices[tested], seed, report).run(length)
    if excess := await leaks.leaked(scheduler, before):
        raise _Leak(excess)


async def _devices_under_test(
    wanted: str | None,
) -> tuple[Sequence[Cpu | OpenCL | Processes], bool]:
    """The entries to open, and whether the pool is under test.

    A device that shares the host's memory is opened again as if it didn't, to test its transfers.
    """
    if wanted == "cpu":
        return [Cpu()], True
    if wanted == "process":
        return [Cpu(), Processes(_WORKERS)], True
    entries: list[Cpu | OpenCL | Processes] = [Cpu()]
    async with open_scheduler() as scheduler:
        devices = scheduler.devices
    for device in devices[1:]:
        if wanted in (None, "opencl", device.name):
            label = device.description.rpartition(", ")[0]
            entries.append(OpenCL(label))
            if MemorySource.MALLOC in device.import_flags:
                entries.append(OpenCL(label, unified=False))
    if wanted is not None and len(entries) == 1:
        known = ", ".join(device.name for device in devices)
        raise ValidationError(f"--device {wanted} is none of this machine's devices: {known}")
    return (entries, False) if wanted else ([*entries, Processes(_WORKERS)], True)
