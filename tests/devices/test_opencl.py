"""OpenCL devices: users' kernels, overlap between jobs, and drivers that don't work."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import trio

import treadle as td
from support.configurations import OPENCL, SEPARATE
from support.frontends import PATIENCE, Gate, eventually
from treadle.devices.opencl.driver import cl
from treadle.devices.opencl.quirks import turnstile

on_opencl = pytest.mark.parametrize("configuration", [OPENCL, SEPARATE], ids=lambda c: c.name)

SOURCE = """
kernel void scale(global const float *x, float factor, global float *y) {
    y[get_global_id(0)] = x[get_global_id(0)] * factor;
}
kernel void quads(global const float4 *x, global float4 *y) {
    y[get_global_id(0)] = x[get_global_id(0)].wzyx;
}
kernel void spin(global const uint *x, long rounds, global uint *y) {
    uint value = x[0];
    for (long i = 0; i < rounds; i++) value = value * value + (uint)i;
    y[0] = value;
}
"""


def kernel(name, source=SOURCE, **sizes):
    return td.workload(infer=lambda x, *_: x, opencl=td.Kernel(source, name, **sizes))


scale, spin = kernel("scale"), kernel("spin", global_size=1)
SEED = np.ones(1, np.uint32)


async def rounds_for(s, seconds):
    await s.run(spin, SEED, 1, device="opencl:0")
    start = time.perf_counter()
    await s.run(spin, SEED, 10_000_000, device="opencl:0")
    return int(10_000_000 * seconds / (time.perf_counter() - start))


async def enqueued(s, *call):
    """A job on the first device, once the driver has its kernel."""
    launch, events = cl.enqueue_nd_range_kernel, []

    def noting(*arguments):
        events.append(launch(*arguments))
        return events[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl, "enqueue_nd_range_kernel", noting)
        job = await s.submit(*call, device="opencl:0")
        await eventually(lambda: events)
    return job


@on_opencl
async def test_one_kernel_from_many_callers_mixes_no_arguments(configuration):
    x, results = np.arange(1000, dtype=np.float32), {}

    async def call(factor):
        results[factor] = await s.run(scale, x, factor)

    async with configuration.open() as s, trio.open_nursery() as nursery:
        for factor in range(32):
            nursery.start_soon(call, factor)
    assert all(np.array_equal(results[factor], x * factor) for factor in range(32))
    assert s.stats().builds == 1


@on_opencl
async def test_a_kernel_gets_dense_aligned_arrays_and_clean_outputs(configuration):
    x, out = np.arange(401, dtype=np.float32), np.zeros(402, np.float32)
    quads = kernel("quads", global_size=lambda x: x.size // 4)
    async with configuration.open() as s:
        await s.run(quads, x[1:], out=out[1:-1])
        assert out.tolist() == [0, *x[1:].reshape(-1, 4)[:, ::-1].ravel(), 0]
        assert np.array_equal(await s.run(scale, x[::-2], 2), x[::-2] * 2)
        big = np.ones(100_000, np.float32)
        await s.run(scale, big, 7)
        assert (await s.run(kernel("scale", global_size=1), big, 3)).sum() == 3
        assert (await s.run(scale, x[:0], 2)).shape == (0,)


@on_opencl
async def test_a_bad_kernel_is_explained_and_the_scheduler_goes_on(configuration):
    x = np.ones(8, np.float32)
    async with configuration.open() as s:
        with pytest.raises(td.DeviceError, match="no_such_name"):
            await s.run(kernel("bad", "kernel void bad(global int *x) { no_such_name; }"), x)
        with pytest.raises(td.DeviceError, match="quads"):
            await s.run(kernel("missing"), x)
        for arguments in [(x,), (x, x), (x, "2"), (x.astype("f8"), 2), (x.astype("i4"), 2)]:
            with pytest.raises(td.ValidationError, match=r"scale\(float\* x, float factor"):
                await s.run(scale, *arguments)
        with pytest.raises(td.ValidationError, match="rounds"):
            await s.run(spin, SEED, 2**70)
        assert (await s.run(scale, x, 2)).sum() == 16


@on_opencl
async def test_a_short_job_passes_a_long_kernel_which_costs_our_threads_little(configuration):
    x = np.ones(8, np.float32)
    # NVIDIA's driver runs one context's kernels one at a time, so a GPU needs a second entry.
    entries = configuration.devices[1:] * (1 if OPENCL.shares_host else 2)
    async with td.open_scheduler(entries) as s:
        await s.run(scale, x, 2, device=s.devices[-1])
        long = await enqueued(s, spin, SEED, await rounds_for(s, 1.0))
        start, spent = time.perf_counter(), _our_cpu_seconds()
        await s.run(scale, x, 2, device=s.devices[-1])
        assert not long.done
        await long.wait()
        assert _our_cpu_seconds() - spent < (time.perf_counter() - start) / 4


@pytest.mark.skipif(not OPENCL.shares_host, reason="only a CPU's driver needs this")
async def test_a_kernels_first_launch_in_a_size_overlaps_no_other_size(monkeypatch):
    monkeypatch.setattr(turnstile, "is_needed_on", lambda device: True)
    # A source of its own, as sizes are remembered for the whole process.
    sized = kernel("spin", SOURCE + "// sized", global_size=lambda x, _: x.size, local_size=1)
    async with td.open_scheduler([td.OpenCL()]) as s:
        await s.run(sized, SEED, 1)
        rounds = await rounds_for(s, 0.2)
        with s.profile() as profile:
            long = await enqueued(s, sized, SEED, rounds)
            await s.run(sized, np.ones(2, np.uint32), 1)
            await long.wait()
    first, second = (event for event in profile.events if event.kind == "compute")
    assert first.end <= second.start + 1e-3  # each batch's clock is matched to the host's alone


async def test_a_new_size_is_not_overtaken_at_the_turnstile():
    gate, passed = turnstile.Turnstile(), []

    def launch(size):
        gate.enter(((size,), None))
        passed.append(size)
        gate.leave(((size,), None))

    gate.enter(((1,), None))
    async with trio.open_nursery() as nursery:
        for count, size in enumerate([2, 1], 1):
            nursery.start_soon(trio.to_thread.run_sync, launch, size)
            await eventually(lambda count=count: len(gate._line) + len(passed) == count)
        overtook = passed.copy()
        gate.leave(((1,), None))
    assert not overtook and sorted(passed) == [1, 2]


def _our_cpu_seconds():
    started = [each.ident for each in threading.enumerate() if each.ident is not None]
    clocks = map(time.pthread_getcpuclockid, started)
    return sum(map(time.clock_gettime, clocks))


@on_opencl
async def test_a_kernel_that_waits_for_a_function_stalls_no_other(configuration):
    gate, x = Gate(), np.ones(8, np.float32)
    async with td.open_scheduler(
        [td.Cpu(), td.OpenCL(queues=1, unified=configuration.shares_host)]
    ) as s:
        late = await s.submit(scale, await s.submit(gate, x), 2)
        assert (await s.run(scale, x, 3)).sum() == 24 and not late.done
        gate.open()
        assert (await late.result()).sum() == 16


@on_opencl
async def test_branches_of_one_graph_overlap_on_one_device_and_across_two(configuration):
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def meet(x, out):
        barrier.wait()
        time.sleep(0.2)
        out[:] = x

    on_pool = td.workload(infer=lambda x: x, cpu=meet)
    graph = td.pipeline(lambda a, b, rounds: (on_pool(a) + on_pool(b), spin(a, rounds)))
    async with td.open_scheduler([td.Cpu(threads=2), configuration.devices[1]]) as s:
        rounds = await rounds_for(s, 0.2)
        with s.profile() as profile:
            total, _ = await s.run(graph, SEED, SEED * 2, rounds)
    spans = [event for event in profile.events if event.name in ("meet", "spin")]
    assert {event.device for event in spans} == {"cpu", "opencl:0"} and total == 3
    assert max(event.start for event in spans) < min(event.end for event in spans)


async def test_data_stays_on_its_device_between_jobs():
    step, x = td.pipeline(lambda a: a + 1), np.zeros(1000, np.float32)
    async with SEPARATE.open() as s:
        job = await s.submit(step, x, device="opencl")
        for _ in range(5):
            job = await s.submit(step, job, device="opencl")
        assert (await job.result())[0] == 6 and s.stats().copies == 2


async def test_new_sizes_and_scalars_build_nothing():
    @td.pipeline
    def prepare(photo, threshold):
        x = photo.astype(np.float32) / 255
        return np.where(x > threshold, x, 0).transpose(2, 0, 1).astype(np.float16), x.mean((0, 1))

    random = np.random.default_rng(0)
    async with OPENCL.open() as s:
        for height, width in random.integers(40, 900, (200, 2)):
            photo = np.full((height, width, 3), 255, np.uint8)
            halves, means = await s.run(prepare, photo, random.random(), device="opencl")
            assert halves[:, -1, -1].tolist() == means.tolist() == [1, 1, 1]
        assert s.stats().builds <= 4


def treadle_devices(tmp_path, **environment):
    """The command's output, after checking that a default scheduler works there too."""
    script = (
        "import numpy as np, treadle as td, treadle.cli\n"
        "import treadle.devices.opencl.discovery.probe_results as v\n"
        "v.PROBE_SECONDS = 8\n"
        "treadle.cli.main(['devices'])\n"
        "with td.BlockingScheduler() as s:\n"
        "    print(s.run(td.pipeline(np.sum), np.ones(1 << 20)), len(s.devices))"
    )
    environment = (
        os.environ
        | {"XDG_CACHE_HOME": str(tmp_path), "POCL_CACHE_DIR": str(tmp_path / "pocl")}
        | environment
    )
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, cwd="/"
    )
    assert done.returncode == 0, done.stderr
    assert "1048576.0" in done.stdout
    return done.stdout


def test_devices_lists_what_works(tmp_path):
    output = treadle_devices(tmp_path)
    assert "thread pool" in output and "opencl:0" in output


@pytest.mark.wheel_pocl
def test_without_a_device_the_pool_runs_everything(tmp_path):
    output = treadle_devices(tmp_path, POCL_DEVICES="none", CUDA_VISIBLE_DEVICES="")
    assert "no OpenCL driver" in output and output.endswith(" 1\n")


@pytest.mark.wheel_pocl
@pytest.mark.parametrize(("linker", "reason"), [(None, "install binutils"), ("sleep 99", "hung")])
def test_a_driver_that_crashes_or_hangs_is_left_out(tmp_path, linker, reason):
    if linker:
        (tmp_path / "ld").write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin {linker}\n")
        (tmp_path / "ld").chmod(0o755)
    output = treadle_devices(tmp_path, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert reason in output and output.endswith(" 1\n")


async def test_match_chooses_by_name_and_says_what_there_is():
    async with td.open_scheduler([td.OpenCL(), td.OpenCL()]) as s:
        assert [device.name for device in s.devices] == ["opencl:0", "opencl:1"]
        name = s.devices[0].description.split(" (")[0]
        with pytest.raises(td.UnsupportedError, match="plain function"):
            await s.run(int)
    async with td.open_scheduler([td.OpenCL(name[2:].upper())]) as s:
        assert name in s.devices[0].description
    with pytest.raises(td.DeviceError, match=name):
        td.BlockingScheduler([td.OpenCL("no such device")])
