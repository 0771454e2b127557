"""Steps that change part of a tensor, and the choice between doing so in place and copying.

Lowering gives every version of a tensor a buffer of its own. Here a new version takes over the old
one's buffer if nothing reads that any more.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ....memory.info import DType, Shape, TensorInfo, dense_strides, reach
from ...ir.steps.fused_step import AffineAccess, Fused, Load, Store
from ...ir.steps.program import Buffer, Step
from ...ir.update import Update
from .index_maps import Layout

#: How many candidates NumPy may try, to prove that two slices are disjoint.
_MOST_WORK = 200


class Version(NamedTuple):
    """An output that starts with the contents of another buffer."""

    old: int
    new: int
    #: The parts to copy if they don't share a buffer: at least all that the step doesn't write.
    rest: Sequence[Layout]


@attrs.frozen
class Overwrite(Step):
    """A step that is merged with no other. Its inputs end with the old versions."""

    versions: tuple[Version, ...]

    @staticmethod
    def of(step: Step, *versions: Version) -> "Overwrite":
        inputs = (*step.inputs, *(each.old for each in versions))
        return Overwrite(step.workload, inputs, step.outputs, versions)

    @property
    def plain(self) -> Step:
        return Step(self.workload, self.inputs[: -len(self.versions)], self.outputs)


def everything(info: TensorInfo) -> list[Layout]:
    return [Layout((info.size,), 0, (1,))] if info.size else []


def around(whole: TensorInfo, update: Update, part: Shape) -> list[Layout]:
    """The elements outside a slice, as a few boxes. For a slice with gaps, all elements."""
    if any(step > 1 for step in update.steps):
        return everything(whole)
    shape, strides = whole.shape, dense_strides(whole.shape)
    boxes: list[Layout] = []
    corner = 0
    for axis, start in enumerate(update.starts):
        stop, inner = start + part[axis], shape[axis + 1 :]
        far = stop * strides[axis]
        if start and start == shape[axis] - stop:  # Equal margins are one box.
            boxes.append(Layout((2, *part[:axis], start, *inner), corner, (far, *strides)))
        else:
            margins = (start, corner), (shape[axis] - stop, corner + far)
            boxes += [Layout((*part[:axis], n, *inner), at, strides) for n, at in margins if n]
        corner += start * strides[axis]
    return boxes


def copy_step(dtype: DType, shape: Shape, source: AffineAccess, target: AffineAccess) -> Step:
    kernel = Fused(shape, 0, (Load(dtype, source),), (Store(0, target),), (), ())
    return Step(kernel, (source.buffer,), (target.buffer,))


def shifted_copy(whole: TensorInfo, axis: int) -> Fused:
    """The canonical kernel that stores a dense slice at the position in its second input."""
    shape, dtype = whole.shape, whole.dtype
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    walks = [(outer, inner, inner * shape[axis]), (inner, 1, 1)]
    lengths, reading, writing = zip(*([x for x in walks if x[0] > 1] or walks[1:]), strict=True)
    load, store = Load(dtype, AffineAccess(0, 0, reading)), Store(0, AffineAccess(0, 0, writing))
    return Fused(lengths, 0, (load,), (store,), (dtype, np.dtype(np.int64)), (dtype,), shift=inner)


def resolve_overwrites(
    steps: Sequence[Step],
    buffers: list[Buffer],
    input_count: int,
    port_count: int,
    aliases: Mapping[int, int],
) -> tuple[list[Step], dict[int, int]]:
    """Plain steps, and for each buffer that must be another's memory, its first version.

    `aliases` has the output that each input becomes, if it may be written.
    """
    last_reader = {buffer: step for step in steps for buffer in step.inputs}
    resolved: list[Step] = []
    firsts: dict[int, int] = {}

    def may_take_over(step: Overwrite, old: int, new: int) -> bool:
        first = firsts.get(old, old)
        if first < input_count and (
            first not in aliases or (new < port_count and new != aliases[first])
        ):
            return False
        return (
            last_reader[old] is step
            and not input_count <= old < port_count
            and buffers[old] == buffers[new]
            and sum(each.old == old for each in step.versions) == 1
        )

    for step in steps:
        if not isinstance(step, Overwrite):
            resolved.append(step)
            continue
        parts = [step.plain]
        for old, new, rest in step.versions:
            info = buffers[new].info
            if may_take_over(step, old, new) and (safe := _made_safe(parts, old, info, buffers)):
                firsts[new], parts = firsts.get(old, old), safe
                continue
            for shape, offset, strides in rest:
                source, target = (AffineAccess(each, offset, strides) for each in (old, new))
                resolved.append(copy_step(info.dtype, shape, source, target))
        resolved += parts
    return resolved, firsts


def _made_safe(
    steps: list[Step], old: int, info: TensorInfo, buffers: list[Buffer]
) -> list[Step] | None:
    """Steps that are right if their output is `old`. `None` if a new buffer is cheaper."""
    (step,) = steps
    kernel = step.workload
    if old not in step.inputs:
        return steps
    if not isinstance(kernel, Fused) or kernel.shift:
        return None
    ((value, target),) = [(store.value, store.access) for store in kernel.stores]
    if not any(_hazards(kernel, old, target)):
        return steps
    part = TensorInfo(kernel.shape, info.dtype)
    if 2 * part.size > info.size:
        return None
    buffers.append(Buffer(part))
    staged = AffineAccess(len(buffers) - 1, 0, dense_strides(part.shape))
    compute = attrs.evolve(kernel, stores=(Store(value, staged),))
    return [
        Step(compute, step.inputs, (staged.buffer,)),
        copy_step(info.dtype, part.shape, staged, target),
    ]


def _hazards(kernel: Fused, old: int, target: AffineAccess) -> Iterator[bool]:
    """For each load of the old version, whether another point might store to it first."""
    for load in kernel.loads:
        access = load.access
        if access.buffer != old:
            continue
        if load.displacement is not None:
            yield True
        elif (access.offset, access.strides) != (target.offset, target.strides):
            read, stored = (Layout(kernel.shape, x.offset, x.strides) for x in (access, target))
            yield may_meet(read, stored)


def may_meet(one: Layout, other: Layout, most_work: int = _MOST_WORK) -> bool:
    """Whether two parts of a buffer may share an element. These arrays are never read."""
    end = max(each.offset + reach(each.shape, each.strides)[1] for each in (one, other))
    line = as_strided(np.empty(1, np.uint8), (end,), (1,))
    first, second = (as_strided(line[x.offset :], x.shape, x.strides) for x in (one, other))
    try:
        return np.shares_memory(first, second, max_work=most_work)  # pyright: ignore
    except np.exceptions.TooHardError:
        return True
