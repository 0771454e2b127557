"""Sorts, quantiles, FFTs and linalg are NumPy's own, between fused kernels."""

import pickle

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, evaluate, sample

X = sample((5, 6, 6))


def sorts_in_place(x):
    y = x * 2
    y[1:].sort(0)
    return y


BODIES = [
    sorts_in_place,
    lambda x: (
        np.sort(x * 2) + 1,
        np.sort(x, None),
        x.argsort(0, kind="stable"),
        np.sort(x > 0, 1),
    ),
    lambda x: (np.partition(x, 2, 1), np.argpartition(-x[0, 0], [1, -2]), np.argsort(x[0, 0, 0])),
    lambda x: (np.median(x), np.median(x, (2, 0), keepdims=True), np.median(x.astype("i2"), 1)),
    lambda x: (np.percentile(x, 30, 1), np.quantile(x, [[0.1], [0.5]], 0, keepdims=True)),
    lambda x: (np.percentile(x, [5, 95], method="lower"), np.nanquantile(x, [0.2, 0.4], -1)),
    lambda x: (np.fft.rfft(x * 2, 8, 1).real, np.fft.irfft(np.fft.fft(x), norm="ortho")),
    lambda x: (np.fft.fftshift(np.fft.fft2(x)), np.fft.rfftn(x), np.fft.ifftn(x, (3, 4), (2, 0))),
    lambda x: (np.linalg.inv(x), np.linalg.det(x[0]), tuple(np.linalg.slogdet(x))),
    lambda x: (np.linalg.solve(x, x[0, 0]), np.linalg.solve(x[0], x[:, :, :2])),
    lambda x: (np.linalg.svd(x[:, :4], full_matrices=False), np.linalg.svdvals(x[0])),
    lambda x: (np.linalg.eigh(x).eigenvalues, np.linalg.qr(x[0]), np.linalg.qr(x, "r")),
]


@pytest.mark.parametrize("body", BODIES)
def test_a_host_step_gives_numpys_bits_with_no_break(check, body):
    assert_same(evaluate(body, X), body(X))
    check(body, X)


def test_many_rows_are_split(check):
    check(lambda x: (np.argsort(x * 2, 0), np.median(x, 1)), sample((700, 600)))


def test_a_graph_with_host_steps_pickles():
    def body(x):
        return np.percentile(np.sort(x), [10, 20], 0)

    assert_same(pickle.loads(pickle.dumps(td.trace(body, X)))(X), body(X))


@pytest.mark.parametrize(
    "body",
    [
        lambda x: np.sort(x, 3),
        lambda x: np.sort(x, kind="no"),
        lambda x: np.partition(x, 6),
        lambda x: np.percentile(x, 101),
        lambda x: np.linalg.inv(x[:, :2]),
    ],
)
def test_a_mistake_is_found_while_recording(body):
    with pytest.raises(td.ValidationError):
        td.trace(body, X)


def test_rows_stream_under_a_memory_limit_and_one_long_row_cannot():
    x = sample(1500)
    with td.BlockingScheduler([td.Cpu(threads=2)], memory_limit=2 << 20) as s:
        by_rows = td.pipeline(lambda x, y: np.sort(x[:, None] * y)[:, 7])
        assert_same(s.run(by_rows, x, x), by_rows(x, x))
        with pytest.raises(td.OutOfMemoryError):
            s.run(td.pipeline(lambda x: np.sort(x[:, None] * x, None)[7]), x)
