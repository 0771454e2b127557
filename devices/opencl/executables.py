"""Workloads made ready for an OpenCL device: generated kernels, and users' own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import ValidationError
from ...memory.foreign import address_of
from ...memory.space import View
from ...runtime.completion import Completion, spawn
from ...workloads.custom import Custom
from ...workloads.program import Launchable
from ..operations import Launch, Slots
from .chain import Chain, Label, Queues
from .generator import build_options, generate, recipe
from .generator.recipe import ENTRY, Target
from .programs import BuiltKernel, Programs, sort_arguments
from .signature import Signature
from .space import BufferSpace
from .turnstile import turnstile_of


class Workshop(NamedTuple):
    """The parts of a device that its executables use."""

    target: Target
    programs: Programs
    queues: Queues
    space: BufferSpace
    needs_turnstile: bool


class Generated:
    def __init__(self, workload: Launchable, workshop: Workshop, seconds: float) -> None:
        self.workload = workload
        self.recipe = generate(workload, workshop.target)  # pyright: ignore[reportArgumentType]
        self.scratch_bytes = self.recipe.scratch_bytes
        self.launch_seconds = seconds / sum(map(len, self.recipe.stages))
        #: By source, once they are built.
        self.kernels: dict[str, BuiltKernel] = {}
        self._workshop = workshop
        self._built: Completion[None] | None = None
        self._examples = {each.source: each for stage in self.recipe.stages for each in stage}

    @property
    def is_built(self) -> bool:
        return all(self._workshop.programs.has(source, ENTRY) for source in self._examples)

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    async def _build(self) -> None:
        target, programs = self._workshop.target, self._workshop.programs
        for source, launch in self._examples.items():
            rehearse = functools.partial(self._rehearse, launch) if target.is_cpu else None
            options = build_options(target)
            name = self.workload.name
            self.kernels[source] = await programs.kernel(source, ENTRY, options, name, rehearse)

    def _rehearse(self, launch: recipe.Launch, kernel: BuiltKernel) -> None:
        """A CPU driver makes its machine code at the first launch, which no job should wait for."""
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
        kernel = self._definition
        options = build_options(self._workshop.target)
        programs = self._workshop.programs
        self._kernel = await programs.kernel(kernel.source, kernel.name, options, kernel.name)
        self._signature = Signature(self._kernel.kernel)

    def enqueue(self, launch: Launch, chain: Chain, slots: Slots) -> None:
        space = self._workshop.space
        chain.meter.count_launch()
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
                chain.meter.count_copy(nbytes)
                if is_output:
                    returns.append(
                        functools.partial(chain.move, (buffer, 0), place, nbytes, _ALIGN)
                    )
                else:
                    chain.move(place, (buffer, 0), nbytes, _ALIGN)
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
        most = self._workshop.target.max_group_size
        if local_size is not None and np.prod(local_size) > most:
            raise ValidationError(f"local_size {local_size} exceeds the device's {most} work-items")


_ALIGN: Label = ("copy", "copy", lambda: {"reason": "a user's kernel needs it aligned"})
