"""Matrix products on the pool: BLAS for each block, then the epilogue while it is in cache."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...memory.info import Array
from ...workloads.ir.geometry import ceil_divide
from ...workloads.ir.grid import Grid
from ...workloads.ir.product_step import Product
from ..stage import Stage
from .evaluator import Evaluator, bytes_per_point
from .listing import Listing
from .views import Flat

#: What the epilogue of a block may keep live, beside the panels that BLAS packs.
WINDOW_BYTES = 4 << 20

# In multiply-adds of float32 in BLAS.
#: About two milliseconds.
WINDOW_WORK = 120_000_000
#: Less than this is not worth waking another thread for.
LEAST_WORK = 4_000_000
#: BLAS first copies each element of the operands into a packed panel.
_PACKING = 12
#: An addition in NumPy, and a multiply-add of integers, for which there is no BLAS.
_ADDITION, _INTEGER = 8, 40

#: Smaller blocks would spend too much of their time packing, however long a window then lasts.
LEAST_SIDE = 256


class ProductRoutine:
    scratch_bytes = 0

    def __init__(self, product: Product, threads: int) -> None:
        self._product = product
        order = range(len(product.shape))
        listing = Listing(product.epilogue, order, threads, provided=True)
        self._grid = _tile(product, bytes_per_point(listing), threads)
        self._epilogue = Evaluator(listing, self._grid)

    def stages(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
        scratch: Array | None,
    ) -> Sequence[Stage]:
        product, grid = self._product, self._grid
        left, right = (
            Flat(inputs[access.buffer]).view(shape, access.offset, access.strides)
            for access, shape in [
                (product.left, product.left_shape),
                (product.right, product.right_shape),
            ]
        )
        finish = self._epilogue.bind([*inputs, *outputs], scalars)

        def run(number: int) -> None:
            *batch, rows, columns = grid.tile(number)
            a, b = _for_blas(left[*batch, rows]), _for_blas(right[*batch, :, columns])
            finish(number, functools.partial(np.matmul, a, b))

        return [Stage(grid.size, run)]


def _for_blas(matrices: Array) -> Array:
    """The matrices, copied if BLAS can't address them: NumPy's own loop is far slower."""
    (rows, columns), (down, across) = matrices.shape[-2:], matrices.strides[-2:]
    size = matrices.itemsize
    by_rows = (columns == 1 or across == size) and (rows == 1 or down >= columns * size)
    by_columns = (rows == 1 or down == size) and (columns == 1 or across >= rows * size)
    return matrices if by_rows or by_columns else np.ascontiguousarray(matrices)


def _tile(product: Product, bytes_per_point: int, threads: int) -> Grid:
    shape, is_float = product.shape, product.dtype.kind == "f"
    each = product.dtype.itemsize // 4 if is_float else _INTEGER
    epilogue = _ADDITION * (1 + product.epilogue.arithmetic // math.prod(shape))
    least_side = LEAST_SIDE if is_float else 1

    def work(block: Sequence[int]) -> int:
        *batch, rows, columns = block
        multiplying = each * product.depth * (rows * columns + _PACKING * (rows + columns))
        return math.prod(batch) * (multiplying + epilogue * rows * columns)

    counts = [1] * len(shape)
    while True:
        block = list(map(ceil_divide, shape, counts))
        # Whole matrices first, as splitting a batch repeats no packing. Then the longer side.
        batch = [dimension for dimension, length in enumerate(block[:-2]) if length > 1]
        dimension = batch[0] if batch else len(shape) - (2 if block[-2] >= block[-1] else 1)
        windows = math.prod(counts)
        too_large = work(block) > WINDOW_WORK or math.prod(block) * bytes_per_point > WINDOW_BYTES
        may_shrink = batch or block[dimension] > least_side or work(block) > 8 * WINDOW_WORK
        idle_threads = windows < threads and work(block) >= 2 * LEAST_WORK
        if block[dimension] == 1 or not (idle_threads or (too_large and may_shrink)):
            return Grid(shape, block)
        counts[dimension] *= 2
