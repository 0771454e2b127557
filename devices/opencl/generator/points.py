"""A fused kernel's values at one point of its space, as C."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....memory.info import Strides
from ....workloads.dtypes import widened
from ....workloads.fused import TINY, Access, Compute, Fold, Load, Parameter, Position, Store
from . import operations
from .code import Scope, Term, innermost, unravel
from .kernel import Kernel, ctype
from .space import Space, needed


class Coordinate(NamedTuple):
    """A variable plus a constant. Either may be missing."""

    variable: Term | None
    shift: int = 0


class Address(NamedTuple):
    """A position in a buffer: `variable` plus `shift` elements."""

    variable: Term
    shift: int

    def __str__(self) -> str:
        return f"{self.variable} + {self.shift}" if self.shift else self.variable.text


class Layouts:
    """Turns a space's lengths and index maps into a kernel's arguments, each of them once."""

    def __init__(self, kernel: Kernel, space: Space) -> None:
        self.kernel, self.space = kernel, space
        self._sizes: dict[object, str] = {}
        self._pointers: dict[object, str] = {}
        self._anchors: dict[object, list[int]] = {}

    def length(self, axis: int, point: "Point | None" = None) -> str:
        """An axis's length. For the cut axis it depends on the part, which `point` must have."""
        whole = self.size(axis, self.space.shape[axis])
        cut = self.space.cut
        if cut is None or axis != cut.axis:
            return whole
        part = point.coordinates[0].variable if point else None
        assert part
        rest = f"{self.size('cut', cut.length)} - {part} * {whole}"
        return part.scope.define("Index", f"LESSER({whole}, {rest})", "length").text

    def address(self, owner: object, offset: int, strides: Strides, point: "Point") -> Address:
        # Neighbours, as in a stencil, share arguments, so the compiler sees that they are close.
        key = (owner, strides)
        anchors = self._anchors.setdefault(key, [])
        anchor = next((near for near in anchors if abs(offset - near) <= TINY), None)
        if anchor is None:
            anchors.append(anchor := offset)
        text, shift = self.size((key, "offset", anchor), anchor), offset - anchor
        scopes = [self.kernel.body]
        for axis, stride in enumerate(strides):
            if stride == 0:
                continue
            variable, constant = point.coordinates[axis]
            if variable:
                scopes.append(variable.scope)
            if self.is_fixed(axis, stride):
                text += f" + {variable} * {stride}" if variable else ""
                shift += constant * stride
            elif variable or constant:
                # Negated, or LLVM would vectorise only for the case that the stride is 1.
                steps = f"({variable} + {constant})" if variable and constant else variable
                text += f" - {steps or constant} * {self.size((key, axis), -stride)}"
        return Address(Term(text, innermost(scopes)), shift)

    def is_fixed(self, axis: int, stride: int) -> bool:
        """Whether a stride is written into the source."""
        return abs(stride) <= TINY and (axis == self.space.along or axis in self.space.unrolled)

    def pointer(self, target: Load | Store) -> str:
        fused, operands, buffer = self.space.fused, self.space.operands, target.access.buffer
        # Named in order of use, so that a source doesn't depend on how buffers are numbered.
        name = self._pointers.setdefault((type(target), buffer), f"array{len(self._pointers)}")
        if isinstance(target, Load):
            return self.kernel.pointer(operands.inputs[buffer], target.dtype, name)
        return self.kernel.pointer(operands.outputs[buffer], fused.outputs[buffer], name)

    def size(self, key: object, value: int) -> str:
        """An argument, which is made only the first time that its `key` is seen."""
        if key not in self._sizes:
            self._sizes[key] = self.kernel.size(value)
        return self._sizes[key]


class Point:
    """Coordinates on some axes, and the values known there. It computes others on demand."""

    def __init__(
        self,
        layouts: Layouts,
        coordinates: Mapping[int, Coordinate] = {},
        known: Mapping[int, Term] = {},
        guard: str = "",
    ) -> None:
        self.layouts, self.coordinates, self.known = layouts, coordinates, dict(known)
        #: If not empty, the condition that the point exists. If it doesn't, it repeats another.
        self.guard = guard
        #: If a list, values may take shortcuts, and add the conditions on which those are right.
        self.hopes: list[str] | None = None
        #: If not empty, a zero that the compiler doesn't know, for `as_bits`.
        self.veil = ""

    def at(self, coordinates: Mapping[int, Coordinate | Term], guard: str = "") -> "Point":
        """This point, placed on further axes."""
        added = {a: Coordinate(c) if isinstance(c, Term) else c for a, c in coordinates.items()}
        return Point(self.layouts, {**self.coordinates, **added}, self.known, guard or self.guard)

    def in_row(self, number: Term) -> "Point":
        """This point, placed on the leading axes by its position in their C order."""
        axes = self.layouts.space.leading
        coordinates = unravel(number, [self.layouts.length(axis) for axis in axes])
        return self.at(dict(zip(axes, coordinates, strict=True)))

    def rows(self) -> list["Point"]:
        """One point for each position on the unrolled leading axes."""
        space = self.layouts.space
        return self._spread([axis for axis in space.unrolled if axis < space.first_reduced])

    def elements(self) -> list["Point"]:
        """One point for each position on the unrolled reduced axes."""
        space = self.layouts.space
        return self._spread([axis for axis in space.unrolled if axis >= space.first_reduced])

    def address(self, target: Load | Store) -> Address:
        access: Access = target.access
        return self.layouts.address(
            self.layouts.pointer(target), access.offset, access.strides, self
        )

    def element(self, target: Load | Store) -> str:
        return f"{self.layouts.pointer(target)}[{self.address(target)}]"

    def take(self, index: int, element: str, scope: Scope) -> None:
        """Gives a load its value, from an element that is in or from its buffer."""
        dtype = self.layouts.space.values[index].dtype
        text = f"{element} != 0" if dtype.kind == "b" else self.as_bits(index, element)
        self.known[index] = scope.define(ctype(dtype), text)

    def as_bits(self, index: int, text: str) -> str:
        """Keeps LLVM from moving a float16 as such, for which older versions have no masks."""
        is_half = self.layouts.space.values[index].dtype == np.float16
        return f"{text} | (ushort){self.veil}" if is_half and self.veil else text

    def value(self, index: int) -> Term:
        if index not in self.known:
            for step in needed(self.layouts.space.values, [index], self.known):
                self._compute(step)
        return self.known[index]

    def _spread(self, axes: Sequence[int]) -> list["Point"]:
        positions = itertools.product(*[range(self.layouts.space.shape[axis]) for axis in axes])
        return [
            self.at({axis: Coordinate(None, at) for axis, at in zip(axes, position, strict=True)})
            for position in positions
        ]

    def _shares_divisor(self, value: Compute) -> bool:
        """Whether this divides a chunk by one number, on a GPU, where division is slow."""
        space = self.layouts.space
        return (
            value.operation.name == "divide"
            and not self.layouts.kernel.target.is_cpu
            and widened(value.dtype) == np.float32
            and space.along not in space.fused.varying[value.operands[1]]
        )

    def _compute(self, index: int) -> None:
        kernel, values = self.layouts.kernel, self.layouts.space.values
        match value := values[index]:
            case Parameter():
                self.take(index, kernel.scalar(value.index, value.dtype), kernel.body)
            case Position():
                address = self.layouts.address(index, value.offset, value.strides, self)
                self.take(index, str(address), address.variable.scope)
            case Load(displacement=None):
                self.take(index, self.element(value), self.address(value).variable.scope)
            case Load(displacement=int(displacement)):
                address, further = self.address(value), self.known[displacement]
                element = f"{self.layouts.pointer(value)}[{address} + {further}]"
                self.take(index, element, innermost([address.variable.scope, further.scope]))
            case Compute(operands=(dividend, divisor)) if self._shares_divisor(value):
                a, b = self.known[dividend], self.known[divisor]
                text = operations.divide_by_shared(kernel, a, b, value.dtype, self.hopes)
                self.known[index] = innermost([a.scope, b.scope]).define(ctype(value.dtype), text)
            case Compute():
                terms = [self.known[operand] for operand in value.operands]
                given = values[value.operands[-1]].dtype
                texts = [term.text for term in terms]
                text = operations.apply(kernel, value.operation, texts, given, value.dtype)
                scope = innermost(term.scope for term in terms)
                self.known[index] = scope.define(ctype(value.dtype), text)
            case Load() | Fold():
                raise AssertionError(f"value {index} is wanted before its pass")


def writes_of(
    row: Point, elements: Sequence[Point], stores: Iterable[Store]
) -> list[tuple[Point, Store]]:
    """Each store with the points that it is made at."""
    row_stores = row.layouts.space.row_stores
    return [(p, store) for store in stores for p in ([row] if store in row_stores else elements)]


def write(
    scope: Scope, writes: Iterable[tuple[Point, Store]], diverted: Mapping[int, str] = {}
) -> None:
    """Stores values, all computed first, since an output may overwrite an input.

    `diverted` has other places for some, by their position among the writes.
    """
    statements = [
        (f"if ({point.guard}) " if point.guard else "")
        + f"{diverted.get(number) or point.element(store)} = "
        + f"{point.as_bits(store.value, point.value(store.value).text)};"
        for number, (point, store) in enumerate(writes)
    ]
    scope.add(*statements)
