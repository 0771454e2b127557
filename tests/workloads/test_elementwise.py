"""The rows of the elementwise table that are not NumPy's own."""

import math

import numpy as np
import pytest

from treadle.workloads.reference.elementwise import CAST, ERF, SATURATE


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_erf_is_within_five_ulp(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20_001), [1e-4, np.inf, -np.inf]]).astype(dtype)
    true = np.array([math.erf(each) for each in x])
    found = ERF.function(x)
    assert found.dtype == dtype
    assert np.all(np.abs(found - true) <= 5 * np.abs(np.spacing(found)))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
def test_floats_saturate_and_nan_is_zero(dtype):
    x, limits = np.array([np.nan, -np.inf, 1e30, -0.9, 3.7], "f4"), np.iinfo(dtype)
    assert CAST.function(x, out=np.empty(5, dtype)).tolist() == [0, limits.min, limits.max, 0, 3]


def test_integers_wrap_unless_saturated():
    x = np.array([-5, 7, 300])
    assert CAST.function(x, out=np.empty(3, "u1")).tolist() == [251, 7, 44]
    assert SATURATE.function(x, out=np.empty(3, "u1")).tolist() == [0, 7, 255]
