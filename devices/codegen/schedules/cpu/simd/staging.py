"""Values that a kernel keeps in private arrays, between the loop that makes them and their uses."""

from collections.abc import Iterable, Sequence

from ......workloads.ir.steps.fused_step import operands_of
from .... import ir, operations
from ....ir import Value
from ...points import Layouts
from ...space import Space, needed
from .vectors import VectorPoint

#: A partial step has at most so many lanes, and moves them all at an array's last element.
SLACK = 64


def frontier(space: Space, roots: Iterable[int], axes: Iterable[int]) -> list[int]:
    """The last values on the way to `roots` that don't vary along any of `axes`."""
    roots, axes, varying = list(roots), set(axes), space.fused.varying
    steady = {index for index in space.live if axes.isdisjoint(varying[index])}
    users = needed(space.values, roots, steady)
    used = {*roots, *[operand for index in users for operand in operands_of(space.values[index])]}
    return sorted(used & steady)


def bytes_of(space: Space, indices: Iterable[int]) -> int:
    """That these values take at one point."""
    return sum(space.values[index].dtype.itemsize for index in indices)


class StagedValues:
    """An array of `length` elements for each of some values, at each of some unrolled points."""

    def __init__(self, layouts: Layouts, length: int) -> None:
        self._kernel, self._values, self._length = layouts.kernel, layouts.space.values, length
        self._arrays: dict[int, dict[int, Value]] = {}

    @property
    def indices(self) -> list[int]:
        """Of the values that it holds."""
        return list(self._arrays)

    def array(self, index: int, number: int = 0) -> Value:
        arrays = self._arrays.setdefault(index, {})
        if number not in arrays:
            dtype = ir.stored(self._values[index].dtype)
            arrays[number] = self._kernel.array(dtype, self._length + SLACK)
        return arrays[number]

    def save(self, points: Sequence[VectorPoint], indices: Iterable[int], offset: Value) -> None:
        """Stores all lanes, whether they exist or not."""
        for index in indices:
            for number, point in enumerate(points):
                element = operations.to_store(point.value(index), self._values[index].dtype)
                self._kernel.store(self.array(index, number) + offset, element.splat(point.lanes))

    def restore(self, points: Sequence[VectorPoint], indices: Iterable[int], offset: Value) -> None:
        for index in indices:
            for number, point in enumerate(points):
                point.take(
                    index, self._kernel.load(self.array(index, number) + offset, point.lanes)
                )
