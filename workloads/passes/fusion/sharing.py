"""Gives the versions of a tensor one buffer, and an input the buffer of the output it becomes."""

from collections.abc import Mapping, Sequence

from ....memory.info import dense_strides
from ...ir.steps.fused_step import AffineAccess
from ...ir.steps.program import Buffer, Step
from .canonical import canonical
from .overwrites import copy_step


def share_versions(steps: Sequence[Step], firsts: Mapping[int, int], port_count: int) -> list[Step]:
    """`firsts` has each buffer's first version. If the last is an output, it holds them all."""
    outputs = {first: last for last, first in firsts.items() if last < port_count <= first}
    names = {buffer: outputs.get(first, first) for buffer, first in firsts.items()} | outputs
    return [_renamed(step, names) for step in steps]


def share_aliases(
    steps: Sequence[Step], buffers: list[Buffer], aliases: Mapping[int, int], *, stages: bool
) -> tuple[list[Step], frozenset[int]]:
    """Moves each input in `aliases` into its output. Returns those outputs, too.

    An output that is begun while its input is still needed `stages` through another buffer, or is
    left apart from it.
    """
    last_use = {x: at for at, step in enumerate(steps) for x in (*step.inputs, *step.outputs)}
    first_write = {x: at for at, step in reversed(list(enumerate(steps))) for x in step.outputs}
    names: dict[int, int] = {}
    deliveries: list[Step] = []
    for given, result in aliases.items():
        end, start = last_use.get(given, -1), first_write.get(result, len(steps))
        if end > start or (end == start and not _may_share(steps[end], given, result)):
            if not stages:
                continue
            info, strides = buffers[result].info, buffers[result].strides
            buffers.append(buffers[result])
            names[result] = len(buffers) - 1
            strides = dense_strides(info.shape) if strides is None else strides
            source, target = (AffineAccess(each, 0, strides) for each in (names[result], result))
            deliveries.append(canonical(copy_step(info.dtype, info.shape, source, target)))
        names[given] = result
    updated = frozenset(result for given, result in aliases.items() if given in names)
    return [*(_renamed(step, names) for step in steps), *deliveries], updated


def _may_share(step: Step, given: int, result: int) -> bool:
    return given not in step.outputs and all(
        step.workload.may_share(position, step.outputs.index(result))
        for position, buffer in enumerate(step.inputs)
        if buffer == given
    )


def _renamed(step: Step, names: Mapping[int, int]) -> Step:
    inputs, outputs = (tuple([names.get(x, x) for x in xs]) for xs in (step.inputs, step.outputs))
    return Step(step.workload, inputs, outputs)
