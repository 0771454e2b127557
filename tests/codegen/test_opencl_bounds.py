"""Kernels on arrays that end where memory does, so that a read beyond them is a crash."""

import ctypes
import mmap

import numpy as np
import pytest

import treadle as td

WORK = {
    "elements": lambda x: x + x,
    "broadcast": lambda x: x * x[-1] + x[:, -1:],
    "last channel": lambda x: x.reshape(-1, 3)[:, 2] + 1,
    "every other": lambda x: x[:, 1::2] + 1,
    "row sums": lambda x: x.sum(1),
    "column maxima": lambda x: x.max(0),
    "two passes": lambda x: x - x.min(1, keepdims=True),
    "transposed": lambda x: x.T + 1,
    "product": lambda x: x[:5] @ x.reshape(x.shape[::-1]),
    "transposed product": lambda x: x[:5] @ x.T,
}


def before_a_hole(values):
    pages = -(-values.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 1) * mmap.PAGESIZE), np.uint8)
    hole = ctypes.c_void_p(memory[-mmap.PAGESIZE :].ctypes.data)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = memory[: -mmap.PAGESIZE][-values.nbytes :].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
@pytest.mark.parametrize("name", WORK)
async def test_nothing_is_read_past_the_end(name, dtype):
    work = td.pipeline(WORK[name])
    async with td.open_scheduler([td.OpenCL()]) as s:
        for shape in (129, 6), (192, 64), (33, 70), (96, 258):
            x = before_a_hole(np.random.default_rng(0).integers(0, 4, shape).astype(dtype))
            np.testing.assert_array_equal(await s.run(work, x, device="opencl"), work(x))
