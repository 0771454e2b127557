"""The few elements of the vector axis that one work-item of a GPU takes at a time.

Where sizes and addresses allow, they are consecutive, and move in packs of up to 16 bytes.
Elsewhere they are a warp apart, so that each single access is still coalesced.
"""

import enum
from collections.abc import Sequence

from .....workloads.ir.steps.fused_step import Store
from ... import ir
from ...ir import Value
from ..points import Coordinate, Layouts, Point, write
from .indices import log2
from .packs import Packer
from .teams import WARP
from .work_items import ItemPoint


class Form(enum.Enum):
    """How the code for a chunk is written. The first two need no tests, and few addresses."""

    PACKED = enum.auto()
    SPREAD = enum.auto()
    #: Either of those, or what is left of it at the axis's end.
    ANY = enum.auto()


class Chunks:
    def __init__(self, layouts: Layouts, width: int) -> None:
        """The width is a power of two."""
        self._layouts, self._space, self._width = layouts, layouts.space, width
        self.packer = Packer(layouts, width)
        #: Those that are worth code of their own before `ANY`.
        self.quick_forms = (Form.PACKED, Form.SPREAD) if width > 1 else ()

    def count(self, point: Point | None = None) -> Value:
        length = self._layouts.length(self._space.along, point)
        return length + (self._width - 1) >> log2(self._width)

    def has_form(self, chunk: Value, form: Form) -> Value:
        whole = self._layouts.length(self._space.along) >> log2(self._width)
        if form is Form.PACKED:
            return self.packer.is_aligned & (chunk < whole)
        return ~self.packer.is_aligned & (chunk < whole & -WARP)

    def points(self, point: ItemPoint, chunk: Value, form: Form) -> list[ItemPoint]:
        along, width, first = self._space.along, self._width, chunk & -WARP
        packed, spread = chunk * width, chunk + first * (width - 1)
        if form is not Form.ANY:
            start, gap = (packed, 1) if form is Form.PACKED else (spread, WARP)
            return [point.at({along: Coordinate(start, i * gap)}) for i in range(width)]
        length = self._layouts.length(along, point)
        # The order of a sum must not depend on where its operands happen to lie.
        together = self.packer.is_packable if self._space.along_row else self.packer.is_aligned
        start = ir.select(together, packed, spread)
        step = ir.select(together, 1, ir.lesser(WARP, self.count(point) - first))
        points = [point.at({along: start})]
        for i in range(1, width):
            exists = i * step < length - start
            at = ir.select(exists, start + i * step, start)
            points.append(point.at({along: at}).guarded(exists))
        return points

    def rows(self, point: ItemPoint, chunk: Value, form: Form) -> list[ItemPoint]:
        points = [point] if self._space.along_row else self.points(point, chunk, form)
        return [row for each in points for row in each.rows()]

    def write(self, writes: Sequence[tuple[Point, Store]], form: Form) -> None:
        (self.packer.write if form is Form.PACKED else write)(writes)
