"""What the memory tests share. There are few pipelines, as each costs a build."""

import contextlib
import mmap
import threading

import numpy as np

import treadle as td

#: Elements of float32: enough that a result's memory comes from a pool.
N = 1 << 18


@td.pipeline
def double(x):
    return x * 2


@td.pipeline
def add(a, b):
    return a + b


def ramp(*shape):
    return np.arange(np.prod(shape or N), dtype=np.float32).reshape(shape or N)


def guarded(offset, values):
    """Page-aligned bytes of 0xAB, and in them a copy of `values`, `offset` after the first page."""
    raw = np.frombuffer(mmap.mmap(-1, values.nbytes + 4 * mmap.PAGESIZE), np.uint8)
    raw.fill(0xAB)
    array = np.ndarray(values.shape, values.dtype, raw, mmap.PAGESIZE + offset)
    array[...] = values
    return raw, array


def guards_are_intact(raw, array):
    start = array.ctypes.data - raw.ctypes.data
    return (raw[:start] == 0xAB).all() and (raw[start + array.nbytes :] == 0xAB).all()


async def read(handle):
    async with handle.map("r") as array:
        return array.copy()


@contextlib.contextmanager
def copies(scheduler, count):
    before = scheduler.stats().copies
    yield
    assert scheduler.stats().copies - before == count


class Gate(threading.Event):
    """A job that lasts until the `with` block ends, then sets its argument to `value` if given."""

    def __call__(self, array=None, value=None):
        assert self.wait(60)
        if value is not None:
            array[...] = value

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.set()
