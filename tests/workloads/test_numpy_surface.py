"""NumPy's functions and methods, each against NumPy itself."""

import copy
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support.oracle import FLOATS, evaluate, sample
from treadle.workloads.reference.elementwise import UFUNCS

X = sample((4, 5, 6))
COUNTS = sample((4, 5, 6), "i1")


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_every_ufunc(check, dtype):
    def has_loop(ufunc):
        return any(loop.startswith(np.dtype(dtype).char) for loop in ufunc.types)

    def body(a, b):
        return {f.__name__: f(*(a, b)[: f.nin]) for f in UFUNCS if has_loop(f)}

    a, b = (sample(33, "i1") | 1).astype(dtype), np.arange(1, 34).astype(dtype)
    check(body, a / 64 if dtype == "f4" else a, b, tolerance=1e-5)


def test_operators(check):
    def body(i, x):
        bits = i & 5, 5 | i, i ^ i[::-1], ~i, 1 << (i & 3), 100 // i, 7 % i
        return bits, (+x, 1 - x, 2 / x, x <= 0, x != x, np.add(i, 1, dtype="f4"), np.modf(x))

    check(body, COUNTS, X)


def test_choices_and_rounding(check):
    special = np.array([np.nan, np.inf, -np.inf, 1.5, -2.5], "f4")

    def body(x, i, s):
        clips = x.clip(-1, 1), np.clip(i, -500, 3), np.clip(i, 0.5, 9), np.clip(x, min=x[0])
        wheres = np.where(i, x, 0.5), np.where(x > 0, 1, 2), np.where([True] * 6, i, x)
        rounded = x.round(), np.round(x, 2), i.round(), np.round(x * 100, -1)
        close = np.isclose(x, x.round(1), atol=0.02), np.isclose(s, s, equal_nan=True)
        return clips, wheres, rounded, close, np.nan_to_num(s), np.tril(x), np.triu(i, 1)

    check(body, X, COUNTS, special)


def test_filled_arrays_and_copies(check):
    def body(x):
        filled = np.zeros_like(x), np.ones_like(x, "u1"), np.full_like(x, 2.5, shape=(2, 3))
        return filled, np.full_like(x, x[0]), x.copy(), copy.deepcopy(x), x.flatten(), x.real

    check(body, X)


def test_views(check):
    def body(x):
        return (
            (x.reshape(2, -1), x.reshape((6, 20)), np.reshape(x, [-1]), x.ravel()),
            (x.T, x.mT, x.transpose(1, 0, 2), np.transpose(x, [2, 0, 1]), x.swapaxes(0, -1)),
            (np.moveaxis(x, 0, -1), np.expand_dims(x, (0, 2)), x[:1].squeeze(0)),
            (np.flip(x), np.flip(x, 1), np.flipud(x), np.fliplr(x), np.atleast_3d(x[0])),
            [np.rot90(x, k, (2, 1)) for k in range(-1, 3)],
            (np.broadcast_to(x[:, :1], (2, 4, 3, 6)), np.broadcast_arrays(x[0], x[:, :1, :1])),
            (sliding_window_view(x, (2, 3), (1, 2)), np.unstack(x[:, :2], axis=1)),
            (np.split(x, 2), np.split(x, [1, 9], 2), np.array_split(x, 3, 1)),
        )

    check(body, X)


def test_basic_indexing(check):
    keys = [*np.s_[1, -1, 1:3, ::-1, 9:], (1, 2, 3), (..., 0), (None, 1, ..., None), ()]
    keys += [np.int64(2), np.s_[3:0:-2, 1::3, -2:], np.s_[:, 4:1, :]]
    check(lambda x: ([x[key] for key in keys], list(x[:2]), x[len(x) - 1]), X)


def test_indexing_with_arrays(check):
    mask = np.array([True, False, True, True, False])

    def body(x, i, table):
        return (
            (x[i], x[:, i], x[..., i], x[[0, -1]], x[[]], x[:, mask], x[i.max()]),
            (x[i, i], x[i, :, i], x[1, :, i], x[:, 1, i], x[:, i, [[0], [5]]], x[None, i, ..., 2]),
            (np.take(x, i), x.take(i, 1), x.take(2, -1), table[(x * 9).astype("i1").astype("u1")]),
            (np.take(x, i * 9, 0, mode="wrap"), np.take(x, i * 9, 2, mode="clip")),
            np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
        )

    check(body, X, np.array([[0, -4, 3], [2, 2, -1]], "i4"), sample(256, "f2"))


def test_joins_and_repeats(check):
    def body(x, i):
        return (
            (np.concatenate([x, i, x[:0]]), np.concatenate((x, x), None), np.append(x[0, 0], 1)),
            (np.stack([x, x + 1], -1), np.vstack([x[0], np.ones(6)]), np.hstack([i, i])),
            (np.dstack([x[0], x[1]]), np.column_stack([x[0, :, 0], x[1]])),
            (np.tile(x, 2), np.tile(i[0], (2, 1, 3)), np.tile(x, (0, 1)), np.tile(x[0, 0, 0], 3)),
            (x.repeat(2), np.repeat(x, 3, 1), np.repeat(x, [1, 0, 2, 3], 0)),
            (np.roll(x, 7), np.roll(x, (1, -2), (0, 2)), np.roll(x, 5, 1), np.diff(i, 2, 1)),
        )

    check(body, X, COUNTS)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(check, mode):
    options = {"constant_values": ((1, 2), (3, 4.5))} if mode == "constant" else {}
    check(lambda x: (np.pad(x, 1, mode), np.pad(x, ((0, 2), (14, 3)), mode, **options)), X[0])


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()], ids=str)
def test_reductions(check, axis):
    def body(x, i):
        floats = x.sum(axis), x.mean(axis, keepdims=True), x.var(axis), np.std(i, axis)
        extremes = x.max(axis), np.min(i, axis, keepdims=True), np.ptp(x, axis)
        truths = (i > 120).any(axis), i.all(axis), np.count_nonzero(i > 0, axis=axis)
        return floats, extremes, truths, (1 + x / 50).prod(axis), i.sum(axis)

    check(body, X, COUNTS, tolerance=1e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_reductions_keep_their_dtype(check, dtype):
    x = np.arange(12).reshape(3, 4).astype(dtype)
    check(lambda x: (x.sum(0), x.mean(1), x.max(), x.cumsum(1), x.argmin(0)), x, tolerance=1e-6)


def test_positions_of_extremes_take_the_first_tie_or_nan(check):
    x = X.round()
    x[1, 2, 3] = x[1, 4, 3] = np.nan
    check(
        lambda x: [(f(x), f(x, 1), f(x > 0, -1, keepdims=True)) for f in (np.argmax, np.argmin)], x
    )


def test_norms_running_sums_and_ufunc_methods(check):
    def body(x, i):
        norms = [np.linalg.norm(x, order, 1) for order in (None, 0, 1, 3, np.inf, -np.inf)]
        running = x.cumsum(1), np.cumsum(i), (i > 0).cumsum(0), np.add.accumulate(i, 2)
        methods = np.add.reduce(i), np.maximum.reduce(x, (1, 2)), np.logical_or.reduce(i > 99)
        return norms, np.linalg.norm(i), running, methods, x.var(0, ddof=1)

    check(body, X, COUNTS, tolerance=1e-5)


def test_reductions_that_skip_nans_or_take_weights(check):
    holes = np.where(X > 2, np.nan, X)
    holes[0] = np.nan

    def body(x, i):
        skipping = [f(x, 1) for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin)]
        averages = np.average(i, 0), np.average(i, 1, [1, 2, 3, 4, 5]), np.average(x, 2, x * x)
        return skipping, np.nanmax(i), np.nanmean(i), averages

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        check(body, holes, COUNTS, tolerance=1e-5)


def test_empty_reductions(check):
    check(lambda x: (x.sum(1), x.prod(1), x.max(0), x.all(1), x @ x.T), np.empty((3, 0), "f4"))


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "f8"])
def test_products(check, dtype):
    def body(a, b):
        stacked = a @ b, a[:, None] @ a.mT, a[0, 0] @ a.mT, a @ b[:, 0], b[:, 0] @ b[:, 1]
        dots = a.dot(b), np.dot(a, a.mT), np.inner(a, b.T), np.outer(b[0], b[1])
        return stacked, dots, np.tensordot(a, a, ([0, 2], [0, 2]))

    check(body, sample((2, 5, 6), dtype), sample((6, 3), dtype, seed=1), tolerance=2e-5)


def test_shapes_and_types_are_known_while_recording():
    def facts(x):
        numbers = x.shape, x.ndim, x.size, x.itemsize, x.nbytes, len(x), np.shape(x), np.ndim(x)
        kinds = isinstance(x, np.ndarray), isinstance(x.sum(), np.floating), np.isscalar(x.sum())
        seen.append((numbers, kinds, x.dtype, np.result_type(x, 1.0), np.size(x, 1)))
        return x

    seen = []
    facts(X)
    evaluate(facts, X)
    assert seen[0] == seen[1]
