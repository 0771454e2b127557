"""Runs the CPU schedules' recipes on operands that lie flush against inaccessible pages."""

import ctypes
import itertools
import mmap
import random

import attrs
import numpy as np
from numpy.lib.array_utils import byte_bounds

from support.codegen import bind
from treadle.devices.codegen.host import host_target

FILLER = 0xA5
_HOST = host_target(2)
_OTHER = attrs.evolve(_HOST, has_exponent_instructions=False)
#: Whatever a target says, its kernels are compiled for this processor.
TARGETS = {
    "host": _HOST,
    "avx2": attrs.evolve(_OTHER, vector_bytes=32, vector_registers=16, masked_bytes=4),
    "neon": attrs.evolve(_OTHER, vector_bytes=16, vector_registers=32, masked_bytes=None),
    "opencl": attrs.evolve(_OTHER, max_lanes=16, masked_bytes=None, compute_units=16),
}

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Guarded:
    """A copy of an array in its own layout, right after one guard page or right before another."""

    def __init__(self, array, at_end):
        low, high = byte_bounds(array)
        page = mmap.PAGESIZE
        size = -(-(high - low) // page) * page
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for guard in 0, page + size:
            assert _mprotect(memory.ctypes.data + guard, page, 0) == 0
        self._bytes = memory[page:-page]
        self._bytes[:] = FILLER
        offset = array.ctypes.data - low + (size - (high - low)) * at_end
        self._layout = {"offset": offset, "strides": array.strides}
        self._original = array.view(f"u{array.itemsize}")
        self.array = self._view(self._bytes)
        self.array[...] = self._original
        self._before = self._bytes.copy()

    def check(self, is_output):
        """Nothing has changed but an output's elements, which go to the original."""
        if is_output:
            self._original[...] = self._view(self._before)[...] = self.array
        assert np.array_equal(self._bytes, self._before), "a kernel wrote outside its outputs"

    def _view(self, memory):
        return np.ndarray(self._original.shape, self._original.dtype, memory, **self._layout)


def run_recipe(recipe, inputs, outputs, scalars, at_end):
    """Each launch runs in odd ranges of tiles, in no order."""
    scratch = np.full(-(-(recipe.scratch_bytes + 1) // 64) * 64, FILLER, np.uint8)
    arrays, rng = [*inputs, *outputs, scratch], random.Random(at_end)
    copies = {id(array): Guarded(array, at_end) for array in arrays}
    for launch in recipe.launches:
        work = bind(launch.kernel, [copies[id(array)].array for array in arrays], scalars)
        ends = sorted({0, launch.tiles, *rng.choices(range(launch.tiles), k=3)})
        for first, last in rng.sample(list(itertools.pairwise(ends)), len(ends) - 1):
            work(first, last)
    for key, copy in copies.items():
        copy.check(is_output=key in map(id, [*outputs, scratch]))


def run_twice(recipe, inputs, outputs, scalars=()):
    """Against each guard, and in other ranges of tiles, which must give the same bits."""
    run_recipe(recipe, inputs, outputs, scalars, at_end=False)
    expected = [output.tobytes() for output in outputs]
    for output in outputs:
        output[...] = 55
    run_recipe(recipe, inputs, outputs, scalars, at_end=True)
    assert [output.tobytes() for output in outputs] == expected
