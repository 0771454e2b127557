"""NumPy as people write it: any spelling, masks, and functions that are formulas in others."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, evaluate, sample
from treadle.workloads.ir.dataflow import in_order
from treadle.workloads.ir.primitives import Take
from treadle.workloads.pipeline import NotRecordable

X = sample((4, 5, 6))
GAPS = np.where(X > 2, np.nan, X)
BYTES = sample((4, 5, 3), "u1")


def agrees(body, *args, tolerance=1e-5):
    """For what is made of operations that other tests run on each device."""
    assert_same(evaluate(body, *args), body(*args), tolerance)


def test_any_spelling_of_a_call():
    def body(x):
        y, z = x + 1, np.zeros_like(x[0], subok=False, device="cpu")
        view = y[1]
        assert np.clip(y, 0, 1, out=y) is y
        return (
            (view, x.sum(0, out=z), z, x.sum(0, None, None, True), x.std(0, None, None, 1)),
            (np.mean(a=x, axis=0), np.tile(A=x, reps=2), np.linalg.norm(x=x), np.flip(m=x)),
            (np.take(x, [1, 9], 1, None, "clip"), np.concatenate([x, x], out=None)),
            (np.add.reduce(x, dtype="f8"), np.vstack([x, x], dtype="f8"), x.flatten("F")),
            (x.reshape(6, -1, order="F"), np.power(x, 2, dtype="f8"), np.add(x, 1, order="K")),
            (np.add(abs(x), 1, dtype="u1", casting="unsafe"), np.matmul(x, x.mT, dtype="f8")),
        )

    agrees(body, X)


@pytest.mark.parametrize("ordinary", [X[0], X[0].tolist()], ids=["array", "list"])
@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.prod, np.max, np.any, np.mean, np.var, np.std, np.argmin, np.cumsum, np.ptp),
        *(np.nanmean, np.nanargmax, np.round, np.trace, np.take, np.stack),
    ],
)
def test_out_may_be_the_only_stand_in(function, ordinary):
    def body(x):
        like = function(ordinary, 0)
        out = np.zeros_like(x, like.dtype, shape=like.shape)
        function(ordinary, 0, out=out)
        return out

    agrees(body, X)


@pytest.mark.parametrize("x", [X, X.astype("f2"), BYTES], ids=lambda x: x.dtype.name)
def test_reductions_over_some_elements(x):
    def body(x):
        mask = x > x.min()
        return (
            (x.sum(1, where=mask, initial=2), x[0, 0].prod(where=mask[0, 0]), x.mean(where=mask)),
            (x.max(0, where=mask, initial=1), x[:0].min(0, initial=3), x.any(1, where=mask)),
            (x.all(where=mask), x.var((0, 1), where=mask), np.std(x, correction=1)),
            (x[mask].mean(), x[mask].max(), np.min(x[mask]), x[mask[..., 0]].sum(0)),
        )

    agrees(body, x, tolerance=1e-2 if x.itemsize == 2 else 1e-5)


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
def test_skipping_nans():
    def body(x):
        spreads = np.nanstd(x), np.nanvar(x, 2, ddof=1), np.nanmean(x, dtype="f8")
        return spreads, np.nanargmax(x), np.nanargmin(x, 2), np.nanprod(x, 0), np.nancumsum(x, 1)

    agrees(body, GAPS)


def test_updates_through_masks_and_lists(check):
    def body(x, pixels):
        y, z, bright = x.copy(), pixels.copy(), pixels[..., 0] > 99
        y[y > 0] += 1
        y[x < -1] = np.sqrt(-x[x < -1]) * 2
        y[:, [3, 0, 3]] = x[:, :3]
        y[..., [-1]] -= 1
        z[bright] //= np.array([1, 2, 3], "u1")
        return y, z, (x[x > 0] > 1).sum()

    check(body, X, BYTES)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: (x[x > 0] + x[x > 1]).sum(),
        lambda x: (x[x > 0] - x).sum(),
        lambda x: x[x > 0].argmax(),
        lambda x: x[x > 0].size * x,
        lambda x: (2 ** x.astype(int)[x > 0]).sum(),
        lambda x: (x + 0).__setitem__(x > 0, x[x < 0]) or x,
    ],
)
def test_other_uses_of_a_selection_are_refused(body):
    with pytest.raises(NotRecordable, match="selects with a mask"):
        evaluate(body, X)


def test_a_captured_table_says_what_to_do():
    with pytest.raises(NotRecordable, match="pass a table as an argument"):
        evaluate(lambda x: np.arange(256)[x], BYTES)


def test_running_products(check):
    odd = sample(1_200_001, "i8") | 1
    check(lambda i, x: (np.cumprod(i), x.cumprod(1)), odd, X, tolerance=1e-5)


@pytest.mark.parametrize("count", [1, 4, 5, 9, 12])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_filters(mode, count):
    for dtype in ("f4", "i2"):
        signal, taps = sample(9, dtype), sample(count, dtype, seed=1)
        agrees(lambda a, v: (np.convolve(a, v, mode), np.correlate(a, v, mode)), signal, taps)


@pytest.mark.parametrize("x", [X, BYTES], ids=lambda x: x.dtype.name)
def test_formulas(x):
    def body(x):
        m, v = x[0], x[0, 0]
        return (
            (np.gradient(m), np.gradient(x, 0.5, axis=1), np.diff(m, prepend=0, append=m)),
            (
                np.select([x > 9, x < 1], [x, -x], 7),
                np.polyval([1, 2, 3], x),
                np.sinc(x),
                np.fix(x),
            ),
            (np.meshgrid(v, m[:, 0]), np.fft.fftshift(m), np.fft.ifftshift(x, 1), np.vdot(m, m)),
            (np.hsplit(x, 5), np.vsplit(x, 2), np.dsplit(x, [1]), np.subtract.outer(v, m)),
            (np.linalg.norm(m, 1), np.linalg.norm(x, -np.inf, (2, 0)), np.vecdot(x, v)),
            (np.linalg.vector_norm(x, axis=(0, 2), keepdims=True), np.isposinf(x), np.isneginf(x)),
            (x.diagonal(1, 2, 0), m.diagonal(-9), x.trace(-1), np.diag(m), np.diag(v, -2)),
            (np.pad(m, 2, "maximum"), np.pad(m, (1, 2), "mean"), np.pad(m, {-1: (1, 2)})),
            (np.isin(x, [1, 95]), np.cross(x[..., :3], v[:3]), np.trapezoid(x, dx=0.5)),
        )

    agrees(body, x)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.filterwarnings("ignore:overflow")
def test_ldexp_rounds_once(dtype):
    x = np.append(sample(20, dtype), np.finfo(dtype).smallest_subnormal)
    agrees(np.ldexp, x[:, None], np.arange(-2300, 2300), tolerance=None)
    agrees(lambda n: (np.ldexp(3, n), np.ldexp(3.0, n)), np.arange(4), tolerance=None)


@pytest.mark.parametrize(
    "subscripts",
    ["ijk,ilk->ijl", "ijk,ijk->i", "...k,...k", "kji,kjl", "ijk->kj", "kji", "ijk,ijl,imk->m"],
)
def test_einsum(subscripts):
    for x in (X, BYTES):
        agrees(
            lambda x: np.einsum(subscripts, *[x] * len(subscripts.split(","))), x, tolerance=1e-3
        )


def test_padding_by_name():
    weight = sample((2, 4, 3, 2))
    assert_same(td.conv2d(X[None], weight, padding="valid"), td.conv2d(X[None], weight))
    same = td.conv2d(X[None], weight, padding="same")
    assert_same(same, td.conv2d(X[None], weight, padding=((1, 1), (0, 1))))


def test_a_widening_cast_is_put_off_until_after_a_take(check):
    def body(x):
        return td.resize(x.astype("f4").transpose(2, 0, 1), (2, 5))

    roots = td.pipeline(body).record((BYTES,), {}).dataflow.roots
    assert {n.info.dtype for n in in_order(roots) if isinstance(n.workload, Take)} == {BYTES.dtype}
    check(body, BYTES)


def test_a_pipeline_of_a_script_pickles_by_name_and_by_value():
    define = (
        "import sys, pickle, cloudpickle, treadle as td\n@td.pipeline\ndef f(x): return 2 * x\n"
    )
    send = "assert pickle.loads(pickle.dumps(f))(1) == 2; print(cloudpickle.dumps(f).hex())"
    sent = subprocess.check_output([sys.executable, "-c", define + send], text=True)
    assert pickle.loads(bytes.fromhex(sent))(4) == 8


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 7, 8, 33])
def test_searching_a_sorted_table(length):
    table = np.sort(np.resize(GAPS.round(), length))
    edges = np.arange(length) - 2.5

    def body(x, table):
        return (
            (np.searchsorted(table, x), np.searchsorted(table, x, "right")),
            (np.searchsorted(table, 1), np.searchsorted(edges, x[0, 0, 0]), np.digitize(x, edges)),
            (np.digitize(x, edges[::-1]), np.digitize(x, edges.round(), right=True)),
            (np.digitize(x, [-9, -8, *edges, np.nan]), np.digitize(x, [np.nan, *edges[::-1]])),
        )

    agrees(body, GAPS.round(), table, tolerance=None)


def test_interpolation(check):
    def body(x, xp):
        odd = [np.inf, np.inf, 1, np.nan, 2]
        return np.interp(x, xp, xp**2), np.interp(x, [-1, 1], [0, 9], -5, 5), np.interp(x, xp, odd)

    check(body, np.append(GAPS, [-3, 0, 1, 2, np.inf]), np.array([-3, -1, 0, 1, 2]), tolerance=1e-6)


def test_covariances():
    def body(x):
        return (
            (np.cov(x), np.cov(x, rowvar=False, ddof=0), np.cov(x[0]), np.cov(x, x[0], bias=True)),
            (
                np.corrcoef(x),
                np.corrcoef(x[0], x[1]),
                np.corrcoef(x[0]),
                np.corrcoef(x.T, x.T, False),
            ),
        )

    agrees(body, X[0], tolerance=1e-3)


def test_more_formulas():
    def body(x):
        peak = np.unravel_index(x.argmax(), x.shape), np.unravel_index(x.argmin(0), (2, 2))
        return (
            (peak, np.kron(x[0], np.ones((2, 3), "f4")), np.kron(x[0, 0], x), np.kron(2, x)),
            (np.delete(x, 0, 1), np.delete(x, 2, -1), np.delete(x, [1, 3], 2), np.delete(x, 7)),
            (np.delete(x, slice(None), 0), np.maximum.outer(x[0], x[1]), np.linalg.vecdot(x, x)),
            (np.trapezoid(x, x[:, 0, 0], axis=0), np.trapezoid(x, x), np.trapezoid(x, dx=2)),
            (np.trapezoid(x[0, 0], x), np.trapezoid(x[0], dx=x[..., 1:])),
        )

    agrees(body, X, tolerance=1e-4)
    with pytest.raises(ValueError, match="outside"):
        evaluate(lambda x: np.unravel_index(x, (2, 2)), np.array([4]))


def test_arrays_made_like_a_stand_in(check):
    table = np.arange(256, dtype="u1")[::-1]

    def body(x):
        blank, copy = np.zeros((2, *x.shape), like=x), np.array(x, "f4", like=x)
        blank[1] = x
        copy += 1
        filled = np.ones(3, "i2", like=x), np.full((2, 3), 7, like=x), np.full(2, 0.1, "f4", like=x)
        return np.array(table, like=x)[x], blank, copy, filled

    check(body, BYTES)


def test_assigning_one_element_of_each_row(check):
    def body(x, labels):
        hot, slope, square = np.zeros_like(x), x + 1, x[0] * 2
        hot[np.arange(len(x)), labels] = 1
        slope[np.arange(len(x)), labels] -= 1
        slope[range(4), [0, 0, -1, 2]] = x[0, 0]
        np.fill_diagonal(square, np.inf)
        return hot, slope, square

    check(body, X, np.array([4, 0, -2, 1]))
    with pytest.raises(IndexError):
        evaluate(body, X, np.array([5, 0, 0, 0]))
