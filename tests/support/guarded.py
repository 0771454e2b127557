"""Runs a CPU's recipes on operands flush against pages that it is a crash to touch."""

import ctypes
import mmap

import attrs
import numpy as np
from numpy.lib.array_utils import byte_bounds

from support.codegen import bind
from treadle.devices.codegen.host import host_target

_HOST, _FILLER = host_target(cores=4), 0xA5
#: This processor, and the choices that a schedule makes for others. LLVM builds them all for this.
TARGETS = {
    "host": _HOST,
    **{
        name: attrs.evolve(
            _HOST, vector_bytes=size, vector_registers=count, masked_bytes=masked, max_lanes=lanes
        )
        for name, size, count, masked, lanes in [
            ("avx2", 32, 16, 4, 256),
            ("neon", 16, 32, None, 256),
            ("opencl", 64, 32, None, 16),
        ]
    },
}


def guarded(array, at_end=True):
    """A copy in the same layout, which ends where memory does, or starts there."""
    return _Guarded(array, at_end).array


def run_guarded(recipe, inputs, outputs, scalars=()):
    """Runs it twice, against each guard and with tiles in other ranges, for the same bits."""
    scratch = np.full(-(-recipe.scratch_bytes // 64) * 64 or 64, _FILLER, np.uint8)
    arrays, results = [*inputs, *outputs, scratch], []
    for at_end in (True, False):
        copies = {id(array): _Guarded(array, at_end) for array in arrays}
        for launch in recipe.launches:
            work = bind(launch.kernel, [copies[id(array)].array for array in arrays], scalars)
            step = 3 if at_end else max(launch.tiles, 1)
            for first in reversed(range(0, launch.tiles, step)):
                work(first, min(first + step, launch.tiles))
        results.append([copies[id(array)].array.copy() for array in outputs])
        written = {id(array) for array in [*outputs, scratch]}
        for key, copy in copies.items():
            copy.check(is_written=key in written)
    for output, first, second in zip(outputs, *results, strict=True):
        assert first.tobytes() == second.tobytes(), "the result depends on ranges or addresses"
        output[...] = first


class _Guarded:
    def __init__(self, array, at_end):
        (low, high), page = byte_bounds(array), mmap.PAGESIZE
        size = -(-(high - low) // page) * page
        memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
        for guard in (memory[:page], memory[-page:]):
            address = ctypes.c_void_p(guard.ctypes.data)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        self._bytes, self._original = memory[page:-page], array
        self._bytes[...] = _FILLER
        offset = array.ctypes.data - low + (size - (high - low)) * at_end
        self.array = np.ndarray(array.shape, array.dtype, self._bytes, offset, array.strides)
        self.array[...] = array
        self._before = self._bytes.copy()

    def check(self, is_written):
        if is_written:
            self.array[...] = self._original
        assert np.array_equal(self._bytes, self._before), "a kernel wrote outside its outputs"
