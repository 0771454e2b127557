"""Loads that run across a block's lines, which are first transposed into an array."""

import itertools
from collections.abc import Sequence

from ......workloads.ir.steps.fused_step import Load
from .... import ir
from ....ir import Value
from ...points import Layouts
from .caches import exceeds_caches
from .costs import transposed_loads
from .shuffles import split, transpose
from .staging import SLACK
from .tiles import Rectangle, even_step
from .vectors import LINE_BYTES, VectorPoint, register_lanes

#: The bytes of a block's arrays and of a run that it loads: within the caches, and beyond them.
_SMALL, _LARGE = (32 << 10, 128), (192 << 10, 512)
#: The most rows of a square, which must all be in registers.
_SIDE = 16


class Transposer:
    """Stages a block's transposed loads, if it has any.

    An array has a row for each element of the run, so a line of pixels has one for each channel.
    """

    def __init__(self, layouts: Layouts) -> None:
        self._layouts, space = layouts, layouts.space
        self.loads, self._pitch = transposed_loads(space), 0
        steps = {i: abs(load.access.strides[space.leading[-1]]) for i, load in self.loads.items()}
        self._bytes = max(1, sum(steps[i] * load.dtype.itemsize for i, load in self.loads.items()))
        self._arrays = {
            i: layouts.kernel.array(
                ir.stored(load.dtype), _LARGE[0] // self._bytes * steps[i] + SLACK
            )
            for i, load in self.loads.items()
        }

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

    def fill(self, block: Rectangle) -> None:
        layouts, kernel, along = self._layouts, self._layouts.kernel, self._layouts.space.along
        for index, load in self.loads.items():
            pitch, (first, length) = layouts.size("pitch", self._pitch), self._run(load, block)
            lanes, side = self._square(load)
            corner = block.line(0).at({along: block.left}).rows()[0].pointer(load) + first
            stride = layouts.stride(layouts.pointer(load), load.access.strides, along)
            with kernel.loop(0, block.width, side) as left, kernel.loop(0, length, lanes) as top:
                # Beyond the last column, it is repeated.
                starts = [
                    corner + ir.lesser(left + n, block.width - 1) * stride for n in range(side)
                ]
                columns = [kernel.load(start + top, lanes, length - top) for start in starts]
                with kernel.when(layouts.size("is large", exceeds_caches(layouts.space)) != 0):
                    for start in starts:
                        kernel.prefetch(start + side * stride + top)
                place = self._arrays[index] + (top * pitch + left)
                for down, squares in enumerate(transpose(columns)):
                    for number, row in enumerate(split(squares, side)):
                        kernel.store(place + (number * side + down) * pitch, row)

    def restore(
        self, rows: Sequence[VectorPoint], block: Rectangle, down: Value, offset: Value
    ) -> None:
        """Gives the loads their values, at the unrolled points of a line."""
        kernel, space = self._layouts.kernel, self._layouts.space
        for (index, load), point in itertools.product(self.loads.items(), rows):
            strides, pitch = load.access.strides, self._layouts.size("pitch", self._pitch)
            shift = sum(strides[axis] * point.coordinates[axis].shift for axis in space.unrolled)
            row = down * strides[space.leading[-1]] + shift - self._run(load, block)[0]
            point.take(index, kernel.load(self._arrays[index] + row * pitch + offset, point.lanes))

    def _square(self, load: Load) -> tuple[int, int]:
        """The lanes of a column, and the columns, that are transposed at once."""
        space, target = self._layouts.space, self._layouts.kernel.target
        lanes, half = register_lanes(target, load.dtype), _SIDE // 2
        if space.shape[space.leading[-1]] * abs(load.access.strides[space.leading[-1]]) <= half:
            lanes = min(lanes, half)
        return lanes, min(lanes, half if space.shape[space.along] <= half else _SIDE)

    def _run(self, load: Load, block: Rectangle) -> tuple[Value, Value]:
        """Where the elements of a block's column start, from its first point's, and how many."""
        space, strides = self._layouts.space, load.access.strides
        ends = [strides[axis] * (space.shape[axis] - 1) for axis in space.unrolled]
        step, lowest = strides[space.leading[-1]], sum(min(end, 0) for end in ends)
        first = (block.height - 1) * min(step, 0) + lowest
        return first, (block.height - 1) * abs(step) + sum(map(abs, ends)) + 1
