"""Iteration spaces, and the arithmetic of index maps over them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....memory.info import Shape, Strides
from ...ir.steps.geometry import coalesce, pick


class Index(NamedTuple):
    """An affine map from the points of a space to positions, such as a tensor's in C order."""

    offset: int
    strides: Strides


class Layout(NamedTuple):
    """Where the elements of a tensor of this shape lie in a flat buffer."""

    shape: Shape
    offset: int
    strides: Strides

    @staticmethod
    def of(shape: Shape, offset: int, strides: Strides) -> "Layout":
        """A layout with its axes coalesced, since each one that remains may force a split."""
        lengths, kept = coalesce(shape, range(len(shape)), [strides])
        return Layout(tuple(lengths), offset, pick(strides, kept))


class IndexSpace:
    """An iteration space whose dimensions are split on demand, to keep index maps affine.

    A split leaves the inner part in place and appends the outer one, so an earlier index stays
    valid: it only lacks strides, which `extend` computes.
    """

    def __init__(self, shape: Shape) -> None:
        self.lengths = list(shape)
        self.size = math.prod(shape)
        self._rank = len(shape)
        #: For each appended dimension: the one it was split from, and that one's new length.
        self._splits: list[tuple[int, int]] = []

    def extend(self, strides: Strides) -> Strides:
        for source, inner in self._splits[len(strides) - self._rank :]:
            strides = (*strides, strides[source] * inner)
        return strides

    def normalise(self, index: Index) -> Index:
        """The canonical form of an index, equal for all that select the same elements."""
        strides = self.extend(index.strides)
        if 1 in self.lengths:
            pairs = zip(self.lengths, strides, strict=True)
            strides = tuple([stride if length > 1 else 0 for length, stride in pairs])
        return index if strides is index.strides else Index(index.offset, strides)

    def follow(self, index: Index, layout: Layout, *, split: bool = True) -> Index | None:
        """Composes `index` with `layout`. `None` if the result is not affine."""
        if len(layout.shape) <= 1:
            scale = layout.strides[0] if layout.shape else 0
            strides = tuple([stride * scale for stride in index.strides])
            return Index(layout.offset + index.offset * scale, strides)
        start = _unravel(index.offset, layout.shape)
        while True:
            # If the map is affine, one step from the origin along a dimension gives its stride.
            moves = [
                _move(start, index.offset + stride, layout.shape) if length > 1 else {}
                for length, stride in zip(self.lengths, self.extend(index.strides), strict=True)
            ]
            if self._stays_inside(start, moves, layout.shape):
                offset = sum(at * stride for at, stride in zip(start, layout.strides, strict=True))
                strides = [
                    sum([step * layout.strides[axis] for axis, step in move.items()])
                    for move in moves
                ]
                return Index(layout.offset + offset, tuple(strides))
            if not (split and self._split_where_it_wraps(moves, layout.shape)):
                return None

    def _stays_inside(
        self, start: Sequence[int], moves: Sequence[dict[int, int]], shape: Shape
    ) -> bool:
        low, high = list(start), list(start)
        for length, move in zip(self.lengths, moves, strict=True):
            for axis, step in move.items():
                (high if step > 0 else low)[axis] += step * (length - 1)
        return min(low) >= 0 and all(top < end for top, end in zip(high, shape, strict=True))

    def _split_where_it_wraps(self, moves: Sequence[dict[int, int]], shape: Shape) -> bool:
        for dimension, move in enumerate(moves):
            length = self.lengths[dimension]
            for axis, step in move.items():
                inner, rest = divmod(shape[axis], abs(step))
                if not rest and 1 < inner < length and length % inner == 0:
                    self.lengths[dimension] = inner
                    self.lengths.append(length // inner)
                    self._splits.append((dimension, inner))
                    return True
        return False


def _unravel(position: int, shape: Shape) -> list[int]:
    coordinates = [0] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        position, coordinates[axis] = divmod(position, shape[axis])
    coordinates[0] = position
    return coordinates


def _move(start: Sequence[int], position: int, shape: Shape) -> dict[int, int]:
    """The steps along each axis that lead from `start` to `position`."""
    end = _unravel(position, shape)
    return {axis: end[axis] - at for axis, at in enumerate(start) if end[axis] != at}
