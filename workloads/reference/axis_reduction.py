"""Reductions with NumPy that are accurate and fast along any axes.

`ufunc.reduce` sums pairwise only along the innermost axis, and is slow when that axis is short.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ...memory.info import Array, DType, Shape, Strides
from .dtypes import native
from .elementwise import UFUNCS, Operation

#: The operations that a reduction can use, with their ufuncs.
REDUCTIONS: dict[Operation, np.ufunc] = {
    UFUNCS[ufunc]: ufunc for ufunc in (np.add, np.multiply, np.maximum, np.minimum)
}

#: How many values are combined in sequence at each level of the tree.
RADIX = 8
#: `einsum` adds four vectors of at least 16 bytes at a time, so this much is one level of the tree.
_RUN_BYTES = RADIX * 64
#: Rows shorter than these are combined column by column: the first for sums, the second otherwise.
_SHORT_ROW, _NARROW = 8, 24
#: From this width on, entering NumPy's inner loop for each row costs little.
_WIDE = 512
#: Below this many elements, NumPy's slowest loop beats the cost of arranging a better one.
_SMALL = 2048
#: So many float64s may be added one by one, as NumPy does, whose bits that keeps.
_SEQUENTIAL_DOUBLES = 256


class _Arrangement(NamedTuple):
    #: The axes from the slowest in memory to the fastest, and the inverse permutation.
    order: list[int]
    inverse: list[int]
    #: For each run of reduced axes, an `(outer, length, inner)` shape with the run in the middle.
    blocks: list[Shape]
    reduced: list[int]


def reduce_axes(operation: Operation, array: Array, axes: tuple[int, ...]) -> Array:
    """A new array with the non-empty `axes` reduced to length 1, in the same dtype."""
    ufunc, dtype = REDUCTIONS[operation], array.dtype
    if not dtype.isnative:
        array = array.astype(dtype := native(dtype))
    if array.size <= _SMALL:
        if _is_accurate(ufunc, array, axes):
            return np.asarray(ufunc.reduce(array, axes, dtype, keepdims=True))
        if array.itemsize < 8:
            return ufunc.reduce(array, axes, np.float64, keepdims=True).astype(dtype)
    return reduce_in_dtype(dtype, ufunc, array, axes)


def reduce_in_dtype(dtype: DType, ufunc: np.ufunc, array: Array, axes: tuple[int, ...]) -> Array:
    """As `reduce_axes`, in a dtype that may be a wider integer than the array's."""
    order, inverse, blocks, reduced = _arrange(array.shape, array.strides, axes)
    if not blocks:
        return array.astype(dtype)
    work = array.transpose(order)
    for shape in blocks:
        work = work.reshape(shape)
        axis = 2 if shape[2] > 1 else 1
        if work.strides[axis] != work.itemsize and shape[axis] >= _SHORT_ROW:
            work = work.copy()
        work = (_reduce_columns if axis == 2 else _reduce_rows)(ufunc, work, dtype)
    return work.reshape(reduced).transpose(inverse)


@functools.lru_cache(maxsize=4096)
def _arrange(shape: Shape, strides: Strides, axes: tuple[int, ...]) -> _Arrangement:
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    blocks: list[Shape] = []
    outer, inner = 1, math.prod(shape)
    long_axes = [axis for axis in order if shape[axis] > 1]
    for is_reduced, neighbours in itertools.groupby(long_axes, key=axes.__contains__):
        length = math.prod(shape[axis] for axis in neighbours)
        inner //= length
        if is_reduced:
            blocks.append((outer, length, inner))
        else:
            outer *= length
    inverse = [order.index(axis) for axis in range(len(shape))]
    return _Arrangement(order, inverse, blocks, [1 if a in axes else shape[a] for a in order])


def _is_accurate(ufunc: np.ufunc, array: Array, axes: tuple[int, ...]) -> bool:
    """Whether `ufunc.reduce` is accurate enough as it is."""
    if not _rounds(ufunc, array.dtype) or array.size == 0:
        return True
    if array.flags.c_contiguous and axes == tuple(range(array.ndim - len(axes), array.ndim)):
        return True
    length = math.prod([array.shape[axis] for axis in axes])
    return length <= (_SEQUENTIAL_DOUBLES if array.itemsize == 8 else 2 * RADIX)


def _rounds(ufunc: np.ufunc, dtype: DType) -> bool:
    return ufunc is np.add and dtype.kind == "f"


def _reduce_rows(ufunc: np.ufunc, block: Array, dtype: DType) -> Array:
    """Reduces the middle axis of an `(outer, length, 1)` block."""
    outer, length, _ = block.shape
    if length < (_SHORT_ROW if ufunc is np.add else _NARROW) and outer > length:
        return _reduce_sequentially(ufunc, block, dtype)
    rows = block[:, :, 0]
    if rows.size <= _SMALL or dtype != rows.dtype:
        return ufunc.reduce(rows, 1, dtype)
    if ufunc is np.add and dtype.kind in "fiu":
        return _sum_rows(rows)
    if outer > 1 and rows.flags.c_contiguous:  # `reduceat` has less overhead for each row.
        starts: Array = np.arange(0, rows.size, length, dtype=np.intp)
        return ufunc.reduceat(rows.reshape(-1), starts, 0, dtype)
    return ufunc.reduce(rows, 1, dtype)


def _sum_rows(rows: Array) -> Array:
    """Sums each row with `einsum`, which is vectorised where `np.add.reduce` is not."""
    outer, length = rows.shape
    run = _RUN_BYTES // rows.itemsize
    if length < 2 * run or rows.dtype.kind != "f":
        return np.einsum("ij->i", rows)
    count, spare = divmod(length, run)
    runs = rows[:, spare:].reshape(outer, count, run)
    sums = _reduce_rows(np.add, np.einsum("ijk->ij", runs)[:, :, None], rows.dtype).reshape(outer)
    if spare:
        sums += np.einsum("ij->i", rows[:, :spare])
    return sums


def _reduce_columns(ufunc: np.ufunc, block: Array, dtype: DType) -> Array:
    """Reduces the middle axis of an `(outer, length, inner)` block."""
    outer, length, inner = block.shape
    while length > RADIX and (inner < _WIDE or _rounds(ufunc, dtype)):
        rows, spare = divmod(length, RADIX)
        if inner < _WIDE:  # Combining whole slabs keeps NumPy's inner loop long.
            slabs = block[:, spare:].reshape(outer, RADIX, rows * inner)
        else:
            slabs = block[:, spare:].reshape(outer, rows, RADIX, inner)
        reduced = ufunc.reduce(slabs, -2, dtype).reshape(outer, rows, inner)
        if spare:
            ufunc(reduced[:, 0], ufunc.reduce(block[:, :spare], 1, dtype), out=reduced[:, 0])
        block, length = reduced, rows
    if length == 1:
        return block
    if inner < _NARROW and block.size > _SMALL:
        return _reduce_sequentially(ufunc, block, dtype)
    return ufunc.reduce(block, 1, dtype)


def _reduce_sequentially(ufunc: np.ufunc, block: Array, dtype: DType) -> Array:
    """Reduces a short middle axis, with one call for each position along it."""
    total = ufunc(block[:, 0], block[:, 1], dtype=dtype)
    for position in range(2, block.shape[1]):
        ufunc(total, block[:, position], out=total)
    if _rounds(ufunc, dtype):
        total += 0  # NumPy's sums start from +0, so none is -0.
    return total
