"""The few elements of the vector axis that one work-item of a GPU takes at a time.

Where sizes and addresses allow, they are consecutive, and move in packs of up to 16 bytes.
Elsewhere they are a warp apart, so that each single access is still coalesced.
"""

import enum
from collections.abc import Sequence

from ....workloads.fused import Store
from .code import Scope, Term
from .packs import Packer
from .points import Coordinate, Layouts, Point, write
from .teams import WARP


class Form(enum.Enum):
    """How the code for a chunk is written. The first two need no tests, and few addresses."""

    PACKED = enum.auto()
    SPREAD = enum.auto()
    #: Either of those, or what is left of it at the axis's end.
    ANY = enum.auto()


class Chunks:
    def __init__(self, layouts: Layouts, width: int) -> None:
        self._layouts, self._space, self._width = layouts, layouts.space, width
        self.packer = Packer(layouts, width)
        #: Those that are worth code of their own before `ANY`.
        self.quick_forms = (Form.PACKED, Form.SPREAD) if width > 1 else ()

    def count(self, point: Point | None = None) -> str:
        length = self._layouts.length(self._space.along, point)
        return f"(({length} + {self._width - 1}) / {self._width})"

    def has_form(self, chunk: Term, form: Form) -> str:
        length = self._layouts.length(self._space.along)
        if form is Form.PACKED:
            return f"{Packer.ALIGNED} && {chunk} < {length} / {self._width}"
        return f"!{Packer.ALIGNED} && {chunk} / {WARP} < {length} / {WARP * self._width}"

    def points(self, scope: Scope, point: Point, chunk: Term, form: Form) -> list[Point]:
        along, width = self._space.along, self._width
        first = f"({chunk} & -{WARP})"
        packed, spread = f"{chunk} * {width}", f"{chunk} + {first} * {width - 1}"
        if form is not Form.ANY:
            text, gap = (packed, 1) if form is Form.PACKED else (spread, WARP)
            start = scope.define("Index", text, "x")
            return [point.at({along: Coordinate(start, lane * gap)}) for lane in range(width)]
        length = self._layouts.length(along, point)
        # The order of a sum must not depend on where its operands happen to lie.
        together = Packer.PACKABLE if self._space.along_row else Packer.ALIGNED
        start = scope.define("Index", f"{together} ? {packed} : {spread}", "x")
        apart = f"LESSER({WARP}, {self.count(point)} - {first})"
        step = scope.define("Index", f"{together} ? 1 : {apart}", "step")
        points = [point.at({along: start})]
        for lane in range(1, width):
            exists = scope.define("bool", f"{lane} * {step} < {length} - {start}", "exists")
            at = scope.define("Index", f"{exists} ? {start} + {lane} * {step} : {start}", "x")
            points.append(point.at({along: at}, exists.text))
        return points

    def rows(self, scope: Scope, point: Point, chunk: Term, form: Form) -> list[Point]:
        points = [point] if self._space.along_row else self.points(scope, point, chunk, form)
        return [row for each in points for row in each.rows()]

    def write(self, scope: Scope, writes: Sequence[tuple[Point, Store]], form: Form) -> None:
        (self.packer.write if form is Form.PACKED else write)(scope, writes)
