"""Which device gets the work."""

import functools

import anyio
import numpy as np
import pytest

import treadle as td
from support.frontends import PATIENCE, on_every_frontend
from treadle.scheduler.jobs import execution, workspace
from treadle.scheduler.planning.plan import Plan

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
        with anyio.fail_after(PATIENCE):
            while "with NumPy until then" in str(await s.explain(heavy, X)):
                await s.run(heavy, X)
    assert set(devices_in(first)) == {"cpu"}


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(s, seconds)`: placement sees a task take `seconds(device)`, and no other time pass.

    It returns a list that gets the name of each task's device.
    """
    clock, used = [0.0], []
    for module in execution, workspace:
        monkeypatch.setattr(module, "now", lambda: clock[0])

    def pretend(s, seconds):
        def launch(device, real, task, slots, *rest):
            slots.require(())
            used.append(device.name)
            clock[0] += seconds(device.name)
            return real(task, slots, *rest)

        for device in s.devices:
            monkeypatch.setattr(device, "launch", functools.partial(launch, device, device.launch))
        return used

    return pretend


ONE = np.ones(1, np.float32)
negate = td.workload(infer=lambda x: x, cpu=lambda x, out: np.negative(x, out=out), opencl=NEGATE)


async def test_placement_follows_what_it_measures(pretend):
    async with td.open_scheduler(BOTH) as s:
        used = pretend(s, {"cpu": 0.05, "opencl:0": 1e-3}.get)
        for device in ["cpu"] * 3 + ["opencl"] * 6:
            await s.run(negate, ONE, device=device)
        for _ in range(10):
            assert await s.run(negate, ONE) == -1
        plan = str(await s.explain(negate, ONE))
    assert used[9:] == ["opencl:0"] * 10
    assert "on opencl:0: the earliest finish; measured" in plan and "not on cpu: measured" in plan


@pytest.mark.parametrize("quick_runs", [0, 5])
async def test_a_device_that_was_slow_for_a_while_gets_its_work_back(pretend, quick_runs):
    seconds = {"cpu": 0.1, "opencl:0": 0.01}
    async with td.open_scheduler(BOTH) as s:
        pretend(s, seconds.get)
        for device in ["cpu"] * 5 + ["opencl"] * quick_runs:
            await s.run(negate, ONE, device=device)
        seconds["opencl:0"] = 0.4
        for _ in range(30 if quick_runs else 2):
            await s.run(negate, ONE, device="opencl")
        assert "  on cpu" in str(await s.explain(negate, ONE))
        seconds["opencl:0"] = 0.01
        for _ in range(100):
            await s.run(negate, ONE)
        assert "  on opencl:0" in str(await s.explain(negate, ONE))


def test_a_large_rms_norm_soon_leaves_the_device_that_won_at_smaller_sizes(pretend, monkeypatch):
    def seconds(device):
        if device == "cpu":
            return 2e-5 + x.nbytes / (1e9 if x.nbytes > 16 << 20 else 8e9)
        return 2e-4 + x.nbytes / 5e9

    builds, build = [], Plan.build
    monkeypatch.setattr(Plan, "build", lambda plan: builds.append(done := build(plan)) or done)
    rms_norm = td.pipeline(lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6))
    with td.BlockingScheduler(BOTH) as s:
        used = pretend(s, seconds)
        for rows in 4, 64, 1024, 16384:
            x = np.ones((rows, 1024), np.float32)
            s.explain(rms_norm, x)
            for _ in range(8):
                while builds:  # so that no choice depends on how long they take
                    builds.pop().block()
                s.run(rms_norm, x)
    assert used[-16:-8].count("cpu") >= 6 and used[-8:].count("cpu") <= 3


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
