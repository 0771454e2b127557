"""The step that multiplies matrices."""

import math
from collections.abc import Hashable

import attrs

from ....memory.info import DType, Shape
from .fused_step import AffineAccess, Fused
from .geometry import touched
from .program import cached


@attrs.frozen(cache_hash=True)
class Product:
    """A batch of matrix products, with an elementwise epilogue."""

    dtype: DType
    #: `(*batch, rows, columns)`. Any of them may be 1, but none 0.
    shape: Shape
    depth: int
    #: The operands' accesses, over `(*batch, rows, depth)` and `(*batch, depth, columns)`.
    left: AffineAccess
    right: AffineAccess
    #: A kernel over exactly `shape`, with no reductions, and with the step's inputs and outputs.
    #: The device provides the product as an extra, dense last input. The simplest one stores it.
    epilogue: Fused
    #: As `MatMul`'s.
    is_paired: bool = False

    built_in = True

    @property
    def left_shape(self) -> Shape:
        return (*self.shape[:-1], self.depth)

    @property
    def right_shape(self) -> Shape:
        return (*self.shape[:-2], self.depth, self.shape[-1])

    @cached
    def name(self) -> str:
        return "matmul" if self.epilogue.name == "copy" else f"matmul·{self.epilogue.name}"

    @cached
    def structure(self) -> Hashable:
        by_rows = self.left.strides[-1] == 1, self.right.strides[-1] == 1
        return Product, self.dtype, self.is_paired, by_rows, self.epilogue.structure

    @cached
    def traffic(self) -> int:
        left = touched(self.left_shape, self.left.strides)
        right = touched(self.right_shape, self.right.strides)
        # The epilogue counts the product as a load, but it never reaches memory.
        return (left + right - math.prod(self.shape)) * self.dtype.itemsize + self.epilogue.traffic

    @cached
    def arithmetic(self) -> int:
        return 2 * math.prod(self.shape) * self.depth + self.epilogue.arithmetic

    def may_share(self, input: int, output: int) -> bool:
        # A device may accumulate the product in the output, before the epilogue reads anything.
        return False
