"""Allocated handles, sub-tensors, and the turns that maps and closes take."""

import numpy as np
import pytest
import trio
import trio.testing

import treadle as td
from support.memory import Gate, N, add, copies, double, ramp, read


async def test_a_handle_stays_on_its_device_until_it_is_mapped(s, configuration, device):
    handle, moves = s.memory.allocate(N, "f4"), int(not configuration.shares_host)
    async with handle.map("w") as array:
        assert not array.any() and array.ctypes.data % 64 == 0
        array[...] = ramp()
    with copies(s, moves):
        for _ in range(3):
            await s.run(double, handle, out=handle, device=device)
    with copies(s, moves):
        assert np.array_equal(await read(handle), 8 * ramp())
        await read(handle)
    async with handle.map() as array:
        array[...] = 1
    assert (await s.run(double, handle, device=device) == 2).all()
    await handle.aclose()
    assert s.stats().bytes_in_use == 0


async def test_an_export_is_live_and_outlasts_the_scheduler(configuration, device):
    async with configuration.open() as s:
        handle = s.memory.allocate(N, "f4")
        await s.submit(double, ramp(), out=handle, device=device)
        array = await handle.export()
        array += 1
        await s.run(double, handle, out=handle, device=device)
    assert np.array_equal(array, 4 * ramp() + 2)


async def test_sub_tensors_are_numpys_views(s):
    handle, x = s.memory.import_(ramp(4, 5, 6), copy=True), ramp(4, 5, 6)
    for index in np.s_[1], np.s_[1, 2, 3], np.s_[::-1, None, ..., 1::2], np.s_[2:2], np.s_[:, -1]:
        assert handle[index].parent is handle
        assert np.array_equal(await read(handle[index]), x[index])
    with pytest.raises(IndexError):
        handle[4]
    with pytest.raises(td.ValidationError, match="would copy"):
        handle[[0, 1]]


async def test_parts_of_one_handle_are_written_in_different_places_at_once(s, device):
    handle, expected = s.memory.allocate((8, N), "f4"), np.zeros((8, N), "f4")
    for turn in range(3):
        await s.submit(double, handle, out=handle, device=device)
        expected *= 2
        for row, part in enumerate(handle):
            await s.submit(add, part, ramp(), out=part, device=[device, "cpu"][(row + turn) % 2])
        expected += ramp()
    assert np.array_equal(await read(handle), expected)


async def test_closing_a_part_leaves_its_parent(s):
    handle = s.memory.import_(ramp(4), copy=True)
    await handle[1:].aclose()
    assert np.array_equal(await read(handle), ramp(4))


async def test_a_map_is_ordered_like_a_job(s, device):
    handle = s.memory.allocate(N, "f4")
    with Gate() as gate:
        await s.submit(gate, handle, 3, writes=[handle])
        with trio.move_on_after(0):
            await read(handle)  # a cancelled map holds up nothing
    async with handle.map() as array:
        assert (array == 3).all()
        later = await s.submit(double, handle, device=device)
        await s.run(double, ramp(), device=device)
        array[...] = 4
    assert (await later.result() == 8).all()


async def test_waiting_for_ones_own_map_is_an_error(s):
    handle = s.memory.allocate((2, 4), "f4")
    async with handle[0].map() as array:
        assert not (await s.run(double, handle[1])).any()
        job = await s.submit(double, handle)
        calls = s.run(double, handle), s.run(len, array), s.run(len, job), job.result()
        for call in *calls, read(handle), handle.export(), handle.aclose():
            with pytest.raises(td.ValidationError, match="same task has mapped"):
                await call
        array[...] = 1
    assert (await job.result()).tolist() == [[2] * 4, [0] * 4]
    async with handle.map("r") as array:
        assert np.array_equal(await s.run(double, handle), 2 * array)


async def test_another_task_simply_waits_for_a_map(s):
    handle, seen = s.memory.allocate(4, "f4"), []

    async def look():
        seen.extend(await read(handle))

    async with trio.open_nursery() as nursery, handle.map() as array:
        nursery.start_soon(look)
        await trio.testing.wait_all_tasks_blocked()
        array[...] = 5
    assert seen == [5] * 4


@pytest.mark.parametrize("length", [4, 0])
async def test_closing_spares_the_jobs_before_it(s, device, length):
    handle = s.memory.import_(ramp(4)[:length])
    async with trio.open_nursery() as nursery:
        with Gate() as gate:
            first = await s.submit(gate)
            jobs = [await s.submit(f, handle, after=[first]) for f in (double, np.negative)]
            nursery.start_soon(handle.aclose)
            await trio.testing.wait_all_tasks_blocked()
            await s.memory.allocate(1, "u1").aclose()  # which queues behind any early release
    assert all(job.done for job in jobs) or not length
    assert np.array_equal(await jobs[0].result(), -2 * await jobs[1].result())


async def test_a_close_doesnt_hide_half_written_bytes_from_later_readers(s):
    x = np.zeros(4)
    handle = s.memory.import_(x)
    async with trio.open_nursery() as nursery:
        with Gate() as gate:
            failing = await s.submit(gate, handle, "no number", writes=[handle])
            nursery.start_soon(handle.aclose)
            await trio.testing.wait_all_tasks_blocked()
            reader = await s.submit(np.sum, x)
    for job in reader, failing:
        with pytest.raises(ValueError, match="no number"):
            await job.result()


async def test_a_job_may_name_one_that_was_over_at_once(s, device):
    instant = await s.submit(double, ramp(4))
    assert instant.done
    assert np.array_equal(await s.run(double, instant, device=device), 4 * ramp(4))


async def test_a_view_outlives_its_result(s, device):
    view = (await s.run(double, ramp(), device=device))[5:9]
    for _ in range(4):
        await s.run(double, -ramp(), device=device)
    assert view.tolist() == [10, 12, 14, 16]


async def test_recycled_memory_never_shows(s, device):
    source = "kernel void idle(global const float *x, global float *out) {}"
    idle = td.workload(infer=lambda x: x, cpu=lambda x, out: None, opencl=td.Kernel(source, "idle"))
    for look in (
        lambda: s.run(idle, ramp(), device=device),
        lambda: s.run(td.pipeline(lambda x: idle(x * 2) * 2), ramp(), device=device),
        lambda: s.run(double, s.memory.allocate(N, "f4"), device=device),
        lambda: read(s.memory.allocate(N, "f4")),
    ):
        results = [await s.run(double, ramp(), device=device) for _ in range(3)]
        del results
        assert not (await look()).any()


async def test_an_input_whose_chunks_overlap_still_stays_on_its_device():
    smooth = td.pipeline(lambda x: x[:-2] + x[2:])
    async with td.open_scheduler([td.OpenCL(unified=False)]) as s:
        x, out = (s.memory.allocate((rows, 4096), np.float32) for rows in (2050, 2048))
        await s.run(smooth, x, out=out)
        copies = s.stats().copies
        await s.run(smooth, x, out=out)
        assert s.stats().copies == copies
