"""How a space is divided into tiles."""

import contextlib
import math
from collections.abc import Generator
from typing import NamedTuple

from ......workloads.ir.steps.geometry import ceil_divide
from .... import ir, symbolic
from ....ir import Value
from ....recipe import KernelRun
from ....target import Target
from ...points import Layouts, unravel
from .costs import seconds_of
from .vectors import VectorPoint

#: Tiles for each core, so that the cores finish together.
_TILES_EACH = 4
_SHORTEST_TILE_SECONDS, _LONGEST_TILE_SECONDS = 1e-6, 50e-6


@symbolic.one_step
def tiles_wanted(seconds: float, target: Target) -> int:
    """If there are more than cores, each core gets as many."""
    cores = target.compute_units
    each = seconds / (_TILES_EACH * cores)
    count = max(1, round(seconds / min(max(each, _SHORTEST_TILE_SECONDS), _LONGEST_TILE_SECONDS)))
    return count if count < cores else count - count % cores


@symbolic.one_step
def even_step(length: int, most: int, multiple: int = 1) -> int:
    """The length of equal parts, each a `multiple`, and no longer than `most` if that allows."""
    parts = ceil_divide(length, max(multiple, most // multiple * multiple))
    return multiple * ceil_divide(length, parts * multiple)


class Rectangle(NamedTuple):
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


class SpaceTiles:
    """Divides a space into blocks of one size, in C order. A tile is a few of them."""

    def __init__(self, layouts: Layouts, joined: int = 1) -> None:
        self._layouts, space, target = layouts, layouts.space, layouts.kernel.target
        self._seconds = seconds_of(space, target, joined)
        self._tiles = tiles_wanted(self._seconds, target)
        *self._outer, self.lines = [space.shape[axis] for axis in space.leading] or [1]
        self._columns = 1 if space.along_row else space.shape[space.along]
        #: How many points of the leading axes that are not unrolled a tile should have.
        self.points = ceil_divide(space.size(space.leading) * self._columns, self._tiles)

    @contextlib.contextmanager
    def blocks(self, height: int, width: int) -> Generator[Rectangle]:
        """The loop over those of the tiles that a call is given."""
        layouts, kernel, space = self._layouts, self._layouts.kernel, self._layouts.space
        counts = [*self._outer, ceil_divide(self.lines, height), ceil_divide(self._columns, width)]
        blocks = math.prod(counts)
        each = symbolic.most(1, blocks // self._tiles)
        self._tiles = ceil_divide(blocks, each)
        first, last = kernel.tile_range()
        first, last = first * (size := kernel.size(each)), last * size
        with kernel.loop(first, ir.lesser(last, kernel.size(blocks))) as number:
            *outer, down, along = unravel(number, list(map(kernel.size, counts)))
            spans: list[Value] = []
            for at, step, length in (down, height, self.lines), (along, width, self._columns):
                start = at * (size := kernel.size(step))
                spans += [start, ir.lesser(size, kernel.size(length) - start)]
            corner = VectorPoint(layouts).at(dict(zip(space.leading, outer, strict=False)))
            yield Rectangle(corner, *spans)

    def launch(self) -> KernelRun:
        """Once the loop is written."""
        return KernelRun(self._layouts.kernel, self._tiles, seconds=self._seconds)
