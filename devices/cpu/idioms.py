"""Groups of a kernel's values that NumPy computes quicker together than one by one."""

from typing import NamedTuple

import attrs
import numpy as np

from ...memory.info import Array, DType
from ...workloads.ir.fused_step import Compute, Fused, Position, Reduction
from ...workloads.reference.axis_reduction import RADIX, reduce_axes, reduce_in_dtype
from ...workloads.reference.clamping import at_least, at_most, clips_quickly
from ...workloads.reference.dtypes import extremes
from ...workloads.reference.elementwise import CAST, UFUNCS, WHERE, Operation
from .instructions import Function, may_overwrite

_ADD, _MAXIMUM, _MINIMUM = UFUNCS[np.add], UFUNCS[np.maximum], UFUNCS[np.minimum]
_LOCATORS: dict[Operation, Function] = {_MAXIMUM: np.argmax, _MINIMUM: np.argmin}
_AT_LEAST, _AT_MOST = may_overwrite(at_least), may_overwrite(at_most)
#: Long enough to be worth a call for every few rows.
_LONG_ROW = 8192
_TOTALS: list[DType] = [np.dtype(code) for code in ("u2", "i4", "i8")]


class Idiom(NamedTuple):
    """A function for a value, and the values that it takes in place of that one's operands."""

    function: Function
    operands: tuple[int, ...]
    #: Whether the function takes the window's slices as well.
    reads_window: bool = False


class Idioms:
    def __init__(self, kernel: Fused, order: list[int]) -> None:
        self._kernel, self._order = kernel, order
        self._values, self._varying = kernel.values, kernel.varying
        #: Those of the window that folds run along.
        self._axes = tuple(axis for axis, each in enumerate(order) if each >= len(kernel.rows))

    def find(self, number: int) -> Idiom | None:
        value = self._values[number]
        if isinstance(value, Reduction):
            return (
                self._narrow_sum(value) or self._weighted_sum(value) or self._first_position(value)
            )
        return self._clip(number)

    def _operands(self, number: int, function: object) -> tuple[int, ...]:
        """Those of a value that this function computes, and none of any other."""
        value = self._values[number]
        if isinstance(value, Compute) and value.operation.function is function:
            return value.operands
        return ()

    def _is_whole(self, number: int) -> bool:
        return len(self._varying[number]) == len(self._order)

    def _bounded(self, number: int, ufunc: np.ufunc) -> tuple[int, ...]:
        """An array and a number, if the value is that ufunc of the two."""
        operands = sorted(self._operands(number, ufunc), key=lambda each: not self._varying[each])
        fits = operands and self._varying[operands[0]] and not self._varying[operands[1]]
        return tuple(operands) if fits else ()

    def _clip(self, number: int) -> Idiom | None:
        if not clips_quickly(self._values[number].dtype):
            return None
        if raised := self._bounded(number, np.maximum):
            return Idiom(_AT_LEAST, raised)
        if not (lowered := self._bounded(number, np.minimum)):
            return None
        if raised := self._bounded(lowered[0], np.maximum):
            return Idiom(_clip, (*raised, lowered[1]))
        return Idiom(_AT_MOST, lowered)

    def _weighted_sum(self, total: Reduction) -> Idiom | None:
        """A sum of long rows, each times a number, as in a convolution."""
        factors = self._operands(total.operand, np.multiply)
        if total.operation is not _ADD or not factors or total.dtype.kind != "f":
            return None
        rows, weights = sorted(factors, key=self._is_whole, reverse=True)
        fits = len(self._order) == 2 and self._axes == (0,) and self._is_whole(rows)
        is_long = fits and self._kernel.shape[self._order[1]] >= _LONG_ROW
        is_column = self._varying[weights] == frozenset(self._order[:1])
        return Idiom(_weigh_rows, (rows, weights)) if is_long and is_column else None

    def _narrow_sum(self, total: Reduction) -> Idiom | None:
        """A sum of narrow integers needs only as many bits as a window of them can reach."""
        terms = self._operands(total.operand, CAST.function)
        if total.operation is not _ADD or not terms or not self._is_whole(terms[0]):
            return None
        source = self._values[terms[0]].dtype
        is_narrow = source.kind in "biu" and source.itemsize <= 2 < total.dtype.itemsize
        return Idiom(_summer(source, self._axes), terms) if is_narrow else None

    def _first_position(self, least: Reduction) -> Idiom | None:
        """`where(found, positions, beyond).min()`, which `argmax` and `argmin` are made of."""
        choice = self._operands(least.operand, WHERE.function)
        if least.operation is not _MINIMUM or not choice or len(self._axes) != 1:
            return None
        found, positions, beyond = choice
        count, (axis,) = self._values[positions], self._axes
        if (
            not isinstance(count, Position)
            or self._varying[positions] != frozenset([self._order[axis]])
            or count.strides[-1] < 0
            or self._varying[beyond]
            or not self._is_whole(found)
        ):
            return None
        if axis == len(self._order) - 1 and (extreme := self._extreme_behind(found)):
            return Idiom(_Locator(axis, count, extreme.operation), (extreme.operand, beyond), True)
        return Idiom(_Locator(axis, count, None), (found, beyond), True)

    def _extreme_behind(self, found: int) -> Reduction | None:
        """The fold of `x`, if `found` is `x == x.max()`, or that `| isnan(x)` for floats."""
        equal, *nan = self._operands(found, np.bitwise_or) or (found,)
        x, peak = self._operands(equal, np.equal) or (found, found)
        extreme = self._values[peak]
        if not isinstance(extreme, Reduction) or extreme.operand != x:
            return None
        is_float = extreme.dtype.kind not in "biu"
        finds_nans = [self._operands(each, np.isnan) for each in nan] == [(x,)] * is_float
        return extreme if finds_nans and extreme.operation in _LOCATORS else None


@may_overwrite
def _clip(x: Array, low: Array, high: Array, *, out: Array) -> None:
    x.clip(low, high, out)


def _weigh_rows(rows: Array, weights: Array, *, out: Array) -> None:
    starts = range(0, len(rows), RADIX)
    sums = np.empty((len(starts), rows.shape[1]), out.dtype)
    for start, total in zip(starts, sums, strict=True):
        span = slice(start, start + RADIX)
        # In this order, the inner loop runs along a row.
        np.einsum("ij,i->j", rows[span], weights[span, 0], out=total, order="F")
    out[...] = reduce_axes(_ADD, sums, (0,)) if len(sums) > 1 else sums


def _summer(source: DType, axes: tuple[int, ...]) -> Function:
    low, high = map(int, extremes(source))

    def run(terms: Array, *, out: Array) -> None:
        count = terms.size // out.size
        if source.kind == "b" and out.size == 1:
            out[...] = np.count_nonzero(terms)
            return
        dtype = next(each for each in _TOTALS if _holds(each, low * count, high * count))
        out[...] = reduce_in_dtype(dtype, np.add, terms, axes).reshape(out.shape)

    return run


def _holds(dtype: DType, low: int, high: int) -> bool:
    lowest, highest = extremes(dtype)
    return lowest <= low and high <= highest


@attrs.frozen
class _Locator:
    """Finds the first true element along an axis, or with `extreme`, the first that is that."""

    axis: int
    count: Position
    extreme: Operation | None

    def __call__(self, x: Array, beyond: Array, window: tuple[slice, ...], *, out: Array) -> None:
        axis, step = self.axis, self.count.strides[-1]
        length, start = x.shape[axis], self.count.offset + window[axis].start * step
        if beyond < start + (length - 1) * step:  # Then the first position may not be the least.
            if self.extreme:
                x = (x == reduce_axes(self.extreme, x, (axis,))) | (x != x)
            positions = _along(axis, x, np.arange(length, dtype=np.int64)) * step + start
            least = np.where(x, positions, beyond).min(axis)
        elif self.extreme:
            least = _LOCATORS[self.extreme](x, axis) * step + start
        else:
            first = _first_true(x, axis)
            least = np.where(first < length, first * step + start, beyond)
        out[...] = least.reshape(out.shape)


def _first_true(found: Array, axis: int) -> Array:
    """Its position along an axis, or the axis's length if there is none."""
    length: int = found.shape[axis]
    if axis == found.ndim - 1:
        first = found.argmax(axis)
        return np.where(found[..., 0] | (first > 0), first, length)
    countdown = _along(axis, found, np.arange(length, 0, -1, dtype=np.min_scalar_type(length)))
    return length - reduce_axes(_MAXIMUM, found * countdown, (axis,)).astype(np.int64)


def _along(axis: int, like: Array, vector: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - axis - 1))
