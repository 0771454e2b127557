"""Which device gets the work."""

import time

import numpy as np
import pytest

import treadle as td
from support.frontends import on_every_frontend
from treadle.devices.opencl.programs import BuiltKernel
from treadle.scheduler.jobs import execution, workspace

BOTH = [td.Cpu(threads=2), td.OpenCL()]
X = np.linspace(0, 1, 1 << 21, dtype=np.float32)
NEGATE = td.Kernel("kernel void negate(global float *x, global float *y) { *y = -*x; }", "negate")


@td.pipeline
def heavy(x):
    return np.tanh(np.exp(x) * 3) + np.log(x + 2)


def devices_in(profile):
    return [event.device for event in profile.events if event.kind == "compute"]


@on_every_frontend
async def test_the_pool_runs_a_job_while_its_kernel_builds(open_scheduler):
    async with open_scheduler(BOTH) as s:
        with s.profile() as first:
            await s.run(heavy, X)
        await s.run(heavy, X, device="opencl")
        assert "once it is built" not in str(await s.explain(heavy, X))
    assert set(devices_in(first)) == {"cpu"}


async def test_placement_follows_what_it_measures():
    def dawdle(x, out):
        time.sleep(0.05)
        out[:] = -x

    work, x = td.workload(infer=lambda x: x, cpu=dawdle, opencl=NEGATE), np.ones(1, np.float32)
    async with td.open_scheduler(BOTH) as s:
        for device in ["cpu"] * 3 + ["opencl"] * 6:
            await s.run(work, x, device=device)
        with s.profile() as profile:
            for _ in range(10):
                assert await s.run(work, x) == -1
        plan = str(await s.explain(work, x))
    assert set(devices_in(profile)) == {"opencl:0"}
    assert "on opencl:0: the earliest finish; measured" in plan and "not on cpu: measured" in plan


@pytest.mark.parametrize("quick_runs", [0, 5])
async def test_a_device_that_was_slow_for_a_while_gets_its_work_back(monkeypatch, quick_runs):
    clock, seconds = [0.0], {"cpu": 0.1, "opencl": 0.01}
    enqueue = BuiltKernel.enqueue

    def spend(device):
        clock[0] += seconds[device]

    for module in execution, workspace:
        monkeypatch.setattr(module, "now", lambda: clock[0])
    monkeypatch.setattr(BuiltKernel, "enqueue", lambda *args: spend("opencl") or enqueue(*args))
    work = td.workload(infer=lambda x: x, cpu=lambda x, out: spend("cpu"), opencl=NEGATE)
    x = np.ones(1, np.float32)
    async with td.open_scheduler(BOTH) as s:
        for device in ["cpu"] * 5 + ["opencl"] * quick_runs:
            await s.run(work, x, device=device)
        seconds["opencl"] = 0.4
        for _ in range(30 if quick_runs else 2):
            await s.run(work, x, device="opencl")
        assert "  on cpu" in str(await s.explain(work, x))
        seconds["opencl"] = 0.01
        for _ in range(100):
            await s.run(work, x)
        assert "  on opencl:0" in str(await s.explain(work, x))


async def test_concurrent_jobs_spread_over_equal_devices():
    async with td.open_scheduler([td.OpenCL(), td.OpenCL()]) as s:
        for device in s.devices:
            await s.run(heavy, X, device=device.name)
        with s.profile() as profile:
            for job in [await s.submit(heavy, X) for _ in range(40)]:
                await job.wait()
    assert set(devices_in(profile)) == {"opencl:0", "opencl:1"}


async def test_a_list_falls_back_workload_by_workload_and_a_name_does_not():
    only_cpu = td.workload(infer=lambda x: x, cpu=lambda x, out: np.negative(x, out=out))
    work = td.pipeline(lambda x: only_cpu(x * 2) + 1)
    async with td.open_scheduler([td.Cpu(), td.OpenCL(unified=False)]) as s:
        with s.profile() as profile:
            assert np.array_equal(await s.run(work, X, device=["opencl", "cpu"]), 1 - X * 2)
        plan = str(await s.explain(work, X, device=["opencl", "cpu"]))
        with pytest.raises(td.UnsupportedError, match="no opencl= kernel"):
            await s.run(work, X, device="opencl")
    assert devices_in(profile) == ["opencl:0", "cpu", "opencl:0"]
    assert plan.count("no opencl= kernel") == 1 and "working memory" in plan


async def test_a_kernel_that_does_not_build_leaves_the_job_to_the_pool():
    broken = td.Kernel("kernel void broken(", "broken")
    work = td.workload(infer=lambda x: x, cpu=lambda x, out: out.fill(1), opencl=broken)
    async with td.open_scheduler(BOTH) as s:
        with pytest.raises(td.DeviceError):
            await s.run(work, X, device="opencl")
        for _ in range(3):
            assert (await s.run(work, X)).all()


async def test_results_repeat_exactly_on_a_fixed_device(configuration):
    total = td.pipeline(lambda x: (np.sin(x * 1000).sum(), x.reshape(-1, 8).mean(0)))
    async with configuration.open() as s:
        jobs = [await s.submit(total, X, device=configuration.device) for _ in range(8)]
        assert len({b"".join(map(np.ndarray.tobytes, await job.result())) for job in jobs}) == 1
