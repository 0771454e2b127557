"""Splitting a step into chunks that can be streamed, and a reduction into partial ones."""

import math

import attrs

from ...memory.info import TensorInfo
from ..ir.steps.fused_step import AffineAccess, Fused, Load, Reduction, Store
from ..ir.steps.geometry import counting
from ..ir.steps.grid import Grid
from ..ir.steps.product_step import Product
from ..ir.steps.program import Launchable
from .remapping import rewrite, unmoved
from .subkernels import Chunk, Chunker, OperandSlice

__all__ = ["Chunk", "Chunking", "OperandSlice", "split_into_chunks", "split_reductions"]


def split_reductions(fused: Fused, parts: int) -> tuple[Fused, Fused]:
    """Splits a single-pass kernel in two: one computes partial reductions, one combines them.

    Each reduction gets a dense buffer of shape `(parts, rows)`. These follow the first kernel's
    outputs, and the second's inputs; other buffers keep their numbers, even if now unused.

    The first kernel has the original's space, and does its element stores. Run it once for each of
    `parts` ranges that cover the reduced dimensions, with `part * rows` added to the offsets of its
    partial stores. The second kernel combines the parts, and does the row stores.
    """
    assert fused.reduced and not fused.is_multipass
    rows, leading = fused.rows, len(fused.rows)
    reductions = {
        number: each for number, each in enumerate(fused.values) if isinstance(each, Reduction)
    }
    dtypes = tuple(reduction.dtype for reduction in reductions.values())
    by_row = counting(fused.shape, range(leading))

    stores = [store for store in fused.stores if not fused.is_row_store(store)]
    for buffer, number in enumerate(reductions, len(fused.outputs)):
        stores.append(Store(number, AffineAccess(buffer, 0, by_row)))
    first = rewrite(fused.values, stores, unmoved)

    def over_parts(access: AffineAccess) -> AffineAccess:
        step = math.prod(rows) if access.buffer >= len(fused.inputs) else 0
        return AffineAccess(access.buffer, access.offset, (*access.strides[:leading], step))

    def over_rows(access: AffineAccess) -> AffineAccess:
        return AffineAccess(access.buffer, access.offset, (*access.strides[:leading], 0))

    values = list(fused.values)
    for buffer, (number, reduction) in enumerate(reductions.items(), len(fused.inputs)):
        values[number] = Reduction(reduction.dtype, reduction.operation, len(values))
        values.append(Load(reduction.dtype, AffineAccess(buffer, 0, by_row)))
    second = rewrite(values, filter(fused.is_row_store, fused.stores), over_parts, over_rows)
    return (
        Fused(fused.shape, fused.reduced, *first, fused.inputs, fused.outputs + dtypes),
        Fused((*rows, parts), 1, *second, fused.inputs + dtypes, fused.outputs, joins_parts=True),
    )


@attrs.frozen
class Chunking:
    #: The chunks, which may run in any order.
    chunks: tuple[Chunk, ...]
    #: Device memory for partial reductions.
    temporaries: tuple[TensorInfo, ...] = ()
    #: The chunk that combines the partial reductions, after all the others.
    finish: Chunk | None = None


def split_into_chunks(
    workload: Launchable, max_bytes: int, staged: frozenset[int]
) -> Chunking | None:
    """Splits a step into chunks that each stage at most `max_bytes`. `None` if it can't be done.

    `staged` has the operands that are copied a slice at a time, numbering the inputs and then the
    outputs. Other operands are used in place.
    """
    if not isinstance(workload, Fused | Product):
        return None
    kernel = workload if isinstance(workload, Fused) else workload.epilogue
    # Only the data says where a shifted store goes, and which part of its input a gather needs.
    if kernel.shift:
        return None
    if any(each.displacement is not None and each.access.buffer in staged for each in kernel.loads):
        return None
    chunker = Chunker(workload, staged)
    if isinstance(workload, Fused) and workload.reduced and not workload.is_multipass:
        return _split_reduction(workload, chunker, max_bytes, staged)
    free = len(kernel.rows) if isinstance(workload, Fused) else len(workload.shape) - 1
    grid = chunker.grid(chunker.outermost_first(range(free)), max_bytes)
    return grid and Chunking(chunker.chunks(grid))


def _split_reduction(
    kernel: Fused, chunker: Chunker, max_bytes: int, staged: frozenset[int]
) -> Chunking | None:
    by_memory = chunker.outermost_first(range(len(kernel.shape)))
    by_row = sorted(by_memory, key=lambda dimension: dimension >= len(kernel.rows))
    for order in by_memory, by_row:
        grid = chunker.grid(order, max_bytes)
        if grid is None:
            return None
        parts = math.prod(grid.counts[len(kernel.rows) :])
        if parts == 1:
            return Chunking(chunker.chunks(grid))
        # Partial reductions take device memory too. Splitting the rows first leaves the fewest.
        row_bytes = sum(
            each.dtype.itemsize for each in kernel.values if isinstance(each, Reduction)
        )
        is_small = order == by_row or parts * math.prod(kernel.rows) * row_bytes <= max_bytes
        if is_small and (found := _split_reduced_axes(kernel, grid, parts, max_bytes, staged)):
            return found
    return None


def _split_reduced_axes(
    kernel: Fused, grid: Grid, parts: int, max_bytes: int, staged: frozenset[int]
) -> Chunking | None:
    first, second = split_reductions(kernel, parts)
    inputs, operands = len(kernel.inputs), len(kernel.inputs) + len(kernel.outputs)
    rows, dtypes = math.prod(kernel.rows), second.inputs[inputs:]
    partials = range(operands, operands + len(dtypes))

    finisher = Chunker(second, staged, [*range(inputs), *partials, *range(inputs, operands)])
    if finisher.staged_bytes(second.shape) > max_bytes:
        return None
    chunker = Chunker(first, staged)
    chunks = tuple(
        chunker.chunk(grid.tile(number), dict.fromkeys(partials, number % parts * rows))
        for number in range(grid.size)
    )
    temporaries = tuple(TensorInfo((parts, rows), dtype) for dtype in dtypes)
    return Chunking(chunks, temporaries, *finisher.chunks(Grid(second.shape, second.shape)))
