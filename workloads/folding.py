"""Reductions with NumPy that are accurate and fast along any axes.

`ufunc.reduce` sums pairwise only along the innermost axis, and crawls when that axis is short.
"""

import itertools
import math

import numpy as np

from ..memory.info import Array
from .dtypes import native
from .elementwise import UFUNCS, Operation

#: The operations that can fold, with their ufuncs.
FOLDS: dict[Operation, np.ufunc] = {
    UFUNCS[ufunc]: ufunc for ufunc in (np.add, np.multiply, np.maximum, np.minimum)
}

#: How many values are combined in sequence at each level of the tree.
_RADIX = 8
#: Below this many elements, NumPy's slowest loop beats the cost of arranging a better one.
_SMALL = 2048


def fold(operation: Operation, array: Array, axes: tuple[int, ...]) -> Array:
    """A new array with `axes`, none of them empty, folded to length 1, in the same dtype."""
    ufunc = FOLDS[operation]
    if not array.dtype.isnative:
        array = array.astype(native(array.dtype))
    if array.size <= _SMALL:
        if _is_tight(ufunc, array, axes):
            return np.asarray(ufunc.reduce(array, axes, array.dtype, keepdims=True))
        if array.itemsize < 8:
            return ufunc.reduce(array, axes, np.float64, keepdims=True).astype(array.dtype)

    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dense = work = np.ascontiguousarray(array.transpose(order))
    outer = 1
    long_axes = [axis for axis in order if array.shape[axis] > 1]
    for reduced, neighbours in itertools.groupby(long_axes, key=axes.__contains__):
        length = math.prod(array.shape[axis] for axis in neighbours)
        if reduced:
            work = _fold_middle(ufunc, work.reshape(outer, length, -1))
        else:
            outer *= length
    if work is dense:
        work = work.copy()
    folded = work.reshape([1 if axis in axes else array.shape[axis] for axis in order])
    return folded.transpose([order.index(axis) for axis in range(array.ndim)])


def _is_tight(ufunc: np.ufunc, array: Array, axes: tuple[int, ...]) -> bool:
    """Whether `ufunc.reduce` is accurate enough as it is."""
    if ufunc is not np.add or array.dtype.kind != "f" or array.size == 0:
        return True
    if array.flags.c_contiguous and axes == tuple(range(array.ndim - len(axes), array.ndim)):
        return True
    return math.prod([array.shape[axis] for axis in axes]) <= 2 * _RADIX


def _fold_middle(ufunc: np.ufunc, block: Array) -> Array:
    """Folds the middle axis, longer than 1, of a dense block of three."""
    outer, length, inner = block.shape
    if inner == 1 and length > _RADIX:
        return ufunc.reduce(block, 1, block.dtype)
    while length > _RADIX:
        # Combining whole slabs keeps NumPy's inner loop long, however narrow a row is.
        rows, spare = divmod(length, _RADIX)
        slabs = block[:, spare:].reshape(outer, _RADIX, rows * inner)
        folded = ufunc.reduce(slabs, 1, block.dtype).reshape(outer, rows, inner)
        if spare:
            ufunc(folded[:, 0], ufunc.reduce(block[:, :spare], 1, block.dtype), out=folded[:, 0])
        block, length = folded, rows
    if length == 1:
        return block
    total = ufunc(block[:, 0], block[:, 1])
    for row in range(2, length):
        ufunc(total, block[:, row], out=total)
    if ufunc is np.add and total.dtype.kind == "f":
        total += 0  # NumPy's sums start from +0, so none is -0.
    return total
