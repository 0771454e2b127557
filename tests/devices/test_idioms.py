"""The quicker spellings that NumPy is given for large arrays compute what the plain ones do."""

from unittest import mock

import numpy as np
import pytest

import treadle as td
from support.oracle import DTYPES, FLOATS, INTEGERS, assert_same, evaluate, sample
from treadle.devices.cpu import tiling
from treadle.workloads.reference.dtypes import extremes


@pytest.fixture(params=[40_000, tiling.WINDOW_BYTES], ids=["in windows", "whole"])
def check(request):
    def check(function, *args, tolerance=None):
        with np.errstate(all="ignore"):
            expected = function(*args)
        assert_same(scheduler.run(td.pipeline(function), *args), expected, tolerance)
        assert_same(evaluate(function, *args), expected, tolerance)

    with (
        mock.patch.object(tiling, "WINDOW_BYTES", request.param),
        td.BlockingScheduler([td.Cpu(td.SchedulerType.SINGLE)]) as scheduler,
    ):
        yield check


def awkward(shape, dtype):
    """With the dtype's extremes, and any NaN, here and there."""
    x = sample(shape, dtype)
    specials = [*extremes(x.dtype), *[np.nan] * (x.dtype in FLOATS)]
    for position, value in enumerate(specials):
        x.flat[position * 131 :: 1999] = value
    return x


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_bounds_that_are_numbers(check, dtype):
    def bounded(x, a, b):
        both = np.minimum(np.maximum(x, a), b), np.maximum(np.minimum(x, a), b)
        return np.maximum(x, a), np.minimum(b, x[::-1]), *both

    bounds = [(1, 3), (3, 1), *[(np.nan, 1), (1, np.nan)] * (dtype in FLOATS)]
    for low, high in bounds:
        check(bounded, awkward(20_000, dtype), dtype.type(low), dtype.type(high))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_remainders_by_a_number(check, dtype):
    for divisor in {0, 1, 7, *extremes(dtype), *[-1, -7] * (dtype.kind == "i")}:
        check(lambda x, by: (x % by, (x + 1) % by), awkward(20_000, dtype), divisor)


@pytest.mark.parametrize("other", [0.0, -0.0, 2.0])
def test_choices_against_a_number(check, other):
    check(lambda x: np.where(x > 1, x, other), awkward(20_000, "f4"))


@pytest.mark.parametrize(
    "body", [lambda x: np.where(x > 0, x * 2, x), lambda x: x % 7, lambda x: x.clip(-5, 5) + x]
)
def test_the_output_may_be_the_input(body):
    x = sample(20_000, "i4")
    expected = body(x)
    with td.BlockingScheduler([td.Cpu(td.SchedulerType.SINGLE)]) as scheduler:
        assert_same(scheduler.run(td.pipeline(body), x, out=x), expected)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2"])
@pytest.mark.parametrize("shape", [(70_000, 3), (257, 258), (3, 70_000)])
def test_sums_of_narrow_integers_do_not_overflow(check, dtype, shape):
    def sums(x):
        return x.sum(), x.sum(0), x.sum(1), x.sum(0, "u4"), x.mean(1)

    for x in sample(shape, dtype), *(np.full(shape, n, dtype) for n in extremes(np.dtype(dtype))):
        check(sums, x)


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "f4", "i8"])
@pytest.mark.parametrize("shape", [(30_000,), (300, 100), (3000, 5), (20, 30, 40)])
def test_positions_of_extremes(check, dtype, shape):
    for axis in None, *range(len(shape)):
        check(lambda x, axis: (x.argmax(axis), x.argmin(axis)), awkward(shape, dtype), axis)
        check(lambda x, axis: x.argmax(axis), sample(shape, dtype), axis)


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_long_convolutions(check, mode, count):
    signal, taps = sample(20_000, "f8"), sample(count, "f8")
    check(lambda *pair: np.convolve(*pair, mode), signal, taps, tolerance=1e-3)
    taps[0] = np.inf
    check(lambda *pair: np.convolve(*pair, mode), signal, taps, tolerance=1e-3)
