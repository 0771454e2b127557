"""Loops whose body is recorded once."""

import pickle

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, sample

X = sample((6, 8))


@pytest.fixture(scope="module")
def scheduler(configuration):
    with td.BlockingScheduler(configuration.devices) as scheduler:
        yield scheduler


def heat(x, n):
    def step(i, u):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        return u

    return td.fori_loop(0, n, step, x), x


def tree(x, n):
    def step(i, state):
        a, b = state["pair"]
        total = state["total"] + (a * (i + 0.5)).max()
        return {"total": total, "pair": (b, a + state["same"]), "same": state["same"], "no": None}

    state = td.fori_loop(1, n, step, {"pair": (x, -x), "total": 0, "same": x[0], "no": None})
    return *state["pair"], state["total"].astype("f4")


def indexed(x, n):
    def step(i, y):
        y[i] = 0.5 * y[i - 1] + x[i]
        y[1:, i] += 1
        y[i, -i] = i
        return y

    return td.fori_loop(0, n, step, np.zeros_like(x))


def triangular(x, n):
    def outer(i, y):
        return td.fori_loop(0, i, lambda j, z: z[::-1] + x[j] * i, y)

    return td.fori_loop(0, n, outer, x)


@pytest.mark.parametrize("body", [heat, tree, indexed, triangular])
def test_a_loop_gives_the_python_loops_result_and_new_bounds_build_nothing(
    scheduler, configuration, body
):
    def check(n):
        result = scheduler.run(td.pipeline(body), X, n, device=configuration.device)
        assert_same(result, body(X, n))
        return scheduler.stats().builds

    assert len({check(n) for n in (5, 4, 1, 0, -3)}) == 1


def test_on_ordinary_arrays_it_is_a_python_loop_that_changes_no_argument():
    def step(i, state):
        state[0][i] += 1
        return state[0], state[1] + i

    x = np.zeros(4)
    y, total = td.fori_loop(1, 4, step, (x, 0))
    assert (x.tolist(), y.tolist(), total) == ([0] * 4, [0, 1, 1, 1], 6)


def test_the_body_is_recorded_once(scheduler, configuration):
    calls = []

    def body(x):
        return td.fori_loop(0, 200, lambda i, s: calls.append(i) or s + x[i % 3], 0.0)

    assert scheduler.run(td.pipeline(body), np.arange(3.0), device=configuration.device) == 199
    assert len(calls) == 1


def test_a_loop_updates_a_written_argument(scheduler, configuration):
    def body(x):
        x[:] = heat(x, 3)[0]

    x = X.copy()
    scheduler.run(td.pipeline(body), x, writes=[x], device=configuration.device)
    assert_same(x, heat(X, 3)[0])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda i, s: (s[0].astype("f8"), s[1]),
            r"state\[0\] is float32\[6, 8\].* float64\[6, 8\]",
        ),
        (lambda i, s: (s[0][0], s[1]), r"returns float32\[8\]"),
        (lambda i, s: (s[0], s[1] + s[0]), r"state\[1\] is int64"),
        (lambda i, s: None, "returns None"),
    ],
)
def test_a_state_whose_type_changes_is_an_error(step, message):
    def body(x):
        return td.fori_loop(0, 2, step, (x, 0))

    for call in body, lambda x: td.trace(body, x):
        with pytest.raises(td.ValidationError, match=message):
            call(X)


def test_a_bad_index_at_any_turn_is_an_error(scheduler, configuration):
    work = td.pipeline(lambda x, n: td.fori_loop(-7, n, lambda i, s: s + x[i], x[0]))
    assert_same(scheduler.run(work, X, -7, device=configuration.device), X[0])
    with pytest.raises(IndexError):
        scheduler.run(work, X, 3, device=configuration.device)


@pytest.mark.filterwarnings("ignore:.*runs as a plain function")
def test_a_body_that_branches_or_writes_outside_its_state_gives_the_python_loops_result():
    def writes(x):
        outside = x.copy()

        def step(i, y):
            outside[0] += 1
            return y + outside

        return td.fori_loop(0, 3, step, x), outside

    def branches(x):
        return td.fori_loop(0, 3, lambda i, y: y * 2 if y.max() < 20 and i else y + 1, x)

    with td.BlockingScheduler([td.Cpu()]) as s:
        for body in writes, branches:
            assert_same(s.run(td.pipeline(body), X), body(X))


def test_a_graph_with_loops_pickles_and_runs_inside_a_pipeline():
    graph = pickle.loads(pickle.dumps(td.trace(triangular, X, 4)))
    assert_same(graph(X, 4), triangular(X, 4))
    outer = td.trace(lambda x: td.fori_loop(0, 2, lambda i, y: graph(y * 0.5, 4), x), X)
    assert_same(outer(X), triangular(triangular(X * 0.5, 4) * 0.5, 4))


def test_a_users_workload_runs_at_each_turn():
    double = td.workload(infer=lambda x: x, cpu=lambda x, out: np.multiply(x, 2, out=out))
    work = td.pipeline(lambda x: td.fori_loop(0, 41, lambda i, y: double(y) + 1, x))
    with td.BlockingScheduler([td.Cpu()]) as s:
        assert s.run(work, np.zeros(3, "i8")).tolist() == [2**41 - 1] * 3


def test_an_endless_loop_lets_others_pass_and_can_be_cancelled(scheduler, configuration):
    work, device = td.pipeline(heat), configuration.device
    expected = scheduler.run(work, X, 2, device=device)
    job = scheduler.submit(work, X, 1 << 60, device=device, priority=td.Priority.LOW)
    assert_same(scheduler.run(work, X, 2, device=device), expected)
    job.cancel()
    with pytest.raises(td.JobCancelled):
        job.result()


def test_a_loop_keeps_within_the_memory_limit_or_is_refused(configuration):
    work, x = td.pipeline(lambda x: heat(x, 3)[0]), sample((256, 256))
    with td.BlockingScheduler(configuration.devices, memory_limit=int(x.nbytes * 3.5)) as s:
        assert_same(s.run(work, x, device=configuration.device), work(x))
        with pytest.raises(td.OutOfMemoryError):
            s.run(work, np.tile(x, (2, 2)), device=configuration.device)
