"""NumPy arrays that see memory the way an access does."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...memory.info import Array, Shape, Strides, reach


class Flat:
    """All the memory that an array spans, as one run of elements."""

    __slots__ = "elements", "origin"

    def __init__(self, array: Array) -> None:
        #: Where in `elements` the array's first element is.
        self.origin = 0
        if array.flags.c_contiguous:
            self.elements: Array = array.reshape(-1)
            return
        size = array.itemsize
        low, high = reach(array.shape, array.strides, size)
        lowest = array[tuple(slice(None, None, -1 if each < 0 else 1) for each in array.strides)]
        # `as_strided` loses dtypes that NumPy doesn't define, so it is given plain bits.
        bits = as_strided(lowest.view(f"V{size}"), ((high - low) // size,), (size,))
        self.elements, self.origin = bits.view(array.dtype), -low // size

    def view(self, shape: Shape, offset: int, strides: Strides) -> Array:
        """NumPy checks that it stays inside the span."""
        elements, size = self.elements, self.elements.itemsize
        in_bytes = [stride * size for stride in strides]
        return np.ndarray(shape, elements.dtype, elements, (self.origin + offset) * size, in_bytes)

    def places(self, positions: Array) -> Array:
        """Where in `elements` these are, counted from the array's first element."""
        return positions + self.origin if self.origin else positions
