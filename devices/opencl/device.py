"""An OpenCL device."""

import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from ...completion import Completion
from ...errors import DeviceError
from ...machine import usable_cores
from ...memory.source import HOST_SOURCES, MemorySource
from ...memory.space import Errand, MemorySpace
from ...memory.system import MemorySystem
from ...workers import Workers
from ...workloads.custom import Custom
from ...workloads.product import Product
from ...workloads.program import Launchable
from ..batch import Batch
from ..copying import CHUNK_BYTES, chunks, copy_on_host
from ..device import HOST_CORES, Command, Copy, Device, Run, Speed
from ..stage import Stage
from .chain import Queues
from .discovery import Found
from .driver import driver_errors, target_of
from .executables import Generated, Link, UsersKernel, Workshop
from .generator import refusal
from .options import OpenCL
from .programs import Programs
from .space import BufferSpace
from .transfers import Transfers

#: About how long one chain may hold a lane, so that priorities and cancellation act soon.
_CHAIN_SECONDS = 0.002
_MOST_LANES = 14
_LARGEST_CHUNK = 32 << 20
#: How much faster a CPU adds in a matrix product than in elementwise work.
_PRODUCT_ADVANTAGE = 10


class OpenCLDevice(Device):
    """Its threads are lanes. Each stages a chain's data, enqueues the chain and waits for it."""

    def __init__(
        self,
        name: str,
        options: OpenCL,
        context: Any,
        found: Found,
        is_coherent: bool,
        system: MemorySystem,
    ) -> None:
        if options.unified and not is_coherent:
            raise DeviceError(f"unified=True, but {found.label} doesn't share the host's memory")
        device = found.device
        self._target = target = target_of(device)
        unified = is_coherent if options.unified is None else options.unified
        queue_count = options.queues or (2 if target.is_cpu else 4)
        # Ordinary memory reaches a GPU only as fast as threads can stage it.
        lanes = queue_count if unified else max(min(usable_cores(), _MOST_LANES), queue_count)
        self.name = name
        self.description = f"{found.label}, {'shared' if unified else 'separate'} memory"
        self.hardware = HOST_CORES if target.is_cpu else device.int_ptr
        self.pieces_in_flight = max(lanes, 3)
        self.speed = _first_guess(target.is_cpu, target.compute_units)
        host_sources = HOST_SOURCES if unified else MemorySource.UNDEFINED
        self.import_flags = self.export_flags = host_sources | MemorySource.CL_BUFFER
        self._system = system
        self._lanes = Workers(name, lanes)
        self._programs = Programs(name, context, device, system.meter)
        with driver_errors(f"opening {found.label}"):
            self._queues = Queues(name, context, device, queue_count, system.meter)
            self._buffers = BufferSpace(
                name, context, device, unified, system, self.launch, self._queues.may_free
            )
        self.space = system.host if unified else self._buffers
        self.largest_operand = self._buffers.largest_block
        self._workshop = Workshop(target, self._programs, self._queues, self._buffers)
        self._compile = functools.lru_cache(1024)(self._compile_anew)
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

    def compile(self, workload: Launchable) -> Generated | UsersKernel:
        return self._compile(workload)

    def launch(
        self, commands: Callable[[], Iterable[Command]], errand: Errand, inline: bool = False
    ) -> Completion[None]:
        return Batch(self._lanes, self._stages(commands), errand, inline).completion

    def close(self) -> None:
        self._lanes.close()
        self._programs.close()
        self._compile.cache_clear()

    def _compile_anew(self, workload: Launchable) -> Generated | UsersKernel:
        if isinstance(workload, Custom):
            return UsersKernel(workload, self._workshop)
        return Generated(workload, self._workshop, self.estimate(workload))

    def _stages(self, commands: Callable[[], Iterable[Command]]) -> Generator[Stage]:
        """Joins what is brief into one chain, and spreads what is wide over the lanes."""
        links: list[Link] = []
        seconds = 0.0
        with driver_errors(f"binding operands on {self.name}"):
            for step, estimate in self._steps(commands()):
                is_wide = type(step) is Stage
                if links and (is_wide or seconds > _CHAIN_SECONDS):
                    yield self._stage([links])
                    links, seconds = [], 0.0
                if isinstance(step, Stage):
                    yield step
                else:
                    links.append(step)
                    seconds += estimate
        if links:
            yield self._stage([links])

    def _steps(self, commands: Iterable[Command]) -> Iterator[tuple[Stage | Link, float]]:
        count_launch, bind = self._system.meter.count_launch, self._buffers.binder()
        for command in commands:
            if type(command) is Copy:
                yield self._copy_step(command), 0.0
                continue
            assert type(command) is Run
            count_launch()
            seconds = command.executable.link_seconds
            for stage in command.executable.links(command, bind):
                if len(stage) > 1 and self._target.is_cpu:
                    yield self._stage([[link] for link in stage]), 0.0
                else:
                    for link in stage:
                        yield link, seconds

    def _copy_step(self, copy: Copy) -> Stage | Link:
        host, nbytes = self._system.host, copy.source.info.nbytes
        if copy.source.block.space is host and copy.target.block.space is host:
            return copy_on_host(copy, self.name, self._system.meter)
        self._system.meter.count_copy(nbytes)
        # Each chunk costs the lanes some contended Python, so there are no more than needed.
        share = min(max(nbytes // self._lanes.count + 1, CHUNK_BYTES), _LARGEST_CHUNK)
        parts = [copy] if copy.is_piece else chunks(copy, share)
        links = [functools.partial(self._transfers.enqueue, part) for part in parts]
        return links[0] if len(links) == 1 else self._stage([[link] for link in links])

    def _stage(self, chains: Sequence[Sequence[Link]]) -> Stage:
        def run(window: int) -> None:
            with self._queues.chain() as chain:
                for link in chains[window]:
                    link(chain)

        return Stage(len(chains), run)


def _first_guess(is_cpu: bool, units: int) -> Speed:
    if is_cpu:
        return Speed(120e-6, 30e-6, 25e9 * units**0.5, 20e9 * units, 8e9 * units**0.5)
    return Speed(120e-6, 10e-6, 15e9 * units, 150e9 * units, 20e9)
