"""Values on which compiled code and NumPy tend to part ways."""

import numpy as np
import pytest

from support.oracle import DTYPES, FLOATS, INTEGERS, sample

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def test_integer_corner_cases(check):
    a = np.array([7, -7, INT_MIN, 1, INT_MAX], "i4")
    b = np.array([0, 2, -1, 32, 1], "i4")
    check(lambda a, b: (a // b, a % b, a << b, a >> b, a + b > a, -a, abs(a), divmod(a, b)), a, b)


def test_powers_take_numpys_short_cuts(check):
    x = np.array([-0.0, -np.inf, 1.1, 3.3e10, np.nan], "f4")
    check(
        lambda x, h, i: (x**2, x**0.5, x**-1, x**2.0, h**2, h**0.5, i**2, i**3, (i > 0) ** 2, 2**i),
        x,
        sample(9, "f2"),
        np.arange(40, dtype="i4"),
    )


def test_nans_propagate_and_nothing_is_contracted(check):
    a, b = sample(1000), sample(1000, seed=1)
    a[::7] = np.nan
    check(lambda a, b: (np.maximum(a, 1), np.minimum(b, a), a * b + a, a.max(), a / b), a, b)


def test_half_precision_rounds_where_numpy_does(check):
    edges = np.array([65519.9, 65520, 1e-8, 6e-8], "f4")
    just_past_a_tie = np.array([1 + 2**-11 + 2**-30], "f8")
    check(
        lambda h, e, d: (h * 0.1, (h * h + h) / 3, e.astype("f2"), d.astype("f2")),
        sample(500, "f2"),
        edges,
        just_past_a_tie,
    )


def test_large_integers_stay_exact(check):
    x = np.array([2**53 + 1, 2], "i8")
    check(lambda x: (x.astype("u8"), np.tile(x, 2), x.sum(), x.cumsum(), x + (2**53 + 1)), x)


def test_accumulators_neither_stall_nor_overflow(check):
    ones, hundreds = np.broadcast_to(np.float32(1), 2**25), np.full(10**5, 100, "f2")
    assert check(lambda a, b: (a.mean(), b.mean()), ones, hundreds) == (1, 100)


def test_sums_down_columns_are_as_tight_as_along_rows(check):
    x = np.full((2**19 + 5, 3), 0.1, "f4")
    check(lambda x: x.sum(0) if is_recorded(x) else x.sum(0, "f8").astype("f4"), x, tolerance=2e-6)


def is_recorded(x):
    return type(x) is not np.ndarray


def test_a_captured_array_is_read_when_it_is_used(check):
    def body(x):
        w = np.ones(2)
        a = x * w
        w[:] = 5
        return a + x * w

    assert check(body, np.array([1.0, 2.0])).tolist() == [6, 12]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (37,)])
def test_degenerate_shapes(check, shape):
    def body(x):
        totals = x.sum(), x.prod(), x.any(), x.all(), x[..., None].sum(0), x.cumsum()
        return x + 1, x.T, np.tile(x, 2), x.reshape(-1), x.astype("f2"), totals

    check(body, sample(shape, "i2"))


def test_layouts(check):
    x = sample((5, 7))
    frozen = x.copy()
    frozen.flags.writeable = False
    others = np.asfortranarray(x), x[::-1, ::-1], np.broadcast_to(x[0], x.shape), x.astype(">f4")
    check(lambda x, others: [(x + y, y, y.T.ravel(), y.max(0)) for y in others], frozen, others)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(check, source):
    def body(x):
        small = abs(x) if source in FLOATS else x  # NumPy's answer is undefined out of range.
        return [(x if target in FLOATS else small).astype(target) for target in DTYPES]

    check(body, sample(67, source))


@pytest.mark.parametrize("first", ["?", "u1", "i4", "u8", "f2", "bfloat16"])
def test_promotion_between_arrays(check, first):
    others = [sample(19, dtype, seed=1) for dtype in DTYPES]
    check(lambda x, others: [(x * y, x < y) for y in others], sample(19, first), others)


@pytest.mark.parametrize("number", [3, 0.1, True, np.float32(0.1), np.int64(3), np.array(2.5)])
def test_promotion_of_scalars(check, number):
    arrays = [sample(9, dtype) for dtype in ["?", "u1", "i4", "f2", "bfloat16", "f4"]]
    check(lambda arrays: [number + x for x in arrays], arrays)
    del arrays[4]  # whether bfloat16 has a common type with int64 depends on ml_dtypes' version
    check(lambda arrays: [np.where(x, x, number) for x in arrays], arrays)


def test_comparisons_that_no_one_dtype_can_hold(check):
    signed = np.array([-1, 0, 2**63 - 1, 2**53 + 1, -(2**63)], "i8")
    unsigned = np.array([2**64 - 1, 0, 2**63, 2**53, 2**63], "u8")

    def body(s, u, b):
        mixed = s < u, s == u, s >= u, u > s, u != s, u <= s, u > np.int64(-1)
        return mixed, (b < 300, b == -1, np.greater(-1, b), b != 256, s < 2**70, u >= -(2**70))

    check(body, signed, unsigned, sample(5, "u1"))


def test_integer_sums_widen_and_means_are_float64(check):
    arrays = [sample((4, 5), dtype) for dtype in [np.dtype("?"), *INTEGERS]]
    check(lambda xs: [(x.sum(0), x.prod(1), x.sum(dtype=x.dtype)) for x in xs], arrays)
    check(lambda xs: [(x >> 4).mean(1) for x in xs], arrays, tolerance=1e-4)
