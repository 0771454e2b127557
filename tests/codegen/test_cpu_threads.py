"""Work of several launches, shared between a pool's threads, on operands between guard pages."""

import numpy as np
import pytest

import treadle as td
from support.guarded import Guarded

WORK = {
    "map": (lambda x, y: np.maximum(2 * x + y, 0), [(701, 333), (333,)]),
    "split sum": (lambda x: (x * x).sum(), [(400_001,)]),
    "product": (lambda a, b, c: np.maximum(a @ b.T + c, 0), [(71, 130), (191, 130), (191,)]),
    "product in parts": (lambda x: x.T @ x, [(9001, 13)]),
    "scan": (lambda x: x.cumsum(), [(300_001,)]),
    "convolution": (lambda x, w: td.conv2d(x, w, padding=1), [(3, 16, 7, 7), (23, 16, 3, 3)]),
}


@pytest.fixture(scope="module")
def pool():
    with td.BlockingScheduler([td.Cpu(threads=4)]) as scheduler:
        yield scheduler


@pytest.mark.parametrize("name", WORK)
def test_every_run_gives_numpys_result(pool, name):
    function, shapes = WORK[name]
    work, rng, builds = td.pipeline(function), np.random.default_rng(0), pool.stats().builds
    # New numbers each time, so that what an earlier run left in scratch memory would show.
    for turn in range(6):
        arrays = [rng.integers(-4, 5, shape).astype("f4") for shape in shapes]
        guarded = [Guarded(array, at_end=turn % 2).array.view("f4") for array in arrays]
        np.testing.assert_array_equal(pool.run(work, *guarded, device="cpu"), function(*arrays))
    assert pool.stats().builds > builds
