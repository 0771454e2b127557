"""Fused kernels on a GPU: neighbouring work-items take neighbouring chunks of the vector axis."""

import functools

from .....workloads.ir.steps.fused_step import Fused
from ...recipe import KernelRun, Recipe
from ...target import Target
from ..space import Operands, Space
from ..splitting import in_two_stages
from . import maps, sweeps, transposes
from .teams import Teams


def schedule(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.can_split and (parts := Teams(space, target).parts) > 1:
        return in_two_stages(space, parts, functools.partial(launch, target=target))
    return Recipe((launch(space, target),))


def launch(space: Space, target: Target) -> KernelRun:
    if space.has_sweeps:
        return sweeps.launch(space, target)
    return transposes.launch(space, target) or maps.launch(space, target)
