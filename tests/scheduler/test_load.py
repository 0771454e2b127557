"""Admission and priorities, on every front end."""

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import Gate, eventually, on_every_frontend

HIGH, MEDIUM, LOW = td.Priority.HIGH, td.Priority.MEDIUM, td.Priority.LOW
ONE_WORKER = [td.Cpu(td.SchedulerType.SINGLE)]


@on_every_frontend
async def test_a_full_scheduler_pushes_back(open_scheduler):
    gate, results = Gate(), []

    async def call(number):
        results.append(await s.run(abs, number))

    async with open_scheduler([td.Cpu(threads=4)], max_jobs=2) as s:
        await s.submit(gate)
        await s.submit(gate)
        with pytest.raises(td.Busy, match="max_jobs=2"):
            await s.run(int, wait=False)
        async with anyio.create_task_group() as tasks:
            for number in range(10):
                tasks.start_soon(call, number)
            await anyio.wait_all_tasks_blocked()
            assert (s.stats().jobs_pending, results) == (2, [])
            gate.open()
        assert sorted(results) == list(range(10)) and s.stats().jobs_pending == 0


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_waiters_that_give_up_take_no_slot(backend):
    async def main():
        gate = Gate()
        async with td.open_scheduler(ONE_WORKER, max_jobs=1) as s:
            held = await s.submit(gate)
            for _ in range(20):
                with anyio.move_on_after(0.001):
                    await s.run(pytest.fail, "this job was never admitted")
            gate.open()
            await held.wait()
            return await s.run(int, wait=False)

    assert anyio.run(main, backend=backend) == 0


@on_every_frontend
async def test_priorities_are_served_twelve_to_three_to_one(open_scheduler):
    gate, order = Gate(), []
    async with open_scheduler(ONE_WORKER) as s:
        await s.submit(gate)
        await gate.entered()
        for priority in (LOW, MEDIUM, HIGH):
            for _ in range(40):
                await s.submit(order.append, priority, priority=priority)
        gate.open()
    assert [order[:32].count(each) for each in (HIGH, MEDIUM, LOW)] == [24, 6, 2]


@on_every_frontend
async def test_predecessors_inherit_priority(open_scheduler):
    gate, order, x = Gate(), [], np.zeros(300_000)
    async with open_scheduler(ONE_WORKER) as s:
        await s.submit(gate)
        await gate.entered()
        for _ in range(30):
            await s.submit(order.append, "crowd", priority=LOW)
        first = await s.submit(order.append, "first", priority=LOW)
        await s.submit(td.pipeline(lambda a: a + 1), x, out=x, priority=LOW)
        await s.submit(lambda a: order.append("urgent"), x, after=[first], priority=HIGH)
        gate.open()
    assert order.index("first") < order.index("urgent") < 6


@on_every_frontend
async def test_one_worker_runs_jobs_in_the_order_submitted(open_scheduler):
    order = []
    async with open_scheduler(ONE_WORKER) as s:
        for number in range(100):
            await s.submit(order.append, number)
    assert order == list(range(100))


def _windowed(visit):
    def fill(x, out):
        visit()
        out[:] = 1

    hints = td.Hints(split_axis=0, strategy=td.Strategy.DYNAMIC, min_size=1)
    return td.workload(infer=lambda x: x, cpu=fill, hints=hints)


@on_every_frontend
async def test_windows_of_different_jobs_interleave(open_scheduler):
    gate, order = Gate(), []
    async with open_scheduler([td.Cpu(threads=2)]) as s:
        other = Gate()
        await s.submit(other)
        await other.entered()
        long = await s.submit(_windowed(lambda: (gate(), order.append("window"))), np.zeros(1000))
        await gate.entered()
        await s.submit(order.append, "short")
        gate.open()
        await long.wait()
        other.open()
    assert order.index("short") <= 2 < len(order) - 1


@on_every_frontend
async def test_cancelling_stops_a_workload_at_its_next_window(open_scheduler):
    gate, windows = Gate(), []
    async with open_scheduler([td.Cpu(threads=2)]) as s:
        x, out = np.zeros(1000), np.zeros(1000)
        job = await s.submit(_windowed(lambda: (windows.append(1), gate())), x, out=out)
        reader = await s.submit(np.sum, out)
        await eventually(lambda: len(windows) == 2)
        job.cancel()
        assert not job.done
        gate.open()
        for each in job, reader:
            with pytest.raises(td.JobCancelled):
                await each.result()
    assert len(windows) == 2 and 0 < out.sum() < 1000


async def test_cancelling_stops_a_built_in_workload_part_way(configuration):
    @td.pipeline
    def heavy(x):
        for _ in range(12):
            x = np.sin(x) + 2
        return x

    x, out = np.ones(1 << 24, np.float32), np.zeros(1 << 24, np.float32)
    async with configuration.open() as s:
        job = await s.submit(heavy, x, out=out, device=configuration.device)
        await eventually(lambda: out[:: 1 << 14].any())
        job.cancel()
        await job.wait()
        written = np.count_nonzero(out)
        await s.run(heavy, x[:100_000], device=configuration.device)
    assert np.count_nonzero(out) == written
    # A GPU has all the chunks of so small a job in flight at once.
    assert written < out.size or "NVIDIA" in repr(s.devices)
