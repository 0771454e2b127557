"""Workloads made ready for an OpenCL device: generated kernels, and users' own."""

import functools
import math
from typing import Any, NamedTuple

import attrs

from ...errors import DeviceError, ValidationError
from ...runtime.completion import Completion, spawn
from ...workloads.ir.extern import Custom
from ...workloads.ir.steps.program import Launchable
from ..codegen.generate import refusal
from ..codegen.printers.opencl import ENTRY, build_options
from ..codegen.target import Target
from .kernel_parameters import KernelSignature
from .launches import GridLaunch, generate_grids
from .program_cache import BuiltKernel, KernelSource, ProgramCache, sort_arguments
from .quirks.turnstile import turnstile_of


class Toolchain(NamedTuple):
    """The parts of a device that its executables are built with."""

    target: Target
    programs: ProgramCache
    #: A command queue that belongs to no job.
    spare_queue: Any
    needs_turnstile: bool


class GeneratedExecutable:
    """A built-in workload's kernels. One build runs at a time, and only it changes `phases`."""

    def __init__(self, workload: Launchable, toolchain: Toolchain, seconds: float) -> None:
        self.workload = workload
        #: By source, once they are built.
        self.kernels: dict[str, BuiltKernel] = {}
        self._toolchain = toolchain
        self._seconds = seconds
        self._built: Completion[None] | None = None
        self._generate(toolchain.target)

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    def _generate(self, target: Target) -> None:
        #: They run in order, and the launches of each are independent.
        self.phases, self.scratch_bytes = generate_grids(self.workload, target)
        self.launch_seconds = self._seconds / sum(map(len, self.phases))
        self._examples = {each.source: each for phase in self.phases for each in phase}
        self._target = target

    async def _build(self) -> None:
        """Generates again, for smaller work-groups, if a kernel turns out not to fit its own."""
        name, target = self.workload.name, self._target
        for text, launch in self._examples.items():
            warm_up = functools.partial(self._warm_up, launch) if target.is_cpu else None
            source = KernelSource(text, ENTRY, build_options(target), name, warm_up=warm_up)
            self.kernels[text] = kernel = await self._toolchain.programs.kernel(source)
            if math.prod(launch.local_size) > (most := kernel.max_group_size):
                smaller = attrs.evolve(target, max_group_size=1 << most.bit_length() - 1)
                if most >= target.max_group_size or refusal(self.workload, smaller):  # pyright: ignore[reportArgumentType]
                    raise DeviceError(f"{name} doesn't fit in work-groups of {most} work-items")
                self._generate(smaller)
                return await self._build()
        return None

    def _warm_up(self, launch: GridLaunch, kernel: BuiltKernel) -> None:
        """A CPU driver makes its machine code at the first launch, which no job should wait for."""
        if math.prod(launch.local_size) > kernel.max_group_size:
            return
        zeros = [
            None if each.is_buffer else bytes(each.alignment)
            for each in KernelSignature(kernel.kernel).parameters
        ]
        sizes = launch.global_size, launch.local_size
        kernel.enqueue(self._toolchain.spare_queue, *sort_arguments(zeros), sizes).wait()


class UserExecutable:
    """A user's own kernel, with the signature that its arguments are checked against."""

    scratch_bytes = 0

    def __init__(self, workload: Custom, toolchain: Toolchain) -> None:
        self.workload = workload
        self._toolchain = toolchain
        self._built: Completion[None] | None = None
        assert workload.definition.opencl is not None
        self._definition = workload.definition.opencl
        key = self._definition.source, self._definition.name
        self.turnstile = turnstile_of(*key) if toolchain.needs_turnstile else None

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    async def _build(self) -> None:
        text, name = self._definition.source, self._definition.name
        options = build_options(self._toolchain.target)
        source = KernelSource(text, name, options, name, needs_signature=True)
        self.kernel = await self._toolchain.programs.kernel(source)
        self.signature = KernelSignature(self.kernel.kernel)

    def check_group(self, local_size: tuple[int, ...] | None) -> None:
        most = self.kernel.max_group_size
        if local_size is not None and math.prod(local_size) > most:
            raise ValidationError(
                f"local_size {local_size} exceeds the {most} work-items that the device allows"
                f" for the kernel {self._definition.name}"
            )
