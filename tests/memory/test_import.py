"""Importing this process's memory, with every copy counted."""

import array
import ctypes
import mmap

import numpy as np
import pytest

import treadle as td
from support.memory import Gate, N, add, copies, double, guarded, guards_are_intact, ramp, read

SOURCE = td.MemorySource


def staged(configuration, *offsets):
    """How many operands at these offsets must be copied."""
    return sum(bool(offset % 4) or not configuration.shares_host for offset in offsets)


@pytest.mark.parametrize("as_handles", [False, True])
async def test_aligned_and_misaligned_calls_in_turn(s, configuration, device, as_handles):
    for source, target in [(0, 0), (1, 0), (0, 1), (1, 1), (4, 64), (4096, 4), (1, 1), (0, 0)]:
        (_, x), (raw, y) = guarded(source, ramp()), guarded(target, -ramp())
        given, out = (s.memory.import_(each) if as_handles else each for each in (x, y))
        with copies(s, staged(configuration, source, target)):
            assert await s.run(double, given, out=out, device=device) is out
        assert np.array_equal(y, 2 * ramp()) and np.array_equal(x, ramp())
        assert guards_are_intact(raw, y)


async def test_strict_imports(s, configuration, device):
    (_, aligned), (_, misaligned) = guarded(4, ramp(8)), guarded(1, ramp(8))
    assert s.memory.can_import(aligned, device=device) == configuration.shares_host
    assert s.memory.can_import(aligned), "the pool can"
    for unfit, why in (misaligned, "misaligned"), (aligned.astype(">f4"), "byte order"):
        assert not s.memory.can_import(unfit, device=device)
        with pytest.raises(td.MemoryImportError, match=why):
            s.memory.import_(unfit, device=device, copy=False)
    if not configuration.shares_host:
        with pytest.raises(td.MemoryImportError, match="separate"):
            s.memory.import_(aligned, device=device, copy=False)


async def test_flags_say_what_is_used_in_place(s, configuration):
    host, tested = SOURCE.MALLOC | SOURCE.SHARED | SOURCE.DMA_BUF, s.devices[-1]
    expected = host * configuration.shares_host | SOURCE.CL_BUFFER * (tested.name != "cpu")
    assert tested.import_flags == tested.export_flags == expected


async def test_one_tensor_as_two_outputs(s, device):
    first, second = await s.run(td.pipeline(lambda x: (x * 2,) * 2), ramp(), device=device)
    first += 1
    assert np.array_equal(first, 2 * ramp() + 1) and np.array_equal(second, 2 * ramp())


async def test_a_closed_handle_fails_and_the_others_work(s, device):
    x = ramp()
    closed, other = s.memory.import_(x), s.memory.import_(x)
    part = closed[1:]
    await closed.aclose()
    await closed.aclose()
    for handle in closed, part:
        for use in s.run(double, handle, device=device), handle.export(), read(handle):
            with pytest.raises(td.ClosedError):
                await use
    assert np.array_equal(await s.run(double, other, device=device), 2 * x)


async def test_missing_and_surplus_arguments(s, device):
    graph, handle = td.trace(add, ramp(), ramp()), s.memory.import_(ramp())
    for count in 1, 3:
        with pytest.raises(td.ValidationError):
            await s.run(graph, *[handle] * count, device=device)
    assert s.stats().launches == 0


async def test_the_owner_and_a_kernel_write_in_turn(s, configuration, device):
    x, expected = ramp(), ramp()
    handle = s.memory.import_(x)
    for turn in range(3):
        with copies(s, staged(configuration, 0, 0)):
            await s.run(double, handle, out=handle, device=device)
        expected *= 2
        assert np.array_equal(x, expected)
        x[turn] = expected[turn] = -1


async def test_a_frame_with_padded_rows(s, configuration, device):
    ring = bytearray(ramp(3 + 512 * 520).tobytes())
    layout = {"shape": (512, 500), "dtype": "f4", "offset": 12, "strides": (2080, 4)}
    frame = s.memory.import_(ring, **layout)
    expected = ramp(3 + 512 * 520)
    expected[3:].reshape(512, 520)[:, :500] *= 2
    with copies(s, staged(configuration, 0, 0)):
        await s.run(double, frame, out=frame, device=device)
    assert bytes(ring) == expected.tobytes()


@pytest.mark.parametrize(
    ("source", "target"),
    [(np.s_[::-1], np.s_[:]), (np.s_[:-1], np.s_[1:]), (np.s_[1:], np.s_[:-1])],
)
async def test_out_may_alias_an_input(s, configuration, device, source, target):
    x, expected = ramp(12 * N), ramp(12 * N)
    expected[target] = 2 * expected[source]
    await s.run(double, x[source], out=x[target], device=device)
    assert np.array_equal(x, expected)
    assert s.stats().copies == 1 or not configuration.shares_host


async def test_any_buffer(s):
    for owner in bytearray(8), array.array("f", [0, 0]), (ctypes.c_int16 * 4)(), mmap.mmap(-1, 8):
        async with s.memory.import_(owner) as handle, handle.map() as mapped:
            assert handle.source is SOURCE.MALLOC
            assert handle.dtype == np.dtype(memoryview(owner).format)
            mapped[-1] = 1
        assert memoryview(owner).tobytes() == mapped.tobytes() != bytes(8)


async def test_an_mmap_closes_right_after_its_handle(s, device):
    for _ in range(20):
        with mmap.mmap(-1, 4 * N) as owner:
            async with s.memory.import_(owner, dtype="f4") as handle:
                await s.submit(double, handle, out=handle, device=device)
                await s.submit(len, handle[1:])


async def test_read_only_memory(s, device):
    handle = s.memory.import_(ramp().tobytes(), dtype="f4")
    assert np.array_equal(await s.run(double, handle, device=device), 2 * ramp())
    exported = await handle.export()
    assert not exported.flags.writeable
    for target in handle, exported:
        for options in {"out": target}, {"writes": [target]}:
            with pytest.raises(td.ValidationError, match="read-only"):
                await s.submit(double, target, **options)
    with pytest.raises(td.ValidationError, match="read-only"):
        async with handle.map("rw"):
            pass


async def test_a_snapshot(s, device):
    x = ramp().astype(">f4")
    with copies(s, 1):
        snapshot = s.memory.import_(x, copy=True)
    x[:] = -1
    await s.run(double, snapshot, out=snapshot, device=device)
    assert np.array_equal(await read(snapshot), 2 * ramp()) and (x == -1).all()


async def test_a_snapshot_comes_between_earlier_and_later_writers(s):
    x = np.zeros(4)
    with Gate() as gate:
        await s.submit(gate, x, 1, writes=[x])
        snapshot = s.memory.import_(x, copy=True)
        await s.submit(gate, x, 2, writes=[x])
    assert (await read(snapshot) == 1).all()


@pytest.mark.parametrize(
    ("obj", "options", "why"),
    [
        (bytes(16), {"shape": 5, "dtype": "f4"}, "past the end"),
        (bytes(16), {"shape": 4, "dtype": "f4", "offset": 1}, "past the end"),
        (bytes(16), {"shape": 3, "dtype": "f4", "strides": [8]}, "past the end"),
        (bytes(16), {"shape": 2, "strides": [-1]}, "before the start"),
        (bytes(16), {"offset": 17}, "outside"),
        (bytes(15), {"dtype": "f4"}, "whole number"),
        (bytes(16), {"dtype": object}, "plain data"),
        (np.array([None]), {}, "plain data"),
        (np.ma.array([1]), {}, "mask"),
        (np.zeros(8)[::2], {"dtype": "u1"}, "contiguous"),
        ([1, 2], {}, "can't import a list"),
        (bytes(16), {"source": SOURCE.SHARED}, "MALLOC memory"),
        (bytes(16), {"source": SOURCE.GRALLOC}, "Android"),
        (bytes(16), {"source": SOURCE.DMA_BUF_PROTECTED}, "Mali"),
    ],
)
async def test_refusals_name_the_cause(obj, options, why):
    async with td.open_scheduler([td.Cpu()]) as s:
        assert not s.memory.can_import(obj, **options)
        with pytest.raises(td.MemoryImportError, match=why):
            s.memory.import_(obj, **options)


async def test_a_handle_belongs_to_its_scheduler(s):
    async with td.open_scheduler([td.Cpu()]) as other:
        handle = other.memory.allocate(4, "f4")
        with pytest.raises(td.ValidationError, match="another scheduler"):
            await s.run(double, handle)
    with pytest.raises(td.ClosedError):
        await read(handle)
