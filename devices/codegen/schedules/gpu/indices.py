"""Division of positions without a GPU's slow instruction for it."""

import numpy as np

from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir
from ...ir import Value
from ...recipe import KernelFunction


def log2(power: int) -> int:
    return power.bit_length() - 1


def split(position: Value, power: int) -> tuple[Value, Value]:
    """The quotient and remainder by a power of two, which goes into the kernel's text."""
    return position >> log2(power), position & power - 1


def divide(kernel: KernelFunction, position: Value, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder by any number, which becomes arguments."""
    size, shift = kernel.index.dtype.itemsize, (divisor - 1).bit_length()
    unsigned = np.dtype(f"u{size}")
    factor = kernel.number(ceil_divide(1 << 8 * size - 1 + shift, divisor), unsigned)
    scaled = ir.multiply_high(position.convert(unsigned) * 2, factor)
    whole = kernel.as_index(scaled >> kernel.size(shift).convert(unsigned))
    return whole, position - whole * kernel.size(divisor)
