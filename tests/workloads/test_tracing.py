"""Pipelines and graphs: their arguments, results, caching and pickling."""

import collections
import functools
import inspect
import pickle

import numpy as np
import pytest

from support.oracle import assert_same, evaluate, sample
from treadle.errors import UnsupportedError, ValidationError
from treadle.memory.info import Tensor, TensorInfo
from treadle.workloads.functions import layer_norm
from treadle.workloads.graph import trace
from treadle.workloads.ir.dataflow import Constant, in_order
from treadle.workloads.pipeline import pipeline
from treadle.workloads.tracing import lift

X = sample((3, 4))
Pair = collections.namedtuple("Pair", "low high")


@pipeline
def threshold(x, level=0.5):
    """Zeroes what is below the level."""
    return np.where(x > level, x, 0)


class Scaler:
    factor = 3

    @pipeline
    def scale(self, x):
        return x * self.factor


class Pending(Tensor):
    info = TensorInfo((3, 4), "f4")


def test_a_pipeline_looks_like_its_function():
    assert (threshold.name, threshold.__doc__) == ("threshold", "Zeroes what is below the level.")
    assert list(inspect.signature(threshold).parameters) == ["x", "level"]


def test_pipelines_work_as_methods_and_pickle():
    assert pickle.loads(pickle.dumps(threshold)) is threshold
    for work in (Scaler().scale, pipeline(functools.partial(np.multiply, 3))):
        assert_same(evaluate(pickle.loads(pickle.dumps(work)), X), X * 3)


def test_containers_of_arguments_and_results(check):
    def body(items, options):
        (a, pair), b = items, options["b"]
        return {"sum": a + b, "pair": Pair(pair.low * options["n"], [a, a]), "fixed": np.arange(3)}

    check(body, [X, Pair(X[0], "unused")], {"b": X[1], "n": 2})


def test_tensors_go_into_the_call_as_they_are(tmp_path):
    mapped, pending = np.memmap(tmp_path / "x", "f4", "w+", shape=4), Pending()
    call = pipeline(lambda a, *, b: a[0] + b).record(([pending],), {"b": mapped})
    assert call.tensors[0] is pending and call.tensors[1] is mapped


def test_a_new_threshold_is_the_same_dataflow():
    first, second = threshold.record((X, 0.0), {}), threshold.record((X + 1, -0.0), {})
    assert first.dataflow is second.dataflow
    assert_same(second.scalars[0], np.float32(-0.0))
    assert threshold.record((X[1:], 0.0), {}).dataflow is not first.dataflow


def test_remembered_operations_bring_their_scalars():
    for _ in range(2):
        assert_same(evaluate(lambda x: (x * 2).mean(0) + 1, X), (X * 2).mean(0) + 1)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (lambda x, fill: np.where(x > 0, x, fill), [0.0, -0.0, 0, False, np.float64(0)]),
        (lambda x, fill: np.full_like(x, fill), [np.float32(0), np.float32(-0.0), np.int32(1)]),
        (lambda x, power: x.astype("i4") ** power, [2, 2.0, True, 1]),
        (lambda x, key: x[key], [(0, 1), [0, 1], ((0, 1),), slice(0, 1), (0, 1, None), 1]),
        (lambda x, dtype: x.astype(dtype), ["f2", np.float64, np.dtype("f2"), np.dtype(bool)]),
        (lambda x, named: x.max(**named), [{"axis": 1}, {"keepdims": 1}, {"initial": 1}]),
    ],
)
def test_options_that_look_alike_are_remembered_apart(body, options):
    for option in options * 2:
        assert_same(evaluate(body, X, option), body(X, option))


def test_a_bad_option_fails_after_an_equal_good_one():
    evaluate(lambda x: x[1:].sum(1), X)
    for body in (lambda x: x[1.0:], lambda x: x[1:].sum(1.0)):
        with pytest.raises(TypeError):
            evaluate(body, X)


def test_what_can_change_is_read_for_every_call():
    start, rows, weights = np.array(0), [0, 1], np.ones(4, "f4")

    def body(x):
        return x[start:], x[rows], np.where(x > 0, x, weights), layer_norm(x, weights)

    for _ in range(3):
        assert_same(evaluate(body, X), body(X), tolerance=1e-5)
        start += 1
        rows.reverse()
        weights *= 2


def test_remembered_results_share_memory_as_the_first_did():
    def body(x):
        y = x + 1
        view, same, copy = y[1:].T, y.astype("f4", copy=False), y.astype("f4")
        np.clip(y, 0, 2, out=y)
        view += 1
        same *= 2
        return y, view, same, copy

    for _ in range(2):
        assert_same(evaluate(body, X), body(X))


def test_remembered_operations_bring_their_checks():
    for _ in range(2):
        with pytest.raises(IndexError):
            evaluate(lambda x, i: x[i], X, np.array([3]))


def test_a_lifted_constant_is_not_copied():
    weights = Constant(sample((5, 4)), lasting=True)
    work = pipeline(lambda x: x @ lift(weights).T + lift(weights)[:, 0])
    assert list(work.record((X,), {}).tensors[1:]) == [weights]
    assert_same(evaluate(work, X), work(X))


def test_long_chains_need_no_recursion():
    def body(x):
        view = y = x + 0
        for _ in range(5000):
            view = view[::-1]
        for _ in range(10_000):
            y += 1
        view[0] = 0
        return y, view

    assert_same(pickle.loads(pickle.dumps(trace(body, X)))(X), body(X))


def test_a_diamond_stays_small():
    def body(x):
        for _ in range(50):
            x = (x + x) * 0.5
        return x

    assert len(in_order(pipeline(body).record((X,), {}).dataflow.roots)) <= 151
    assert_same(evaluate(body, X), X)


def test_cost_grows_with_the_work():
    small, large = (threshold.record((np.empty(n),), {}).dataflow.cost for n in (10, 10**6))
    assert small < 20_000 < 500_000 < large


@pytest.mark.parametrize("reduce", [np.sum, np.max])
def test_the_cost_of_a_reduction_depends_on_its_rows(reduce):
    work = pipeline(lambda x: reduce(x, 1))
    long, short = (np.empty((2**20 // n, n), "f4") for n in (1024, 4))
    assert work.record((long,), {}).dataflow.cost < 150_000
    assert work.record((short,), {}).dataflow.cost > 300_000


def test_a_graph_fixes_what_it_captured():
    weights = np.ones(4, "f4")
    graph = trace(lambda x: x * weights, TensorInfo((3, 4), "f4"))
    weights[:] = 2
    assert_same(graph(X.astype(">f4")), X)
    first, second = graph.record((X,), {}), graph.record((Pending(),), {})
    assert first.tensors[1] is second.tensors[1] and first.tensors[1].lasting


def test_a_graph_matches_containers_and_keywords():
    graph = trace(lambda d, *, by: d["a"] - d["b"] * by, {"a": X, "b": X}, by=2)
    assert_same(graph({"b": X + 1, "a": X}, by=2), X - (X + 1) * 2)


def test_a_graph_runs_inside_a_pipeline(check):
    graph = trace(lambda x, i: (x[i] * 3, X + 1), X, np.array([1]))
    check(lambda x, i: graph(x * 2, i + 1)[0] - 5, X, np.array([1]))
    with pytest.raises(IndexError):
        evaluate(lambda x, i: graph(x, i + 1), X, np.array([2]))


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((X[1:], 0.0), r"float32\[3, 4\] in argument 0, but got float32\[2, 4\]"),
        ((X.astype("f8"), 0.0), "float64"),
        ((np.ma.masked_array(X), 0.0), "MaskedArray"),
        ((X, -0.0), "0.0 in argument 1, but got -0.0"),
        ((X,), "2 positional"),
    ],
)
def test_a_graph_rejects_other_arguments(args, words):
    with pytest.raises(ValidationError, match=words):
        trace(threshold, X, 0.0).record(args, {})


def test_a_graph_cannot_break():
    with pytest.raises(UnsupportedError, match=r"unique.*test_tracing\.py"):
        trace(lambda x: np.unique(x), X)
