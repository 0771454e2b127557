"""Pipelines that write into the arguments which `writes=` names."""

import random

import numpy as np
import pytest

import treadle as td
from support.oracle import assert_same, sample
from treadle.workloads.passes.fusion import fuse


@pytest.fixture(scope="module")
def scheduler(configuration):
    with td.BlockingScheduler(configuration.devices) as scheduler:
        yield scheduler


def whole(a, b):
    a += b
    return a.max()


def swapped(a, b):
    a[:], b[:] = b.copy(), a.copy()


def relaxed(a, b):
    for _ in range(3):
        b[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1]
        a[1:-1, 1:-1] = a[1:-1, :-2] - b[1:-1, 2:]
        a[:, 0] = a[:, 1]
    return {"a": a, "row": b[2]}


def swept(a, b):
    first = a[0].copy()
    for i in range(1, len(a)):
        a[i][1:] += a[i - 1, :-1]
        a[i, 1:] = a[i, :-1]
    a[::2, ::-3] = 1
    return first


def untouched(a, b):
    pass


LAYOUTS = {
    "dense": lambda x: x.copy(),
    "transposed": lambda x: np.asfortranarray(x),
    "with gaps": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.parametrize(
    ("body", "layout"),
    [(each, "dense") for each in (whole, swapped, relaxed, swept, untouched)]
    + [(swept, "transposed"), (swept, "with gaps"), (swept, "big-endian")],
)
def test_arguments_end_up_as_in_numpy(scheduler, configuration, body, layout):
    expected = sample((6, 8)), sample((6, 8), seed=1)
    arrays = tuple(map(LAYOUTS[layout], expected))
    result = scheduler.run(td.pipeline(body), *arrays, writes=arrays, device=configuration.device)
    wanted = body(*expected)
    assert result is None if wanted is None else assert_same(result, wanted) is None
    assert_same(tuple(each.astype("f4") for each in arrays), expected)


def test_handles_and_their_views_are_written_in_order(scheduler, configuration):
    x, y, work = sample((12, 8)), sample((6, 8), seed=1), td.pipeline(swept)
    with scheduler.memory.import_(x, copy=True) as handle:
        for rows in slice(0, 6), slice(3, 9), slice(6, 12):
            view = handle[rows]
            job = scheduler.submit(work, view, y, writes=[view], device=configuration.device)
            first = swept(x[rows], y)
        later = scheduler.submit(td.pipeline(lambda h, row: h + row), handle, job)
        assert_same(later.result(), x + first)


def test_one_array_under_two_names_sees_its_own_writes(scheduler, configuration):
    x, expected = sample((6, 8)), sample((6, 8))
    scheduler.run(td.pipeline(relaxed), x, x[:], writes=[x], device=configuration.device)
    relaxed(expected, expected)
    assert_same(x, expected)


@pytest.mark.filterwarnings("ignore:.*runs as a plain function")
def test_overlapping_arguments_captures_and_containers_give_numpys_result():
    x, expected, state = sample((7, 8)), sample((7, 8)), {"w": np.ones(3)}

    def through_closure(a):
        a += 1
        return a + x * 2

    def rebinds(state):
        state["w"] = state["w"] + 1

    with td.BlockingScheduler([td.Cpu()]) as s:
        views = x[1:], x[:-1]
        s.run(td.pipeline(relaxed), *views, writes=views)
        relaxed(expected[1:], expected[:-1])
        assert_same(x, expected)
        assert_same(s.run(td.pipeline(through_closure), x, writes=[x]), x + x * 2)
        s.run(td.pipeline(rebinds), state, writes=[state])
    assert_same(state["w"], np.full(3, 2.0))


def test_results_can_go_to_out_as_well(scheduler, configuration):
    a, b, out, work = np.ones(4), np.ones(4), np.zeros(()), td.pipeline(whole)
    assert scheduler.run(work, a, b, writes=[a], out=out, device=configuration.device) is out
    assert (a.tolist(), out) == ([2] * 4, 2)
    with pytest.raises(td.ValidationError, match="out overlaps"):
        scheduler.run(work, a, b, writes=[a], out=a[0, ...])


@pytest.mark.parametrize("named", [0, 1])
def test_a_write_that_is_not_named_is_an_error(scheduler, named):
    arrays = np.zeros((4, 4)), np.ones((4, 4))
    with pytest.raises(td.ValidationError, match="writes="):
        scheduler.run(td.pipeline(swapped), *arrays, writes=arrays[:named])
    assert not arrays[0].any() and arrays[1].all()


def test_a_failed_check_poisons_what_was_written(scheduler, configuration):
    def body(a, indices):
        a[:2] = a[indices]

    with scheduler.memory.import_(np.zeros(4), copy=True) as handle:
        work, device = td.pipeline(body), configuration.device
        job = scheduler.submit(work, handle, np.array([0, 9]), writes=[handle], device=device)
        reader = scheduler.submit(np.sum, handle)
        for each in job, reader:
            with pytest.raises(IndexError):
                each.result()


def by_columns(a):
    a[:, 0] = a[:, 1]
    a[:, 1:] *= 2


def by_boxes(a):
    a[1:-1, 1:-1] *= 2
    a[::2, 1::3] += a[1::2, :-1:3]
    a[0] = a[-1]


@pytest.mark.parametrize("body", [by_columns, by_boxes])
def test_writes_keep_within_a_memory_limit(configuration, body):
    x, expected = sample((4096, 64)), sample((4096, 64))
    with td.BlockingScheduler(configuration.devices, memory_limit=x.nbytes // 4) as s:
        s.run(td.pipeline(body), x, writes=[x], device=configuration.device)
    body(expected)
    assert_same(x, expected)


def test_a_slice_assignment_costs_its_slice():
    def body(x):
        p, q, rng = x + 1, x + 2, random.Random(0)
        for j in range(1, 40):
            p[:, j] = p[:, j - 1] * 2
            q[:, j] += p[:, j - 1] - q[:, j - 1]
            i = rng.randrange(100)
            q[i], q[j] = q[j].copy(), q[i].copy()
            p[j, 1:] = p[j, :-1]
        return p, q

    x = sample((100, 100))
    dataflow = td.pipeline(body).record((x,), {}).dataflow
    program = fuse(dataflow, (None,) * 3)
    moved = sorted(step.workload.traffic for step in program.steps)
    assert moved[-2] <= 4 * x[0].nbytes
    assert all(each.info.size <= 100 for each in program.buffers[3:])
