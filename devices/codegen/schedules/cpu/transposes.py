"""Loads that run across a block's lines, which are first transposed into an array."""

from ... import ir
from ...ir import Value
from ..points import Layouts
from .caches import exceeds_caches
from .shuffles import split, transpose
from .staging import Stage, bytes_of
from .tiles import Block, even_step
from .vectors import LINE_BYTES, VectorPoint, register_lanes

#: The bytes of a block's arrays and of a run that it loads: within the caches, and beyond them.
_SMALL, _LARGE = (32 << 10, 128), (192 << 10, 512)
_MOST_LOADS = 3
#: The most rows of a square, which must all be in registers.
_SIDE = 16


class Transposer:
    """Does nothing if the space has no such load."""

    def __init__(self, layouts: Layouts) -> None:
        self._layouts, space = layouts, layouts.space
        self.loads = dict(list(space.transposed_loads.items())[:_MOST_LOADS])
        self._bytes = max(1, bytes_of(space, self.loads))
        self._stage, self._pitch = Stage(layouts, _LARGE[0] // self._bytes), 0

    def block_shape(self, points: int) -> tuple[int, int]:
        """The height and width of a block, which should have about so many points."""
        space = self._layouts.space
        lines, length = space.shape[space.leading[-1]], space.shape[space.along]
        if not self.loads:  # Each step along a line keeps a line of the cache in use.
            return even_step(lines, max(64, points // 64)), 64
        nbytes, run = _LARGE if exceeds_caches(space) else _SMALL
        room = nbytes // self._bytes
        unit = LINE_BYTES // min(load.dtype.itemsize for load in self.loads.values())
        tallest = max(1, min(run // LINE_BYTES, room // (unit * 3 * max(unit, _SIDE)))) * unit
        height = even_step(lines, tallest, unit)
        width = even_step(length, room // height - unit, max(unit, _SIDE))
        # Padded, so that the lines don't compete for the same sets of the cache.
        self._pitch = width + unit * (width // unit % 2 == 0)
        if width >= length:
            height = even_step(lines, min(room // self._pitch, max(height, points // length)), unit)
        return height, width

    def fill(self, block: Block) -> None:
        kernel, space = self._layouts.kernel, self._layouts.space
        for index, load in self.loads.items():
            pitch, array = self._layouts.size("pitch", self._pitch), self._stage.array(index)
            lanes = register_lanes(kernel.target, load.dtype)
            side = min(_SIDE, lanes)
            corner = block.line(0).at({space.along: block.left}).pointer(load)
            stride = self._layouts.stride(
                self._layouts.pointer(load), load.access.strides, space.along
            )
            with (
                kernel.loop(0, block.width, side) as left,
                kernel.loop(0, block.height, lanes) as top,
            ):
                # Beyond the last column, it is repeated.
                starts = [
                    corner + ir.lesser(left + n, block.width - 1) * stride for n in range(side)
                ]
                columns = [kernel.load(start + top, lanes, block.height - top) for start in starts]
                for start in starts:
                    kernel.prefetch(start + side * stride + top)
                for down, squares in enumerate(transpose(columns)):
                    for number, row in enumerate(split(squares, side)):
                        kernel.store(
                            array + (top * pitch + left) + (number * side + down) * pitch, row
                        )

    def restore(self, point: VectorPoint, down: Value, offset: Value) -> None:
        if self.loads:
            pitch = self._layouts.size("pitch", self._pitch)
            self._stage.restore([point], self.loads, down * pitch + offset)
