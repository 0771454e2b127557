"""Running, submitting, dependencies and errors, on every front end."""

import collections
import contextvars
import functools
import gc
import operator
import threading
import traceback
import weakref

import numpy as np
import pytest

import treadle as td
from support.frontends import PATIENCE, Gate, on_every_frontend

POOL = [td.Cpu(threads=4)]
Pair = collections.namedtuple("Pair", "left right")


@td.pipeline
def double_and_total(x):
    return {"double": x * 2, "total": x.sum()}


def fail(*arguments):
    raise KeyError("the cause")


@on_every_frontend
async def test_a_function_runs_on_the_pool_in_a_copy_of_the_context(open_scheduler):
    variable = contextvars.ContextVar("variable")
    variable.set("the caller's")

    def look(suffix, *, prefix):
        seen = variable.get()
        variable.set("the job's")
        return prefix + seen + suffix, threading.current_thread()

    async with open_scheduler(POOL) as s:
        seen, thread = await s.run(functools.partial(look, prefix="<"), ">")
    assert seen == "<the caller's>" and thread is not threading.current_thread()
    assert not thread.is_alive()  # so it was the scheduler's own
    assert variable.get() == "the caller's"


@on_every_frontend
async def test_independent_jobs_run_at_once(open_scheduler):
    barrier, x = threading.Barrier(4, timeout=PATIENCE), np.zeros((4, 4))
    async with open_scheduler(POOL) as s:
        columns = [x[:, index] for index in range(4)]
        jobs = [await s.submit(lambda _: barrier.wait(), c, writes=[c]) for c in columns]
        assert sorted([await job.result() for job in jobs]) == [0, 1, 2, 3]


@on_every_frontend
async def test_jobs_and_their_outputs_are_arguments(open_scheduler, configuration):
    x = np.arange(100_000.0)
    async with open_scheduler(configuration.devices) as s:
        source = await s.submit(lambda: (x.copy(), "label"))
        first = await s.submit(double_and_total, source[0], device=configuration.device)
        second = await s.submit(double_and_total, first["double"], device=configuration.device)
        both = await s.run(
            lambda parts: [float(p) for p in parts], [first["total"], second["total"]]
        )
        assert both == [x.sum(), 2 * x.sum()]
        assert await source[1].result() == "label"
    np.testing.assert_array_equal((await second.result())["double"], 4 * x)


@on_every_frontend
async def test_conflicting_jobs_run_in_the_order_submitted(open_scheduler):
    x, gate = np.zeros(8), Gate()

    def set_late(array):
        gate()
        array[:] = 1

    async with open_scheduler(POOL) as s:
        await s.submit(set_late, x, writes=[x])
        read = await s.submit(lambda found: found["part"].left.sum(), {"part": Pair(x[2:6], 0)})
        await s.submit(td.pipeline(lambda a: a + 1), x[::-1], out=x)
        last = await s.submit(functools.partial(np.sum, a=x))
        assert not read.done
        gate.open()
        assert (await read.result(), await last.result()) == (4, 16)


@on_every_frontend
async def test_after_orders_jobs_that_share_nothing(open_scheduler):
    gate, order = Gate(), []
    async with open_scheduler(POOL) as s:
        first = await s.submit(lambda: (gate(), order.append("first")))
        await s.submit(order.append, "second", after=[first])
        await s.run(order.append, "independent")
        gate.open()
    assert order == ["independent", "first", "second"]


@on_every_frontend
async def test_arguments_are_read_only_and_results_alias_none(open_scheduler):
    x = np.arange(4)
    async with open_scheduler(POOL) as s:
        with pytest.raises(ValueError, match="read-only"):
            await s.run(lambda a: a.fill(0), x)
        with pytest.raises(ValueError, match="read-only"):
            await s.run(lambda a: a.fill(0), await s.submit(np.ones, 3))
        view, same = await s.run(lambda a, b: (a[1:], b), x, x[:2], writes=[x[:2]])
    assert x.flags.writeable and view.flags.writeable
    assert not np.shares_memory(view, x) and not np.shares_memory(same, x)


@on_every_frontend
async def test_a_delivered_result_is_not_overwritten_under_a_waiting_job(open_scheduler):
    gate = Gate()
    async with open_scheduler(POOL) as s:
        source = await s.submit(np.ones, 4)
        reader = await s.submit(np.sum, source, after=[await s.submit(gate)])
        ones = await source.result()
        writer = await s.submit(np.zeros, 4, out=ones)
        gate.open()
        assert await reader.result() == 4
        assert await writer.result() is ones and not ones.any()


@on_every_frontend
async def test_an_error_reaches_dependents_and_spares_the_rest(open_scheduler):
    gate, x, ran = Gate(), np.zeros(8), []
    async with open_scheduler(POOL) as s:
        held = await s.submit(gate)
        failing = await s.submit(fail, x[:4], writes=[x[:4]], after=[held])
        stopped = [
            await s.submit(ran.append, failing),
            await s.submit(ran.append, 1, after=[failing]),
            await s.submit(ran.append, x[3:]),
        ]
        beside = await s.submit(np.sum, x[4:])
        await s.submit(np.ones, 4, out=x[:4])
        rewritten = await s.submit(np.sum, x[:4])
        gate.open()
        for job in [failing, *stopped]:
            with pytest.raises(KeyError, match="the cause") as raised:
                await job.result()
            assert "fail" in [frame.name for frame in traceback.extract_tb(raised.tb)]
        assert (await beside.result(), await rewritten.result(), ran) == (0, 4, [])


async def test_the_head_of_a_long_chain_fails():
    gate = Gate()
    async with td.open_scheduler(POOL) as s:
        jobs = [await s.submit(lambda: (gate(), fail()))]
        for _ in range(10_000):
            jobs.append(await s.submit(operator.neg, jobs[-1]))
        gate.open()
        for job in jobs:
            with pytest.raises(KeyError):
                await job.result()


async def test_a_long_chain_of_pipelines_needs_no_deep_stack(configuration):
    gate, step = Gate(), td.pipeline(lambda a: a + 1)
    async with configuration.open() as s:
        job = await s.submit(step, np.zeros(3), after=[await s.submit(gate)])
        for _ in range(2000):
            job = await s.submit(step, job, device=configuration.device)
        gate.open()
        assert (await job.result()).tolist() == [2001] * 3


@on_every_frontend
async def test_unseen_errors_are_logged_and_the_first_few_raised(open_scheduler, caplog):
    with pytest.raises(ExceptionGroup) as raised:
        async with open_scheduler(POOL) as s:
            for _ in range(20):
                await (await s.submit(fail)).wait()
            with pytest.raises(KeyError):
                await s.run(fail)
    assert [type(error) for error in raised.value.exceptions] == [KeyError] * 5
    assert sum("nobody asked" in record.message for record in caplog.records) == 20


@on_every_frontend
async def test_cancelling_a_chain_spares_later_work(open_scheduler, configuration):
    gate, x = Gate(), np.arange(300_000, dtype=np.float32)
    step = td.pipeline(lambda a: a + 1)
    async with open_scheduler(configuration.devices) as s:
        held = await s.submit(gate, x)
        head = await s.submit(step, held, device=configuration.device)
        tail = await s.submit(step, head, device=configuration.device)
        head.cancel()
        with pytest.raises(td.JobCancelled):
            await tail.result()
        assert head.done and not held.done
        gate.open()
        np.testing.assert_array_equal(await s.run(step, held, device=configuration.device), x + 1)


@on_every_frontend
async def test_a_cancelled_writer_still_keeps_its_neighbours_in_order(open_scheduler):
    gate, x = Gate(), np.zeros(4)
    async with open_scheduler(POOL) as s:
        await s.submit(lambda a: (gate(), a.fill(1)), x, writes=[x])
        middle = await s.submit(np.zeros, 4, out=x)
        last = await s.submit(np.sum, x)
        middle.cancel()
        await s.run(int)
        assert middle.done and not last.done
        gate.open()
        assert await last.result() == 4


@on_every_frontend
async def test_leaving_with_an_error_cancels_what_waits_and_awaits_what_runs(open_scheduler):
    gate, ran = Gate(), []
    with pytest.raises(ZeroDivisionError):
        async with open_scheduler(POOL) as s:
            running = await s.submit(gate)
            waiting = await s.submit(ran.append, running)
            await gate.entered()
            threading.Thread(
                target=lambda: (_spin_until(lambda: waiting.done), gate.open())
            ).start()
            raise ZeroDivisionError
    assert running.done and not ran
    with pytest.raises(td.ClosedError):
        await s.run(int)


def _spin_until(condition):
    while not condition():
        threading.Event().wait(0.001)


@on_every_frontend
async def test_a_finished_job_holds_no_argument(open_scheduler, configuration):
    gc.disable()
    try:
        async with open_scheduler(configuration.devices) as s:
            for work, device in (double_and_total, configuration.device), (np.sum, None):
                x = np.ones(200_000)
                job = await s.submit(work, x, device=device)
                await job.wait()
                reference = weakref.ref(x)
                del x
                await s.run(int)
                assert reference() is None
    finally:
        gc.enable()


async def coroutine_function():
    pass


X = np.zeros(4)
BAD_CALLS = {
    "functools.partial": ((np.sum, X), {"axis": 0}),
    "priority": ((int,), {"priority": "high"}),
    "wait": ((int,), {"wait": "no"}),
    "after": ((int,), {"after": [3]}),
    "device": ((int,), {"device": "tpu"}),
    "work must be callable": ((3,), {}),
    "must not be async": ((coroutine_function,), {}),
    "writes names an array": ((np.sum, X), {"writes": [np.zeros(4)]}),
    "out takes arrays": ((np.ones, 4), {"out": [[1, 2]]}),
    "out names memory that is read-only": ((np.ones, 4), {"out": np.broadcast_to(0.0, 4)}),
    r"out is float32\[4\]": ((td.pipeline(np.negative), X), {"out": np.zeros(4, "f4")}),
    "out has 1 arrays": ((double_and_total, X), {"out": np.zeros(4)}),
    "broadcast": ((td.pipeline(np.add), X, np.zeros(3)), {}),
}


@on_every_frontend
async def test_bad_calls_name_the_argument_and_start_nothing(open_scheduler):
    async with open_scheduler(POOL, max_jobs=1) as s:
        for message, (arguments, options) in BAD_CALLS.items():
            with pytest.raises(td.ValidationError, match=message):
                await s.submit(*arguments, **options)
        with pytest.raises(td.UnsupportedError, match="opencl"):
            await s.run(double_and_total, X, device="opencl")
        assert (s.stats().launches, s.stats().jobs_pending) == (0, 0)
        assert await s.run(int, wait=False) == 0


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("devices", lambda: td.BlockingScheduler(["cpu"])),
        ("max_jobs", lambda: td.BlockingScheduler(max_jobs=0)),
        ("memory_limit", lambda: td.BlockingScheduler(memory_limit="1G")),
        ("threads", lambda: td.Cpu(threads=0)),
        ("affinity", lambda: td.Cpu(affinity=[100_000])),
        ("executor", lambda: td.Cpu(type=td.SchedulerType.CUSTOM)),
        ("queues", lambda: td.OpenCL(queues=0)),
        ("match", lambda: td.OpenCL(3)),
    ],
)
def test_bad_settings_are_named(message, make):
    with pytest.raises(td.ValidationError, match=message):
        make()


@on_every_frontend
async def test_a_body_that_needs_values_breaks_on_any_device(open_scheduler):
    @td.pipeline
    def branching(x):
        return x.sum() if x.max() > 0 else x.min()

    async with open_scheduler([td.Cpu(), td.OpenCL()]) as s:
        assert (await s.run(branching, np.ones(3))).shape == ()
        assert await s.run(branching, await s.submit(np.full, 3, -2.0)) == -2
        assert "test_jobs.py" in str(await s.explain(branching, X))
        assert await s.run(branching, np.ones(3), device="opencl") == 3


@on_every_frontend
async def test_a_bad_index_is_an_index_error(open_scheduler, configuration):
    pick, table = td.pipeline(lambda a, i: a[i]), np.arange(10.0)
    indices = np.arange(200_000) % 11
    async with open_scheduler(configuration.devices) as s:
        with pytest.raises(IndexError):
            await (await s.submit(pick, table, indices, device=configuration.device)).result()
        assert (await s.run(pick, table, indices % 10, device=configuration.device))[9] == 9


def test_a_job_cannot_wait_for_its_own_scheduler():
    with td.BlockingScheduler(POOL) as s, pytest.raises(td.ValidationError, match="a job can't"):
        s.run(lambda: s.run(int))
