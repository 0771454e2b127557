"""Matrix products, with their epilogues applied before anything is stored."""

import math
import string
from typing import NamedTuple

from ....workloads.fused import Access
from ....workloads.geometry import ceil_divide
from ....workloads.product import Product
from . import cpu, host
from .code import Scope, Term, unravel
from .kernel import Kernel, ctype
from .library import read
from .points import Layouts, Point, write
from .recipe import Launch, Recipe, Target
from .space import Operands, Space, farthest
from .vectors import Vectors

#: A GPU's work-group is this many work-items square.
_SIDE = 16
_GROUP_SIZE = _SIDE * _SIDE
#: The most that any tile needs.
_LOCAL_BYTES = 27 << 10
#: On a CPU: the most rows in a tile, and lines in a panel.
_CPU_ROWS, _CPU_DEPTH = 128, 128
#: With few rows, a tile is several panels wide and they are shallow, which reads in longer runs.
_MOST_STRIPS, _STRIP_DEPTH = 6, 32


class _Tile(NamedTuple):
    #: Of a work-item's sums. There are no fewer rows than columns.
    rows: int
    columns: int
    #: How much of the inner axis is in local memory at a time, for 4-byte elements.
    depth: int
    #: Relative speed where the device is full, as measured on an H100.
    rate: float
    #: So many work-items square cover it. With fewer than a group has, they share the inner axis.
    side: int = _SIDE


_TILES = (
    _Tile(16, 8, 8, 1.2),
    _Tile(8, 8, 8, 1),
    _Tile(4, 4, 16, 0.76),
    _Tile(4, 2, 64, 0.5, side=8),
    _Tile(2, 2, 64, 0.3, side=8),
)


def fits(target: Target) -> bool:
    has_room = target.max_group_size >= _GROUP_SIZE and target.local_memory >= _LOCAL_BYTES
    return target.is_cpu or has_room


def generate(product: Product, target: Target) -> Recipe:
    writer = _Writer(product, target)
    return Recipe((writer.for_cpu() if target.is_cpu else (writer.for_gpu(),),))


class _Writer:
    def __init__(self, product: Product, target: Target) -> None:
        self.product, self.target = product, target
        epilogue = product.epilogue
        operands = Operands.in_order(len(epilogue.inputs) - 1, len(epilogue.outputs))
        along = len(product.shape) - 1 if target.is_cpu else None
        self.space = Space(epilogue, operands, along=along)
        left = farthest(product.left_shape, product.left)
        right = farthest(product.right_shape, product.right)
        self.kernel = Kernel(target, 2 * max(self.space.reach, left, right))
        self.layouts = Layouts(self.kernel, self.space)
        self.is_float = product.dtype.kind == "f"
        #: Integers are summed unsigned, where they wrap.
        self.ctype = (
            ctype(product.dtype) if self.is_float else f"u{ctype(product.dtype).lstrip('u')}"
        )

    def for_cpu(self) -> tuple[Launch, ...]:
        product, kernel = self.product, self.kernel
        # Sixteen registers hold four rows of sums; a processor that has only sixteen gets eight.
        widest = max(1, (256 if host.HAS_AVX512 else 64) // (16 * product.dtype.itemsize))
        # A narrow product, as of attention's heads, holds more rows instead.
        is_narrow = product.shape[-1] <= 8 * widest and widest > 1
        vectors, held = (widest // 2, 8) if is_narrow else (widest, 4)
        is_transposed = product.right.strides[-2] == 1
        strips = 1 if is_transposed else self._strips(16 * vectors, held)
        counts = self._counts(_CPU_ROWS, 16 * vectors * strips)
        epilogue = Vectors(self.layouts, 16 * vectors * strips)
        with kernel.body.loop("first", "last") as unit:
            corner = self._open(unit, counts, _CPU_ROWS, kernel.size(16 * vectors * strips))
            self._fill(
                unit,
                "cpu_product.cl",
                ROWS=_CPU_ROWS,
                DEPTH=_CPU_DEPTH,
                VECTORS=vectors,
                HELD=held,
                TRANSPOSED=int(is_transposed),
                FILL_TILE=kernel.name_of(f"fill_tile_{self.ctype}"),
                STRIPS=kernel.size(strips),
                SPAN=kernel.size(_STRIP_DEPTH if strips > 1 else _CPU_DEPTH),
            )
            self._finish_rows(epilogue, unit.scope, corner)
        epilogue.close()
        duration = cpu.microseconds(product.traffic, product.arithmetic / (widest + 1))
        return cpu.share_out(kernel, math.prod(counts), duration)

    def _strips(self, width: int, held: int) -> int:
        """How many panels a CPU's tile is wide, such that every core has as much to do."""
        *batch, rows, columns = self.product.shape
        most = min(_MOST_STRIPS, max(1, _CPU_ROWS // held // ceil_divide(rows, held)))
        panels, cores = ceil_divide(columns, width), self.target.compute_units
        sharers = ceil_divide(cores, math.prod(batch))
        return ceil_divide(panels, sharers * ceil_divide(panels, sharers * most))

    def _finish_rows(self, vectors: Vectors, scope: Scope, corner: Point) -> None:
        space, start, width = self.space, Term("start", scope), Term("width", scope)
        with scope.loop(0, "height") as down:
            row = corner.at({space.along - 1: down.scope.define("Index", f"top + {down}", "x")})
            sums = f"((const {self.ctype} *)sums[{down} * strips])"
            for lanes in vectors.run(down.scope, [row], start, width, space.fused.stores, band=0):
                self._give(lanes.elements[0][0], f"{sums}[{lanes.position}]", lanes.position.scope)

    def for_gpu(self) -> Launch:
        product, body = self.product, self.kernel.body
        words = product.dtype.itemsize // 4
        tile = min(_TILES[2 * (words - 1) :], key=self._duration)
        height, width = tile.side * tile.rows, tile.side * tile.columns
        counts = self._counts(height, width)
        number = body.define("Index", "get_group_id(0)", "tile")
        corner = self._open(number, counts, height, width)
        self._fill(
            number,
            "gpu_product.cl",
            SIDE=tile.side,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth // words,
            LEFT_RUNS_IN=int(abs(product.left.strides[-1]) == 1),
            RIGHT_RUNS_IN=int(abs(product.right.strides[-1]) != 1),
            ADD_PRODUCT="fma(a, b, sum)" if self.is_float else "a * b + sum",
        )
        with (
            body.loop(0, tile.rows, hint="UNROLL") as i,
            i.scope.loop(0, tile.columns, hint="UNROLL") as j,
        ):
            row, column = (
                i.scope.define("Index", f"ROW({i})"),
                j.scope.define("Index", f"COLUMN({j})"),
            )
            # Nothing may be hoisted out of this: beyond the edge there is nothing to load.
            with j.scope.block(f"if ({row} < height && {column} < width)") as inside:
                self._finish(
                    corner, Term(row.text, inside), Term(column.text, inside), f"sums[{i}][{j}]"
                )
        return self.kernel.launch(math.prod(counts), _GROUP_SIZE)

    def _counts(self, height: int, width: int) -> list[int]:
        *batch, rows, columns = self.product.shape
        return [*batch, ceil_divide(rows, height), ceil_divide(columns, width)]

    def _duration(self, tile: _Tile) -> float:
        height, width = tile.side * tile.rows, tile.side * tile.columns
        rounds = ceil_divide(math.prod(self._counts(height, width)), self.target.compute_units)
        return rounds * height * width / tile.rate

    def _open(self, number: Term, counts: list[int], height: int, width: object) -> Point:
        """Declares the names that the `.cl` files use, and returns the tile's batch point."""
        product, kernel, scope = self.product, self.kernel, number.scope
        *batch, down, across = unravel(number, list(map(kernel.size, counts)))
        rows, columns = map(kernel.size, product.shape[-2:])
        scope.add(
            f"const Index top = {down} * {height}, height = LESSER({height}, {rows} - top);",
            f"const Index start = {across} * {width}, width = LESSER({width}, {columns} - start);",
            f"const Index depth = {kernel.size(product.depth)};",
        )

        def factor(name: str, access: Access, first: str, outer: int, inner: int) -> None:
            offset = kernel.size(access.offset)
            for at, stride in zip(batch, access.strides, strict=False):
                offset += f" + {at} * {kernel.size(stride)}"
            pointer = f"(const global {self.ctype} *){kernel.pointer(access.buffer, product.dtype)}"
            offset += f" + {first} * {name}_out"
            scope.add(
                f"const Index {name}_out = {kernel.size(outer)};",
                f"const Index {name}_in = {1 if inner == 1 else kernel.size(inner)};",
                f"const global {self.ctype} *{name} = {pointer} + ({offset});",
            )

        factor("left", product.left, "top", product.left.strides[-2], product.left.strides[-1])
        factor(
            "right", product.right, "start", product.right.strides[-1], product.right.strides[-2]
        )
        return Point(self.layouts).at(dict(enumerate(batch)))

    def _fill(self, number: Term, filename: str, **settings: object) -> None:
        text = string.Template(read(filename)).substitute(settings, T=self.ctype)
        number.scope.add(*text.splitlines())

    def _finish(self, corner: Point, row: Term, column: Term, sum_: str) -> None:
        rank = len(self.product.shape)
        point = corner.at(
            {
                rank - 2: row.scope.define("Index", f"top + {row}", "x"),
                rank - 1: column.scope.define("Index", f"start + {column}", "x"),
            }
        )
        self._give(point, sum_, column.scope)
        write(column.scope, [(point, store) for store in self.space.fused.stores])

    def _give(self, point: Point, sum_: str, scope: Scope) -> None:
        """Makes `sum_` the product that the epilogue loads at a point."""
        for index, load in self.space.loads.items():
            if load.access.buffer == len(self.space.operands.inputs):
                point.take(index, sum_, scope)
