"""Splitting a step: its folds into partial ones, and its space into pieces that stream."""

import math

import attrs

from ..memory.info import TensorInfo, dense_strides
from .cutter import Cutter, Piece, Window
from .fused import Access, Fold, Fused, Load, Store
from .grid import Grid
from .product import Product
from .program import Launchable
from .rewriting import rewrite, unmoved

__all__ = ["Cut", "Piece", "Window", "cut", "split_folds"]


def split_folds(fused: Fused, parts: int) -> tuple[Fused, Fused]:
    """Two kernels that do the work of one that is not multipass, a part of a row at a time.

    Each fold gets a dense buffer of shape `(parts, rows)`. These follow the first kernel's outputs,
    and the second's inputs; other buffers keep their numbers, even where they are now unused.

    The first kernel has the original's space, and does its element stores. Run it once for each of
    `parts` ranges that cover the reduced dimensions, with `part * rows` added to the offsets of its
    partial stores. The second kernel joins the parts, and does the row stores.
    """
    assert fused.reduced and not fused.is_multipass
    rows, leading = fused.rows, len(fused.rows)
    folds = {number: each for number, each in enumerate(fused.values) if isinstance(each, Fold)}
    dtypes = tuple(fold.dtype for fold in folds.values())
    by_row = (*dense_strides(rows), *[0] * fused.reduced)

    stores = [store for store in fused.stores if not fused.is_row_store(store)]
    for buffer, number in enumerate(folds, len(fused.outputs)):
        stores.append(Store(number, Access(buffer, 0, by_row)))
    first = rewrite(fused.values, stores, unmoved)

    def over_parts(access: Access) -> Access:
        step = math.prod(rows) if access.buffer >= len(fused.inputs) else 0
        return Access(access.buffer, access.offset, (*access.strides[:leading], step))

    def over_rows(access: Access) -> Access:
        return Access(access.buffer, access.offset, (*access.strides[:leading], 0))

    values = list(fused.values)
    for buffer, (number, fold) in enumerate(folds.items(), len(fused.inputs)):
        values[number] = Fold(fold.dtype, fold.operation, len(values))
        values.append(Load(fold.dtype, Access(buffer, 0, by_row)))
    second = rewrite(values, filter(fused.is_row_store, fused.stores), over_parts, over_rows)
    return (
        Fused(fused.shape, fused.reduced, *first, fused.inputs, fused.outputs + dtypes),
        Fused((*rows, parts), 1, *second, fused.inputs + dtypes, fused.outputs, joins_parts=True),
    )


@attrs.frozen
class Cut:
    #: Independent of each other.
    pieces: tuple[Piece, ...]
    #: Memory for partial folds, on the device.
    temporaries: tuple[TensorInfo, ...] = ()
    #: Joins the partial folds, after all the pieces.
    finish: Piece | None = None


def cut(workload: Launchable, max_bytes: int, staged: frozenset[int]) -> Cut | None:
    """Pieces whose windows of the `staged` operands hold at most `max_bytes`, if there are any.

    `staged` counts the inputs, then the outputs. Other operands are used in place.
    """
    if not isinstance(workload, Fused | Product):
        return None
    kernel = workload if isinstance(workload, Fused) else workload.epilogue
    # Only the data says which part of its input a gather needs.
    if any(each.displacement is not None and each.access.buffer in staged for each in kernel.loads):
        return None
    cutter = Cutter(workload, staged)
    if isinstance(workload, Fused) and workload.reduced and not workload.is_multipass:
        return _cut_folds(workload, cutter, max_bytes, staged)
    free = len(kernel.rows) if isinstance(workload, Fused) else len(workload.shape) - 1
    grid = cutter.grid(cutter.outermost_first(range(free)), max_bytes)
    return grid and Cut(cutter.pieces(grid))


def _cut_folds(kernel: Fused, cutter: Cutter, max_bytes: int, staged: frozenset[int]) -> Cut | None:
    by_memory = cutter.outermost_first(range(len(kernel.shape)))
    by_row = sorted(by_memory, key=lambda dimension: dimension >= len(kernel.rows))
    for order in by_memory, by_row:
        grid = cutter.grid(order, max_bytes)
        if grid is None:
            return None
        parts = math.prod(grid.counts[len(kernel.rows) :])
        if parts == 1:
            return Cut(cutter.pieces(grid))
        # Partial folds take the device's memory too. Cutting the rows first leaves the fewest.
        row_bytes = sum(each.dtype.itemsize for each in kernel.values if isinstance(each, Fold))
        is_small = order == by_row or parts * math.prod(kernel.rows) * row_bytes <= max_bytes
        if is_small and (found := _cut_across_folds(kernel, grid, parts, max_bytes, staged)):
            return found
    return None


def _cut_across_folds(
    kernel: Fused, grid: Grid, parts: int, max_bytes: int, staged: frozenset[int]
) -> Cut | None:
    first, second = split_folds(kernel, parts)
    inputs, operands = len(kernel.inputs), len(kernel.inputs) + len(kernel.outputs)
    rows, dtypes = math.prod(kernel.rows), second.inputs[inputs:]
    partials = range(operands, operands + len(dtypes))

    finisher = Cutter(second, staged, [*range(inputs), *partials, *range(inputs, operands)])
    if finisher.staged_bytes(second.shape) > max_bytes:
        return None
    cutter = Cutter(first, staged)
    pieces = tuple(
        cutter.piece(grid.window(number), dict.fromkeys(partials, number % parts * rows))
        for number in range(grid.size)
    )
    temporaries = tuple(TensorInfo((parts, rows), dtype) for dtype in dtypes)
    return Cut(pieces, temporaries, *finisher.pieces(Grid(second.shape, second.shape)))
