"""Long rows, reduced a part at a time so that all of a device has work."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import attrs

from ....workloads.ir.steps.fused_step import AffineAccess, Fused
from ....workloads.ir.steps.geometry import ceil_divide
from ....workloads.passes.chunking import split_reductions
from ....workloads.passes.remapping import rewrite, unmoved
from ..recipe import KernelRun, Recipe
from .space import Cut, Operands, Space

Schedule: TypeAlias = Callable[[Space], KernelRun]

#: Parts start at multiples of this along a vector's axis, which keeps vectors whole and aligned.
PART_STEP = 64


def with_parts(
    fused: Fused, operands: Operands, axis: int, span: int, partials: Mapping[int, tuple[int, int]]
) -> Space:
    """The space in which each `span` of a reduced axis is a row, counted by a new first axis.

    `partials` gives, for each output that takes a reduction, its offset and its stride by part.
    """

    def moved(access: AffineAccess) -> AffineAccess:
        return attrs.evolve(access, strides=(access.strides[axis] * span, *access.strides))

    def moved_store(access: AffineAccess) -> AffineAccess:
        if access.buffer not in partials:
            return moved(access)
        offset, stride = partials[access.buffer]
        return AffineAccess(access.buffer, offset, (stride, *access.strides))

    values, stores = rewrite(fused.values, fused.stores, moved, moved_store)
    length = fused.shape[axis]
    shape = (ceil_divide(length, span), *fused.shape[:axis], span, *fused.shape[axis + 1 :])
    cut = attrs.evolve(fused, shape=shape, values=values, stores=stores)
    return Space(cut, operands, Cut(axis + 1, length))


def in_two_stages(space: Space, parts: int, schedule: Schedule) -> Recipe:
    """Reduces about so many parts of each row into scratch memory, and then the results."""
    fused, operands = space.fused, space.operands
    axes = [*space.reduced, *[space.along] * space.along_row]
    longest = max(axes, key=lambda axis: space.shape[axis])
    axis = next((axis for axis in axes if space.shape[axis] >= parts), longest)
    step = PART_STEP if axis == space.along else 1
    span = step * ceil_divide(space.shape[axis], parts * step)
    parts, rows = ceil_divide(space.shape[axis], span), math.prod(fused.rows)

    first, join = split_reductions(fused, parts)
    dtypes = join.inputs[len(fused.inputs) :]
    region = 128 * ceil_divide(parts * rows * max(dtype.itemsize for dtype in dtypes), 128)
    starts = [number * region // dtype.itemsize for number, dtype in enumerate(dtypes)]
    scratch = (len(fused.inputs) + len(fused.outputs),) * len(dtypes)

    def in_scratch(access: AffineAccess) -> AffineAccess:
        number = access.buffer - len(fused.inputs)
        return access if number < 0 else attrs.evolve(access, offset=starts[number])

    partials = {buffer: (start, rows) for buffer, start in enumerate(starts, len(fused.outputs))}
    values, stores = rewrite(join.values, join.stores, in_scratch, unmoved)
    join = attrs.evolve(join, values=values, stores=stores)
    spaces = (
        with_parts(
            first, Operands(operands.inputs, operands.outputs + scratch), axis, span, partials
        ),
        Space(join, Operands(operands.inputs + scratch, operands.outputs)),
    )
    return Recipe(tuple(map(schedule, spaces)), region * len(dtypes))
