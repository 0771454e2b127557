"""The step that multiplies matrices."""

import attrs

from ..memory.info import DType, Shape
from .fused import Access, Fused


@attrs.frozen(cache_hash=True)
class Product:
    """Matrix products, and the elementwise work that follows them."""

    dtype: DType
    #: `(*batch, rows, columns)`. Any of them may be 1, but none 0.
    shape: Shape
    depth: int
    #: Over `(*batch, rows, depth)` and `(*batch, depth, columns)`.
    left: Access
    right: Access
    #: A kernel over exactly `shape`, with no folds, and the step's inputs and outputs. The product
    #: is its extra last input, dense, which the device provides. At the least, it stores that.
    epilogue: Fused
