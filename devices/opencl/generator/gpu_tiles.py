"""Transposition on a GPU: tiles enter local memory along one axis, and leave along another."""

import contextlib
import math
from collections.abc import Generator

from ....workloads.geometry import ceil_divide
from .code import Term, unravel
from .kernel import Kernel, ctype
from .points import Layouts, Point, write
from .recipe import Launch, Target
from .space import Space

#: With more local memory than this, too few groups would fit on a compute unit.
_MOST_LOCAL_BYTES = 20 << 10


def schedule(space: Space, target: Target, group: int) -> Launch | None:
    """The launch, if the space has loads to turn round and their tiles fit."""
    size = sum(load.dtype.itemsize for load in space.transposed_loads.values())
    room = min(target.local_memory, _MOST_LOCAL_BYTES)
    sides = [side for side in (64, 32, 16) if side <= group and size * side * (side + 1) <= room]
    return _launch(space, target, group, sides[0]) if size and sides and not space.folds else None


def _launch(space: Space, target: Target, group: int, side: int) -> Launch:
    kernel = Kernel(target, space.reach)
    layouts, body = Layouts(kernel, space), kernel.body
    *outer, across = space.leading
    counts = [space.shape[axis] for axis in outer]
    counts += [ceil_divide(space.shape[axis], side) for axis in (across, space.along)]
    number = body.define("Index", "get_group_id(0)", "tile")
    coordinates = unravel(number, list(map(kernel.size, counts)))
    place = dict(zip([*outer, across, space.along], coordinates, strict=True))
    corner = Point(layouts).at({axis: place[axis] for axis in outer})
    near = body.define("Index", f"get_local_id(0) % {side}", "near")
    tiles = {index: body.name("tile") for index in space.transposed_loads}
    for index, load in space.transposed_loads.items():
        kernel.head.add(f"local {ctype(load.dtype)} {tiles[index]}[{side}][{side + 1}];")

    @contextlib.contextmanager
    def sweep(far_axis: int, near_axis: int) -> Generator[tuple[Term, Point]]:
        """Visits the tile, with neighbouring work-items along `near_axis`."""
        with body.loop(0, side, group // side, "UNROLL") as step:
            far = step.scope.define("Index", f"{step} + get_local_id(0) / {side}", "far")
            inside, guards = dict[int, Term](), list[str]()
            for axis, offset in [(far_axis, far), (near_axis, near)]:
                at = offset.scope.define("Index", f"{place[axis]} * {side} + {offset}", "x")
                length = layouts.length(axis)
                inside[axis] = at.scope.define("Index", f"LESSER({at}, {length} - 1)", "x")
                guards.append(f"{at} < {length}")
            yield far, corner.at(inside, " && ".join(guards))

    with sweep(space.along, across) as (far, point):
        for index, tile in tiles.items():
            far.scope.add(f"{tile}[{near}][{far}] = {point.value(index)};")
    body.add("barrier(CLK_LOCAL_MEM_FENCE);")
    with sweep(across, space.along) as (far, point):
        for index, tile in tiles.items():
            point.take(index, f"{tile}[{far}][{near}]", far.scope)
        write(far.scope, [(point, store) for store in space.fused.stores])
    return kernel.launch(math.prod(counts), group)
