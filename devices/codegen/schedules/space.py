"""How to walk a fused kernel's iteration space: the role of each axis, and the passes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from ....memory.info import DType, Shape
from ....workloads.ir.steps.fused_step import (
    TINY,
    AffineAccess,
    Fused,
    Load,
    Position,
    Reduction,
    Store,
    Value,
    operands_of,
)
from .. import symbolic

#: The number of parts that a join is laid out for, whatever it really has.
_USUAL_PARTS = 64
_MAX_UNROLLED = 16


class MemoryStream(NamedTuple):
    """A load or a store, as memory sees it."""

    access: AffineAccess
    dtype: DType
    is_store: bool


class Pass(NamedTuple):
    """What one sweep over a row does."""

    reductions: tuple[int, ...]
    stores: tuple[Store, ...]


class Cut(NamedTuple):
    """Axis 0 counts the parts of a reduced `axis`. The last part ends early, at `length`."""

    axis: int
    length: int


@attrs.frozen
class Operands:
    """The `Pointer` operand of each of a fused kernel's inputs and outputs."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def in_order(inputs: int, outputs: int) -> "Operands":
        return Operands(tuple(range(inputs)), tuple(range(inputs, inputs + outputs)))


def needed(values: Sequence[Value], roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The values to compute for `roots`, in order, short of those `known`."""
    seen, found, stack = set(known), list[int](), list(roots)
    while stack:
        if (index := stack.pop()) not in seen:
            seen.add(index)
            found.append(index)
            stack += operands_of(values[index])
    return sorted(found)


def farthest(shape: Shape, index_map: AffineAccess | Position) -> int:
    """A bound on the size of every position that a map gives over `shape`."""
    spans = zip(shape, index_map.strides, strict=True)
    return abs(index_map.offset) + 1 + sum((length - 1) * abs(stride) for length, stride in spans)


class Space:
    """Gives each axis one role: `along`, `unrolled`, or looped over in `leading` or `reduced`."""

    #: Of a store that is far apart along the vector axis, where such a load's is 8.
    SCATTER_PRICE = 12

    def __init__(
        self, fused: Fused, operands: Operands, cut: Cut | None = None, along: int | None = None
    ) -> None:
        """If `along` is given, no axis is unrolled."""
        self.fused, self.operands, self.cut = fused, operands, cut
        self.shape, self.values = fused.shape, fused.values
        #: The lengths that decide a source's form.
        self.nominal = (*self.shape[:-1], _USUAL_PARTS) if fused.joins_parts else self.shape
        self.first_reduced = len(self.shape) - fused.reduced
        self.live = needed(self.values, [store.value for store in fused.stores])
        self.loads = {i: load for i in self.live if isinstance(load := self.values[i], Load)}
        self.reductions = {i: v for i in self.live if isinstance(v := self.values[i], Reduction)}
        self.streams = [
            *[MemoryStream(load.access, load.dtype, False) for load in self.loads.values()],
            *[MemoryStream(s.access, self.values[s.value].dtype, True) for s in fused.stores],
        ]
        self.row_stores = tuple(s for s in fused.stores if fused.is_row_store(s))

        free = [axis for axis in range(len(self.shape)) if not (cut and axis == 0)]
        #: The axis that a CPU vectorises, and that neighbouring work-items of a GPU share.
        self.along = min(free[::-1], key=self._cost_along) if along is None else along
        #: Tiny axes, each of whose points has code of its own.
        others = [axis for axis in free if axis != self.along]
        self.unrolled = self._choose_unrolled(others) if along is None else []
        looped = set(range(len(self.shape))) - {self.along, *self.unrolled}
        outermost_first = sorted(looped, key=lambda axis: (-self._distance(axis), axis))
        self.leading = [axis for axis in outermost_first if axis < self.first_reduced]
        self.reduced = [axis for axis in outermost_first if axis >= self.first_reduced]
        #: Whether `along` runs within a row. If not, it runs over neighbouring rows.
        self.along_row = self.along >= self.first_reduced
        #: Whether rows take a loop. If not, their reductions are plain expressions.
        self.has_sweeps = self.along_row or bool(self.reduced)
        #: In a transposition, the axis on which the far-flung streams are close together.
        self.across = self._choose_across()
        if self.across is not None:
            self.leading.remove(self.across)
            self.leading.append(self.across)

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    @property
    def reach(self) -> int:
        """A bound on every count and position."""
        positions = [value for value in self.values if isinstance(value, Position)]
        maps = [*positions, *[stream.access for stream in self.streams]]
        return symbolic.most(math.prod(self.shape), *[farthest(self.shape, each) for each in maps])

    @functools.cached_property
    def passes(self) -> list[Pass]:
        """Elements are stored in the last, since an output may overwrite an input."""
        level: dict[int, int] = {}
        for index in self.live:
            before = max((level[i] for i in operands_of(self.values[index])), default=0)
            level[index] = before + (index in self.reductions)
        stores = tuple(store for store in self.fused.stores if store not in self.row_stores)
        count = max(
            [level[i] for i in self.reductions] + [level[s.value] + 1 for s in stores] + [0]
        )
        return [
            Pass(
                tuple(i for i in self.reductions if level[i] == number), stores * (number == count)
            )
            for number in range(1, count + 1)
        ]

    @property
    def can_split(self) -> bool:
        """Whether parts of a row can be reduced apart."""
        return self.has_sweeps and bool(self.reductions) and len(self.passes) == 1

    def roots(self, pass_: Pass) -> list[int]:
        """The values that a pass wants at each point."""
        return [self.reductions[i].operand for i in pass_.reductions] + [
            s.value for s in pass_.stores
        ]

    @property
    def transposed_loads(self) -> dict[int, Load]:
        """The loads that are worth turning round in a tile."""
        if self.across is None or self.unrolled:
            return {}
        return {
            index: load
            for index, load in self.loads.items()
            if load.displacement is None
            and load.access.strides[self.across] == 1
            and abs(load.access.strides[self.along]) > TINY
        }

    def _cost_along(self, axis: int) -> float:
        """Roughly the time that a point takes if vectors run along this axis."""
        cost, row_length = 1.0, math.prod(self.nominal[self.first_reduced :])
        for access, _, is_store in self.streams:
            stride = abs(access.strides[axis])
            price = (
                1
                if stride <= 1
                else 1.5
                if stride <= TINY
                else self.SCATTER_PRICE
                if is_store
                else 8
            )
            repeats = 1 if any(access.strides[self.first_reduced :]) else row_length
            cost += price / repeats
        length = self.nominal[axis]
        if length <= TINY:
            return cost * 100 / length
        # Lanes go to waste on a short axis, and each row's lanes must be combined.
        waste = max(1, 8 / length)
        return cost * waste * (1 + 16 / row_length if axis >= self.first_reduced else 1)

    def _choose_unrolled(self, axes: list[int]) -> list[int]:
        cut_axis = self.cut.axis if self.cut else None
        tiny = [axis for axis in axes if self.nominal[axis] <= TINY and axis != cut_axis]
        window = list(range(self.first_reduced, len(self.shape)))
        fits = set(window) <= set(tiny) and self.fused.row_length <= _MAX_UNROLLED
        chosen = window if fits else []
        for axis in reversed(tiny):
            interleaved = any(
                0 < abs(stream.access.strides[axis]) < abs(stream.access.strides[self.along])
                for stream in self.streams
            )
            if interleaved and axis not in chosen and self.size([axis, *chosen]) <= _MAX_UNROLLED:
                chosen.append(axis)
        return sorted(chosen)

    def _distance(self, axis: int) -> int:
        return sum(abs(stream.access.strides[axis]) for stream in self.streams)

    def _choose_across(self) -> int | None:
        if self.fused.reduced:
            return None
        for access, _, _ in self.streams:
            if abs(access.strides[self.along]) > TINY:
                for axis in reversed(self.leading):
                    if 0 < abs(access.strides[axis]) <= TINY < self.shape[axis]:
                        return axis
        return None
