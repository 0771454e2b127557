"""Compiled kernels on the pool: priorities, cancellation, threads, and the memory they touch."""

import contextlib
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import treadle as td
from support.frontends import PATIENCE, Gate
from support.guarded import Guarded
from support.threads import cpu_seconds, until_idle
from treadle.scheduler.placement import candidate

HIGH, LOW, Type = td.Priority.HIGH, td.Priority.LOW, td.SchedulerType
#: Elements of float32 for which `increment` takes dozens of a leader's time slices.
LONG = 1 << 22


@td.pipeline
def increment(x):
    """Slowly. In place on zeros, it counts how often each element was computed."""
    wave = x
    for _ in range(12):
        wave = np.sin(wave) + 2
    return x + (wave < 10)


def zeros(size=LONG):
    return np.zeros(size, np.float32)


def start(s, x, **options):
    return s.submit(increment, x, out=x, device="cpu", **options)


@contextlib.asynccontextmanager
async def warm_pool(threads, size=LONG):
    async with td.open_scheduler([td.Cpu(threads=threads)]) as s:
        await (await start(s, zeros(size))).result()
        yield s


@contextlib.asynccontextmanager
async def busy_workers(s, count, meanwhile=lambda: None, **options):
    """Holds so many workers. They are asked for before `meanwhile` is called."""
    gates = [Gate() for _ in range(count)]
    try:
        for gate in gates:
            await s.submit(gate, **options)
        meanwhile()
        for gate in gates:
            await gate.entered()
        yield lambda: [gate.open() for gate in gates]
    finally:
        for gate in gates:
            gate.open()


@contextlib.asynccontextmanager
async def paused(s, workers, *arrays):
    """A job on each array, which has begun, and then given way to work that holds every worker."""
    async with busy_workers(s, workers) as release:
        jobs = [await start(s, x, priority=LOW) for x in arrays]
        async with busy_workers(s, workers, release, priority=LOW):
            assert all(0 < x.sum() < x.size for x in arrays)
            yield jobs


@pytest.fixture
def all_work_is_short(monkeypatch):
    monkeypatch.setattr(candidate, "SHORT_SECONDS", math.inf)


@pytest.mark.parametrize("threads", [1, 2])
async def test_a_kernel_gives_way_between_tiles_and_then_goes_on(threads):
    x = zeros()
    async with warm_pool(threads) as s, paused(s, threads, x):
        pass
    assert (x == 1).all()


async def test_an_urgent_kernel_passes_one_that_has_begun():
    slow, urgent = zeros(), zeros()
    async with warm_pool(1) as s:
        async with paused(s, 1, slow):
            job = await start(s, urgent, priority=HIGH)
            progress = await s.submit(lambda: slow.mean(), after=[job], priority=HIGH)
        assert await progress.result() < 0.5
    assert (slow == 1).all() and (urgent == 1).all()


async def test_a_kernel_that_has_begun_inherits_its_readers_priority():
    first, second = zeros(), zeros()
    async with warm_pool(1) as s:
        async with paused(s, 1, first, second):
            reader = await s.submit(lambda x: (x.mean(), first.mean()), second, priority=HIGH)
        promoted, other = await reader.result()
    assert promoted == 1 and other < 0.5


async def assert_cancelled_part_way(job, x):
    """Returns what the job left."""
    with pytest.raises(td.JobCancelled):
        await job.result()
    assert x.max() == 1 and x.min() == 0
    return x.copy()


@pytest.mark.parametrize("threads", [1, 2])
async def test_a_paused_kernel_is_cancelled_without_waiting_for_a_worker(threads):
    x, later = zeros(), zeros()
    async with warm_pool(threads) as s:
        async with paused(s, threads, x) as (job,):
            job.cancel()
            left = await assert_cancelled_part_way(job, x)
        await start(s, later)
    assert np.array_equal(x, left) and (later == 1).all()


async def test_a_running_kernel_is_cancelled_and_the_next_is_not():
    async with warm_pool(2) as s:
        with trio.fail_after(PATIENCE):
            while True:  # this thread may have had no core until the kernel ended
                job = await start(s, x := zeros())
                while not (x[:: 1 << 14].any() or job.done):
                    pass
                job.cancel()
                await job.wait()
                if not x.all():
                    break
        left = await assert_cancelled_part_way(job, x)
        await start(s, later := zeros())
    assert np.array_equal(x, left) and (later == 1).all()


@pytest.mark.usefixtures("all_work_is_short")
@pytest.mark.parametrize("threads", [1, 3])
async def test_short_work_that_overruns_is_handed_on_and_no_tile_runs_twice(threads):
    x = zeros()
    async with warm_pool(threads) as s:
        async with busy_workers(s, threads):
            job = await start(s, x)
            assert 0 < x.sum() < x.size and not job.done
        for count in range(2, 6):
            await s.run(increment, x, out=x, device="cpu")
            assert (x == count).all()


@pytest.mark.usefixtures("all_work_is_short")
@pytest.mark.parametrize("busy", [0, 3])
async def test_nothing_runs_after_a_call_that_was_handed_on_is_cancelled(busy):
    async def cancel_once_it_waits():
        scope.cancel()

    x = zeros()
    async with warm_pool(3) as s:
        async with busy_workers(s, busy), trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(cancel_once_it_waits)
                await s.run(increment, x, out=x, device="cpu")
            left = x.copy()
        await start(s, zeros())
    assert scope.cancelled_caught and left.max() == 1 and np.array_equal(x, left)


@pytest.mark.usefixtures("all_work_is_short")
def test_a_hundred_threads_have_kernels_under_way_at_once():
    arrays, gate = [zeros(LONG // 8) for _ in range(100)], threading.Barrier(3, timeout=PATIENCE)
    with td.BlockingScheduler([td.Cpu(threads=2)]) as s, ThreadPoolExecutor(100) as callers:
        start(s, zeros(LONG // 8)).result()
        for _ in range(2):
            s.submit(gate.wait)
        jobs = list(callers.map(lambda x: start(s, x), arrays))
        under_way = sum(not job.done for job in jobs)
        gate.wait()
        list(callers.map(lambda x: s.run(increment, x, out=x, device="cpu"), arrays))
    assert under_way > 64 and all((x == 2).all() for x in arrays)


def threads_that_compute(s):
    """Those that took a real part in a long kernel."""
    start(s, x := zeros()).result()
    threads = threading.enumerate()
    before = cpu_seconds(threads)
    for _ in range(4):
        start(s, x).result()
    spent = np.subtract(cpu_seconds(threads), before)
    assert (x == 5).all()
    return {thread for thread, own in zip(threads, spent, strict=True) if own > spent.sum() / 20}


@pytest.mark.parametrize(
    "pool", [td.Cpu(threads=1), td.Cpu(Type.SINGLE), td.Cpu(Type.OPENMP, threads=1)]
)
def test_one_thread_means_that_its_worker_computes_alone(pool):
    with td.BlockingScheduler([pool]) as s:
        assert threads_that_compute(s) == {s.run(threading.current_thread)}


@pytest.mark.parametrize("kind", [Type.THREADS, Type.OPENMP])
def test_threads_share_a_kernel_on_the_cores_that_affinity_lists(kind):
    core = max(os.sched_getaffinity(0))
    with td.BlockingScheduler([td.Cpu(kind, threads=2, affinity=[core])]) as s:
        threads = threads_that_compute(s)
        assert len(threads) > 1
        assert all(os.sched_getaffinity(each.native_id) == {core} for each in threads)


def test_a_custom_pool_computes_on_the_executor_alone():
    own = set()
    with (
        ThreadPoolExecutor(2, initializer=lambda: own.add(threading.current_thread())) as executor,
        td.BlockingScheduler([td.Cpu(executor=executor)]) as s,
    ):
        assert set() < threads_that_compute(s) <= own


async def test_helpers_fall_asleep_and_closing_ends_them():
    before = set(threading.enumerate())
    async with warm_pool(4):
        await until_idle(set(threading.enumerate()) - before)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("kind", [Type.THREADS, Type.SINGLE, Type.OPENMP])
async def test_a_fixed_device_repeats_its_bits_from_the_first_call(kind):
    work = td.pipeline(lambda x: (np.tanh(x * 3), np.exp(x).sum()))
    async with td.open_scheduler([td.Cpu(kind)]) as s:
        for size in 100, 1 << 20:
            x, seen = np.linspace(0, 1, size, dtype=np.float32), set()
            for _ in range(10):
                seen.add(b"".join(map(np.ndarray.tobytes, await s.run(work, x, device="cpu"))))
                await s.run(work, x)
            assert len(seen) == 1


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * 3 + 1,
        lambda x: x.T + 1,
        lambda x: x.sum(0),
        lambda x: x.max(1),
        lambda x: np.cumsum(x, 1),
        lambda x: x.T @ x,
    ],
    ids=["map", "transpose", "columns", "rows", "scan", "product"],
)
def test_kernels_stay_between_guard_pages(body, at_end):
    with td.BlockingScheduler([td.Cpu(threads=3)]) as s:
        for shape in (3, 5), (2003, 67):
            x = np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)
            out = np.zeros(body(x).shape, np.float32)
            source, target = Guarded(x, at_end), Guarded(out, at_end)
            arrays = source.array.view(np.float32), target.array.view(np.float32)
            s.run(td.pipeline(body), arrays[0], out=arrays[1], device="cpu")
            source.check(is_output=False)
            target.check(is_output=True)
            assert np.array_equal(out, body(x))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "body",
    [lambda x: x[:0] + 1, lambda x: x[:0].sum(0), lambda x: x[:0].T @ x[:0]],
    ids=["empty map", "empty sum", "empty product"],
)
async def test_a_pools_first_job_may_have_nothing_to_compute(body, device):
    async with td.open_scheduler([td.Cpu()]) as s:
        result = await s.run(td.pipeline(body), x := np.ones((4, 3)), device=device)
    np.testing.assert_equal(result, body(x))
