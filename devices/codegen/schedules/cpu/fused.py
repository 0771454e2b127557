"""The schedule for fused kernels: which loops they get, and whether their rows are split."""

import functools

from .....workloads.ir.steps.fused_step import Fused
from .....workloads.ir.steps.geometry import ceil_divide
from ...recipe import KernelFunction, KernelRun, Recipe
from ...target import Target
from ..points import Layouts
from ..space import Operands, Space
from ..splitting import in_two_stages
from .across_rows import most_rows, schedule_across_rows
from .along_rows import schedule_along_rows
from .maps import schedule_map
from .simd.costs import seconds_of
from .simd.tiles import tiles_wanted

#: Rows are split if they would give this many times fewer tiles than are wanted.
_TOO_FEW = 3
_SHORTEST_PART = 32
#: Each takes registers and stack, so no axis is unrolled that would make more.
_MOST_TOTALS = 24


class _Space(Space):
    SCATTER_PRICE = 26  # Only loads are transposed in registers, and three of them are quicker.


def schedule(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = _Space(fused, operands)
    if space.can_split and not fused.joins_parts:
        tiles = space.size(space.leading)
        if not space.along_row:
            tiles *= ceil_divide(space.shape[space.along], most_rows(space))
        wanted = tiles_wanted(seconds_of(space, target), target)
        parts = min(wanted // tiles, fused.row_length // _SHORTEST_PART)
        if parts >= _TOO_FEW:
            return in_two_stages(space, parts, functools.partial(launch, target=target))
    return Recipe((launch(space, target),))


def launch(space: Space, target: Target) -> KernelRun:
    if len(space.reductions) * space.size(space.unrolled) > _MOST_TOTALS and space.has_sweeps:
        space = Space(space.fused, space.operands, space.cut, space.along)
    layouts = Layouts(KernelFunction(target, space.reach), space)
    if not space.has_sweeps:
        return schedule_map(layouts)
    return schedule_along_rows(layouts) if space.along_row else schedule_across_rows(layouts)
