"""`td.Stage`, async and batched stages, dropping, and a stream's statistics."""

import contextvars
import functools
import itertools
import os
import random
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
import trio

import treadle as td
from support.frontends import PATIENCE, Gate, eventually, on_every_frontend

POOL = [td.Cpu(threads=4)]
on_both_loops = pytest.mark.parametrize("backend", ["trio", "asyncio"])


def on_a_loop(test):
    @on_both_loops
    def run(backend):
        anyio.run(test, backend=backend)

    return run


@td.pipeline
def double(x):
    return x * 2


async def collect(s, *args, **options):
    async with s.map(*args, **options) as results:
        return [each async for each in results]


def add_to(total, x):
    total += x
    return total.copy()


@on_every_frontend
async def test_an_ordered_stage_gets_items_in_order_whatever_came_before(open_scheduler):
    gate, seen, passed = Gate(), [], []

    def shuffle(n):
        if n == 0:
            gate()
        passed.append(n)
        if len(passed) == 5:
            gate.open()
        if n == 2:
            raise OSError
        return n

    stages = [shuffle, td.Stage(seen.append, ordered=True)]
    async with open_scheduler(POOL) as s:
        outcomes = await collect(s, stages, range(8), ordered=False, outcomes=True, ahead=6)
    assert seen == [0, 1, 3, 4, 5, 6, 7]
    assert [(each.item, each.stage) for each in outcomes if each.error] == [(2, "shuffle")]


@on_every_frontend
async def test_items_that_wait_for_a_stage_hold_no_worker(open_scheduler):
    gate, first, entered = Gate(), [], []
    limited = td.Stage(lambda n: entered.append(n) or gate(n), concurrency=2)
    async with (
        open_scheduler([td.Cpu(threads=3)]) as s,
        s.map([lambda n: first.append(n) or n, limited], range(9), ahead=9) as results,
        anyio.create_task_group() as tasks,
    ):

        async def look():
            await eventually(lambda: len(first) == 9 and len(entered) == 2)
            assert await s.run(len, "free") == 4 and len(entered) == 2
            gate.open()

        tasks.start_soon(look)
        assert [each async for each in results] == list(range(9))


@on_every_frontend
async def test_stages_advance_while_the_consumer_is_away(open_scheduler):
    ended = []
    stages = [td.Stage(abs, ordered=True), td.Stage(lambda n: [n], flatten=True), ended.append]
    async with open_scheduler(POOL) as s, s.map(stages, range(6), ahead=8) as results:
        await anext(results)
        await eventually(lambda: len(ended) == 6)


@on_every_frontend
async def test_stages_that_share_written_state_see_it_as_a_loop_would(open_scheduler):
    total = np.zeros(3)
    update = td.Stage(functools.partial(add_to, total), writes=[total])
    look = functools.partial(lambda total, _: total[0], total)
    async with open_scheduler(POOL) as s:
        seen = await collect(s, [update, np.abs, look], [np.ones(3)] * 30)
    assert seen == list(range(1, 31))


async def test_a_failure_that_may_have_torn_the_state_fails_the_later_items():
    total = np.zeros(2)
    update = td.Stage(functools.partial(add_to, total), writes=[total])
    async with td.open_scheduler(POOL) as s:
        items = [np.ones(2), np.ones(3), *[np.ones(2)] * 10]
        first, *others = await collect(s, update, items, outcomes=True, ahead=3)
    assert first.error is None and total.tolist() == [1, 1]
    assert {(type(each.error), each.stage) for each in others} == {(ValueError, "add_to")}


@pytest.mark.parametrize("options", [{}, {"ordered": True}, {"concurrency": 2}, {"retries": 1}])
async def test_an_item_is_read_at_its_place_in_the_order(options):
    slot, item = np.zeros(4), {}

    async def source():
        for item["n"] in range(20):
            await s.submit(np.copyto, slot, item["n"], writes=[slot])
            item["x"] = slot
            yield item

    async with td.open_scheduler(POOL) as s:
        stage = td.Stage(lambda item: (item["n"], item["x"][0]), **options)
        assert await collect(s, stage, source()) == [(n, n) for n in range(20)]


@on_every_frontend
async def test_retries_are_counted_and_then_the_last_error_is_given(open_scheduler):
    tries = {n: itertools.count() for n in range(4)}

    def flaky(n):
        if (attempt := next(tries[n])) < n:
            raise OSError(attempt)
        return n

    stage = td.Stage(flaky, retries=2)
    async with open_scheduler(POOL) as s, s.map([int, stage], range(4), outcomes=True) as results:
        *good, bad = [each async for each in results]
    assert [each.value for each in good] == [0, 1, 2] and good[0].stage is None
    assert (bad.error.args, bad.stage) == ((2,), "flaky")
    counts = results.stats["flaky"]
    assert (counts.items, counts.failed, counts.retries) == (4, 1, 5)


@on_every_frontend
async def test_a_timeout_counts_from_the_start_of_the_work(open_scheduler):
    stage = td.Stage(lambda n: time.sleep(0.4 * (n == 0)) or n, timeout=0.2)
    async with open_scheduler([td.Cpu(threads=1)]) as s:
        slow, queued = await collect(s, stage, range(2), outcomes=True)
    assert isinstance(slow.error, TimeoutError) and queued.value == 1


def test_a_stage_in_a_process_is_killed_by_its_timeout():
    stage = td.Stage(lambda n: time.sleep(n) or os.getpid(), device="process", timeout=0.5)
    with (
        td.BlockingScheduler([td.Cpu(threads=1), td.Processes(1)]) as s,
        s.map([stage, double], [PATIENCE, 0], outcomes=True) as results,
    ):
        slow, quick = results
    assert isinstance(slow.error, TimeoutError) and quick.error is None
    assert quick.value != 2 * os.getpid()


@on_every_frontend
async def test_flattened_elements_keep_their_order_and_their_item(open_scheduler):
    def count(n):
        yield from range(n)
        if n == 2:
            raise OSError

    seen = []
    note = td.Stage(lambda n: seen.append(n) or n, ordered=True)
    stages = [td.Stage(count, flatten=True), td.Stage(lambda n: [n, -n], flatten=True), note]
    async with open_scheduler(POOL) as s:
        found = await collect(s, stages, [3, 0, 2, 1], outcomes=True, ahead=2)
        assert [(each.item, each.value, each.stage) for each in found] == [
            *[(3, n, None) for n in (0, 0, 1, -1, 2, -2)],
            (2, None, "count"),
            *[(1, 0, None)] * 2,
        ]
        seen.clear()
        await collect(s, stages, [9, 4, 5], ordered=False)
        assert seen == [m for k in (9, 4, 5) for n in range(k) for m in (n, -n)]
        with pytest.raises(td.ValidationError, match="must return an iterable, not int"):
            await collect(s, td.Stage(abs, flatten=True), [1])


@on_every_frontend
async def test_fanning_out_is_bounded(open_scheduler):
    source, seen = itertools.count(), []
    stages = [td.Stage(lambda n: range(10**12), flatten=True), seen.append]
    async with open_scheduler(POOL) as s, s.map(stages, source, ahead=3) as results:
        for _ in range(10):
            await anext(results)
    assert len(seen) <= 13 and next(source) <= 4


async def test_data_stays_on_its_device_between_stages():
    x = np.ones((2, 1000), np.float32)
    stages = [td.Stage(double, ordered=True), td.Stage(double, retries=1, flatten=True), double]
    async with td.open_scheduler([td.OpenCL(unified=False)]) as s:
        rows = await collect(s, stages, [x] * 3, device="opencl")
        assert s.stats().bytes_copied == 3 * 2 * x.nbytes
    np.testing.assert_array_equal(rows, np.full((6, 1000), 8))


@on_a_loop
async def test_async_stages_run_concurrently_in_the_callers_context():
    name, arrived, together = contextvars.ContextVar("name"), [], anyio.Event()

    async def meet(n):
        arrived.append(n)
        if len(arrived) == 3:
            together.set()
        await together.wait()
        return await s.run(str, n) + name.get()

    async def twice(text):
        yield text
        yield text

    name.set("!")
    stages = [abs, meet, td.Stage(twice, flatten=True), lambda text: text + name.get()]
    async with td.open_scheduler(POOL) as s:
        assert await collect(s, stages, range(3)) == [f"{n // 2}!!" for n in range(6)]
        with pytest.raises(td.ValidationError, match="returned a coroutine"):
            await collect(s, lambda n: meet(n), range(1))


@on_a_loop
async def test_async_stages_are_cancelled_by_a_timeout_and_by_leaving():
    started, ended = [], []

    async def hang(n):
        started.append(n)
        try:
            await anyio.sleep(n and PATIENCE)
        finally:
            ended.append(n)

    async with td.open_scheduler(POOL) as s:
        (late,) = await collect(s, td.Stage(hang, timeout=0.01, retries=1), [7], outcomes=True)
        assert isinstance(late.error, TimeoutError) and ended == [7, 7]
        with anyio.CancelScope() as scope:
            async with s.map(td.Stage(hang, concurrency=2), range(9)) as results:
                await anext(results)
                await eventually(lambda: len(started) == 5)
                scope.cancel()
                await anext(results)
        assert sorted(ended[2:]) == [0, 1, 2] == sorted(started[2:])


@on_every_frontend
async def test_a_batched_stage_fills_its_batches_and_stops_on_leaving(open_scheduler):
    sizes = []

    def negate(rows):
        sizes.append(len(rows))
        return -rows

    async with open_scheduler([td.Cpu(threads=1)]) as s:
        batched = s.batched(negate, max_size=16, max_delay=10 * PATIENCE)
        async with s.map([abs, batched], range(35), ordered=False) as results:
            assert len({int(await anext(results)) for _ in range(32)} & set(range(-34, 1))) == 32
    assert sizes == [16, 16] and list(results.stats) == ["abs", "negate"]


@on_every_frontend
@pytest.mark.parametrize("options", [{}, {"ordered": True}])
async def test_a_slow_stage_drops_the_oldest_and_never_holds_the_source(open_scheduler, options):
    gate, running, block = Gate(), threading.Event(), np.zeros(150_000)

    def source():
        for block[:] in range(50):
            yield block
            assert running.wait(PATIENCE)
        gate.open()

    stage = td.Stage(lambda x: running.set() or gate(x[0]), **options)
    async with (
        open_scheduler([td.Cpu(threads=1)]) as s,
        s.map(stage, source(), ahead=4, overflow="drop-oldest") as results,
    ):
        assert [each async for each in results] == [0, 47, 48, 49] and results.dropped == 46


@on_a_loop
async def test_a_slow_consumer_gets_the_newest_results():
    async def source():
        for n in range(20):
            yield n
            await eventually(lambda n=n: results.stats["abs"].items > n)
            await s.run(int)  # the one worker is done with the item
        ended.set()

    ended = anyio.Event()
    async with (
        td.open_scheduler([td.Cpu(threads=1)]) as s,
        s.map(abs, source(), ahead=3, overflow="drop-oldest") as results,
    ):
        await ended.wait()
        assert [each async for each in results] == [17, 18, 19] and results.dropped == 17


async def test_an_async_stage_is_timed_by_the_loops_clock(autojump_clock):
    async with td.open_scheduler(POOL) as s:
        stage = td.Stage(trio.sleep, timeout=60, retries=1)
        quick, slow = await collect(s, stage, [59, 61], outcomes=True)
    assert quick.error is None and "sleep took more than 60 s" in str(slow.error)


@on_a_loop
async def test_a_stages_own_timeout_error_is_kept():
    async def fail(n):
        raise TimeoutError("its own")

    async with td.open_scheduler(POOL) as s:
        with pytest.raises(TimeoutError, match="its own"):
            await collect(s, td.Stage(fail, timeout=PATIENCE), [1])


class Total:
    def __init__(self):
        self.value = np.zeros(2)

    def add(self, n):
        self.value += n
        return {"total": self.value}

    async def add_async(self, n):
        return self.add(n)

    def add_each(self, n):
        yield from map(self.add, range(n))

    async def add_each_async(self, n):
        for each in self.add_each(n):
            yield each


@on_a_loop
async def test_an_item_keeps_the_state_that_it_was_given():
    cases = [
        (td.Stage(Total().add, ordered=True), range(4)),
        (td.Stage(Total().add_async, ordered=True), range(4)),
        (td.Stage(Total().add_each, flatten=True), [4]),
        (td.Stage(Total().add_each_async, flatten=True), [4]),
    ]
    async with td.open_scheduler(POOL) as s:
        for stage, items in cases:
            assert [each["total"][0] for each in await collect(s, stage, items)] == [0, 1, 3, 6]
        total, made = Total(), []
        bare = td.Stage(lambda n: total.add(n)["total"], ordered=True)
        assert [each[0] for each in await collect(s, bare, range(4))] == [0, 1, 3, 6]
        fresh = td.Stage(lambda n: (made.append(id(x := np.ones(n))), x)[1], ordered=True)
        assert list(map(id, await collect(s, fresh, [3]))) == made  # nobody else has it: no copy


@on_a_loop
async def test_stages_that_would_lose_their_state_or_elements_are_refused():
    async with td.open_scheduler([*POOL, td.Processes(1)]) as s:
        with pytest.raises(td.ValidationError, match="new copy of its object"):
            await collect(s, td.Stage(Total().add, ordered=True, device="process"), [1])
        with pytest.raises(td.ValidationError, match="flatten=True"):
            await collect(s, Total().add_each_async, [1])
        assert await collect(s, td.Stage(abs, ordered=True, device="process"), []) == []
        assert await collect(s, td.Stage(abs, timeout=1e300), [-1]) == [1]


def test_stats_name_the_bottleneck_and_progress_counts(capsys):
    slow = td.Stage(lambda n: time.sleep(0.02), concurrency=1, name="[slow]")
    with td.BlockingScheduler(POOL) as s, s.map([abs, abs, slow], range(6), progress=True) as found:
        assert found.stats.bottleneck is None and len(list(found)) == 6
    assert list(found.stats) == ["abs", "abs #2", "[slow]"] and found.stats.bottleneck == "[slow]"
    assert found.stats["[slow]"].ran >= 0.12 and found.stats["[slow]"].waited > 0
    assert str(found.stats).splitlines()[-1].endswith("bottleneck")
    assert "6/6" in capsys.readouterr().err


async def test_a_stage_waits_while_it_gives_way_to_other_work():
    step = td.workload(infer=lambda x: x, cpu=lambda x, out: np.negative(x, out=out))
    steps, gate = td.pipeline(lambda x: step(step(x))), Gate()
    async with td.open_scheduler([td.Cpu(threads=1)]) as s:
        await s.run(steps, np.ones(8), device="cpu")
        await s.submit(gate)
        async with s.map(td.Stage(steps, name="steps"), [np.ones(8)], device="cpu") as results:
            with anyio.move_on_after(0.01):  # which queues its first step
                await anext(results)
            await s.submit(time.sleep, 0.2)
            gate.open()
            await anext(results)
    assert results.stats["steps"].waited >= 0.2


def test_a_stream_keeps_no_item_that_it_has_given_out():
    alive, most = weakref.WeakValueDictionary(), 0

    def make(n):
        alive[n] = array = np.ones(2)
        return array

    stages = [td.Stage(np.abs, concurrency=1), td.Stage(lambda x: [x], flatten=True), np.sum]
    with td.BlockingScheduler(POOL) as s, s.map(stages, map(make, range(300)), ahead=4) as results:
        for _ in results:
            most = max(most, len(alive))
    assert most <= 16


def test_waiting_for_a_later_stage_that_needs_the_callers_map_is_an_error():
    with td.BlockingScheduler(POOL) as s:
        weights = s.memory.allocate(2, np.float32)
        stages = [lambda n: time.sleep(0.01) or n, functools.partial(np.add, weights)]
        with (
            weights.map("w"),
            s.map(stages, range(3)) as results,
            pytest.raises(td.ValidationError, match="wait for ever"),
        ):
            next(results)


@pytest.mark.parametrize("seed", range(30))
def test_random_streams_match_a_loop(seed):
    rng = random.Random(seed)

    def step(x):
        if x[0] % 11 == 10:
            raise OSError
        return x + 1

    def split(x):
        return [x + n for n in range(int(x[0]) % 3)]

    def expected(x, works):
        if not works:
            return [x[0]]
        try:
            result = works[0](x)
        except OSError:
            return [None]
        parts = result if works[0] is split else [result]
        return [each for part in parts for each in expected(part, works[1:])]

    works = rng.choices([step, split, double], k=rng.randint(1, 4))
    choices = [{}, {"ordered": True}, {"concurrency": 2}, {"retries": 1, "timeout": PATIENCE}]
    stages = [td.Stage(each, flatten=each is split, **rng.choice(choices)) for each in works]
    items = [np.full(2, n) for n in range(30)]
    wanted = [each for item in items for each in expected(item, works)]
    overflow, ordered = rng.choice(["wait", "wait", "drop-oldest"]), rng.random() < 0.6
    options = {"ahead": rng.randint(1, 6), "ordered": ordered, "overflow": overflow}
    limit = rng.choice([None, None, 5])
    with td.BlockingScheduler(POOL, max_jobs=rng.choice([1, 2, 100])) as s:
        with s.map(stages, items, outcomes=True, **options) as results:
            outcomes = list(itertools.islice(results, limit))
        assert s.stats().jobs_pending == 0
    found = [None if each.error else each.value[0] for each in outcomes]
    if overflow == "drop-oldest":
        assert set(found) <= set(wanted)
        assert limit or split in works or len(found) + results.dropped == len(items)
    elif ordered:
        assert found == wanted[:limit]
    else:
        assert limit or sorted(found, key=str) == sorted(wanted, key=str)


async def nothing(item):
    pass


@pytest.mark.parametrize(
    ("work", "options", "message"),
    [
        (3, {}, "must be callable"),
        (abs, {"concurrency": 0}, "concurrency must be"),
        (abs, {"retries": -1}, "retries must be"),
        (abs, {"timeout": 0}, "timeout must be"),
        (abs, {"flatten": "yes"}, "flatten must be"),
        (abs, {"ordered": True, "concurrency": 2}, "one at a time"),
        (abs, {"writes": [np.ones(1)]}, "not among the arguments"),
        (abs, {"writes": [np.ones(1)], "retries": 1}, "half written"),
        (abs, {"device": "abacus"}, "abacus"),
        (nothing, {}, "needs an event loop"),
        (nothing, {"device": "cpu"}, "is async"),
    ],
)
def test_bad_options_are_refused_before_any_item(work, options, message):
    with (
        td.BlockingScheduler(POOL) as s,
        pytest.raises(td.ValidationError, match=message),
        s.map(td.Stage(work, **options), []),
    ):
        pass
