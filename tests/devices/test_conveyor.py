"""Brief jobs, which their callers enqueue, with the express queue held up by a real event."""

import contextlib
import math
import threading

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import eventually, on_every_frontend
from support.queues import held_up
from treadle.devices.opencl import chain, conveyor, executables, programs
from treadle.devices.opencl.driver import cl
from treadle.scheduler.planning import placement

X = np.arange(4096, dtype=np.int32)
add = td.pipeline(np.add)


@pytest.fixture(autouse=True)
def _all_is_brief(monkeypatch):
    monkeypatch.setattr(placement, "_BRIEF_SECONDS", math.inf)


async def resident(s, count):
    """An input and outputs that are on the device, with the plan for them measured."""
    x = s.memory.import_(X, copy=True)
    outs = [s.memory.allocate(X.shape, X.dtype) for _ in range(count)]
    for out in outs * 2:
        await s.run(add, x, 0, out=out)
    return x, outs


async def first_of(s, handle):
    return (await s.run(add, handle, 0))[0]


def separate():
    return [td.OpenCL(unified=False)]


@pytest.fixture
def enqueuers(monkeypatch):
    """The thread of each launch, and its numbers."""
    found, enqueue = [], programs.BuiltKernel.enqueue

    def noting(kernel, queue, numbers, *rest):
        found.append((threading.current_thread(), numbers))
        return enqueue(kernel, queue, numbers, *rest)

    monkeypatch.setattr(programs.BuiltKernel, "enqueue", noting)
    return found


async def test_callers_enqueue_brief_jobs_with_their_own_scalars_and_offsets(enqueuers):
    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        for _ in range(2):
            await s.run(add, x[:100], 0, out=out[:100])
        enqueuers.clear()
        await s.run(add, x[7:107], 1000, out=out[200:300])
        await (await s.submit(add, x[300:400], 2000, out=out[1:101])).wait()
        assert [thread for thread, _ in enqueuers] == [threading.current_thread()] * 2
        expected = X.copy()
        expected[200:300], expected[1:101] = X[7:107] + 1000, X[300:400] + 2000
        async with out.map("r") as result:
            assert np.array_equal(result, expected)


@on_every_frontend
async def test_a_caller_leaves_a_late_chain_behind_and_later_jobs_wait_for_it(open_scheduler):
    async with open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        async with anyio.create_task_group() as tasks:
            with held_up(s):
                launches = s.stats().launches
                tasks.start_soon(lambda: s.run(add, x, 5, out=out))
                await eventually(lambda: s.stats().launches > launches)
                reader = await s.submit(add, out, 1)
                await anyio.sleep(0.02)
                assert not reader.done and s.stats().launches == launches + 1
        assert np.array_equal(await reader.result(), X + 6)


async def test_those_that_wait_are_served_by_priority_and_can_be_cancelled(enqueuers):
    async with td.open_scheduler(separate()) as s:
        x, outs = await resident(s, 12)
        enqueuers.clear()
        with held_up(s):
            low = td.Priority.LOW
            jobs = [await s.submit(add, x, 100 + n, out=outs[n], priority=low) for n in range(11)]
            aboard = len(enqueuers)
            assert 0 < aboard <= 4
            await s.submit(add, x, 777, out=outs[11], priority=td.Priority.HIGH)
            for job in jobs[0], jobs[10]:
                job.cancel()
            assert jobs[10].done and not jobs[0].done  # which may yet touch its memory
        for job in jobs:
            await job.wait()
        assert [await first_of(s, outs[n]) for n in (9, 10, 11)] == [109, 0, 777]
    turn = next(n for n, (_, numbers) in enumerate(enqueuers) if np.int32(777).tobytes() in numbers)
    assert turn <= aboard + 1


@pytest.mark.parametrize("site", [(cl, "enqueue_nd_range_kernel"), (chain.Chain, "conclude")])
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
        with pytest.raises(td.DeviceError, match="injected"):
            await jobs[0].result()
        assert [await first_of(s, await job.result()) for job in jobs[1:]] == [1] * 7


async def test_an_interrupted_caller_still_waits_for_its_kernels(monkeypatch):
    events = []

    def interrupt(event, seconds):
        events.append(event)
        raise TimeoutError("from a signal handler")

    async with td.open_scheduler(separate()) as s:
        x, (out,) = await resident(s, 1)
        monkeypatch.setattr(chain, "spin_until", interrupt)
        with contextlib.ExitStack() as stack:
            stack.enter_context(held_up(s))
            (opener := threading.Timer(0.05, stack.pop_all().close)).start()
        with pytest.raises(TimeoutError):
            await s.run(add, x, 1, out=out)
        assert events[0].command_execution_status == cl.command_execution_status.COMPLETE
        opener.join()


@on_every_frontend
async def test_crowds_and_streams_of_brief_jobs_get_their_own_results(open_scheduler):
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
async def test_one_thread_drives_the_pieces_of_pinned_streams(enqueuers, monkeypatch, cancels):
    values, jobs, finish = np.arange(2 << 20, dtype=np.int32), [], chain.Chain.finish

    def cancelling(*args):
        if cancels and len(enqueuers) > 10 and len(jobs) == 2:
            jobs[1].cancel()
        finish(*args)

    async with td.open_scheduler(separate(), memory_limit=1 << 20) as s:
        x = s.memory.allocate(values.shape, values.dtype)
        (await x.export())[:] = values
        await s.run(add, x, 0)
        pieces = len(enqueuers)
        enqueuers.clear()
        monkeypatch.setattr(chain.Chain, "finish", cancelling)
        async with x.map("w"):  # so that both are submitted before either starts
            jobs += [await s.submit(add, x, number) for number in (1, 2)]
        assert np.array_equal(await jobs[0].result(), values + 1)
        await jobs[1].wait()
        if cancels:
            assert len(enqueuers) < 2 * pieces
        else:
            assert np.array_equal(await jobs[1].result(), values + 2)
    names = [thread.name for thread, _ in enqueuers]
    assert pieces > 20 and names.count("treadle opencl:0 freight 0") > len(names) - 10


async def test_a_caller_never_waits_for_the_build_of_a_strided_copy(monkeypatch):
    builders, build = set(), executables.Generated.build

    def noting(executable):
        builders.add(threading.current_thread())
        return build(executable)

    async with td.open_scheduler(separate()) as s:
        x, _ = await resident(s, 1)
        await s.run(add, x, 0, out=x)
        for turn in range(4):
            await s.run(add, x[:100], 1, out=x[2:202:2])
            if not turn:
                monkeypatch.setattr(executables.Generated, "build", noting)
    assert builders and threading.current_thread() not in builders


@pytest.mark.parametrize("all_follow_one", [False, True])
async def test_a_submitter_takes_on_only_a_few_of_the_others_jobs(
    enqueuers, monkeypatch, all_follow_one
):
    async with td.open_scheduler(separate()) as s:
        x = s.memory.import_(X, copy=True)
        for _ in range(3):
            await (await s.submit(add, x, 0)).wait()
        await eventually(lambda: not s.devices[0]._express._is_attended)
        with monkeypatch.context() as patches:
            # The conveyor's thread is starved, and the device is quicker than any caller.
            patches.setattr(conveyor.Conveyor, "_call_attendant", lambda _: None)
            with held_up(s):
                after = [await s.submit(add, x, 0)] * all_follow_one
                jobs = [await s.submit(add, x, n, after=after) for n in range(100)]
            patches.setattr(chain.Chain, "ends_within", lambda *_: True)
            enqueuers.clear()
            await s.submit(add, x, 0)
            taken_on = len(enqueuers)
        s.devices[0]._express._call_attendant()
        assert [(await job.result())[0] for job in jobs] == list(range(100))
    assert taken_on <= (1 if all_follow_one else 4)
