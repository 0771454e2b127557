"""`map` and `batched`."""

import itertools
import math

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import Gate, eventually, on_every_frontend

POOL = [td.Cpu(threads=4)]
on_both_loops = pytest.mark.parametrize("backend", ["trio", "asyncio"])


@td.pipeline
def square(x):
    return x * x


@on_every_frontend
async def test_stages_run_on_their_own_devices_in_order(open_scheduler, configuration):
    stages = [lambda n: np.full(50_000, n, np.float32), square, td.pipeline(np.max), float]
    async with (
        open_scheduler(configuration.devices) as s,
        s.map(stages, range(20), device=configuration.device) as results,
    ):
        assert [each async for each in results] == [n * n for n in range(20)]


@on_every_frontend
async def test_unordered_results_pass_a_slow_item(open_scheduler):
    gate = Gate()
    async with (
        open_scheduler(POOL) as s,
        s.map(lambda n: n or gate(0), range(30), ordered=False) as results,
    ):
        assert sorted([await anext(results) for _ in range(29)]) == list(range(1, 30))
        gate.open()
        assert [each async for each in results] == [0]


@on_every_frontend
async def test_look_ahead_is_bounded_and_leaving_cancels_the_rest(open_scheduler):
    counter = itertools.count()
    async with open_scheduler(POOL) as s:
        async with s.map(lambda n: 1 / (n - 6), counter, ahead=4) as results:
            for _ in range(5):
                await anext(results)
        assert next(counter) <= 9 and s.stats().jobs_pending == 0


@on_every_frontend
async def test_a_failure_ends_the_stream_unless_outcomes_are_wanted(open_scheduler):
    items = [4, -1, 9, -1]
    async with open_scheduler(POOL) as s:
        seen = []
        with pytest.raises(ValueError, match=r"domain|nonnegative"):
            async with s.map(math.sqrt, items) as results:
                async for each in results:
                    seen.append(each)
        assert seen == [2]
        async with s.map([math.sqrt, int], items, outcomes=True) as results:
            found = [(o.item, o.value, type(o.error)) async for o in results]
        assert found == [(4, 2, type(None)), (-1, None, ValueError), (9, 3, type(None)), found[1]]
        add = td.pipeline(lambda x: x + np.ones(2))
        async with s.map(add, [np.ones(3), np.ones(2)], outcomes=True) as results:
            bad, good = [each async for each in results]
        assert isinstance(bad.error, td.ValidationError) and good.value.tolist() == [2, 2]


@on_every_frontend
async def test_a_source_that_fails_loses_no_earlier_result(open_scheduler):
    def source():
        yield from (1, 2)
        raise OSError("the source broke")

    seen = []
    async with open_scheduler(POOL) as s:
        with pytest.raises(OSError, match="the source broke"):
            async with s.map(abs, source(), outcomes=True) as results:
                async for each in results:
                    seen.append(each.value)
    assert seen == [1, 2]


@on_every_frontend
async def test_running_inside_a_map_with_one_slot_completes(open_scheduler):
    async with open_scheduler(POOL, max_jobs=1) as s, s.map([abs, str], range(10)) as results:
        assert [await s.run(int, each) async for each in results] == list(range(10))


@on_both_loops
def test_an_async_source_that_waits_holds_back_no_result(backend):
    async def main():
        send, receive = anyio.create_memory_object_stream(1)
        with send, receive:
            async with td.open_scheduler(POOL) as s:
                with pytest.raises(ZeroDivisionError):
                    async with s.map(abs, receive) as results:
                        for number in range(30):
                            await send.send(-number)
                            assert await anext(results) == number
                        raise ZeroDivisionError

                async def source():
                    for number in range(30):
                        yield number

                async with s.map(abs, source(), ordered=False) as results:
                    assert sorted([each async for each in results]) == list(range(30))

    anyio.run(main, backend=backend)


async def gather(call, inputs):
    results = [None] * len(inputs)

    async def one(index):
        try:
            results[index] = await call(inputs[index])
        except Exception as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(inputs)):
            tasks.start_soon(one, index)
    return results


@on_every_frontend
async def test_calls_of_one_shape_share_a_job(open_scheduler):
    shapes = []

    def work(batch):
        shapes.append(batch.shape)
        return batch * 2, {"total": batch.sum(axis=1)}

    inputs = [np.full(2 + index % 2, index) for index in range(16)]
    async with open_scheduler(POOL) as s:
        results = await gather(s.batched(work, max_size=4, max_delay=60), inputs)
    assert sorted(shapes) == [(4, 2), (4, 2), (4, 3), (4, 3)]
    for given, (doubled, rest) in zip(inputs, results, strict=True):
        assert doubled.tolist() == (given * 2).tolist() and rest["total"] == given.sum()
        assert doubled.base is None


@on_every_frontend
async def test_a_lone_call_runs_after_the_delay(open_scheduler, configuration):
    async with open_scheduler(configuration.devices) as s:
        call = s.batched(square, max_size=8, max_delay=0.001, device=configuration.device)
        assert (await call(np.float32([3]))).tolist() == [9]
        with pytest.raises(td.ValidationError, match="one row for each call"):
            await s.batched(np.ravel, max_delay=0)(np.ones(3))


@on_every_frontend
async def test_a_bad_input_spares_the_rest_of_its_batch(open_scheduler):
    tenfold_below_nine = td.pipeline(lambda index: index * 10 ** (1 - index // 9 * 2))
    async with open_scheduler(POOL) as s:
        results = await gather(
            s.batched(tenfold_below_nine, max_size=4, max_delay=60), [1, 9, 2, 3]
        )
    assert isinstance(results.pop(1), ValueError) and results == [10, 20, 30]


@on_every_frontend
async def test_waiting_calls_are_bounded(open_scheduler):
    gate = Gate()
    async with open_scheduler(POOL) as s, anyio.create_task_group() as tasks:
        call = s.batched(gate, max_size=2, max_delay=60, max_waiting=2, wait=False)
        tasks.start_soon(gather, call, [1, 2])
        await gate.entered()
        with pytest.raises(td.Busy, match="max_waiting"):
            await call(3)
        gate.open()


@on_both_loops
@pytest.mark.parametrize("is_running", [False, True])
def test_a_cancelled_caller_spares_the_others(backend, is_running):
    async def main():
        gate, results, scope = Gate(), [], anyio.CancelScope()

        async def doomed():
            with scope:
                await call(1)

        async def other(number):
            results.append(await call(number))

        async with td.open_scheduler(POOL) as s, anyio.create_task_group() as tasks:
            call = s.batched(gate, max_size=2 if is_running else 3, max_delay=60)
            tasks.start_soon(doomed)
            await anyio.wait_all_tasks_blocked()
            tasks.start_soon(other, 2)
            await (gate.entered() if is_running else anyio.wait_all_tasks_blocked())
            scope.cancel()
            await eventually(lambda: scope.cancelled_caught)
            gate.open()
            for number in () if is_running else (3, 4):
                tasks.start_soon(other, number)
        return sorted(results)

    assert anyio.run(main, backend=backend) == ([2] if is_running else [2, 3, 4])
