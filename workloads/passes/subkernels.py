"""Restricting a step to one tile of its iteration space, and to slices of its operands."""

import bisect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from ...memory.info import DType, Shape, Strides, dense_strides, reach
from ..ir.steps.fused_step import TINY, AffineAccess, Fused
from ..ir.steps.geometry import by_stride, coalesce, counting, pick, touched
from ..ir.steps.grid import Grid
from ..ir.steps.product_step import Product
from .remapping import NOWHERE, accesses_of, rewrite


@attrs.frozen
class OperandSlice:
    """The part of an operand that one of a chunk's buffers holds, dense and in C order."""

    #: An index into the step's inputs, then its outputs, then `Chunking.temporaries`.
    operand: int
    #: The offset and the strides count elements of the operand. No stride is negative.
    offset: int = 0
    #: `None` for an operand that the chunk uses whole and in place.
    shape: Shape | None = None
    strides: Strides = ()


@attrs.frozen
class Chunk:
    workload: Fused | Product
    #: One slice for each of the workload's buffers. An operand may have several, or none.
    inputs: tuple[OperandSlice, ...]
    outputs: tuple[OperandSlice, ...]


class _Group(NamedTuple):
    """Accesses to one buffer that differ only in their offsets, as a stencil's do."""

    is_output: bool
    buffer: int
    strides: Strides
    offsets: list[int]
    operand: int
    dtype: DType

    def span(self, block: Shape) -> tuple[int, int]:
        """The half-open range of elements that the accesses touch in the tile at the origin."""
        low, high = reach(block, self.strides)
        return min(self.offsets) + low, max(self.offsets) + high

    def size(self, block: Shape) -> tuple[int, bool]:
        """How many elements to stage, and whether as one contiguous run or a slice per access."""
        apart = len(self.offsets) * touched(block, self.strides)
        low, high = self.span(block)
        # An output can't be staged as a run, since its gaps would be written back too.
        return (high - low, True) if high - low <= apart and not self.is_output else (apart, False)


class Chunker:
    """Chooses tiles of a step's iteration space, and builds the chunk for each.

    A product's iteration space is its shape, then its depth. `operands` numbers the workload's
    inputs and then its outputs, if that is not 0, 1, 2 and so on.
    """

    def __init__(
        self, workload: Fused | Product, staged: frozenset[int], operands: Sequence[int] = ()
    ) -> None:
        self._workload, self._staged = workload, staged
        self._kernel = workload if isinstance(workload, Fused) else _with_depth(workload)
        self._known: dict[Hashable, Fused | Product] = {}

        kernel = self._kernel
        inputs = kernel.inputs if isinstance(workload, Fused) else kernel.inputs[:-1]
        dtypes = (*inputs, *kernel.outputs)
        reads = [load.access for load in kernel.loads if load.access.buffer < len(inputs)]
        if isinstance(workload, Product):
            reads = [*_factors(workload), *reads]
        groups: dict[Hashable, _Group] = {}
        for is_output, accesses in (False, reads), (True, [each.access for each in kernel.stores]):
            for access in dict.fromkeys(accesses):
                position = access.buffer + is_output * len(inputs)
                operand = operands[position] if operands else position
                key = is_output, access.buffer, access.strides
                group = groups.setdefault(key, _Group(*key, [], operand, dtypes[position]))
                group.offsets.append(access.offset)
        self._groups = list(groups.values())
        self._staged_groups = [group for group in self._groups if group.operand in staged]
        self._positions = [each for each in accesses_of(kernel) if each.buffer == NOWHERE]

    def staged_bytes(self, block: Shape) -> int:
        return sum(group.size(block)[0] * group.dtype.itemsize for group in self._staged_groups)

    def outermost_first(self, dimensions: Iterable[int]) -> list[int]:
        """The dimensions worth splitting, in the order that keeps slices the most contiguous."""
        jumps = {
            dimension: sum(
                abs(group.strides[dimension]) * group.dtype.itemsize
                for group in self._staged_groups
            )
            for dimension in dimensions
        }
        order = sorted(filter(jumps.__getitem__, jumps), key=jumps.__getitem__, reverse=True)
        # Interleaved channels go last: split, they are gathered, and each count needs a build.
        return sorted(order, key=self._is_interleaved)

    def _is_interleaved(self, dimension: int) -> bool:
        steps = [abs(group.strides[dimension]) for group in self._staged_groups]
        return self._kernel.shape[dimension] <= TINY and 1 in steps

    def grid(self, order: Sequence[int], max_bytes: int) -> Grid | None:
        """The largest tiles that fit `max_bytes`, splitting as few dimensions as possible."""
        shape = self._kernel.shape
        block = list(shape)
        for dimension in order:

            def size(length: int, dimension: int = dimension) -> int:
                return self.staged_bytes((*block[:dimension], length, *block[dimension + 1 :]))

            fitting = bisect.bisect_right(range(1, shape[dimension] + 1), max_bytes, key=size)
            block[dimension] = max(fitting, 1)
            if fitting:
                break
        return Grid(shape, block) if self.staged_bytes(tuple(block)) <= max_bytes else None

    def chunks(self, grid: Grid) -> tuple[Chunk, ...]:
        return tuple(self.chunk(grid.tile(number), {}) for number in range(grid.size))

    def chunk(self, spans: Sequence[slice], shifts: Mapping[int, int]) -> Chunk:
        """The chunk for the tile `spans`. `shifts` has extra offsets for some operands."""
        block = tuple([span.stop - span.start for span in spans])

        def start(strides: Strides) -> int:
            return sum([span.start * stride for span, stride in zip(spans, strides, strict=True)])

        # Both pairs are (for the inputs, for the outputs).
        slices: tuple[dict[OperandSlice, DType], ...] = {}, {}
        moves: tuple[dict[AffineAccess, AffineAccess], ...] = {}, {}
        for group in self._groups:
            shift = start(group.strides) + shifts.get(group.operand, 0)
            for offset in group.offsets:
                part, within, strides = self._place(group, offset, shift, block)
                slices[group.is_output][part] = group.dtype
                moved = AffineAccess(list(slices[group.is_output]).index(part), within, strides)
                moves[group.is_output][AffineAccess(group.buffer, offset, group.strides)] = moved
        for each in self._positions:
            moves[0][each] = AffineAccess(NOWHERE, each.offset + start(each.strides), each.strides)

        key = block, *moves[0].values(), *moves[1].values()
        if key not in self._known:
            self._known[key] = self._rebuild(block, moves, [(*each.values(),) for each in slices])
        return Chunk(self._known[key], tuple(slices[0]), tuple(slices[1]))

    def _place(
        self, group: _Group, offset: int, shift: int, block: Shape
    ) -> tuple[OperandSlice, int, Strides]:
        """The operand slice for one access, and the access's offset and strides within it."""
        operand, strides = group.operand, group.strides
        if operand not in self._staged:
            return OperandSlice(operand), offset + shift, strides
        size, is_run = group.size(block)
        if is_run:
            low, _ = group.span(block)
            return OperandSlice(operand, low + shift, (size,), (1,)), offset - low, strides
        order, forward = by_stride(strides), tuple(map(abs, strides))
        lengths, kept = coalesce(block, order, [forward])
        first = offset + shift + reach(block, strides)[0]
        pairs = zip(counting(block, order), strides, strict=True)
        dense = tuple([step if stride > 0 else -step for step, stride in pairs])
        part = OperandSlice(operand, first, tuple(lengths), pick(forward, kept))
        return part, -reach(block, dense)[0], dense

    def _rebuild(
        self,
        block: Shape,
        moves: Sequence[dict[AffineAccess, AffineAccess]],
        dtypes: Sequence[tuple[DType, ...]],
    ) -> Fused | Product:
        kernel, product, (inputs, outputs) = self._kernel, self._workload, dtypes
        if isinstance(product, Fused):
            body = rewrite(kernel.values, kernel.stores, moves[0].__getitem__, moves[1].__getitem__)
            return Fused(block, kernel.reduced, *body, inputs, outputs, kernel.joins_parts)

        shape = block[:-1]
        provided = AffineAccess(len(inputs), 0, (*dense_strides(shape), 0))
        body = rewrite(
            kernel.values,
            kernel.stores,
            lambda access: _without(moves[0].get(access, provided), len(shape)),
            lambda access: _without(moves[1][access], len(shape)),
        )
        epilogue = Fused(shape, 0, *body, (*inputs, product.dtype), outputs)
        left, right = (moves[0][factor] for factor in _factors(product))
        *batch, _, columns, depth = right.strides
        left = _without(left, len(shape) - 1)
        right = AffineAccess(right.buffer, right.offset, (*batch, depth, columns))
        return Product(
            product.dtype, shape, product.depth, left, right, epilogue, product.is_paired
        )


def _with_depth(product: Product) -> Fused:
    """A product's epilogue, extended over the depth dimension."""
    kernel = product.epilogue
    values, stores = rewrite(
        kernel.values, kernel.stores, lambda each: attrs.evolve(each, strides=(*each.strides, 0))
    )
    return attrs.evolve(kernel, shape=(*kernel.shape, product.depth), values=values, stores=stores)


def _factors(product: Product) -> tuple[AffineAccess, AffineAccess]:
    """The accesses of a product's left and right operands, over its whole iteration space."""
    *left, left_depth = product.left.strides
    *batch, right_depth, columns = product.right.strides
    return (
        attrs.evolve(product.left, strides=(*left, 0, left_depth)),
        attrs.evolve(product.right, strides=(*batch, 0, columns, right_depth)),
    )


def _without(access: AffineAccess, dimension: int) -> AffineAccess:
    strides = access.strides[:dimension] + access.strides[dimension + 1 :]
    return AffineAccess(access.buffer, access.offset, strides)
