"""Working memory under `memory_limit`: reuse, spilling and streaming."""

import numpy as np
import pytest

import treadle as td
from support.memory import Gate, N, add, double, ramp, read

MIB = 1 << 20
SEPARATE = [td.Cpu(), td.OpenCL(unified=False)]
FLIP = """kernel void flip(global const float *x, global float *y) {
    y[get_global_id(0)] = -x[get_global_id(0)];
}"""


def flip_with(**options):
    return td.workload(infer=lambda x: x, cpu=lambda x, y: np.negative(x, out=y), **options)


hinted = flip_with(opencl=td.Kernel(FLIP, "flip"), hints=td.Hints(0))
unhinted = flip_with(opencl=td.Kernel(FLIP, "flip"))


def small_numbers(*shape):
    """Sums and products of them are exact."""
    return np.random.default_rng(0).integers(-3, 4, shape).astype("f4")


async def test_a_long_chain_needs_few_tensors(s, device):
    @td.pipeline
    def chain(x):
        for _ in range(50):
            x = unhinted(x)
        return x

    assert np.array_equal(await s.run(chain, ramp(), device=device), ramp())
    assert s.stats().launches == 50 and 0 < s.stats().peak_bytes <= 3 * 4 * N


async def test_overlapping_branches_share_no_memory(s, device):
    @td.pipeline
    def branches(*inputs):
        return tuple(unhinted(unhinted(unhinted(x))) for x in inputs)

    inputs = [ramp() + index for index in range(6)]
    for _ in range(5):
        assert np.array_equal(await s.run(branches, *inputs, device=device), np.negative(inputs))


async def test_a_memmap_streams_into_another(configuration, device, tmp_path):
    x, y = (np.memmap(tmp_path / name, "f4", "w+", shape=16 * N + 3) for name in "xy")
    x[:] = ramp(x.size)
    async with configuration.open(memory_limit=MIB) as s:
        await s.run(double, x, out=y, device=device)
        assert s.stats().peak_bytes <= MIB
        assert s.stats().bytes_copied == (0 if configuration.shares_host else 2 * x.nbytes)
    assert np.array_equal(y, 2 * x)


@td.pipeline
def sandwich(x):
    return hinted(x * 2) * 2


@td.pipeline
def perceptron(x, w1, w2):
    return td.relu(x @ w1) @ w2


@pytest.mark.parametrize(
    ("work", "shapes"), [(sandwich, [(4099, 256)]), (perceptron, [(4099, 32), (32, 256), (256, 8)])]
)
async def test_several_steps_stream_together(configuration, device, work, shapes):
    arguments = [small_numbers(*shape) for shape in shapes]
    async with configuration.open(memory_limit=MIB) as s:
        assert np.array_equal(await s.run(work, *arguments, device=device), work(*arguments))
        assert s.stats().peak_bytes <= MIB
        assert "streamed in" in str(await s.explain(work, *arguments, device=device))


@pytest.mark.parametrize(
    "work",
    [
        lambda x, rows: sandwich(x).sum(axis=0),
        lambda x, rows: hinted(x - hinted(x).max(axis=0)).sum(),
        # The check of a gather's indices is a reduction.
        lambda x, rows: sandwich(np.take(ramp(8, 256) + x[0], rows, axis=0)),
    ],
)
async def test_reductions_along_the_windows_get_passes_of_their_own(configuration, device, work):
    x, rows = small_numbers(4099, 256), np.arange(4099) % 8
    async with configuration.open(memory_limit=MIB) as s:
        handle = s.memory.import_(x, copy=True)
        result = await s.run(td.pipeline(work), handle, rows, device=device)
        assert np.array_equal(result, work(x, rows)) and s.stats().peak_bytes <= MIB


async def test_a_bad_index_in_the_last_window_is_an_error():
    rows = np.append(np.zeros(4098, int), 8)
    async with td.open_scheduler([td.Cpu()], memory_limit=MIB) as s:
        with pytest.raises(IndexError):
            await s.run(td.pipeline(lambda x, rows: sandwich(x[rows])), ramp(8, 256), rows)


async def test_windows_write_in_place_and_through_handles_and_jobs(configuration, device):
    x = ramp(4099, 256)
    async with configuration.open(memory_limit=MIB) as s:
        handle = s.memory.allocate(x.shape, "f4")
        await s.submit(sandwich, x, out=x, device=device)
        job = await s.submit(sandwich, x, device=device)
        await s.submit(sandwich, job, out=handle, device=device)
        assert np.array_equal(await read(handle), -64 * ramp(4099, 256))


async def test_five_hundred_operations_stream():
    @td.pipeline
    def long(x):
        for step in range(250):
            x = x * 3 + step
        return x

    x = np.arange(N, dtype=np.int32)
    async with td.open_scheduler([td.Cpu()], memory_limit=MIB // 4) as s:
        assert np.array_equal(await s.run(long, x), long(x))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: unhinted(x * 2) * 2,
        lambda x: hinted(x * 2)[::-1] * 2,
        lambda x: hinted(x * 2)[1:] * 2,
    ],
)
async def test_what_cant_stream_is_refused_and_the_scheduler_goes_on(configuration, device, work):
    async with configuration.open(memory_limit=MIB) as s:
        with pytest.raises(td.OutOfMemoryError, match="memory_limit=1,048,576"):
            await s.run(td.pipeline(work), ramp(4 * N), device=device)
        assert s.stats().launches == s.stats().bytes_in_use == 0
        assert np.array_equal(await s.run(double, ramp(), device=device), 2 * ramp())


async def test_no_window_overwrites_what_a_later_one_reads():
    x = ramp(4 * N)
    async with td.open_scheduler([td.Cpu()], memory_limit=MIB) as s:
        with pytest.raises(td.OutOfMemoryError):
            await s.run(sandwich, x[:-1], out=x[1:])
    assert np.array_equal(x, ramp(4 * N))


async def test_a_kernel_with_sizes_of_its_own_gets_no_windows():
    fixed = flip_with(opencl=td.Kernel(FLIP, "flip", global_size=4 * N), hints=td.Hints(0))
    work = td.pipeline(lambda x: fixed(x * 2) * 2)
    async with td.open_scheduler(SEPARATE, memory_limit=MIB) as s:
        with pytest.raises(td.OutOfMemoryError):
            await s.run(work, ramp(4 * N), device="opencl")
        assert np.array_equal(await s.run(work, ramp(4 * N)), -4 * ramp(4 * N))


async def test_idle_tensors_spill_and_come_back():
    async with td.open_scheduler(SEPARATE, memory_limit=4 * MIB) as s:
        handles = [s.memory.allocate(N, "f4") for _ in range(8)]
        for index, handle in enumerate(handles):
            await s.run(double, ramp() + index, out=handle, device="opencl")
        assert 2 * MIB <= s.stats().bytes_in_use <= 4 * MIB
        assert s.stats().copies > len(handles), "some have spilled"
        for index, handle in enumerate(handles):
            assert np.array_equal(
                await s.run(double, handle, device="opencl"), 4 * (ramp() + index)
            )
        assert s.stats().peak_bytes <= 4 * MIB


async def test_many_jobs_whose_results_wait_on_the_device_never_deadlock():
    async with td.open_scheduler(SEPARATE, memory_limit=3 * MIB) as s:
        jobs = [await s.submit(double, np.full(N, n, "f4"), device="opencl") for n in range(32)]
        while len(jobs) > 1:
            pairs = zip(jobs[::2], jobs[1::2], strict=True)
            jobs = [await s.submit(add, *pair, device="opencl") for pair in pairs]
        assert (await jobs[0].result() == 31 * 32).all()
        assert s.stats().peak_bytes <= 3 * MIB


async def test_delivered_results_dont_count(configuration, device):
    async with configuration.open(memory_limit=2 * MIB) as s:
        results = [await s.run(double, ramp(), device=device) for _ in range(8)]
        assert s.stats().bytes_in_use == 0 and np.array_equal(results, [2 * ramp()] * 8)


async def test_a_tensor_beyond_the_machine_is_refused(s):
    with pytest.raises(td.OutOfMemoryError):
        s.memory.allocate(1 << 50, "u1")


async def test_a_job_cancelled_while_it_waits_for_memory_returns_none():
    with Gate() as gate:
        held = td.workload(infer=lambda x: x, cpu=lambda x, out, wait=gate: wait())
        work, x = td.pipeline(lambda x: held(held(x))), ramp(256)
        async with td.open_scheduler([td.Cpu()], memory_limit=x.nbytes) as s:
            (await s.explain(work, x)).plan.build().block()
            first, second = [await s.submit(work, x) for _ in range(2)]
            second.cancel()
            await second.wait()
            in_use = s.stats().bytes_in_use
            gate.set()
            await first.result()
    assert (in_use, s.stats().bytes_in_use) == (x.nbytes, 0)
