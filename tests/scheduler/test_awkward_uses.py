"""Natural uses that fall between the features."""

import collections
import gc
import mmap
import os
import random
import signal
import threading
import time

import anyio
import numpy as np
import pytest
import trio
import trio.testing

import treadle as td
from support.frontends import Gate, on_every_frontend
from treadle.scheduler.jobs.function_job import FunctionJob
from treadle.scheduler.jobs.pipeline_job import PipelineJob

POOL = [td.Cpu(threads=4)]


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Bunch(tuple):
    def __new__(cls, first, second, note):
        bunch = super().__new__(cls, (first, second))
        bunch.note = note
        return bunch


@on_every_frontend
async def test_subclasses_of_containers_go_in_and_come_out(open_scheduler):
    x = np.ones(2)
    given = [
        Frozen(x=x),
        Bunch(x, 2, "kept"),
        collections.defaultdict(int, x=x),
        collections.OrderedDict(x=x),
    ]
    async with open_scheduler(POOL) as s:
        frozen, bunch, default, ordered = await (await s.submit(lambda *all: all, *given)).result()
    assert [type(each) for each in (frozen, bunch, default, ordered)] == list(map(type, given))
    assert (bunch.note, default["new"], list(ordered)) == ("kept", 0, ["x"])
    assert frozen["x"].sum() == 2 and not np.shares_memory(bunch[0], x)


async def test_a_change_to_a_container_is_kept_returned_or_refused():
    def step(state):
        state["count"] += 1

    state = {"weights": np.zeros(2), "count": 0}
    async with td.open_scheduler(POOL) as s:
        await s.run(step, state, writes=[state["weights"]])
        assert (await s.run(lambda d: step(d) or d, state))["count"] == 2
        with pytest.raises(td.ValidationError, match="would be lost"):
            await s.run(step, state)
        await s.run(step, await s.submit(dict, state))
    assert state["count"] == 1


async def test_a_list_of_arguments_may_be_refilled_after_submitting():
    gate = Gate()
    async with td.open_scheduler(POOL) as s:
        parts = [await s.submit(gate, 1), np.ones(1)]
        total = await s.submit(sum, parts)
        parts[:] = [total]
        gate.open()
        assert await total.result() == 2


async def test_linked_containers_are_each_visited_once():
    nodes = [{"weight": np.ones(1)} for _ in range(40)]
    for node in nodes:
        node["others"] = list(nodes)
    async with td.open_scheduler(POOL) as s:
        assert await s.run(len, nodes[0]) == 2


async def test_what_the_receiver_does_to_a_result_spares_its_waiting_readers(configuration):
    gate, x = Gate(), np.ones(100_000)
    three = td.pipeline(lambda a: {"a": a + 0, "b": a * 2, "c": a * 3})
    async with configuration.open() as s:
        source = await s.submit(three, x, device=configuration.device)
        reader = await s.submit(td.pipeline(np.max), source["b"], after=[await s.submit(gate)])
        result = await source.result()
        del result["a"]
        result["b"][:] = 0
        gate.open()
        assert await reader.result() == 2 and await source.result() is result


async def test_polling_a_stream_with_timeouts_loses_nothing():
    seen = []
    async with (
        td.open_scheduler(POOL, max_jobs=2) as s,
        s.map([lambda n: time.sleep(0.01) or n, abs], range(6)) as results,
    ):
        while len(seen) < 6:
            with trio.move_on_after(0.002):
                seen.append(await anext(results))
    assert seen == list(range(6))


def test_a_source_that_is_cancelled_ends_its_stream():
    async def source():
        yield 1
        raise anyio.get_cancelled_exc_class()

    async def main():
        async with td.open_scheduler(POOL) as s, s.map(abs, source()) as results:
            assert await anext(results) == 1
            with pytest.raises(td.JobCancelled, match="source"):
                await anext(results)

    anyio.run(main, backend="asyncio")


async def test_a_cancellation_while_closing_hides_no_error():
    async def cancel_once_it_is_closing():
        await trio.testing.wait_all_tasks_blocked()
        scope.cancel()
        await trio.testing.wait_all_tasks_blocked()
        gate.open()

    gate = Gate()
    async with trio.open_nursery() as nursery:
        with pytest.raises(ZeroDivisionError), trio.CancelScope() as scope:
            async with td.open_scheduler(POOL) as s:
                await s.submit(gate)
                await gate.entered()
                nursery.start_soon(cancel_once_it_is_closing)
                raise ZeroDivisionError


async def test_a_cancelled_function_that_fails_is_still_reported():
    gate = Gate()
    async with td.open_scheduler(POOL) as s:
        job = await s.submit(lambda _: gate() + 1, s.memory.allocate(2, "f4"))
        await gate.entered()
        job.cancel()
        gate.open()
        with pytest.raises(TypeError):
            await job.result()


async def test_a_batched_call_takes_its_place_in_the_order_and_gets_only_its_own():
    x, results = np.ones(2), {}

    async def call(name, argument):
        results[name] = await label(argument)

    async with td.open_scheduler(POOL) as s, trio.open_nursery() as nursery:
        work = lambda batch: (batch, [f"sum {row.sum()}" for row in batch])  # noqa: E731
        label = s.batched(work, max_size=2, max_delay=60)
        nursery.start_soon(call, "early", x)
        await trio.testing.wait_all_tasks_blocked()
        await s.submit(np.full, 2, 5.0, out=x)
        await call("late", s.memory.import_(x))
    assert [results[name][1] for name in ("early", "late")] == ["sum 2.0", "sum 10.0"]


async def test_a_mapping_closes_at_once_after_a_job_failed_on_it():
    gc.disable()
    try:
        async with td.open_scheduler(POOL) as s:
            with mmap.mmap(-1, 4096) as mapping:
                async with s.memory.import_(mapping) as handle:
                    with pytest.raises(IndexError):
                        await s.run(lambda array: array[5000], handle)
    finally:
        gc.enable()


async def test_jobs_cancelled_behind_a_stall_do_not_pile_up():
    gate, x = Gate(), np.ones(100_000)
    async with td.open_scheduler([td.Cpu(threads=1)], max_jobs=4) as s:
        stalled = await s.submit(gate)
        await gate.entered()
        for _ in range(500):
            for call in (int,), (abs, stalled), (td.pipeline(np.sin), x):
                (await s.submit(*call)).cancel()
        gc.collect()
        left = [each for each in gc.get_objects() if type(each) in (FunctionJob, PipelineJob)]
        left = [each for each in left if each.core is s._core]
        gate.open()
    assert len(left) < 10


@pytest.mark.parametrize("size", [0, 10, 300_000])
def test_ctrl_c_at_any_moment_leaves_a_blocking_scheduler_whole(size):
    x, moments = np.zeros(size), random.Random(size)
    step = td.pipeline(lambda a: a + 1) if size else np.negative
    for _ in range(40):
        with td.BlockingScheduler(POOL) as s:
            timer = threading.Timer(moments.random() / 300, os.kill, [os.getpid(), signal.SIGINT])
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                while True:
                    s.run(step, x, out=x)
            timer.join()
            assert s.stats().jobs_pending == 0


def test_a_job_may_use_a_scheduler_of_its_own():
    def nested():
        with td.BlockingScheduler(POOL) as inner:
            return inner.run(abs, -3)

    with td.BlockingScheduler(POOL) as s:
        assert s.run(nested) == 3


async def test_an_argument_whose_export_raises_troubles_no_other_job():
    class Faulty:
        def __dlpack__(self, **options):
            raise KeyError("of its own")

        __dlpack_device__ = __dlpack__

    gate, x = Gate(), np.zeros(2)
    async with td.open_scheduler(POOL) as s:
        await s.submit(gate, Faulty())
        try:
            await s.run(np.ndarray.fill, x, 1, writes=[x])
        finally:
            gate.open()
    assert x.all()
