"""Workloads made ready for an OpenCL device: generated kernels, and users' own."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...completion import Completion, spawn
from ...errors import ValidationError
from ...memory.foreign import address_of
from ...memory.space import View
from ...workloads.custom import Custom
from ...workloads.program import Launchable
from ..device import Run, describe
from .chain import Chain, Label, Queues
from .generator import build_options, generate
from .generator.recipe import ENTRY, CallScalar, Launch, Pointer, Target
from .programs import Arguments, BuiltKernel, Programs
from .signature import Signature
from .space import BufferSpace

#: Adds some commands to a chain.
Link: TypeAlias = Callable[[Chain], object]
#: Gives a buffer that holds a view, and the view's offset in it.
Bind: TypeAlias = Callable[[View], tuple[Any, int]]

_pack_offset = struct.Struct("q").pack


class Workshop(NamedTuple):
    """The parts of a device that its executables use."""

    target: Target
    programs: Programs
    queues: Queues
    space: BufferSpace


class _Blanks:
    """A launch's arguments, sorted once into those that are fixed and those that a run supplies."""

    def __init__(self, launch: Launch) -> None:
        self._fixed: list[Any] = []
        self._pointers: list[tuple[int, int]] = []
        self._scalars: list[tuple[int, int]] = []
        position = 0
        for argument in launch.arguments:
            if type(argument) is Pointer:
                self._pointers.append((position, argument.operand))
                position += 1
            elif type(argument) is CallScalar:
                self._scalars.append((position, argument.index))
            else:
                self._fixed += (position, argument)
            position += 1

    def filled(self, bound: Sequence[tuple[Any, int]], scalars: Sequence[Any]) -> Arguments:
        numbers, buffers = self._fixed.copy(), list[Any]()
        for position, operand in self._pointers:
            buffer, offset = bound[operand]
            buffers += (position, buffer)
            numbers += (position + 1, _pack_offset(offset))
        for position, index in self._scalars:
            numbers += (position, scalars[index].tobytes())
        return Arguments(tuple(numbers), tuple(buffers))


class Generated:
    def __init__(self, workload: Launchable, workshop: Workshop, seconds: float) -> None:
        self.workload = workload
        self._workshop = workshop
        self._recipe = generate(workload, workshop.target)  # pyright: ignore[reportArgumentType]
        self.scratch_bytes = self._recipe.scratch_bytes
        self._kernels: dict[str, BuiltKernel] = {}
        self._built: Completion[None] | None = None
        self._examples = {each.source: each for stage in self._recipe.stages for each in stage}
        self._stages = [[(each, _Blanks(each)) for each in stage] for stage in self._recipe.stages]
        self.link_seconds = seconds / max(sum(map(len, self._stages)), 1)
        self._name = workload.name

    @property
    def is_built(self) -> bool:
        return all(self._workshop.programs.has(source, ENTRY) for source in self._examples)

    def build(self) -> Completion[None]:
        if self._built is None or self._built.error is not None:
            self._built = spawn(self._build())
        return self._built

    def links(self, run: Run, bind: Bind) -> Iterator[Sequence[Link]]:
        """Stages, each of links that are independent."""
        views = [*run.inputs, *run.outputs]
        if run.scratch:
            views.append(run.scratch)
        bound = list(map(bind, views))
        for stage in self._stages:
            yield [functools.partial(self._enqueue, run, bound, *each) for each in stage]

    def _enqueue(
        self,
        run: Run,
        bound: Sequence[tuple[Any, int]],
        launch: Launch,
        blanks: _Blanks,
        chain: Chain,
    ) -> None:
        label: Label = self._name, "compute", functools.partial(describe, run)
        sizes = launch.global_size, launch.local_size
        chain.launch(self._kernels[launch.source], blanks.filled(bound, run.scalars), sizes, label)

    async def _build(self) -> None:
        target, programs = self._workshop.target, self._workshop.programs
        for source, launch in self._examples.items():
            rehearse = functools.partial(self._rehearse, launch) if target.is_cpu else None
            options = build_options(target)
            name = self.workload.name
            self._kernels[source] = await programs.kernel(source, ENTRY, options, name, rehearse)

    def _rehearse(self, launch: Launch, kernel: BuiltKernel) -> None:
        """A CPU driver makes its machine code at the first launch, which no job should wait for."""
        zeros = [
            None if each.is_buffer else bytes(each.alignment)
            for each in Signature(kernel.kernel).parameters
        ]
        queue = self._workshop.queues.rehearsal
        kernel.enqueue(queue, Arguments.of(zeros), launch.local_size, launch.local_size).wait()


class UsersKernel:
    scratch_bytes = 0
    link_seconds = math.inf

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

    def links(self, run: Run, bind: Bind) -> Iterator[Sequence[Link]]:
        yield [functools.partial(self._enqueue, run)]

    async def _build(self) -> None:
        kernel = self._definition
        options = build_options(self._workshop.target)
        programs = self._workshop.programs
        self._kernel = await programs.kernel(kernel.source, kernel.name, options, kernel.name)
        self._signature = Signature(self._kernel.kernel)

    def _enqueue(self, run: Run, chain: Chain) -> None:
        space = self._workshop.space
        given = [*self.workload.arrange(run.inputs, run.scalars), *run.outputs]
        arguments = self._signature.check(given)
        sizes = self.workload.work_sizes(run.scalars)
        self._check_group(sizes[1])
        returns: list[Callable[[], object]] = []
        for position, view in enumerate(arguments):
            if not isinstance(view, View):
                continue
            if not (nbytes := view.info.nbytes):
                arguments[position] = None
                continue
            place = space.bind(view)
            is_output = position >= len(given) - len(run.outputs)
            buffer = self._starting_at(view, place, self._signature.parameters[position].alignment)
            if buffer is None:
                chain.held.append(block := space.allocate(nbytes))
                buffer = block.memory.buffer
                self._workshop.queues.meter.count_copy(nbytes)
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
            self._workshop.queues.open_ended.add(chain)
            label: Label = self.workload.name, "compute", functools.partial(describe, run)
            chain.launch(self._kernel, Arguments.of(arguments), sizes, label)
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
