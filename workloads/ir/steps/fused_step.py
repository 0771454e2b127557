"""The fused kernel: an iteration space, index maps, an expression and optional reductions.

This is all that a device needs to know about elementwise work, data movement and reductions.
"""

import math
from collections.abc import Hashable
from typing import TypeAlias

import attrs

from ....memory.info import DType, Shape, Strides
from ...reference.elementwise import Operation
from .geometry import touched
from .program import cached

#: Lengths and strides up to this, such as those of colour channels, may be compiled in.
TINY = 4


@attrs.frozen
class AffineAccess:
    """An affine map from the points of the iteration space to the elements of a buffer.

    Its hash leaves out its sizes, as hashing a symbolic one would fix its value.
    """

    #: An index into the step's inputs (for a load) or outputs (for a store).
    buffer: int
    #: The offset and the strides count elements from the buffer's first. Either may be negative.
    offset: int = attrs.field(hash=False)
    #: One for each dimension of the space; 0 repeats the element.
    strides: Strides = attrs.field(hash=False)

    @property
    def at_start(self) -> "AffineAccess":
        """The same at offset 0, which is equal for neighbours in a stencil."""
        return AffineAccess(self.buffer, 0, self.strides)


@attrs.frozen
class Load:
    dtype: DType
    access: AffineAccess
    #: For a gather: an int64 value, in range, to add to the element's position.
    displacement: int | None = None


@attrs.frozen
class Parameter:
    """One of the call's scalars. It is a kernel argument, so a new value needs no rebuild."""

    dtype: DType
    index: int


@attrs.frozen
class Position:
    """An affine index as an int64 value: `offset` plus the point's coordinates times `strides`."""

    dtype: DType
    offset: int = attrs.field(hash=False)
    strides: Strides = attrs.field(hash=False)


@attrs.frozen
class Compute:
    dtype: DType
    operation: Operation
    operands: tuple[int, ...]


@attrs.frozen
class Reduction:
    """A value combined over all reduced dimensions, by add, multiply, maximum or minimum.

    The operand has the reduction's dtype; sums and products are never in a 16-bit float. A float
    sum must be as accurate as pairwise summation, and the same on every run.
    """

    dtype: DType
    operation: Operation
    operand: int


#: Values refer to earlier values by their position in `Fused.values`.
Value: TypeAlias = Load | Parameter | Position | Compute | Reduction


def operands_of(value: Value) -> tuple[int, ...]:
    if isinstance(value, Compute):
        return value.operands
    if isinstance(value, Reduction):
        return (value.operand,)
    if isinstance(value, Load) and value.displacement is not None:
        return (value.displacement,)
    return ()


@attrs.frozen
class Store:
    """Writes a value of the buffer's dtype.

    If its strides are 0 in all reduced dimensions, the value doesn't vary along them, and is
    written once for each row. Otherwise each point has an element of its own.
    """

    value: int
    access: AffineAccess


@attrs.frozen
class Fused:
    """A fused kernel: one expression over an iteration space, with its loads and stores.

    The last `reduced` dimensions are the ones that reductions run over. Each point of the other,
    leading dimensions is a row.

    Elements may depend on their row's reductions, and reductions on earlier ones, as in a softmax;
    fusion allows that only for short rows. An output may alias an input only where `may_share` says
    so.
    """

    #: The iteration space. No length is 0 or 1, and no two neighbours could be merged, except in a
    #: chunk of a larger step. A device may reorder the leading dimensions, and the reduced ones.
    shape: Shape
    reduced: int
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    #: Whether the last dimension counts a split reduction's parts. Its length is never compiled in.
    joins_parts: bool = False
    #: If not 0, the last input is one int64, and the stores move by so many elements times it.
    shift: int = 0

    built_in = True

    def __hash__(self) -> int:
        return self._hash

    @cached
    def _hash(self) -> int:
        """With the offsets, since a loop over slices has many kernels that differ only in those."""
        offsets = [each.access.offset for each in (*self.loads, *self.stores)]
        return hash((self.shape, self.values, self.stores, *offsets))

    @property
    def rows(self) -> Shape:
        """The lengths of the leading dimensions, which are not reduced."""
        return self.shape[: len(self.shape) - self.reduced]

    @property
    def row_length(self) -> int:
        return math.prod(self.shape[len(self.shape) - self.reduced :])

    @cached
    def loads(self) -> tuple[Load, ...]:
        return tuple(value for value in self.values if isinstance(value, Load))

    def is_row_store(self, store: Store) -> bool:
        return self.reduced > 0 and not any(store.access.strides[-self.reduced :])

    @cached
    def is_multipass(self) -> bool:
        """Whether a row needs several passes: an element or a reduction uses a reduction."""
        if not self.reduced:
            return False
        after_reduction: set[int] = set()
        for number, value in enumerate(self.values):
            needs_reduction = not after_reduction.isdisjoint(operands_of(value))
            if needs_reduction and isinstance(value, Reduction):
                return True
            if needs_reduction or isinstance(value, Reduction):
                after_reduction.add(number)
        return any(
            store.value in after_reduction and not self.is_row_store(store) for store in self.stores
        )

    @cached
    def varying(self) -> tuple[frozenset[int], ...]:
        """For each value, the dimensions along which it changes."""
        varying: list[frozenset[int]] = []
        for value in self.values:
            dimensions = frozenset[int]().union(*[varying[each] for each in operands_of(value)])
            if isinstance(value, Load | Position):
                strides = value.access.strides if isinstance(value, Load) else value.strides
                dimensions |= {dimension for dimension, stride in enumerate(strides) if stride}
            elif isinstance(value, Reduction):
                dimensions &= set(range(len(self.rows)))
            varying.append(dimensions)
        return tuple(varying)

    @cached
    def name(self) -> str:
        labels = dict.fromkeys(filter(None, map(_label, self.values)))
        shown = list(labels) or ["copy"]
        return "·".join(shown if len(shown) <= 6 else [*shown[:3], "…", *shown[-2:]])

    @cached
    def structure(self) -> Hashable:
        values = tuple(
            (value.dtype, value.displacement, _pattern(value.access))
            if isinstance(value, Load)
            else (Position if isinstance(value, Position) else value)
            for value in self.values
        )
        stores = tuple((store.value, _pattern(store.access)) for store in self.stores)
        return self.reduced, values, stores

    @cached
    def traffic(self) -> int:
        # The loads of a stencil differ only in their offsets, and bring each byte in once.
        read = {
            (value.access.at_start, value.displacement): value.dtype.itemsize
            * math.prod(self.shape[dimension] for dimension in dimensions)
            for value, dimensions in zip(self.values, self.varying, strict=True)
            if isinstance(value, Load)
        }
        return sum(read.values()) + sum(
            self.values[store.value].dtype.itemsize * touched(self.shape, store.access.strides)
            for store in self.stores
        )

    @cached
    def arithmetic(self) -> int:
        total = 0
        for value, dimensions in zip(self.values, self.varying, strict=True):
            if isinstance(value, Compute):
                total += value.operation.cost * math.prod(self.shape[each] for each in dimensions)
            elif isinstance(value, Reduction):
                total += math.prod(self.shape)
        return total

    def may_share(self, input: int, output: int) -> bool:
        # A single store depends on every reduction, so it comes in a row's last pass. A second
        # store might read the input after the first has overwritten it.
        store, *others = self.stores
        if others or self.shift or self.is_row_store(store):
            return False
        if self.inputs[input] != self.outputs[output]:
            return False
        in_place = Load(self.inputs[input], attrs.evolve(store.access, buffer=input))
        return all(load == in_place for load in self.loads if load.access.buffer == input)


_REDUCTION_LABELS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _label(value: Value) -> str | None:
    if isinstance(value, Reduction):
        return _REDUCTION_LABELS[value.operation.name]
    if isinstance(value, Compute):
        return value.operation.name
    return "take" if operands_of(value) else None


def _pattern(access: AffineAccess) -> Hashable:
    """An access without its sizes: whether each stride is 0, 1 or larger."""
    return access.buffer, tuple(min(abs(stride), 2) for stride in access.strides)
