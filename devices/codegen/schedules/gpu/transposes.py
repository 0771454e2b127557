"""Transposition on a GPU: tiles enter local memory along one axis, and leave along another."""

import contextlib
import math
from collections.abc import Generator

from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ...recipe import KernelFunction, KernelRun
from ...target import Target
from ..points import Layouts, unravel, write
from ..space import Space
from .indices import split
from .teams import group_size
from .work_items import ItemPoint

#: With more local memory than this, too few groups would fit on a compute unit.
_MOST_LOCAL_BYTES = 20 << 10


def launch(space: Space, target: Target) -> KernelRun | None:
    """The launch, if the space has loads to turn round and their tiles fit."""
    size = sum(load.dtype.itemsize for load in space.transposed_loads.values())
    room, group = min(target.local_memory, _MOST_LOCAL_BYTES), group_size(target)
    sides = [side for side in (64, 32, 16) if side <= group and size * side * (side + 1) <= room]
    if not size or not sides or space.reductions:
        return None
    side, kernel = sides[0], KernelFunction(target, space.reach)
    layouts = Layouts(kernel, space)
    *outer, across = space.leading
    counts = [space.shape[axis] for axis in outer]
    counts += [ceil_divide(space.shape[axis], side) for axis in (across, space.along)]
    coordinates = unravel(kernel.group_id(), list(map(kernel.size, counts)))
    place = dict(zip([*outer, across, space.along], coordinates, strict=True))
    corner = ItemPoint(layouts).at({axis: place[axis] for axis in outer})
    first, near = split(kernel.local_id(), side)
    pitch = side + 1  # so that a column lies in all the banks
    tiles = {
        index: kernel.array(ir.stored(load.dtype), side * pitch, "local")
        for index, load in space.transposed_loads.items()
    }

    @contextlib.contextmanager
    def sweep(far_axis: int, near_axis: int) -> Generator[tuple[Value, ItemPoint]]:
        """Visits the tile, with neighbouring work-items along `near_axis`."""
        with kernel.loop(0, side, group // side, unroll=side) as step:
            far, inside, guards = step + first, dict[int, Value](), list[Value]()
            for axis, offset in [(far_axis, far), (near_axis, near)]:
                at, length = place[axis] * side + offset, layouts.length(axis)
                inside[axis] = ir.lesser(at, length - 1)
                guards.append(at < length)
            yield far, corner.at(inside).guarded(guards[0] & guards[1])

    with sweep(space.along, across) as (far, point):
        for index, tile in tiles.items():
            kernel.store(tile + (near * pitch + far), point.load(space.loads[index], None))
    kernel.barrier()
    with sweep(across, space.along) as (far, point):
        for index, tile in tiles.items():
            point.take(index, kernel.load(tile + (far * pitch + near)))
        write([(point, store) for store in space.fused.stores])
    return KernelRun(kernel, math.prod(counts), group)
