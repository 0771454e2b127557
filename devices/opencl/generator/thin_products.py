"""Matrix products that would leave most of a CPU's tile empty, and are quicker as plain sums."""

import attrs
import numpy as np

from ....workloads.elementwise import UFUNCS
from ....workloads.fused import TINY, Access, Compute, Fold, Fused, Load
from ....workloads.geometry import pick
from ....workloads.product import Product
from ....workloads.rewriting import rewrite, unmoved

#: Shorter sums, unless they are tiny, spend more on joining their lanes than a tile wastes.
_LONG = 128


def is_thin(product: Product) -> bool:
    *_, rows, columns = product.shape
    has_few_columns = columns <= TINY and not TINY < product.depth < _LONG
    return product.depth > 1 and (rows == 1 or columns == 1 or has_few_columns)


def as_sum(product: Product) -> Fused:
    """The same work on the same operands, with the inner axis reduced."""
    epilogue, dtype, left, right = product.epilogue, product.dtype, product.left, product.right
    axes = [axis for axis, length in enumerate(product.shape) if length > 1]

    def widened(access: Access, inner: int = 0) -> Access:
        return attrs.evolve(access, strides=(*pick(access.strides, axes), inner))

    def factor(access: Access, inner: int) -> Load:
        """The inner axis moves to the end, and the factor repeats where it was."""
        strides = list(access.strides)
        step, strides[inner] = strides[inner], 0
        return Load(dtype, widened(attrs.evolve(access, strides=tuple(strides)), step))

    values, stores = rewrite(epilogue.values, epilogue.stores, widened)
    inputs, end = epilogue.inputs[:-1], len(values)
    total = Fold(dtype, UFUNCS[np.add], end + 2)
    summed = [
        *[total if isinstance(v, Load) and v.access.buffer == len(inputs) else v for v in values],
        factor(left, -1),
        factor(right, -2),
        Compute(dtype, UFUNCS[np.multiply], (end, end + 1)),
    ]
    shape = (*pick(product.shape, axes), product.depth)
    return Fused(shape, 1, *rewrite(summed, stores, unmoved), inputs, epilogue.outputs)
