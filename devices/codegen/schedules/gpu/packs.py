"""Loads and stores of several consecutive elements at once, which a GPU needs for full speed."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from .....memory.info import DType
from .....workloads.ir.steps.fused_step import Load, Store
from ... import ir
from ...ir import Value
from ..points import Layouts, Point
from ..space import needed

#: Where an element of a chunk is: its steps along axes whose strides are arguments, and the rest.
_Place: TypeAlias = tuple[tuple[int, ...], int]


class Packer:
    """Finds what can be packed of a chunk, and the conditions on which that is valid."""

    def __init__(self, layouts: Layouts, width: int) -> None:
        self._layouts, self._space, self._width = layouts, layouts.space, width
        space, kernel = self._space, layouts.kernel
        wanted, stores = space.live, space.fused.stores
        if space.has_sweeps:
            roots = [root for pass_ in space.passes for root in space.roots(pass_)]
            wanted = needed(space.values, roots, space.reductions)
            stores = [store for store in stores if store not in space.row_stores]
        loads = [v for i, v in space.loads.items() if i in wanted and v.displacement is None]
        #: Not 0 if an offset or a stride is no multiple of its packs.
        self._misfit = 0
        self._packs = {each: packs for each in (*loads, *stores) if (packs := self._plan(each))}
        #: Whether offsets and strides suit packs, and whether the pointers do too.
        self.is_packable = kernel.size(self._misfit if self._packs else 1) == 0
        self.is_aligned = self.is_packable
        for target, (pack, *_) in self._packs.items():
            pointer = layouts.pointer(target)
            self.is_aligned &= kernel.address(pointer) & len(pack) * pointer.dtype.itemsize - 1 == 0

    def load(self, points: Sequence[Point], wanted: Iterable[int]) -> None:
        """Gives the points those of the `wanted` values that can be loaded in packs."""
        for index in wanted:
            if (load := self._space.loads.get(index)) and load in self._packs:
                for pack in self._grouped(load, points):
                    elements = _load(pack[0][0].pointer(load), len(pack))
                    for sharers, element in zip(pack, elements, strict=True):
                        for point in sharers:
                            point.take(index, element)

    def write(self, writes: Sequence[tuple[Point, Store]]) -> None:
        by_store: dict[Store, list[Point]] = {}
        for point, store in writes:
            point.value(store.value)
            by_store.setdefault(store, []).append(point)
        for store, points in by_store.items():
            if store not in self._packs:
                for point in points:
                    point.store(store, point.to_store(store))
                continue
            for pack in self._grouped(store, points):
                _store(pack[0][0].pointer(store), [point.to_store(store) for point, *_ in pack])

    def _plan(self, target: Load | Store) -> list[list[_Place]]:
        """Packs that cover a chunk, or none if it leaves gaps."""
        space, access = self._space, target.access
        dtype = target.dtype if isinstance(target, Load) else space.fused.outputs[access.buffer]
        count, stride = min(self._width, 16 // dtype.itemsize), access.strides[space.along]
        if count == 1 or not stride or not self._layouts.is_fixed(space.along, stride):
            return []
        axes = [space.along, *space.unrolled]
        lengths = [self._width, *[space.shape[axis] for axis in space.unrolled]]
        offsets: dict[_Place, int] = {}
        for steps in itertools.product(*map(range, lengths)):
            shifts = dict(zip(axes, steps, strict=True))
            further = sum(shift * access.strides[axis] for axis, shift in shifts.items())
            offsets[self._place(target, shifts)] = access.offset + further
        starts = sorted(offsets)[::count]
        packs = [[(apart, shift + i) for i in range(count)] for apart, shift in starts]
        if not all(place in offsets for pack in packs for place in pack):
            return []
        looped = [a for a, length in enumerate(space.shape) if length > 1 and a not in axes]
        steps = [*map(offsets.__getitem__, starts), *[access.strides[axis] for axis in looped]]
        self._misfit += sum(step % count for step in steps)
        return packs

    def _place(self, target: Load | Store, shifts: Mapping[int, int]) -> _Place:
        apart, near = list[int](), 0
        for axis in self._space.along, *self._space.unrolled:
            shift, stride = shifts.get(axis, 0), target.access.strides[axis]
            if self._layouts.is_fixed(axis, stride):
                near += shift * stride
            else:
                apart.append(shift)
        return tuple(apart), near

    def _grouped(
        self, target: Load | Store, points: Sequence[Point]
    ) -> Iterator[list[list[Point]]]:
        """For each pack, the points that each of its elements belongs to."""
        sharers: dict[_Place, list[Point]] = {}
        for point in points:
            shifts = {axis: at.shift for axis, at in point.coordinates.items()}
            sharers.setdefault(self._place(target, shifts), []).append(point)
        return ([sharers[place] for place in pack] for pack in self._packs[target])


def _word(dtype: DType, count: int) -> DType:
    """Narrow elements travel in words, which every compiler moves whole."""
    return dtype if dtype.itemsize >= 4 else np.dtype(f"u{min(4, count * dtype.itemsize)}")


def _load(pointer: Value, count: int) -> list[Value]:
    dtype, word = pointer.dtype, _word(pointer.dtype, count)
    each = word.itemsize // dtype.itemsize
    pack = pointer.function.load(pointer.bitcast(word), count // each, is_aligned=True)
    words = [pack.lane(position) for position in range(pack.lanes)]
    if each == 1:
        return words
    return [(one >> 8 * dtype.itemsize * i).convert(dtype) for one in words for i in range(each)]


def _store(pointer: Value, elements: list[Value]) -> None:
    size, word = pointer.dtype.itemsize, _word(pointer.dtype, len(elements))
    if (each := word.itemsize // size) > 1:
        bits = [element.convert(np.dtype(f"u{size}")).convert(word) for element in elements]
        shifted = [element << 8 * size * (i % each) for i, element in enumerate(bits)]
        groups = [shifted[i : i + each] for i in range(0, len(shifted), each)]
        elements = [functools.reduce(Value.__or__, group) for group in groups]
    pointer.function.store(pointer.bitcast(word), ir.vector(elements), is_aligned=True)
