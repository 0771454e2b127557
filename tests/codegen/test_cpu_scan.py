"""The CPU's scans against NumPy's."""

import attrs
import ml_dtypes
import numpy as np
import pytest

from support.guarded import TARGETS, run_twice
from treadle.devices.codegen.schedules.cpu.scan import schedule
from treadle.workloads.ir.steps.scan_step import Scan
from treadle.workloads.reference.elementwise import UFUNCS

SHORT = [(1, 1, 1), (7, 5, 1), (3000, 3, 1), (3, 1001, 1), (5, 33, 3), (9, 7, 7), (2, 9, 1030)]
LONG = [(1, 150_001, 1), (2, 40_001, 3), (1, 20_001, 5), (1, 2001, 70)]
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def scanned(x, target, ufunc=np.add):
    result = np.full_like(x, 55)
    scan = Scan(x.dtype, x.shape, UFUNCS[ufunc])
    run_twice(schedule(scan, attrs.evolve(target, compute_units=16)), [x], [result])
    return result


def assert_numpys_bits(x, target, ufunc=np.add):
    expected = ufunc.accumulate(x, 1, x.dtype)
    assert scanned(x, target, ufunc).tobytes() == expected.tobytes(), x.shape


@every_target
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_sums_of_whole_numbers_are_exact(target, dtype):
    for shape in SHORT + LONG:
        assert_numpys_bits(np.random.default_rng(0).integers(-9, 9, shape).astype(dtype), target)


@pytest.mark.parametrize("dtype", ["u1", "i2", "?"])
@pytest.mark.parametrize("ufunc", [np.add, np.multiply])
def test_integers_wrap_and_bools_saturate(dtype, ufunc):
    for shape in (3, 131, 1), (2, 67, 2), (2, 9, 131), (1, 300_001, 1):
        x = np.random.default_rng(0).integers(0, 99, shape)
        x = (x == 0) ^ (ufunc is np.multiply) if dtype == "?" else (x | 1).astype(dtype)
        assert_numpys_bits(x, TARGETS["host"], ufunc)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_round_at_each_term(dtype):
    for shape in (3, 1001, 1), (2, 301, 3), (2, 301, 37):
        assert_numpys_bits(np.random.default_rng(0).random(shape).astype(dtype), TARGETS["host"])


def test_a_product_of_floats_overflows_only_where_numpys_does():
    x = np.tile(np.float32([1e-30, 1e30, 1e30, 1e-30]), 8).reshape(1, -1, 1)
    assert_numpys_bits(x, TARGETS["host"], np.multiply)


def test_negative_zeros_stay_and_a_nan_reaches_only_what_follows():
    x = np.full((2, 50, 1), -0.0, np.float32)
    x[0, 21] = np.nan
    assert_numpys_bits(x, TARGETS["host"])


def test_a_long_row_is_shared_between_cores_and_stays_accurate():
    x = np.random.default_rng(0).random((1, 1 << 18, 1), np.float32)
    target = attrs.evolve(TARGETS["host"], compute_units=16)
    assert all(each.tiles >= 16 for each in schedule(Scan(x.dtype, x.shape), target).launches)
    np.testing.assert_allclose(scanned(x, target), x.cumsum(1, np.float64), rtol=1e-5)
