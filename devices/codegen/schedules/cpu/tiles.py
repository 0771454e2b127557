"""How a space is divided into tiles."""

import contextlib
import math
from collections.abc import Generator
from typing import NamedTuple

from .....workloads.ir.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ...recipe import Launch
from ...target import Target
from ..points import Layouts, unravel
from ..space import Space
from .costs import seconds_of
from .vectors import VectorPoint

#: Tiles for each core, so that the cores finish together.
_TILES_EACH = 4
_SHORTEST_TILE_SECONDS, _LONGEST_TILE_SECONDS = 1.5e-6, 50e-6


def tiles_wanted(space: Space, target: Target) -> int:
    seconds = seconds_of(space, target)
    each = seconds / (_TILES_EACH * target.compute_units)
    return max(1, round(seconds / min(max(each, _SHORTEST_TILE_SECONDS), _LONGEST_TILE_SECONDS)))


def even_step(length: int, most: int, multiple: int = 1) -> int:
    """The length of equal parts, each a `multiple`, and no longer than `most` if that allows."""
    parts = ceil_divide(length, max(multiple, most // multiple * multiple))
    return multiple * ceil_divide(length, parts * multiple)


class Block(NamedTuple):
    """A stretch of the innermost leading axis, by a stretch of the vector axis if that leads."""

    #: Placed on the other leading axes.
    corner: VectorPoint
    top: Value
    height: Value
    left: Value
    width: Value

    def line(self, down: ir.Operand) -> VectorPoint:
        """The corner, placed so far from the top."""
        return self.corner.at(dict.fromkeys(self.corner.space.leading[-1:], self.top + down))


class Tiling:
    """Blocks of one size, in C order. A tile is a few of them."""

    def __init__(self, layouts: Layouts, height: int, width: int) -> None:
        self._layouts, self._steps, space = layouts, (height, width), layouts.space
        *outer, lines = [space.shape[axis] for axis in space.leading] or [1]
        columns = 1 if space.along_row else space.shape[space.along]
        self._lengths = lines, columns
        self._counts = [*outer, ceil_divide(lines, height), ceil_divide(columns, width)]
        self._blocks = math.prod(self._counts)
        self._each = max(1, self._blocks // tiles_wanted(space, layouts.kernel.target))

    @contextlib.contextmanager
    def blocks(self) -> Generator[Block]:
        """The loop over those of the tiles that a call is given."""
        layouts, kernel, space = self._layouts, self._layouts.kernel, self._layouts.space
        first, last = (tile * kernel.size(self._each) for tile in kernel.tile_range())
        with kernel.loop(first, ir.lesser(last, kernel.size(self._blocks))) as number:
            *outer, down, along = unravel(number, list(map(kernel.size, self._counts)))
            spans: list[Value] = []
            for at, step, length in zip((down, along), self._steps, self._lengths, strict=True):
                start = at * (size := kernel.size(step))
                spans += [start, ir.lesser(size, kernel.size(length) - start)]
            corner = VectorPoint(layouts).at(dict(zip(space.leading, outer, strict=False)))
            yield Block(corner, *spans)

    def launch(self) -> Launch:
        kernel, space = self._layouts.kernel, self._layouts.space
        tiles = ceil_divide(self._blocks, self._each)
        return Launch(kernel, tiles, seconds=seconds_of(space, kernel.target))


def block_points(layouts: Layouts) -> int:
    """How many points of the leading axes that are not unrolled a tile should have."""
    space = layouts.space
    points = space.size(space.leading) * (1 if space.along_row else space.shape[space.along])
    return ceil_divide(points, tiles_wanted(space, layouts.kernel.target))
