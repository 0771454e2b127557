"""`map`."""

import itertools
import math

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import Gate, on_every_frontend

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
