"""An OpenCL device's in-flight queue, with its hardware queues held up by real events."""

import contextlib
import math
import threading
import time

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import PATIENCE, eventually, on_every_frontend
from support.queues import held_up
from treadle.devices.opencl import executables, program_cache
from treadle.devices.opencl.driver import cl
from treadle.devices.opencl.running import command_batch, in_flight, transfers
from treadle.scheduler.placement import candidate

X = np.arange(4096, dtype=np.int32)
add = td.pipeline(np.add)
COPY = "kernel void copy(global const int *x, global int *y) { *y = *x; }"
users_kernel = td.workload(infer=lambda x: x, opencl=td.Kernel(COPY, "copy", global_size=1))


@pytest.fixture(autouse=True)
def _built_in_work_is_short(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(candidate, "SHORT_SECONDS", math.inf)


async def resident(s, count):
    """An input and outputs that are on the device, with the plan for them measured."""
    x = s.memory.import_(X, copy=True)
    outs = [s.memory.allocate(X.shape, X.dtype) for _ in range(count)]
    for out in outs * 2:
        await s.run(add, x, 0, out=out)
    return x, outs


async def first_of(s, handle):
    return (await s.run(add, handle, 0))[0]


def separate(**options):
    return [td.OpenCL(unified=False, **options)]


def spy_on(monkeypatch, owner, name):
    """The thread and the arguments of each call from now on."""
    calls, original = [], getattr(owner, name)

    def noting(*arguments):
        calls.append((threading.current_thread(), arguments))
        return original(*arguments)

    monkeypatch.setattr(owner, name, noting)
    return calls


@pytest.fixture
def launches(monkeypatch):
    return spy_on(monkeypatch, program_cache.BuiltKernel, "enqueue")


def starved(queue):
    """Stands in for the drain thread's work, as if that thread got no core."""
    time.sleep(0.001)
    return True


def turn_of(number, launches):
    """Which launch had this scalar."""
    return next(n for n, (_, call) in enumerate(launches) if np.int32(number).tobytes() in call[2])


@contextlib.contextmanager
def user_kernels_held_up(monkeypatch):
    """Within this, users' kernels wait for a real event. It yields those that are enqueued."""
    launch, gates = cl.enqueue_nd_range_kernel, []

    def gated(queue, kernel, global_size, local_size, offset, wait_for):
        if kernel.function_name != "copy":
            return launch(queue, kernel, global_size, local_size, offset, wait_for)
        wait_for = [*(wait_for or ()), gate := cl.UserEvent(queue.context)]
        event = launch(queue, kernel, global_size, local_size, offset, wait_for)
        gates.append(gate)
        return event

    try:
        with monkeypatch.context() as patches:
            patches.setattr(cl, "enqueue_nd_range_kernel", gated)
            yield gates
    finally:
        for gate in gates:
            gate.set_status(cl.command_execution_status.COMPLETE)


async def test_callers_enqueue_short_jobs_with_their_own_scalars_and_offsets(launches):
    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        for _ in range(2):
            await s.run(add, x[:100], 0, out=out[:100])
        launches.clear()
        await s.run(add, x[7:107], 1000, out=out[200:300])
        await (await s.submit(add, x[300:400], 2000, out=out[1:101])).wait()
        assert [thread for thread, _ in launches] == [threading.current_thread()] * 2
        expected = X.copy()
        expected[200:300], expected[1:101] = X[7:107] + 1000, X[300:400] + 2000
        async with out.map("r") as result:
            assert np.array_equal(result, expected)


async def test_numbers_are_set_only_when_their_bits_change(monkeypatch):
    x, times = np.ones(8, np.float32), td.pipeline(np.multiply)
    async with td.open_scheduler([td.OpenCL()]) as s:
        await s.run(times, x, 0.0)
        settings = spy_on(monkeypatch, program_cache, "set_numbers")
        results = [await s.run(times, x, factor) for factor in (0.0, -0.0, -0.0, 0.0)]
    assert [np.signbit(each[0]) for each in results] == [False, True, True, False]
    assert len(settings) == 2


async def test_a_waiting_caller_ends_its_own_short_job(monkeypatch):
    monkeypatch.setattr(in_flight, "_POLL_SECONDS", PATIENCE)
    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        with monkeypatch.context() as patches:
            patches.setattr(in_flight.InFlightQueue, "_retire_ended", starved)
            ends = spy_on(patches, command_batch.CommandBatch, "finish")
            await s.run(add, x, 1, out=out)
            with anyio.fail_after(PATIENCE):
                await (await s.submit(add, x, 2, out=out)).wait()
        assert [thread for thread, _ in ends] == [threading.current_thread()] * 2
        assert await first_of(s, out) == 2


async def test_a_job_that_nobody_waits_for_ends_too():
    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        for _ in range(3):
            await (await s.submit(add, x, 1, out=out)).wait()
            job = await s.submit(add, x, 2, out=out)
            await eventually(lambda job=job: job.done)


@on_every_frontend
async def test_a_caller_leaves_a_late_batch_behind_and_later_jobs_wait_for_it(open_scheduler):
    async with open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        async with anyio.create_task_group() as tasks:
            with held_up(s):
                launched = s.stats().launches
                tasks.start_soon(lambda: s.run(add, x, 5, out=out))
                await eventually(lambda: s.stats().launches > launched)
                reader = await s.submit(add, out, 1)
                assert not reader.done and s.stats().launches == launched + 1
        assert np.array_equal(await reader.result(), X + 6)


async def test_waiting_short_jobs_are_served_by_priority_and_can_be_cancelled(launches):
    async with td.open_scheduler(separate()) as s:
        x, outs = await resident(s, 12)
        launches.clear()
        with held_up(s):
            low = td.Priority.LOW
            jobs = [await s.submit(add, x, 100 + n, out=outs[n], priority=low) for n in range(11)]
            admitted = len(launches)
            assert 0 < admitted <= 4
            await s.submit(add, x, 777, out=outs[11], priority=td.Priority.HIGH)
            for job in jobs[0], jobs[10]:
                job.cancel()
            assert jobs[10].done and not jobs[0].done  # which may yet touch its memory
        for job in jobs:
            await job.wait()
        assert [await first_of(s, outs[n]) for n in (9, 10, 11)] == [109, 0, 777]
    assert turn_of(777, launches) <= admitted + 1


@pytest.mark.parametrize("queues", [2, 3])
async def test_jobs_end_while_earlier_user_kernels_fill_other_queues(monkeypatch, queues):
    async with td.open_scheduler(separate(queues=queues)) as s:
        x, (out,) = await resident(s, 1)
        await s.run(users_kernel, X)
        with user_kernels_held_up(monkeypatch) as enqueued:
            stuck = [await s.submit(users_kernel, X + n) for n in range(queues - 1)]
            await eventually(lambda: len(enqueued) == len(stuck))
            short, with_copies = await s.submit(add, x, 1, out=out), await s.submit(add, X, 2)
            await eventually(lambda: short.done and with_copies.done)
            assert np.array_equal(await with_copies.result(), X + 2)
            assert not any(job.done for job in stuck)
        assert [(await job.result())[0] for job in stuck] == list(range(queues - 1))


@pytest.mark.parametrize(
    "site", [(cl, "enqueue_nd_range_kernel"), (command_batch.CommandBatch, "conclude")]
)
async def test_a_failure_is_its_own_jobs_alone(monkeypatch, site):
    original, failures = getattr(*site), [td.DeviceError("injected")]

    def faulty(*args):
        if failures:
            raise failures.pop()
        return original(*args)

    async with td.open_scheduler(separate()) as s:
        x, outs = await resident(s, 8)
        monkeypatch.setattr(*site, faulty)
        with held_up(s):
            jobs = [await s.submit(add, x, 1, out=out) for out in outs]
        outcomes = []
        for job in jobs:
            try:
                outcomes.append(str(await first_of(s, await job.result())))
            except td.DeviceError as error:
                outcomes.append(str(error))
    assert sorted(outcomes) == ["1"] * 7 + ["injected"]


async def test_an_interrupted_caller_still_waits_for_its_kernels(monkeypatch):
    events, wait = [], command_batch.CommandBatch.wait

    def interrupt(event, seconds):
        events.append(event)
        raise TimeoutError("from a signal handler")

    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        monkeypatch.setattr(command_batch, "spin_until", interrupt)
        with contextlib.ExitStack() as gate:
            gate.enter_context(held_up(s))
            # The kernel can end only once somebody waits for it.
            monkeypatch.setattr(
                command_batch.CommandBatch, "wait", lambda batch: (gate.close(), wait(batch))
            )
            with pytest.raises(TimeoutError):
                await s.run(add, x, 1, out=out)
            assert events[0].command_execution_status == cl.command_execution_status.COMPLETE


@on_every_frontend
async def test_crowds_and_streams_of_short_jobs_get_their_own_results(open_scheduler):
    async def caller(number):
        for turn in range(20):
            assert np.array_equal(await s.run(add, X, number * turn), X + number * turn)

    async with open_scheduler([td.OpenCL()]) as s:
        async with anyio.create_task_group() as tasks:
            for number in range(8):
                tasks.start_soon(caller, number)
        async with s.map(td.pipeline(np.negative), [X + n for n in range(100)]) as results:
            assert [result[0] async for result in results] == [-n for n in range(100)]


@pytest.mark.parametrize("cancels", [False, True])
async def test_pinned_streams_need_no_staging_and_stop_between_chunks(
    launches, monkeypatch, cancels
):
    values, jobs = np.arange(2 << 20, dtype=np.int32), []
    finish = command_batch.CommandBatch.finish

    def cancelling(*args):
        if cancels and len(launches) > 10 and len(jobs) == 2:
            jobs[1].cancel()
        finish(*args)

    async with td.open_scheduler(separate(), memory_limit=1 << 20) as s:
        x = s.memory.allocate(values.shape, values.dtype)
        (await x.export())[:] = values
        await s.run(add, x, 0)
        chunks = len(launches)
        launches.clear()
        staged = spy_on(monkeypatch, transfers.Transfers, "_copy_on_host")
        monkeypatch.setattr(command_batch.CommandBatch, "finish", cancelling)
        async with x.map("w"):  # so that both are submitted before either starts
            jobs += [await s.submit(add, x, number) for number in (1, 2)]
        assert np.array_equal(await jobs[0].result(), values + 1)
        await jobs[1].wait()
        if cancels:
            assert len(launches) < 2 * chunks
        else:
            assert np.array_equal(await jobs[1].result(), values + 2)
            assert len(launches) == 2 * chunks
    assert chunks > 20 and not staged


async def test_a_slow_staging_copy_holds_up_no_other_job(monkeypatch):
    copy, entered, gate = transfers.Transfers._copy_on_host, threading.Event(), threading.Event()
    large, out = np.ones(1 << 16, np.int32), np.zeros(1 << 16, np.int32)

    def slow_into_out(self, target, source, label):
        if np.shares_memory(target, out):
            entered.set()
            gate.wait(PATIENCE)
        copy(self, target, source, label)

    async with td.open_scheduler(separate()) as s:
        x, (other,) = await resident(s, 1)
        monkeypatch.setattr(transfers.Transfers, "_copy_on_host", slow_into_out)
        staging = await s.submit(add, large, 1, out=out)
        await eventually(entered.is_set)
        job = await s.submit(add, x, 1, out=other)
        await eventually(lambda: job.done)
        assert not staging.done
        gate.set()
    assert np.all(out == 2)


async def test_a_caller_never_waits_for_the_build_of_a_strided_copy(monkeypatch):
    async with td.open_scheduler(separate()) as s:
        x, _ = await resident(s, 1)
        await s.run(add, x, 0, out=x)
        await s.run(add, x[:100], 1, out=x[2:202:2])
        builds = spy_on(monkeypatch, executables.GeneratedExecutable, "build")
        for _ in range(3):
            await s.run(add, x[:100], 1, out=x[2:202:2])
    assert builds and threading.current_thread() not in dict(builds)


@pytest.mark.parametrize("all_follow_one", [False, True])
async def test_a_submitter_takes_on_only_a_few_of_the_others_jobs(
    launches, monkeypatch, all_follow_one
):
    async with td.open_scheduler(separate()) as s:
        x = s.memory.import_(X, copy=True)
        for _ in range(3):
            await (await s.submit(add, x, 0)).wait()
        with monkeypatch.context() as patches:
            # The drain thread is starved, and the device is quicker than any caller.
            patches.setattr(in_flight.InFlightQueue, "_retire_ended", starved)
            with held_up(s):
                first = [await s.submit(add, x, 0) for _ in range(4)]
                after = first[:all_follow_one]
                jobs = [await s.submit(add, x, n, after=after) for n in range(100)]
            patches.setattr(command_batch.CommandBatch, "ends_within", lambda *_: True)
            launches.clear()
            await s.submit(add, x, 0)
            taken_on = len(launches)
        assert [(await job.result())[0] for job in jobs] == list(range(100))
    assert taken_on == (0 if all_follow_one else 1)
