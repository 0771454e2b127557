"""Plans a loop: its body's launches on one device, between the commands that repeat them."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...devices.commands import LoopEnd, LoopStart, Place, Transfer
from ...devices.device import Device
from ...memory.info import TensorInfo
from ...workloads.ir.loop import Repeat
from ...workloads.ir.steps.fused_step import AffineAccess, Fused, Load, Store
from ...workloads.ir.steps.program import Launchable, Program, Step
from .builder import Builder

_BYTE = np.dtype(np.uint8)
#: A CPU holds up a load behind a store at the same offset in another page, so a state's second
#: buffer starts so many bytes into its memory.
_STAGGER = 2560


def launched_by(workload: Launchable) -> Iterator[Launchable]:
    """What a device has to run for a step."""
    if isinstance(workload, Repeat):
        for step in workload.body.steps:
            yield from launched_by(step.workload)
    else:
        yield workload


def add_loop(builder: Builder, step: Step, device: Device) -> None:
    """The program's steps run in turn, so no command here names those that it waits for."""
    inputs = [builder.readable(buffer, device).place for buffer in step.inputs]
    outputs = [builder.writable(buffer, step, device).place for buffer in step.outputs]
    _add(builder, device, step.workload, inputs, outputs)
    builder.wrote(step.outputs, [len(builder.sequence.entries) - 1])


def _add(
    builder: Builder,
    device: Device,
    workload: Launchable,
    inputs: Sequence[Place],
    outputs: Sequence[Place],
) -> None:
    if not isinstance(workload, Repeat):
        builder.launch(workload, device, inputs, outputs, after=())
        return
    sequence, body, (count, *fixed), state = builder.sequence, workload.body, inputs, outputs
    if count.space is not builder.site.host:
        on_device, count = count, sequence.new_place(builder.site.host, count.info)
        builder.transfer(Transfer(on_device, count, "the host counts a loop's turns"), device, ())
    spare = [
        place if buffer in body.updated else _twin(builder, device, place)
        for buffer, place in enumerate(state, body.input_count)
    ]
    end = LoopEnd((count, *fixed, *state, *spare))
    _add_turn(builder, device, workload.setup, [*state, *fixed, *spare])
    if spare == list(state):
        sequence.add(device, LoopStart(count), ())
        _add_turn(builder, device, body, [*state, *fixed, *state])
    else:  # Two turns bring the state back to its own buffers. An odd one needs a copy.
        sequence.add(device, LoopStart(count, shift=1), ())
        _add_turn(builder, device, body, [*state, *fixed, *spare])
        _add_turn(builder, device, body, [*spare, *fixed, *state])
        sequence.add(device, end, ())
        sequence.add(device, LoopStart(count, mask=1), ())
        _add_turn(builder, device, body, [*state, *fixed, *spare])
        for source, target in zip(spare, state, strict=True):
            if source is not target and source.info.size:
                builder.launch(_copy(source.info.nbytes), device, [source], [target], after=())
    sequence.add(device, end, ())


def _twin(builder: Builder, device: Device, like: Place) -> Place:
    offset = _STAGGER if like.info.nbytes > 8 * _STAGGER else 0
    memory = builder.sequence.new_place(device.space, TensorInfo(offset + like.info.nbytes, _BYTE))
    return like._replace(slot=memory.slot, space=memory.space, offset=offset)


def _add_turn(builder: Builder, device: Device, body: Program, ports: list[Place]) -> None:
    working = body.buffers[len(ports) :]
    places = ports + [builder.sequence.new_place(device.space, each.info) for each in working]
    for step in body.steps:
        inputs, outputs = ([places[each] for each in side] for side in (step.inputs, step.outputs))
        _add(builder, device, step.workload, inputs, outputs)


def _copy(nbytes: int) -> Fused:
    each = AffineAccess(0, 0, (1,))
    return Fused((nbytes,), 0, (Load(_BYTE, each),), (Store(0, each),), (_BYTE,), (_BYTE,))
