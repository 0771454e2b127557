"""The parts of matrix products that are plain sums, as fused kernels."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from ......workloads.ir.steps.fused_step import TINY, AffineAccess, Compute, Fused, Load, Reduction
from ......workloads.ir.steps.geometry import counting, pick
from ......workloads.ir.steps.product_step import Product
from ......workloads.passes.remapping import rewrite, unmoved
from ......workloads.reference.elementwise import UFUNCS

#: Shorter sums, unless they are tiny, spend more on joining their lanes than a tile wastes.
_LONG = 128


def is_thin(product: Product) -> bool:
    """Whether it would leave most of a microkernel empty."""
    (*batch, rows, columns), depth = product.shape, product.depth
    if columns > TINY:
        return rows == 1 and depth > 1 and product.right.strides[-1] != 1
    if batch and columns * depth >= TINY * TINY and max(rows, depth) <= TINY:
        return False  # A sum would gather them, and a microkernel fits them exactly.
    return depth > 1 and (rows == 1 or columns == 1 or not TINY < depth < _LONG)


def as_sum(product: Product) -> Fused:
    """The same work on the same operands, with the inner axis reduced."""

    def factor(access: AffineAccess, inner: int) -> AffineAccess:
        """The inner axis moves to the end, and the factor repeats where it was."""
        strides = list(access.strides)
        step, strides[inner] = strides[inner], 0
        return attrs.evolve(access, strides=(*strides, step))

    return _summed(product, product.depth, [factor(product.left, -1), factor(product.right, -2)])


def sum_of_parts(product: Product, parts: int) -> Fused:
    """The epilogue of the sum of so many dense products, which are its last input."""
    shape, epilogue = product.shape, product.epilogue
    strides = (*counting(shape, range(len(shape))), math.prod(shape))
    fused = _summed(product, parts, [AffineAccess(len(epilogue.inputs) - 1, 0, strides)])
    return attrs.evolve(fused, inputs=epilogue.inputs, joins_parts=True)


def _summed(product: Product, length: int, factors: Sequence[AffineAccess]) -> Fused:
    """The epilogue, of a sum along a new last axis of one factor, or of two multiplied."""
    epilogue, dtype = product.epilogue, product.dtype
    axes = [axis for axis, each in enumerate(product.shape) if each > 1]

    def moved(access: AffineAccess) -> AffineAccess:
        inner = access.strides[len(product.shape) :] or (0,)
        return attrs.evolve(access, strides=(*pick(access.strides, axes), *inner))

    values, stores = rewrite(epilogue.values, epilogue.stores, moved)
    inputs, end = epilogue.inputs[:-1], len(values)
    terms: list[Load | Compute] = [Load(dtype, moved(factor)) for factor in factors]
    if len(terms) == 2:
        terms.append(Compute(dtype, UFUNCS[np.multiply], (end, end + 1)))
    total = Reduction(dtype, UFUNCS[np.add], end + len(terms) - 1)
    summed = [
        total if isinstance(v, Load) and v.access.buffer == len(inputs) else v for v in values
    ]
    shape = (*pick(product.shape, axes), length)
    return Fused(shape, 1, *rewrite([*summed, *terms], stores, unmoved), inputs, epilogue.outputs)
