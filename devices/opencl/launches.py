"""A recipe's launches as OpenCL takes them: a source, a grid of work-items, and arguments."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ...workloads.ir.steps.geometry import ceil_divide
from ..codegen.printers.opencl import print_opencl
from ..codegen.recipe import Argument, KernelRun, OpenArgument
from ..codegen.target import Target
from ..codegen.templates import PrintedLaunch, printed

#: On a CPU, priorities and cancellation act between launches, so none should take longer.
_LAUNCH_SECONDS = 1e-3
#: Work-items for each core, in every launch: PoCL can abort if two of unlike sizes overlap.
_ITEMS_EACH = 16


@attrs.frozen(eq=False)
class GridLaunch:
    #: Keys the build.
    source: str
    #: On a CPU, the same for every launch of one source.
    global_size: tuple[int, ...]
    #: The same for every launch of one source.
    local_size: tuple[int, ...]
    arguments: tuple[Argument, ...]


def generate_grids(workload: Any, target: Target) -> tuple[list[tuple[GridLaunch, ...]], int]:
    """The phases of a built-in workload, which run in order; and its bytes of scratch memory."""
    launches, scratch_bytes = printed(workload, target, _print)
    return [grid_launches(each, target) for each in launches], scratch_bytes


def _print(launch: KernelRun) -> tuple[str, Sequence[OpenArgument]]:
    return print_opencl(launch.kernel, launch.group_size)


def grid_launches(launch: PrintedLaunch, target: Target) -> tuple[GridLaunch, ...]:
    """Launches that together do all the tiles, and may run in any order or at once."""
    source, arguments, group = launch.source, tuple(launch.arguments), launch.group_size
    if not target.is_cpu:
        return (GridLaunch(source, (launch.tiles * group,), (group,), arguments),)
    cores = target.compute_units
    count = max(1, math.ceil(launch.seconds / (_LAUNCH_SECONDS * cores)))
    each = cores * ceil_divide(launch.tiles, count * cores)
    ranges = [(start, min(each, launch.tiles - start)) for start in range(0, launch.tiles, each)]
    return tuple(
        GridLaunch(source, (_ITEMS_EACH * cores,), (1,), (*arguments, *map(np.int64, tiles)))
        for tiles in ranges
    )
