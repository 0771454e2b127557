"""The user's own OpenCL memory, in their own context."""

import threading

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
import trio

import treadle as td
from support.memory import N, copies, double, ramp, read
from treadle.devices.opencl.buffer_space import BufferSpace
from treadle.devices.opencl.discovery.survey import choose
from treadle.runtime.completion import Completion, spawn

CL_BUFFER = td.MemorySource.CL_BUFFER


@pytest.fixture(scope="module")
def queue():
    return cl.CommandQueue(cl.Context([choose(None)[0].device]))


@pytest.fixture(params=[None, False], ids=["as found", "separate"])
async def s(request, queue):
    devices = [td.Cpu(), td.OpenCL(queue.context, unified=request.param)]
    async with td.open_scheduler(devices) as scheduler:
        yield scheduler


def download(queue, buffer):
    cl.enqueue_copy(queue, host := np.empty(buffer.size // 4, "f4"), buffer)
    return host


async def test_kernels_use_it_in_place_and_the_pool_copies(s, queue):
    array = cl.array.to_device(queue, ramp())
    handle = s.memory.import_(array, device="opencl", copy=False)
    assert (handle.source, handle.info) == (CL_BUFFER, td.TensorInfo(N, "f4"))
    assert not s.memory.can_import(array, device="cpu")
    for device, count in ("opencl", 0), ("cpu", 2):
        array.set(ramp() + count)
        with copies(s, count):
            await s.run(double, handle, out=handle, device=device)
        assert np.array_equal(array.get(), 2 * (ramp() + count))
    assert (await handle.export(CL_BUFFER)).int_ptr == array.base_data.int_ptr
    with pytest.raises(td.MemoryExportError, match="map it"):
        await handle.export()


async def test_a_map_of_a_strided_part_leaves_the_rest(s, queue):
    buffer = cl.array.to_device(queue, ramp(64)).base_data
    handle = s.memory.import_(buffer, shape=10, dtype="f4", offset=4, strides=[12])
    async with handle.map() as part:
        part *= -1
    expected = ramp(64)
    expected[1:31:3] *= -1
    assert np.array_equal(download(queue, buffer), expected)


async def test_jobs_wait_for_its_pending_events(s, queue):
    array, gate = cl.array.to_device(queue, -ramp()), cl.UserEvent(queue.context)
    handle, later = s.memory.import_(array), cl.array.to_device(queue, ramp())
    await s.run(double, handle, device="opencl")
    array.add_event(cl.enqueue_copy(queue, array.data, later.data, wait_for=[gate]))
    try:
        job, unwanted = [await s.submit(double, handle, device="opencl") for _ in range(2)]
        unwanted.cancel()
        await unwanted.wait()
        await s.run(double, ramp(), device="opencl")  # other work goes on meanwhile
        assert not job.done
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert np.array_equal(await job.result(), 2 * ramp())


async def test_a_functions_writes_are_ordered_until_they_are_back_on_the_device(
    s, queue, monkeypatch
):
    handle = s.memory.import_(cl.array.to_device(queue, ramp()).base_data, dtype="f4")
    is_uploading, may_upload, copy = threading.Event(), Completion(), BufferSpace.copy

    async def late_upload(space, source, target, job_context):
        if target.block.space is space:
            is_uploading.set()
            await may_upload
        await copy(space, source, target, job_context)

    monkeypatch.setattr(BufferSpace, "copy", lambda *arguments: spawn(late_upload(*arguments)))
    await s.submit(np.ndarray.fill, handle, 7, writes=[handle])
    try:
        await trio.to_thread.run_sync(is_uploading.wait)
        reader = await s.submit(np.min, handle)
        await s.run(np.min, s.memory.import_(cl.array.to_device(queue, ramp())))  # a like wait
    finally:
        may_upload.finish()
    assert await reader.result() == 7


async def test_a_sub_buffer_is_ordered_with_its_parent(s, queue):
    buffer = cl.array.to_device(queue, np.zeros(4096, "f4")).base_data
    whole, part = (s.memory.import_(each, dtype="f4") for each in (buffer, buffer[8192:]))
    async with part.map() as array:
        job = await s.submit(np.sum, whole)
        assert await s.run(np.sum, whole[:2048]) == 0
        array[...] = 1
    assert await job.result() == 2048


async def test_an_exported_buffer_is_live_and_outlasts_its_handle(s, queue):
    async with s.memory.allocate(N, "f4") as handle:
        await s.submit(double, ramp(), out=handle, device="opencl")
        buffer = await handle.export(CL_BUFFER)
        assert np.array_equal(download(queue, buffer), 2 * ramp())
        cl.enqueue_copy(queue, buffer, -ramp())
        assert np.array_equal(await read(handle), -ramp())
        await s.run(double, handle, out=handle, device="cpu")
        for part, why in (handle[::2], "strided"), (handle[1:], "multiple"):
            if why == "strided" or td.MemorySource.MALLOC not in s.devices[1].import_flags:
                with pytest.raises(td.MemoryExportError, match=why):
                    await part.export(CL_BUFFER)
    await s.run(double, ramp(), device="opencl")
    assert np.array_equal(download(queue, buffer), -2 * ramp())


async def test_refusals(s, queue):
    foreign = cl.Buffer(cl.Context(queue.context.devices), cl.mem_flags.READ_WRITE, 16)
    with pytest.raises(td.MemoryImportError, match="your_context"):
        s.memory.import_(foreign)
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, 16)
    for options, why in ({"shape": 5}, "past the end"), ({"shape": 2, "offset": 1}, "misaligned"):
        with pytest.raises(td.MemoryImportError, match=why):
            s.memory.import_(buffer, dtype="f4", **options)
    with pytest.raises(td.ValidationError, match="read-only"):
        await s.submit(double, ramp(4), out=s.memory.import_(buffer, dtype="f4"))
