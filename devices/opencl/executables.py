"""Workloads made ready for an OpenCL device: generated kernels, and users' own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs

from ...errors import DeviceError, ValidationError
from ...memory.allocation.memory_space import View
from ...memory.foreign import address_of
from ...runtime.completion import Completion, spawn
from ...workloads.ir.extern import Custom
from ...workloads.ir.program import Launchable
from ..codegen.generate import generate, refusal
from ..codegen.printers.opencl import ENTRY, build_options
from ..codegen.target import Target
from ..commands import Launch, Slots
from .chain import Chain, Label, Queues
from .launches import GridLaunch, grid_launches
from .programs import BuiltKernel, KernelSource, Programs, sort_arguments
from .quirks.turnstile import turnstile_of
from .signature import Signature
from .space import BufferSpace


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Workshop:
    """The parts of a device that its executables use."""

    target: Target
    programs: Programs
    queues: Queues
    space: BufferSpace
    needs_turnstile: bool
    #: Replaced whenever a build changes a recipe, which scripts that were prepared must notice.
    revision: object = None


class Generated:
    """One build runs at a time, and only it changes the recipe."""

    def __init__(self, workload: Launchable, workshop: Workshop, seconds: float) -> None:
        self.workload = workload
        #: By source, once they are built.
        self.kernels: dict[str, BuiltKernel] = {}
        self._workshop = workshop
        self._seconds = seconds
        self._built: Completion[None] | None = None
        self._generate(workshop.target)

    @property
    def is_built(self) -> bool:
        return all(self._workshop.programs.has(source, ENTRY) for source in self._examples)

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    def _generate(self, target: Target) -> None:
        recipe = generate(self.workload, target)  # pyright: ignore[reportArgumentType]
        #: They run in order, and the launches of each are independent.
        self.stages = tuple(map(grid_launches, recipe.launches))
        self.scratch_bytes = recipe.scratch_bytes
        self.launch_seconds = self._seconds / sum(map(len, self.stages))
        self._examples = {each.source: each for stage in self.stages for each in stage}
        self._target = target

    async def _build(self) -> None:
        """Generates again, for smaller work-groups, if a kernel turns out not to fit its own."""
        name, target = self.workload.name, self._target
        for text, launch in self._examples.items():
            warm_up = functools.partial(self._warm_up, launch) if target.is_cpu else None
            source = KernelSource(text, ENTRY, build_options(target), name, warm_up=warm_up)
            self.kernels[text] = kernel = await self._workshop.programs.kernel(source)
            if math.prod(launch.local_size) > (most := kernel.max_group_size):
                smaller = attrs.evolve(target, max_group_size=1 << most.bit_length() - 1)
                if most >= target.max_group_size or refusal(self.workload, smaller):  # pyright: ignore[reportArgumentType]
                    raise DeviceError(f"{name} doesn't fit in work-groups of {most} work-items")
                self._generate(smaller)
                self._workshop.revision = object()
                return await self._build()
        return None

    def _warm_up(self, launch: GridLaunch, kernel: BuiltKernel) -> None:
        """A CPU driver makes its machine code at the first launch, which no job should wait for."""
        if math.prod(launch.local_size) > kernel.max_group_size:
            return
        zeros = [
            None if each.is_buffer else bytes(each.alignment)
            for each in Signature(kernel.kernel).parameters
        ]
        sizes = launch.global_size, launch.local_size
        kernel.enqueue(self._workshop.space.spare_queue, *sort_arguments(zeros), sizes).wait()


class UsersKernel:
    scratch_bytes = 0

    def __init__(self, workload: Custom, workshop: Workshop) -> None:
        self.workload = workload
        self._workshop = workshop
        self._built: Completion[None] | None = None
        assert workload.definition.opencl is not None
        self._definition = workload.definition.opencl

    @property
    def is_built(self) -> bool:
        return self._workshop.programs.has(self._definition.source, self._definition.name)

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    async def _build(self) -> None:
        text, name = self._definition.source, self._definition.name
        options = build_options(self._workshop.target)
        source = KernelSource(text, name, options, name, needs_signature=True)
        self._kernel = await self._workshop.programs.kernel(source)
        self._signature = Signature(self._kernel.kernel)

    def enqueue(self, launch: Launch, chain: Chain, slots: Slots) -> None:
        space = self._workshop.space
        chain.metrics.count_launch()
        inputs, outputs = (list(map(slots.view, each)) for each in (launch.inputs, launch.outputs))
        given = [*self.workload.arrange(inputs, slots.scalars), *outputs]
        arguments = self._signature.check(given)
        chain.held.append(arguments)
        sizes = self.workload.work_sizes(slots.scalars)
        self._check_group(sizes[1])
        returns: list[Callable[[], object]] = []
        for position, view in enumerate(arguments):
            if not isinstance(view, View):
                continue
            if not (nbytes := view.info.nbytes):
                arguments[position] = None
                continue
            place = space.bind(view)
            is_output = position >= len(given) - len(outputs)
            buffer = self._starting_at(view, place, self._signature.parameters[position].alignment)
            if buffer is None:
                chain.held.append(block := space.allocate(nbytes))
                buffer = block.memory.buffer
                chain.metrics.count_copy(nbytes)
                if is_output:
                    returns.append(
                        functools.partial(chain.move, (buffer, 0), place, nbytes, _ALIGN)
                    )
                else:
                    chain.move(place, (buffer, 0), nbytes, _ALIGN)
            if is_output and space.needs_write_back and view.block.space is not space:
                returns.append(functools.partial(chain.write_back, *place, nbytes))
            if is_output:  # it may leave bytes unset, which must not show an earlier job's
                chain.clear(buffer, 0, nbytes)
            arguments[position] = buffer
        if all(sizes[0]):
            if self._workshop.needs_turnstile:
                turnstile = turnstile_of(self._definition.source, self._definition.name)
                turnstile.enter(sizes)
                chain.at_last.append(functools.partial(turnstile.leave, sizes))
            self._workshop.queues.open_ended.add(chain)
            label: Label = self.workload.name, "compute", launch.describe
            chain.launch(self._kernel, *sort_arguments(arguments), sizes, label)
        for move_back in returns:
            move_back()

    def _starting_at(self, view: View, place: tuple[Any, int], alignment: int) -> Any | None:
        """A buffer whose first byte is the view's, as a user's kernel takes no offset."""
        space, (buffer, offset) = self._workshop.space, place
        if view.block.space is not space:
            return None if (address_of(view.block.memory) + view.offset) % alignment else buffer
        return space.sub_buffer(buffer, offset, view.info.nbytes) if offset else buffer

    def _check_group(self, local_size: tuple[int, ...] | None) -> None:
        most = self._kernel.max_group_size
        if local_size is not None and math.prod(local_size) > most:
            raise ValidationError(
                f"local_size {local_size} exceeds the {most} work-items that the device allows"
                f" for the kernel {self._definition.name}"
            )


_ALIGN: Label = ("copy", "copy", lambda: {"reason": "a user's kernel needs it aligned"})
