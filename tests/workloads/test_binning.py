"""`ufunc.at`, `bincount` and `histogram`."""

import itertools

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, checker, evaluate, sample
from support.recipes import Runner
from treadle.errors import OutOfMemoryError, ValidationError
from treadle.workloads.ir.dataflow import apply
from treadle.workloads.ir.scatter import ScatterReduce
from treadle.workloads.reference.elementwise import UFUNCS

recorded = checker(evaluate)
UFUNCS_AT = np.add, np.subtract, np.multiply, np.maximum, np.minimum


def positions(shape, low, high, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape)


def updated(ufunc, x, key, values):
    x = x.copy()
    ufunc.at(x, key, values)
    return x


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f8"])
def test_each_ufunc_with_repeated_and_negative_indices(check, dtype):
    ufuncs = [each for each in UFUNCS_AT if (each, dtype) != (np.subtract, "?")]

    def body(x, key, values):
        return [updated(ufunc, x, key, values) for ufunc in ufuncs]

    x, values = sample(40, dtype), sample(90, dtype, 1)
    if dtype == "f8":
        values[3] = np.nan
    check(body, x, positions(90, -40, 30), values, tolerance=1e-5)


def test_keys_and_values_broadcast():
    def body(x, rows, columns, values):
        y = x.copy()
        np.add.at(y[1:, ::-1], rows % 3, 1)
        return (
            updated(np.add, x, rows, values[0]),
            updated(np.maximum, x, (rows, ...), values[:, :1]),
            updated(np.add, x, (rows[:, None], columns), 2),
            updated(np.subtract, x, (1, columns), values[0, 0]),
            updated(np.add, x, [0, 0, -1], 0.5),
            updated(np.add, x, rows[:0], 1),
            updated(np.add, x * 1j, rows, values + 1j),
            updated(np.add, x.astype("u1") * 0, rows, 300),
            y,
        )

    x = abs(sample((5, 7)))
    recorded(body, x, positions(9, -5, 5), positions(4, 0, 7), sample((9, 7)), tolerance=1e-5)


def test_an_element_that_is_not_indexed_keeps_its_bits():
    x = np.array([-0.0, np.inf, 0.0, 1.0])
    recorded(lambda x: [updated(ufunc, x, [3], 2.0) for ufunc in UFUNCS_AT], x)


def k_means_step(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    return sums / np.bincount(labels, minlength=len(centres))[:, None]


@pytest.mark.parametrize("width", [3, 21])
def test_a_k_means_step_is_right_and_repeats(check, width):
    points = sample((60_000, width), "f8")
    first, second = (check(k_means_step, points, points[:6], tolerance=1e-3) for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_kernels_stay_within_their_operands(is_cpu):
    for count, length, width in (1, 1, 1), (70_001, 5, 1), (9000, 7, 19), (50, 300, 3):
        indices, values = positions(count, 0, length), sample((count, width), "i4")
        scatter = ScatterReduce(UFUNCS[np.add], length)
        for laid_out in values, np.asfortranarray(values)[::-1]:
            (bins,) = Runner(is_cpu, 1).compute(
                lambda *nodes, scatter=scatter: [apply(scatter, *nodes)], indices, laid_out
            )
            assert_same(bins[0], updated(np.add, np.zeros_like(bins[0]), indices, laid_out))


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_is_an_index_error(configuration, index):
    work = td.pipeline(lambda x, key: updated(np.add, x, key, 1))
    with td.BlockingScheduler(configuration.devices) as s, pytest.raises(IndexError):
        s.run(work, np.zeros(4), np.array([0, index]), device=configuration.device)


@pytest.mark.parametrize("ufunc", [np.add, np.bitwise_or])
def test_an_argument_is_not_written_unless_it_is_named(ufunc):
    total = np.zeros(4, int)
    work = td.pipeline(lambda total, keys: (ufunc.at(total[1:], keys, 1), keys)[1])
    with td.BlockingScheduler([td.Cpu()]) as s, pytest.raises(ValidationError, match="writes="):
        s.run(work, total, np.array([0, 0]))
    assert not total.any()


def test_bincount_of_bytes(check):
    def body(x, weights):
        return np.bincount(x, minlength=256), np.bincount(x, weights, 300)

    check(body, sample(100_000, "u1"), sample(100_000, "i2"))


def test_a_bincount_of_any_length_streams(configuration):
    x, work = sample(600_000), td.pipeline(lambda x: np.bincount(abs(x * 9).astype(int), x > 0))
    with td.BlockingScheduler(configuration.devices, memory_limit=1 << 20) as s:
        assert_same(s.run(work, x, device=configuration.device), work(x))


def test_the_data_decide_the_length_of_a_bincount():
    work = td.pipeline(lambda x: np.bincount(x, minlength=3))
    with td.BlockingScheduler([td.Cpu()]) as s:
        for x in [0, 1, 1], [7, 0, 7], [0, 0, 4]:
            assert_same(s.run(work, np.array(x)), np.bincount(x, minlength=3))
        with pytest.raises(ValueError, match="negative"):
            s.run(work, np.array([0, -1, 1]))


def around(edges):
    """Each edge, and its neighbours."""
    return np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_histograms_put_values_at_edges_where_numpy_does(check, dtype):
    edges = np.linspace(-0.3, 2.9, 38, dtype=dtype)
    x = np.append(around(edges), np.array([np.nan, np.inf, -np.inf], dtype))

    def body(x, edges):
        return (
            *np.histogram(x, 37, (-0.3, 2.9)),
            *np.histogram(x, edges),
            *np.histogram(x[:38], 37),
            *np.histogram(x, [0, 1, 1, 2.5, 2.5]),
        )

    check(body, x, edges)


def test_histograms_of_each_dtype_and_form():
    forms = [(10, None), (7, (0, 100)), (4, (-1.5, np.float32(9))), (3, (2, 2)), ([-9, 0, 5], None)]
    for dtype, (bins, limits) in itertools.product(["u1", "i1", "i8", "f2", "f4", "f8"], forms):

        def body(x, weights, bins=bins, limits=limits):
            return (
                np.histogram(x, bins, limits),
                np.histogram(x, bins, limits, weights=weights),
                np.histogram(x, bins, limits, True, weights / 4),
                np.histogram(x * 0 + 1, bins, limits),
                np.histogram(x, bins, (x.min(), 70)),
            )

        x = (10 * sample((30, 20))).astype("i8").astype(dtype)
        recorded(body, x // 2, positions(x.shape, 0, 9), tolerance=1e-6)


@pytest.mark.parametrize(
    ("x", "bins", "words"),
    [([0, np.nan], 3, "finite"), ([1, 1 + 1e-15], 50, "Too many"), ([1.0], [2, 1], "increase")],
)
def test_a_histograms_mistakes_are_value_errors(x, bins, words):
    with pytest.raises(ValueError, match=words):
        evaluate(lambda x: np.histogram(x, bins), np.array(x))


def test_bins_are_filled_within_a_memory_limit(configuration):
    x, keys = sample((600, 1000)), positions(600_000, -50, 50)

    def body(x, keys):
        return *np.histogram(x * 2, 9000), updated(
            np.maximum, np.zeros_like(x, shape=50), keys, -x.ravel()
        )

    def sparse(keys):
        return updated(np.add, np.zeros(500_000, like=keys), keys, 1).max()

    with td.BlockingScheduler(configuration.devices, memory_limit=1 << 20) as s:
        result = s.run(td.pipeline(body), x, keys, device=configuration.device)
        with pytest.raises(OutOfMemoryError):
            s.run(td.pipeline(sparse), keys, device=configuration.device)
    assert_same(result, body(x, keys))


def test_a_named_argument_is_updated(configuration):
    def count(total, keys):
        np.add.at(total, keys, 1)

    total, keys = np.ones(9), positions(1000, 0, 9)
    with td.BlockingScheduler(configuration.devices) as s:
        s.run(td.pipeline(count), total, keys, writes=[total], device=configuration.device)
    assert_same(total, 1.0 + np.bincount(keys))
