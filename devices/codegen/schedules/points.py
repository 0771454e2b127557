"""A fused kernel's values at one point of its space."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from ....memory.info import Strides
from ....workloads.ir.steps.fused_step import (
    TINY,
    AffineAccess,
    Compute,
    Load,
    Parameter,
    Position,
    Reduction,
    Store,
)
from .. import ir, operations
from ..ir import Value
from ..recipe import KernelFunction
from .space import Space, needed


class Coordinate(NamedTuple):
    """A variable, if there is one, plus a constant."""

    variable: Value | None
    shift: int = 0


class Address(NamedTuple):
    """A position in a buffer: `variable` plus `shift` elements."""

    variable: Value
    shift: int


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def unravel(flat: Value, lengths: Sequence[ir.Operand]) -> list[Value]:
    """The coordinates of a position in C order. The first length is not used."""
    kernel, unsigned = flat.function, np.dtype(f"u{flat.dtype.itemsize}")
    coordinates: list[Value] = []
    for length in map(kernel.as_index, reversed(lengths[1:])):
        whole = kernel.as_index(flat.convert(unsigned) // length.convert(unsigned))
        coordinates.append(flat - whole * length)
        flat = whole
    return [flat, *reversed(coordinates)][: len(lengths)]


class Layouts:
    """Turns a space's lengths and index maps into a kernel's arguments, each of them once."""

    def __init__(self, kernel: KernelFunction, space: Space) -> None:
        self.kernel, self.space = kernel, space
        self._sizes: dict[Hashable, Value] = {}
        self._anchors: dict[Hashable, list[int]] = {}
        self._shifted = self._shifted_output() if space.fused.shift else None

    def size(self, key: Hashable, value: int) -> Value:
        """An argument, which is made only the first time that its `key` is seen."""
        if key not in self._sizes:
            self._sizes[key] = self.kernel.size(value)
        return self._sizes[key]

    def length(self, axis: int, point: "Point | None" = None) -> Value:
        """An axis's length. For the cut axis it depends on the part, which `point` must have."""
        whole, cut = self.size(axis, self.space.shape[axis]), self.space.cut
        if cut is None or axis != cut.axis:
            return whole
        part = point.coordinates[0].variable if point else None
        assert part is not None
        return ir.lesser(whole, self.size("cut", cut.length) - part * whole)

    def is_fixed(self, axis: int, stride: int) -> bool:
        """Whether a stride is written into the kernel's text."""
        return abs(stride) <= TINY and (axis == self.space.along or axis in self.space.unrolled)

    def stride(self, owner: Hashable, strides: Strides, axis: int) -> Value:
        """One of an index map's strides. Its owner is a `pointer`, or a `Position`'s index."""
        if strides[axis] == 0 or self.is_fixed(axis, strides[axis]):
            return self.kernel.as_index(strides[axis])
        return self.size((_key(owner, strides), axis), strides[axis])

    def address(self, owner: Hashable, offset: int, strides: Strides, point: "Point") -> Address:
        # Neighbours, as in a stencil, share arguments, so the compiler sees that they are close.
        key = _key(owner, strides)
        anchors = self._anchors.setdefault(key, [])
        near = next((n for n, each in enumerate(anchors) if abs(offset - each) <= TINY), None)
        if near is None:
            near = len(anchors)
            anchors.append(offset)
        total, shift = self.size((key, "anchor", near), anchors[near]), int(offset - anchors[near])
        terms: list[Value] = []
        for axis in np.flatnonzero(strides).tolist():
            variable, constant = point.coordinates[axis]
            if variable is not None:
                terms.append(variable * self.stride(owner, strides, axis))
            if self.is_fixed(axis, strides[axis]):
                shift += constant * strides[axis]
            elif constant:
                terms.append(constant * self.stride(owner, strides, axis))
        # Outermost first, so that each partial sum leaves as many loops as it can.
        return Address(sum(sorted(terms, key=lambda term: term.block.depth), total), shift)

    def pointer(self, target: Load | Store) -> Value:
        """The first element of the buffer that is loaded from or stored to."""
        fused, operands, buffer = self.space.fused, self.space.operands, target.access.buffer
        # By buffer, so that the text is the same whether or not several lie in one operand.
        if isinstance(target, Load):
            return self.kernel.pointer(operands.inputs[buffer], target.dtype, buffer)
        if self._shifted is not None:
            return self._shifted
        return self.kernel.pointer(operands.outputs[buffer], fused.outputs[buffer], buffer)

    def _shifted_output(self) -> Value:
        kernel, fused, operands = self.kernel, self.space.fused, self.space.operands
        stride = kernel.number(fused.shift, ir.I64)
        shift = kernel.variable(kernel.constant(0, stride.type))
        position = kernel.pointer(operands.inputs[-1], fused.inputs[-1])
        with kernel.when(stride != 0):  # A warm-up passes zeros, and no memory.
            shift.set(kernel.load(position) * stride)
        return kernel.pointer(operands.outputs[0], fused.outputs[0], 0) + shift.get()


def _key(owner: Hashable, strides: Strides) -> Hashable:
    """Values can't be compared while a kernel is being written, but their numbers can."""
    name = ("pointer", owner.number) if isinstance(owner, Value) else owner
    return name, AffineAccess(0, 0, strides)


class Point:
    """Coordinates on some axes, and the values known there. It computes others on demand.

    It is one element. A subclass makes it a vector through `load`, `position` and `store`.
    """

    def __init__(self, layouts: Layouts) -> None:
        self.layouts, self.kernel, self.space = layouts, layouts.kernel, layouts.space
        self.coordinates: dict[int, Coordinate] = {}
        #: By their positions among the fused kernel's values, in their form for registers.
        self.known: dict[int, Value] = {}

    def at(self, coordinates: Mapping[int, Coordinate | Value]) -> Self:
        """A copy of this point, placed on further axes."""
        added = {a: Coordinate(c) if isinstance(c, Value) else c for a, c in coordinates.items()}
        point = copy.copy(self)
        point.coordinates, point.known = self.coordinates | added, dict(self.known)
        return point

    def in_row(self, number: Value) -> Self:
        """This point, placed on the leading axes by its position in their C order."""
        axes = self.space.leading
        coordinates = unravel(number, [self.layouts.length(axis) for axis in axes])
        return self.at(dict(zip(axes, coordinates, strict=True)))

    def rows(self) -> list[Self]:
        """One point for each position on the unrolled leading axes."""
        return self._spread([a for a in self.space.unrolled if a < self.space.first_reduced])

    def elements(self) -> list[Self]:
        """One point for each position on the unrolled reduced axes."""
        return self._spread([a for a in self.space.unrolled if a >= self.space.first_reduced])

    def address(self, target: Load | Store) -> Address:
        access, pointer = target.access, self.layouts.pointer(target)
        return self.layouts.address(pointer, access.offset, access.strides, self)

    def pointer(self, target: Load | Store) -> Value:
        """Where this point's element is."""
        variable, shift = self.address(target)
        return self.layouts.pointer(target) + variable + shift

    def take(self, index: int, element: Value) -> None:
        """Gives a value what memory holds for it."""
        self.known[index] = operations.loaded(element, self.space.values[index].dtype)

    def value(self, index: int) -> Value:
        if index not in self.known:
            for step in needed(self.space.values, [index], self.known):
                self._evaluate(step)
        return self.known[index]

    def to_store(self, store: Store) -> Value:
        """A store's value, as memory holds it."""
        return operations.to_store(self.value(store.value), self.space.values[store.value].dtype)

    def load(self, load: Load, displacement: Value | None) -> Value:
        """The element, as memory holds it."""
        pointer = self.pointer(load)
        pointer = pointer if displacement is None else pointer + displacement
        return self.kernel.load(pointer, is_pure=True)

    def position(self, index: int, position: Position) -> Value:
        variable, shift = self.layouts.address(index, position.offset, position.strides, self)
        # By way of unsigned, since it is no longer an index: arithmetic on it may wrap.
        return (variable + shift).convert(ir.U64).convert(position.dtype)

    def compute(self, compute: Compute, operands: Sequence[Value]) -> Value:
        given = self.space.values[compute.operands[-1]].dtype
        return operations.apply(compute.operation, operands, given, compute.dtype)

    def store(self, store: Store, element: Value) -> None:
        self.kernel.store(self.pointer(store), element)

    def _spread(self, axes: Sequence[int]) -> list[Self]:
        positions = itertools.product(*[range(self.space.shape[axis]) for axis in axes])
        return [
            self.at({axis: Coordinate(None, at) for axis, at in zip(axes, position, strict=True)})
            for position in positions
        ]

    def _evaluate(self, index: int) -> None:
        match value := self.space.values[index]:
            case Parameter():
                self.take(index, self.kernel.scalar(value.index, value.dtype))
            case Position():
                self.known[index] = self.position(index, value)
            case Load():
                further = None if value.displacement is None else self.known[value.displacement]
                self.take(index, self.load(value, further))
            case Compute():
                self.known[index] = self.compute(value, [self.known[i] for i in value.operands])
            case Reduction():
                raise AssertionError(f"value {index} is wanted before its pass")


P = TypeVar("P", bound=Point)


def writes_of(row: P, elements: Sequence[P], stores: Iterable[Store]) -> list[tuple[P, Store]]:
    """Each store with the points that it is made at."""
    row_stores = row.space.row_stores
    return [(p, store) for store in stores for p in ([row] if store in row_stores else elements)]


def write(writes: Sequence[tuple[Point, Store]]) -> None:
    """Stores values, all computed first, since an output may overwrite an input."""
    elements = [point.to_store(store) for point, store in writes]
    for (point, store), element in zip(writes, elements, strict=True):
        point.store(store, element)
