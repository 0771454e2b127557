"""Enqueues a user's kernel, whose tensors must be dense, aligned and passed without an offset."""

import functools
from collections.abc import Callable
from typing import Any

from ....memory.allocation.memory_space import BlockView
from ....memory.spans import address_of
from ...commands import Launch, Slots
from ..buffer_space import BufferSpace
from ..executables import UserExecutable
from ..program_cache import sort_arguments
from .command_batch import CommandBatch, Label

_ALIGN: Label = ("copy", "copy", lambda: {"reason": "a user's kernel needs it aligned"})


def enqueue_user_kernel(
    space: BufferSpace, launch: Launch, batch: CommandBatch, slots: Slots
) -> None:
    """It may block at the kernel's turnstile."""
    executable: UserExecutable = launch.executable
    workload, signature, metrics = executable.workload, executable.signature, batch.queues.metrics
    metrics.count_launch()
    inputs, outputs = (list(map(slots.view, each)) for each in (launch.inputs, launch.outputs))
    given = [*workload.arrange(inputs, slots.scalars), *outputs]
    arguments = signature.check(given)
    batch.held.append(arguments)
    sizes = workload.work_sizes(slots.scalars)
    executable.check_group(sizes[1])
    copies_back: list[Callable[[], object]] = []
    for position, view in enumerate(arguments):
        if not isinstance(view, BlockView):
            continue
        if not (nbytes := view.info.nbytes):
            arguments[position] = None
            continue
        place = space.bind(view)
        is_output = position >= len(given) - len(outputs)
        buffer = _starting_at(space, view, place, signature.parameters[position].alignment)
        if buffer is None:
            batch.held.append(block := space.allocate(nbytes))
            buffer = block.memory.buffer
            metrics.count_copy(nbytes)
            if is_output:
                copy_back = functools.partial(batch.move, (buffer, 0), place, nbytes, _ALIGN)
                copies_back.append(copy_back)
            else:
                batch.move(place, (buffer, 0), nbytes, _ALIGN)
        if is_output and space.needs_write_back and view.block.space is not space:
            copies_back.append(functools.partial(batch.write_back, *place, nbytes))
        if is_output:  # it may leave bytes unset, which must not show an earlier job's
            batch.clear(buffer, nbytes)
        arguments[position] = buffer
    if all(sizes[0]):
        if (turnstile := executable.turnstile) is not None:
            turnstile.enter(sizes)
            batch.on_finish = functools.partial(turnstile.leave, sizes)
        batch.mark_user_kernel()
        label: Label = workload.name, "compute", launch.describe
        batch.launch(executable.kernel, *sort_arguments(arguments), sizes, label)
    for copy_back in copies_back:
        copy_back()


def _starting_at(
    space: BufferSpace, view: BlockView, place: tuple[Any, int], alignment: int
) -> Any:
    """A buffer whose first byte is the view's, or `None` if that isn't aligned well enough."""
    buffer, offset = place
    if view.block.space is not space:
        return None if (address_of(view.block.memory) + view.offset) % alignment else buffer
    return space.sub_buffer(buffer, offset, view.info.nbytes) if offset else buffer
