"""A fused kernel's values at neighbouring points of one axis, as vectors."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from ......memory.info import DType, Strides
from ......workloads.ir.steps.fused_step import Load, Position, Store
from .... import ir
from ....ir import Value
from ....target import Target
from ...points import Layouts, Point
from .shuffles import concatenate, pick, split

#: Elements up to so far apart are moved as whole vectors and shuffled, rather than one by one.
LONGEST_STEP = 8
LINE_BYTES = 64


def register_lanes(target: Target, dtype: DType) -> int:
    return min(target.max_lanes, target.vector_bytes // dtype.itemsize)


def can_mask(target: Target, dtype: DType) -> bool:
    return target.masked_bytes is not None and dtype.itemsize >= target.masked_bytes


def prefetch(pointer: Value, length: int) -> None:
    """So many elements from there, or before there if it is negative."""
    line = LINE_BYTES // pointer.dtype.itemsize
    for at in range(0, length, line if length > 0 else -line):
        pointer.function.prefetch(pointer + at)


class Route(NamedTuple):
    """How a store treats the caches."""

    #: Whether whole, aligned vectors go past them, if they ever do.
    bypasses: Value | None
    #: How far ahead of any other vector memory is fetched.
    distance: Value


class VectorPoint(Point):
    """A point and those that follow it on one axis. A value that they share stays a scalar.

    Place it with `at`, widen it with `spread`, give it any values through `known`, and `write`.
    """

    def __init__(self, layouts: Layouts) -> None:
        super().__init__(layouts)
        self.axis, self.lanes = layouts.space.along, 1
        #: If not all lanes exist, how many do: at least one. The others hold any values.
        self.count: Value | None = None

    def spread(self, lanes: int, count: Value | None = None, axis: int | None = None) -> Self:
        """A copy with a power of two of lanes, along the space's own axis unless one is given."""
        point = self.at({})
        point.axis, point.lanes = self.space.along if axis is None else axis, lanes
        point.count = None if count is None or lanes == 1 else ir.lesser(count, lanes)
        return point

    def existing(self, value: Value, other: Value) -> Value:
        """`value` in the lanes that exist, and `other` in the rest."""
        if self.count is None:
            return value.splat(self.lanes)
        return ir.select(self._below(self.count, self.lanes), value, other)

    def position(self, index: int, position: Position) -> Value:
        first = super().position(index, position)
        if not self._step(position.strides):
            return first
        stride = self.layouts.stride(index, position.strides, self.axis).convert(position.dtype)
        return self.kernel.lane_numbers(ir.Type(position.dtype, self.lanes)) * stride + first

    def load(self, load: Load, displacement: Value | None) -> Value:
        step, pointer = self._step(load.access.strides), self.pointer(load)
        if displacement is not None and displacement.lanes > 1:
            offsets = displacement + self._offsets(load).convert(ir.I64) if step else displacement
            return self._gather(pointer, offsets)
        if displacement is not None:
            pointer += displacement
        if step == 0:
            return self.kernel.load(pointer, is_pure=True)
        if step == 1:
            limit = self._limit(self.count, load.dtype, self.lanes)
            return self.kernel.load(pointer, self.lanes, limit, is_pure=True)
        if abs(step) > min(LONGEST_STEP, self.lanes):
            return self._gather(pointer, self._offsets(load))
        return self._deinterleave(load, displacement)

    def store(self, store: Store, element: Value) -> None:
        self.store_together(store, {self.address(store).shift: element})

    def store_together(
        self, store: Store, elements: dict[int, Value], route: Route | None = None
    ) -> None:
        """Stores vectors that interleave in memory, given by the shifts of their addresses."""
        kernel, step, lowest = self.kernel, self._step(store.access.strides), min(elements)
        base, dtype = (
            self.layouts.pointer(store) + self.address(store).variable,
            elements[lowest].dtype,
        )
        vectors = {shift: element.splat(self.lanes) for shift, element in elements.items()}
        if self.lanes == 1 or step == 1:
            for shift, vector in vectors.items():
                self._store_run(base + shift, [vector], self.count, route)
            return
        if not (
            max(elements) - lowest < step <= LONGEST_STEP
            and (len(elements) == step or can_mask(kernel.target, dtype))
        ):
            for shift, vector in vectors.items():
                # A lane that doesn't exist repeats the first, which needs no mask.
                offsets = self.existing(self._offsets(store), self._offsets(store) * 0)
                kernel.scatter(base + shift, offsets, self.existing(vector, vector.lane(0)))
            return
        width = min(self.lanes, register_lanes(kernel.target, dtype))
        sources = [part for shift in sorted(vectors) for part in split(vectors[shift], width)]
        firsts = {shift - lowest: n * self.lanes for n, shift in enumerate(sorted(vectors))}
        spans = [range(at, at + width) for at in range(0, step * self.lanes, width)]
        parts = [
            pick(sources, [firsts.get(at % step, 0) + at // step for at in span]) for span in spans
        ]
        count = None if self.count is None else self.count * step
        if len(elements) == step:
            self._store_run(base + lowest, parts, count, route)
            return
        for span, part in zip(spans, parts, strict=True):
            mask = kernel.constant(
                tuple(at % step in firsts for at in span), ir.Type(ir.BOOL, width)
            )
            mask = mask if count is None else mask & self._below(count - span[0], width)
            kernel.store(base + (lowest + span[0]), part, mask)

    def _step(self, strides: Strides) -> int:
        return strides[self.axis] if self.lanes > 1 else 0

    def _below(self, count: Value, lanes: int) -> Value:
        """Which of so many lanes come before the `count`, compared in a single register."""
        size = min(4, max(1 + lanes // 256, self.kernel.target.vector_bytes // lanes))
        if size == 1 and count is not self.count:
            count = ir.greater(ir.lesser(count, lanes), 0)
        dtype = np.dtype(f"{'u' if size == 1 else 'i'}{size}")
        return self.kernel.lane_numbers(ir.Type(dtype, lanes)) < count.convert(dtype)

    def _limit(self, count: Value | None, dtype: DType, lanes: int) -> Value | None:
        """A mask if the target has them, since that leaves loops and is shared like any value."""
        is_masked = count is not None and lanes > 1 and can_mask(self.kernel.target, dtype)
        return self._below(count, lanes) if count is not None and is_masked else count

    def _offsets(self, target: Load | Store) -> Value:
        """How far each lane's element is from the first's."""
        strides = target.access.strides
        stride = self.layouts.stride(self.layouts.pointer(target), strides, self.axis)
        dtype = ir.I32 if abs(strides[self.axis]) * self.lanes < 2**31 else ir.I64
        return self.kernel.lane_numbers(ir.Type(dtype, self.lanes)) * stride.convert(dtype)

    def _gather(self, pointer: Value, offsets: Value) -> Value:
        return self.kernel.gather(pointer, self.existing(offsets, offsets.lane(0)))

    def _deinterleave(self, load: Load, displacement: Value | None) -> Value:
        """Loads all that the lanes span, as do the loads that interleave with this, and picks."""
        kernel, step = self.kernel, load.access.strides[self.axis]
        variable, shift = self.address(load)
        base = self.layouts.pointer(load) + variable
        base = base if displacement is None else base + displacement
        lowest, highest = self._neighbours(load)
        start = lowest + min(0, step * (self.lanes - 1))
        length = highest - lowest + 1 + abs(step) * (self.lanes - 1)
        width = min(self.lanes, register_lanes(kernel.target, load.dtype))
        # The last overlaps the one before, so as to end with the last element.
        firsts = [min(at, length - width) for at in range(0, length, width)]
        sources = [self._load_part(base + start, at, width, length, step) for at in firsts]
        wanted = [shift - start + lane * step for lane in range(self.lanes)]
        positions = [at // width * width + at - firsts[at // width] for at in wanted]
        spans = range(0, self.lanes, width)
        return concatenate([pick(sources, positions[at : at + width]) for at in spans])

    def _load_part(self, span: Value, at: int, width: int, length: int, step: int) -> Value:
        """Some of the `length` elements that all lanes span. Missing lanes shorten that."""
        kernel, dtype = self.kernel, span.dtype
        if self.count is None:
            return kernel.load(span + at, width, is_pure=True)
        missing = (self.lanes - self.count) * abs(step)
        if step > 0:
            limit = self._limit(length - at - missing, dtype, width)
            return kernel.load(span + at, width, limit, is_pure=True)
        # The last lanes are the first in memory.
        if width > 1 and can_mask(kernel.target, dtype):
            return kernel.load(span + at, width, ~self._below(missing - at, width), is_pure=True)
        skipped, array = (
            ir.greater(ir.lesser(missing - at, width), 0),
            kernel.array(dtype, 2 * width),
        )
        kernel.store(array + skipped, kernel.load(span + at + skipped, width, width - skipped))
        return kernel.load(array, width)

    def _neighbours(self, load: Load) -> tuple[int, int]:
        """The range of the shifts that are loaded from the same address, at any unrolled point."""
        space, access, variable = self.space, load.access, self.address(load).variable
        addresses = [
            self.address(each)
            for each in space.loads.values()
            if (each.access.buffer, each.access.strides) == (access.buffer, access.strides)
            and each.displacement == load.displacement
        ]
        shifts = [shift for other, shift in addresses if other is variable]
        lowest, highest = min(shifts), max(shifts)
        for axis in space.unrolled if load.displacement is None else ():
            if (stride := access.strides[axis]) and self.layouts.is_fixed(axis, stride):
                here = self.coordinates[axis].shift
                ends = -here * stride, (space.shape[axis] - 1 - here) * stride
                lowest, highest = lowest + min(ends), highest + max(ends)
        return lowest, highest

    def _store_run(
        self, pointer: Value, parts: Sequence[Value], count: Value | None, route: Route | None
    ) -> None:
        kernel, lanes, size = self.kernel, parts[0].lanes, pointer.dtype.itemsize
        length, alignment = lanes * len(parts), min(LINE_BYTES, lanes * size)
        placed = list(zip(range(0, length, lanes), parts, strict=True))
        is_streamable = alignment >= 16 and (count is None or length * size >= LINE_BYTES)
        bypasses = route.bypasses if route and is_streamable else None
        if bypasses is not None:
            bypasses = bypasses if count is None else bypasses & (count == length)
            misalignment = (kernel.address(pointer) | (~bypasses).convert(ir.U64)) & alignment - 1
            with kernel.when(misalignment == 0):
                for at, part in placed:
                    kernel.store(pointer + at, part, is_streaming=True)
        with contextlib.nullcontext() if bypasses is None else kernel.otherwise():
            if route:
                prefetch(pointer + route.distance, length)
            for at, part in placed:
                limit = self._limit(None if count is None else count - at, part.dtype, lanes)
                kernel.store(pointer + at, part, limit)


def write(writes: Sequence[tuple[VectorPoint, Store]], routes: Mapping[Store, Route] = {}) -> None:
    """Stores vectors, all computed first, since an output may overwrite an input."""
    groups: dict[Hashable, tuple[VectorPoint, Store, dict[int, Value]]] = {}
    for point, store in writes:
        variable, shift = point.address(store)
        key = store.access.at_start, variable.number
        groups.setdefault(key, (point, store, {}))[2][shift] = point.to_store(store)
    for point, store, elements in groups.values():
        point.store_together(store, elements, routes.get(store))
