"""Quicker ways to NumPy's own answer, where its loop goes one element at a time."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ...memory.info import Array, DType, Shape
from ...workloads.reference.elementwise import CAST, SATURATE, WHERE, Operation
from .arena import Arena, aligned
from .instructions import Function, may_overwrite

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_BITS16, _BITS32 = np.dtype(np.uint16), np.dtype(np.uint32)
_INDEX = np.dtype(np.intp)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

#: The ufuncs of cost 1 for which NumPy goes through float32. Others work on the bits.
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.square)

#: With more threads than this, the GIL is scarcer than arithmetic.
_FEW_THREADS = 4
#: Below this, the extra calls cost more than they save.
LEAST_POINTS = 8192

# Apart from the window's own temporaries, and from each other, as one may call the other.
_bits, _singles = Arena(), Arena()


def shortcut(
    operation: Operation, operands: Sequence[DType], dtype: DType, by_number: bool, threads: int
) -> Function | None:
    """A stand-in for the operation's function. `by_number`: the last operand has shape `()`."""
    function = operation.function
    if operation is WHERE:
        return _select
    if function is np.remainder and dtype.kind in "iu" and by_number:
        return _remainder
    if operation in (CAST, SATURATE) and (operands[0], dtype) == (_HALF, _SINGLE):
        return _widen
    # Among many threads, several short calls wait longer for the GIL than one slow call takes.
    if threads > _FEW_THREADS or dtype != _HALF:
        return None
    if operation in (CAST, SATURATE):
        # Small integers are exact in float32, so there is still only one rounding.
        is_exact = operands[0].kind in "biu" and operands[0].itemsize <= 2
        if is_exact:
            return functools.partial(_through_single, np.positive)
        return _narrow if operands[0] == _SINGLE else None
    if isinstance(function, np.ufunc) and (operation.cost > 1 or function in _ARITHMETIC):
        return functools.partial(_through_single, function)
    return None


def spare_bytes(dtype: DType) -> int:
    """What a shortcut to this dtype keeps live for each point, beside its operands."""
    return _INDEX.itemsize + _SINGLE.itemsize if dtype == _HALF else dtype.itemsize


def _spare(arena: Arena, shape: Shape, *dtypes: DType) -> list[Array]:
    key = shape, dtypes
    if key not in arena.carvings:
        sizes = [aligned(math.prod(shape) * dtype.itemsize) for dtype in dtypes]
        memory, starts = arena.reserve(sum(sizes)), itertools.accumulate(sizes, initial=0)
        arena.carvings[key] = [np.ndarray(shape, dtype, memory, next(starts)) for dtype in dtypes]
    return arena.carvings[key]


@may_overwrite
def _select(condition: Array, chosen: Array, other: Array, *, out: Array) -> None:
    """`np.where` on the bits, without the branch that a noisy condition mispredicts."""
    bits = _UNSIGNED[out.itemsize]
    chosen, other, out = chosen.view(bits), other.view(bits), out.view(bits)
    if not other.ndim and not other:
        np.multiply(chosen, condition, out=out)
        return
    (change,) = _spare(_bits, out.shape, bits)
    np.bitwise_xor(chosen, other, out=change)
    np.multiply(change, condition, out=change)
    np.bitwise_xor(change, other, out=out)


@may_overwrite
def _remainder(dividend: Array, divisor: Array, *, out: Array) -> None:
    """By way of the quotient, for which NumPy has a vector loop. Any wrapping cancels out."""
    if not divisor:
        out[...] = 0
        return
    (whole,) = _spare(_bits, out.shape, out.dtype)
    np.floor_divide(dividend, divisor, out=whole)
    np.multiply(whole, divisor, out=whole)
    np.subtract(dividend, whole, out=out)


@functools.cache
def _every_half() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=_BITS16).view(_HALF).astype(_SINGLE)


def _widen(source: Array, *, out: Array) -> None:
    if source.dtype == _HALF and out.flags.c_contiguous:
        _every_half().take(source.view(_BITS16), out=out, mode="wrap")
    else:
        out[...] = source


@functools.cache
def _rounders() -> Array:
    """For each sign and exponent of a float32, what to add so that its low bits are the float16.

    Adding 2¹³ times its power of two rounds a number to 11 bits, which land at the bottom. The
    rounder's own low bits bring the sign and exponent. It is NaN for what float16 can't hold.
    """
    sign, exponent = np.divmod(np.arange(512, dtype=_BITS32), 256)
    least, most = 127 - 14, 127 + 15
    normal = np.maximum(exponent, least)
    bits = sign * 0x8000_8000 + ((normal + 13) << 23) + ((normal - least) << 10)
    return np.where(exponent > most, np.float32(np.nan), bits.view(_SINGLE))


def _narrow(source: Array, *, out: Array) -> None:
    """Float32 to float16."""
    kinds, total = _spare(_bits, out.shape, _INDEX, _SINGLE)
    np.right_shift(source.view(_BITS32), 23, out=kinds)
    _rounders().take(kinds, out=total, mode="wrap")
    np.add(total, source, out=total)
    if np.isnan(total.max()):
        out[...] = source
    else:
        out.view(_BITS16)[...] = total.view(_BITS32)


def _through_single(ufunc: np.ufunc, *operands: Array, out: Array) -> None:
    spares = _spare(_singles, out.shape, _SINGLE, _SINGLE)
    widened: list[Array] = []
    for operand, spare in zip(operands, spares, strict=False):
        if operand.shape == out.shape:
            _widen(operand, out=spare)
            widened.append(spare)
        else:
            widened.append(operand.astype(_SINGLE))
    _narrow(ufunc(*widened, out=spares[0]), out=out)
