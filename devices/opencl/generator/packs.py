"""Loads and stores of several consecutive elements at once, which a GPU needs for full speed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....memory.info import DType
from ....workloads.fused import Load, Store
from .code import Scope, Term
from .kernel import ctype
from .points import Address, Layouts, Point, write


class _Pack(NamedTuple):
    """Consecutive elements. Narrow ones travel in words, which every compiler moves whole."""

    dtype: DType
    #: The address of the first.
    start: str
    #: The points that each element belongs to.
    points: list[list[Point]]

    @property
    def per_word(self) -> int:
        return min(len(self.points), max(1, 4 // self.dtype.itemsize))

    @property
    def ctype(self) -> str:
        size, words = self.per_word * self.dtype.itemsize, len(self.points) // self.per_word
        word = ctype(self.dtype if self.per_word == 1 else np.dtype(f"u{size}"))
        return word if words == 1 else f"{word}{words}"

    @property
    def place(self) -> str:
        return f"*(global {self.ctype} *){self.start}"

    def element(self, packed: Term, lane: int) -> str:
        word, within = divmod(lane, self.per_word)
        text = packed.text if len(self.points) == self.per_word else f"{packed}.s{word}"
        shift = 8 * self.dtype.itemsize * within
        return text if self.per_word == 1 else f"({ctype(self.dtype)})({text} >> {shift})"

    def join(self, elements: Sequence[Term]) -> str:
        words, step, size = list(map(str, elements)), self.per_word, self.dtype.itemsize
        if step > 1:
            bits = f"(uint)({ctype(np.dtype(f'u{size}'))})"
            shifted = [f"{bits}{word} << {8 * size * (i % step)}" for i, word in enumerate(words)]
            words = [" | ".join(shifted[i : i + step]) for i in range(0, len(words), step)]
        return f"({self.ctype})({', '.join(words)})"


class Packer:
    """Packs what it can of a chunk, and gathers the conditions on which that is valid."""

    #: In the kernel: whether offsets and strides suit packs, and whether the pointers do too.
    PACKABLE, ALIGNED = "packable", "aligned"

    def __init__(self, layouts: Layouts, width: int) -> None:
        self._layouts, self._width = layouts, width
        self._layouts_align = True
        self._conditions: dict[str, None] = {}

    def load(self, scope: Scope, points: Sequence[Point], wanted: Iterable[int]) -> None:
        """Gives the points those of the `wanted` values that can be loaded in packs."""
        for index in wanted:
            load = self._layouts.space.loads.get(index)
            if load and load.displacement is None:
                for pack in self._packs(load, points):
                    packed = scope.define(pack.ctype, pack.place, "pack")
                    for lane, sharers in enumerate(pack.points):
                        for point in sharers:
                            point.take(index, pack.element(packed, lane), scope)

    def write(self, scope: Scope, writes: Sequence[tuple[Point, Store]]) -> None:
        by_store: dict[Store, list[Point]] = {}
        for point, store in writes:
            point.value(store.value)
            by_store.setdefault(store, []).append(point)
        for store, points in by_store.items():
            packs = list(self._packs(store, points))
            for pack in packs:
                values = [point.value(store.value) for point, *_ in pack.points]
                scope.add(f"{pack.place} = {pack.join(values)};")
            if not packs:
                write(scope, [(point, store) for point in points])

    def declare(self) -> None:
        """Defines `PACKABLE` and `ALIGNED`, once all packs are made."""
        kernel = self._layouts.kernel
        packable = kernel.size(self._layouts_align and bool(self._conditions))
        kernel.head.add(
            f"const bool {self.PACKABLE} = {packable};",
            f"const bool {self.ALIGNED} = {' && '.join([self.PACKABLE, *self._conditions])};",
        )

    def _packs(self, target: Load | Store, points: Sequence[Point]) -> Iterator[_Pack]:
        """Packs that cover the points, or none if the points leave gaps."""
        layouts, space, access = self._layouts, self._layouts.space, target.access
        dtype = target.dtype if isinstance(target, Load) else space.fused.outputs[access.buffer]
        count, stride = min(self._width, 16 // dtype.itemsize), access.strides[space.along]
        if count == 1 or not stride or not layouts.is_fixed(space.along, stride):
            return
        sharers: dict[Address, list[Point]] = {}
        for point in points:
            sharers.setdefault(point.address(target), []).append(point)
        starts = sorted(sharers, key=lambda address: (address.variable.text, address.shift))[
            ::count
        ]
        runs = [[start._replace(shift=start.shift + i) for i in range(count)] for start in starts]
        if not all(address in sharers for run in runs for address in run):
            return

        pointer = layouts.pointer(target)
        self._conditions[f"(size_t){pointer} % {count * dtype.itemsize} == 0"] = None
        moving = [axis for axis, length in enumerate(space.shape) if length > 1]
        looped = [axis for axis in moving if axis != space.along and axis not in space.unrolled]
        for run in runs:
            point = sharers[run[0]][0]
            first = sum(at.shift * access.strides[axis] for axis, at in point.coordinates.items())
            steps = [access.offset + first, *[access.strides[axis] for axis in looped]]
            self._layouts_align &= all(step % count == 0 for step in steps)
            yield _Pack(dtype, f"&{pointer}[{run[0]}]", [sharers[address] for address in run])
