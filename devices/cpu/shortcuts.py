"""Quicker ways to NumPy's own answer, where its loop goes one element at a time."""

import functools
from collections.abc import Sequence

import numpy as np

from ...memory.info import Array, DType, Shape
from ...workloads.elementwise import CAST, SATURATE, WHERE, Operation
from .arena import Arena, aligned
from .instructions import Function
from .tiling import FEW_THREADS

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_BITS16, _BITS32 = np.dtype(np.uint16), np.dtype(np.uint32)

_EXPONENT = np.uint32(0x7F800000)
_SMALLEST_NORMAL_HALF = np.float32(2.0**-14)
_HALF_OVERFLOW = np.float32(65520)
# Scales by 2¹³, and carries the difference of the two exponent biases, modulo 2¹⁶.
_TO_MAGIC = np.uint32((13 << 23) + (-126 << 10) % (1 << 16))

#: The ufuncs of cost 1 for which NumPy goes through float32. Others work on the bits.
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.square)

#: Below this, the extra calls cost more than they save.
LEAST_POINTS = 8192

# Apart from the window's own temporaries, and from each other, as one may call the other.
_bits, _singles = Arena(), Arena()


def shortcut(
    operation: Operation, operands: Sequence[DType], dtype: DType, threads: int
) -> Function | None:
    """A stand-in for the operation's function, whose `out` must not overlap an operand."""
    function = operation.function
    if operation is WHERE:
        return _select
    if operation in (CAST, SATURATE) and (operands[0], dtype) == (_HALF, _SINGLE):
        return _widen
    # Among many threads, a dozen short calls wait longer for the GIL than one slow call takes.
    if threads > FEW_THREADS or dtype != _HALF:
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


def _spare(arena: Arena, shape: Shape, dtype: DType, count: int) -> list[Array]:
    key = shape, dtype, count
    if key not in arena.carvings:
        size = aligned(int(np.prod(shape)) * dtype.itemsize)
        memory = arena.reserve(count * size)
        arena.carvings[key] = [np.ndarray(shape, dtype, memory, at * size) for at in range(count)]
    return arena.carvings[key]


def _select(condition: Array, chosen: Array, other: Array, *, out: Array) -> None:
    """`np.where` on the bits, without the branch that a noisy condition mispredicts."""
    bits = np.dtype(f"u{out.itemsize}")
    out, other = out.view(bits), other.view(bits)
    np.bitwise_xor(chosen.view(bits), other, out=out)
    np.multiply(out, condition, out=out)
    np.bitwise_xor(out, other, out=out)


@functools.cache
def _every_half() -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(1 << 16, dtype=_BITS16).view(_HALF).astype(_SINGLE)


def _widen(source: Array, *, out: Array) -> None:
    if source.dtype == _HALF and out.flags.c_contiguous:
        _every_half().take(source.view(_BITS16), out=out, mode="wrap")
    else:
        out[...] = source


def _narrow(source: Array, *, out: Array) -> None:
    """Float32 to float16: adding 2¹³ times its power of two rounds a number to 11 bits."""
    total, magic = _spare(_bits, out.shape, _SINGLE, 2)
    bits, extra = total.view(_BITS32), magic.view(_BITS32)
    np.absolute(source, out=total)
    if not total.max() < _HALF_OVERFLOW:  # Or there is a NaN.
        out[...] = source
        return
    np.bitwise_and(bits, _EXPONENT, out=extra)
    magic.clip(_SMALLEST_NORMAL_HALF, _HALF_OVERFLOW, out=magic)
    np.add(extra, _TO_MAGIC, out=extra)
    np.add(total, magic, out=total)
    # The sum has the mantissa in its low bits. The exponent comes down to join it, then the sign.
    np.right_shift(bits, 13, out=extra)
    np.add(bits, extra, out=bits)
    np.right_shift(source.view(_BITS32), 16, out=extra)
    np.bitwise_and(extra, 0x8000, out=extra)
    np.add(bits, extra, out=bits)
    out.view(_BITS16)[...] = bits


def _through_single(ufunc: np.ufunc, *operands: Array, out: Array) -> None:
    spares = _spare(_singles, out.shape, _SINGLE, 2)
    widened: list[Array] = []
    for operand, spare in zip(operands, spares, strict=False):
        if operand.shape == out.shape:
            _widen(operand, out=spare)
            widened.append(spare)
        else:
            widened.append(operand.astype(_SINGLE))
    _narrow(ufunc(*widened, out=spares[0]), out=out)
