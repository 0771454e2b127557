"""Scatter-reductions. Each part of the rows has bins of its own, and a reduction joins those.

Nothing is atomic, and the parts depend only on the sizes and the target, so results repeat.
"""

from collections.abc import Callable

from ....workloads.ir.scatter import Scatter
from ....workloads.ir.steps.fused_step import TINY, AffineAccess, Fused, Load, Reduction, Store
from ....workloads.ir.steps.geometry import ceil_divide
from .. import ir
from ..ir import Value
from ..recipe import KernelFunction, KernelRun, Recipe
from ..target import Target
from .reductions import Reducer
from .space import Operands, Space, farthest

_INDICES, _VALUES, _OUTPUT, _SCRATCH = range(4)
#: The most memory for the parts' bins, unless there is only one part.
_MOST_SCRATCH_BYTES = 32 << 20
#: On a CPU: the least work in a part, and how many times it outweighs clearing and joining bins.
_TILE_SECONDS, _BIN_WEIGHT = 25e-6, 8
_ROW_SECONDS, _BYTE_SECONDS = 0.8e-9, 0.06e-9
#: On a GPU: the fewest rows in a part, and the work-items that each compute unit should have.
_LEAST_ROWS, _ITEMS_EACH = 16, 512
_GROUP_SIZE = 64


def schedule(
    scatter: Scatter, target: Target, launch: Callable[[Space, Target], KernelRun]
) -> Recipe:
    """`launch` is the target's schedule for a fused kernel."""
    dtype, size = scatter.dtype, scatter.length * scatter.width
    # Whole cache lines, so that no two cores write to one.
    stride = ceil_divide(size * dtype.itemsize, 64) * 64 // dtype.itemsize
    most = _MOST_SCRATCH_BYTES // (stride * dtype.itemsize)
    span = ceil_divide(scatter.count, max(1, min(most, _parts_wanted(scatter, target))))
    parts = ceil_divide(scatter.count, span)
    writer = _Writer(scatter, target, parts, stride)
    first = writer.on_cpu(span) if target.is_cpu else writer.on_gpu()
    if parts == 1:
        return Recipe((first,))
    values = Load(dtype, AffineAccess(0, 0, (1, stride))), Reduction(dtype, scatter.operation, 0)
    stores = (Store(1, AffineAccess(0, 0, (1, 0))),)
    join = Fused((size, parts), 1, values, stores, (dtype,), (dtype,), joins_parts=True)
    second = launch(Space(join, Operands((_SCRATCH,), (_OUTPUT,))), target)
    return Recipe((first, second), parts * stride * dtype.itemsize)


def _seconds(scatter: Scatter) -> float:
    return scatter.count * (_ROW_SECONDS + _BYTE_SECONDS * scatter.width * scatter.dtype.itemsize)


def _parts_wanted(scatter: Scatter, target: Target) -> int:
    if target.is_cpu:
        by_time = int(_seconds(scatter) / _TILE_SECONDS)
        return min(by_time, scatter.count // (_BIN_WEIGHT * scatter.length))
    by_items = ceil_divide(_ITEMS_EACH * target.compute_units, scatter.width)
    return min(by_items, scatter.count // max(_LEAST_ROWS, scatter.length // 2))


class _Writer:
    def __init__(self, scatter: Scatter, target: Target, parts: int, stride: int) -> None:
        self._scatter, self._parts = scatter, parts
        access, dtype = scatter.values, scatter.dtype
        reach = max(parts * stride, farthest((scatter.count, scatter.width), access))
        self._kernel = kernel = KernelFunction(target, max(reach, 2 * scatter.count))
        self._reducer = Reducer(kernel, Reduction(dtype, scatter.operation, 0))
        self._indices = kernel.pointer(_INDICES, scatter.index_dtype)
        self._values = kernel.pointer(_VALUES, dtype) + kernel.size(access.offset)
        self._bins = kernel.pointer(_OUTPUT if parts == 1 else _SCRATCH, dtype)
        self._count, self._length = kernel.size(scatter.count), kernel.size(scatter.length)
        self._stride = kernel.size(stride)
        self._width, self._down, self._across = map(self._size, (scatter.width, *access.strides))

    def on_cpu(self, span: int) -> KernelRun:
        """A tile is a run of rows."""
        kernel, scatter, rows = self._kernel, self._scatter, self._kernel.size(span)
        target, identity = kernel.target, self._reducer.identity
        lanes = min(target.max_lanes, target.vector_bytes // scatter.dtype.itemsize)
        with kernel.loop(*kernel.tile_range()) as part:
            bins, size = self._bins + part * self._stride, self._length * self._width
            with kernel.loop(0, size, lanes) as at:
                kernel.store(bins + at, identity(lanes), size - at)
            with kernel.loop(part * rows, ir.lesser((part + 1) * rows, self._count)) as row:
                into, source = self._row(bins, row)
                if scatter.width <= TINY:
                    for column in range(scatter.width):
                        self._update(into + column, source + self._across * column)
                else:
                    self._update_wide(into, source, lanes)
        return KernelRun(kernel, self._parts, seconds=_seconds(scatter))

    def on_gpu(self) -> KernelRun:
        """A work-item has one column of one part. The parts' rows alternate, so loads coalesce."""
        kernel, parts = self._kernel, self._kernel.size(self._parts)
        group = min(_GROUP_SIZE, kernel.target.max_group_size)
        item = kernel.group_id() * group + kernel.local_id()
        with kernel.when(item < parts * self._width):
            part, column = item // self._width, item % self._width
            bins = self._bins + (part * self._stride + column)
            with kernel.loop(0, self._length) as number:
                kernel.store(bins + number * self._width, self._reducer.identity())
            with kernel.loop(part, self._count, parts) as row:
                into, source = self._row(bins, row)
                self._update(into, source + column * self._across)
        return KernelRun(kernel, ceil_divide(self._parts * self._scatter.width, group), group)

    def _size(self, value: int) -> Value:
        return self._kernel.as_index(value) if abs(value) <= TINY else self._kernel.size(value)

    def _row(self, bins: Value, row: Value) -> tuple[Value, Value]:
        """The addresses of a row's bin, and of its values."""
        number = self._kernel.as_index(self._kernel.load(self._indices + row))
        return bins + number * self._width, self._values + row * self._down

    def _update_wide(self, into: Value, source: Value, lanes: int) -> None:
        kernel, across = self._kernel, self._scatter.values.strides[1]
        lanes = min(lanes, 1 << self._scatter.width.bit_length() - 1) if across in (0, 1) else 1
        whole = self._width & -lanes
        with kernel.loop(0, whole, lanes) as column:
            self._update(into + column, source + column * self._across, lanes)
        if lanes > 1:  # A masked store would hold up the next load from its bin.
            with kernel.loop(whole, self._width) as column:
                self._update(into + column, source + column * self._across)

    def _update(self, into: Value, source: Value, lanes: int = 1) -> None:
        kernel = self._kernel
        value = kernel.load(source, lanes if self._scatter.values.strides[1] else 1)
        kernel.store(into, self._reducer.combine(kernel.load(into, lanes), value))
