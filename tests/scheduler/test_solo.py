"""Brief pipelines that a loop's only caller runs without a job."""

import math
import threading

import anyio
import numpy as np
import pytest
import trio.testing

import treadle as td
from support.configurations import OPENCL
from support.frontends import Gate, eventually
from support.queues import held_up
from treadle.devices.opencl.driver import cl
from treadle.scheduler import core
from treadle.scheduler.planning import placement

X = np.arange(4096, dtype=np.int32).reshape(64, 64)
add = td.pipeline(np.add)
centre = td.pipeline(lambda x, n: {"centred": (x - x.max(0)) * n, "total": x.sum()})
on_shared_memory = pytest.mark.skipif(not OPENCL.shares_host, reason="a GPU's plans have copies")


@pytest.fixture
def jobs(monkeypatch):
    """The name of each job that is made. Any time counts as brief."""
    names, submit = [], core.Core.submit
    monkeypatch.setattr(placement, "_BRIEF_SECONDS", math.inf)
    monkeypatch.setattr(placement, "_SOLO_SECONDS", math.inf)
    monkeypatch.setattr(placement, "_ENCORES", 1000)
    monkeypatch.setattr("treadle.devices.opencl.conveyor._PATIENCE_SECONDS", 10)
    monkeypatch.setattr(
        core.Core, "submit", lambda *args: names.append(args[1].name) or submit(*args)
    )
    return names


async def rehearse(s, jobs, work, *args):
    for _ in range(8):
        await s.run(work, *args)
    jobs.clear()


@on_shared_memory
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-2, 1:]], ids=["dense", "strided"])
async def test_each_call_has_its_own_data_scalars_and_results(jobs, view):
    async with td.open_scheduler([td.OpenCL()]) as s:
        await rehearse(s, jobs, centre, X[view], 0)
        launches = s.stats().launches
        with trio.testing.assert_checkpoints():
            results = [await s.run(centre, (X * n)[view], n) for n in range(5)]
        assert not jobs and s.stats().launches > launches and s.stats().bytes_in_use == 0
    for n, result in enumerate(results):
        np.testing.assert_equal(result, centre((X * n)[view], n))


@on_shared_memory
async def test_a_failed_check_is_raised(jobs):
    take = td.pipeline(lambda x, indices: x[indices])
    async with td.open_scheduler([td.OpenCL()]) as s:
        await rehearse(s, jobs, take, X, np.array([1, 2]))
        with pytest.raises(IndexError):
            await s.run(take, X, np.array([1, 64]))
    assert not jobs


@on_shared_memory
async def test_after_a_devices_failure_a_job_does_the_work_without_running_the_body_again(
    jobs, monkeypatch
):
    def fail_once(*args):
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", enqueue)
        raise td.DeviceError("injected")

    bodies, enqueue = [], cl.enqueue_nd_range_kernel
    counted = td.pipeline(lambda x: bodies.append(None) or x + 1)
    async with td.open_scheduler([td.OpenCL()]) as s:
        await rehearse(s, jobs, counted, X)
        bodies.clear()
        monkeypatch.setattr(cl, "enqueue_nd_range_kernel", fail_once)
        assert np.array_equal(await s.run(counted, X), X + 1)
    assert len(jobs) == len(bodies) == 1


@on_shared_memory
@pytest.mark.parametrize("cancels", [False, True])
async def test_late_kernels_free_the_loop_keep_their_order_and_are_waited_for(
    jobs, monkeypatch, cancels
):
    x, outcomes, scope = X.copy(), [], trio.CancelScope()

    async def caller():
        with scope:
            outcomes.append(await s.run(centre, x, 2))
        outcomes.append("returned")

    async with td.open_scheduler([td.OpenCL()]) as s:
        await rehearse(s, jobs, centre, x, 2)
        monkeypatch.setattr("treadle.devices.opencl.conveyor._PATIENCE_SECONDS", 0.001)
        async with trio.open_nursery() as nursery:
            with held_up(s):
                nursery.start_soon(caller)
                await eventually(lambda: jobs)
                writer = await s.submit(add, x, 1, out=x)
                if cancels:
                    scope.cancel()
                await trio.sleep(0.02)
                assert not outcomes and not writer.done
        await writer.wait()
        await eventually(lambda: s.stats().bytes_in_use == 0)
    np.testing.assert_equal(outcomes, [*[centre(X, 2)] * (not cancels), "returned"])


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_tiny_work_needs_a_job_only_while_something_else_is_under_way(jobs, backend):
    async def main():
        x, gate = np.zeros(4), Gate()
        gate.name = "gate"
        async with td.open_scheduler([td.Cpu()]) as s:
            assert (await s.run(add, x, 1) == 1).all() and not jobs
            await s.submit(gate, x, writes=[x])
            await gate.entered()
            threading.Timer(0.02, lambda: (x.fill(5), gate.open())).start()
            assert (await s.run(add, x, 1) == 6).all() and jobs == ["gate", "add"]
        with pytest.raises(td.ClosedError):
            await s.run(add, x, 1)

    anyio.run(main, backend=backend)
