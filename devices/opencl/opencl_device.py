"""An OpenCL device."""

from collections.abc import Sequence
from typing import Any

from ...memory.allocation.memory_space import JobContext, MemorySpace
from ...memory.kinds import HOST_SOURCES, MemorySource
from ...memory.system import MemorySystem
from ...runtime.cache import Cache
from ...runtime.completion import Completion
from ...runtime.limits import usable_cores
from ...workloads.ir.extern import Custom
from ...workloads.ir.steps.product_step import Product
from ...workloads.ir.steps.program import Launchable
from ..codegen.generate import refusal
from ..codegen.target import Target
from ..commands import Command, Slots, Transfer
from ..device import HOST_CORES, Device, Speed
from ..host_loops import HostLoops, has_loops
from .abilities import refused_work
from .buffer_space import BufferSpace
from .driver import driver_errors, label_of
from .executables import GeneratedExecutable, Toolchain, UserExecutable
from .program_cache import ProgramCache
from .quirks import turnstile
from .running.hardware_queues import HardwareQueues
from .running.in_flight import InFlightQueue
from .running.prepared_task import PreparedTask
from .running.transfers import Transfers

_MOST_WORKERS = 14
#: How much faster a CPU adds in a matrix product than in elementwise work.
_PRODUCT_ADVANTAGE = 10


class OpenCLDevice(Device):
    """Compiles workloads to OpenCL kernels, and runs tasks through its in-flight queue."""

    def __init__(
        self,
        name: str,
        context: Any,
        device: Any,
        target: Target,
        system: MemorySystem,
        queues: int | None,
        unified: bool,
    ) -> None:
        self._target = target
        queue_count = queues or (2 if target.is_cpu else 4)
        # Ordinary memory reaches a GPU only as fast as threads can stage it.
        workers = queue_count if unified else max(min(usable_cores(), _MOST_WORKERS), queue_count)
        self.name = name
        self.description = f"{label_of(device)}, {'shared' if unified else 'separate'} memory"
        self.refused_work = refused_work(target)
        self.hardware = HOST_CORES if target.is_cpu else device.int_ptr
        self.chunks_in_flight = max(workers, 3)
        self.speed = _first_guess(target.is_cpu, target.compute_units)
        host_sources = HOST_SOURCES if unified else MemorySource.UNDEFINED
        self.import_flags = self.export_flags = host_sources | MemorySource.CL_BUFFER
        self._worker_count = workers
        self._programs = ProgramCache(name, context, device, system.metrics)
        with driver_errors(f"opening {label_of(device)}"):
            self._queues = HardwareQueues(name, context, device, queue_count, system.metrics)
            self._buffers = BufferSpace(
                name, context, device, unified, system, self._transfer, self._queues.may_free
            )
        # On a CPU, each further short task's results would crowd the others' out of the cache.
        short_depth = 2 if target.is_cpu else 4
        self._in_flight = InFlightQueue(
            self._queues, short_depth, workers, self.speed.copied_bytes_per_second
        )
        self.overwrites_gaps = self._buffers.needs_write_back
        self.space = system.host if unified else self._buffers
        self.largest_operand = self._buffers.largest_block
        self._toolchain = Toolchain(
            target, self._programs, self._buffers.spare_queue, turnstile.is_needed_on(device)
        )
        self._executables = Cache[Launchable, GeneratedExecutable | UserExecutable](1024)
        self._transfers = Transfers(self._buffers, system, self.compile)  # pyright: ignore
        system.device_spaces.append(self._buffers)

    def reaches(self, space: MemorySpace) -> bool:
        return space is self.space or space is self._buffers

    def owns(self, space: MemorySpace) -> bool:
        return space is self._buffers

    def refusal(self, workload: Launchable) -> str | None:
        if isinstance(workload, Custom):
            return None if workload.definition.opencl else "it has no opencl= kernel"
        return refusal(workload, self._target)  # pyright: ignore[reportArgumentType]

    def estimate(self, workload: Launchable) -> float:
        seconds = super().estimate(workload)
        if self._target.is_cpu and isinstance(workload, Product):
            return seconds / _PRODUCT_ADVANTAGE + self.speed.command
        return seconds

    def compile(self, workload: Launchable) -> GeneratedExecutable | UserExecutable:
        known = self._executables.get(workload)
        return known or self._executables.put(workload, self._compile_anew(workload))

    def prepare(self, commands: Sequence[Command]) -> PreparedTask | HostLoops:
        if has_loops(commands):
            return HostLoops(self, commands)
        return PreparedTask(
            commands, self._buffers, self._transfers, self._worker_count, self._target.is_cpu
        )

    def launch(
        self,
        task: PreparedTask | HostLoops,
        slots: Slots,
        job_context: JobContext,
        is_short: bool = False,
    ) -> Completion[None]:
        if isinstance(task, HostLoops):
            return task.launch(slots, job_context)
        return self._in_flight.launch(task, slots, job_context, is_short)

    def poll(self, job_context: JobContext) -> None:
        self._in_flight.poll(job_context)

    def close(self) -> None:
        self._in_flight.close()
        self._programs.close()
        self._executables.clear()

    def _compile_anew(self, workload: Launchable) -> GeneratedExecutable | UserExecutable:
        if isinstance(workload, Custom):
            return UserExecutable(workload, self._toolchain)
        return GeneratedExecutable(workload, self._toolchain, self.estimate(workload))

    def _transfer(
        self, transfer: Transfer, slots: Slots, job_context: JobContext
    ) -> Completion[None]:
        return self.launch(self.prepare([transfer]), slots, job_context)


def _first_guess(is_cpu: bool, units: int) -> Speed:
    if is_cpu:
        return Speed(120e-6, 10e-6, 25e9 * units**0.5, 20e9 * units, 8e9 * units**0.5)
    return Speed(120e-6, 10e-6, 15e9 * units, 150e9 * units, 20e9)
