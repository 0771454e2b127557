"""Shared memory and files. `make dma-buf` tests real dma-bufs."""

import fcntl
import os
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import treadle as td
from support.memory import Gate, N, copies, double, ramp, read
from treadle.memory.sources import dma_buf

SHARED = td.MemorySource.SHARED


def in_child(folder, code, *arguments, fds=()):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, pass_fds=fds, capture_output=True, text=True, cwd=folder)
    assert (done.returncode, done.stderr) == (0, "")


async def test_every_way_to_name_a_file(s, configuration, device, tmp_path):
    path = tmp_path / "data"
    ramp(N + 1).tofile(path)
    with path.open("r+b") as file:
        for obj in file.fileno(), file, path, str(path), np.memmap(path, "u1"):
            async with s.memory.import_(obj, dtype="f4", offset=4) as handle:
                assert (handle.source, handle.shape) == (SHARED, (N,))
                with copies(s, 0 if configuration.shares_host else 2):
                    await s.run(double, handle, out=handle, device=device)
    assert np.array_equal(np.fromfile(path, "f4"), 32 * ramp(N + 1))


async def test_shared_memory_closes_whenever_its_owner_likes(s, device):
    segment = SharedMemory(create=True, size=4 * N)
    segment.buf[:] = ramp().tobytes()
    handle = s.memory.import_(segment, dtype="f4")
    segment.close()
    segment.unlink()
    assert np.array_equal(await s.run(double, handle, device=device), 2 * ramp())


ADD_ONE = """
import mmap, sys, numpy as np
fd, offset, count, stride = map(int, sys.argv[1:])
np.ndarray(count, "f4", mmap.mmap(fd, 0), offset, stride)[...] += 1
"""


async def test_an_exported_descriptor_works_in_another_process(s, device, tmp_path):
    handle = s.memory.allocate(N, "f4", SHARED)
    await s.submit(double, ramp(), out=handle, device=device)
    with await handle[5::2].export(SHARED) as shared:
        layout = shared.offset, *shared.info.shape, *shared.strides
        in_child(tmp_path, ADD_ONE, shared.fd, *layout, fds=[shared.fd])
    expected = 2 * ramp()
    expected[5::2] += 1
    assert np.array_equal(await s.run(double, handle, device=device), 2 * expected)
    with pytest.raises(td.ClosedError):
        shared.fileno()


IMPORT_AND_FILL = """
import sys, treadle as td
with td.BlockingScheduler([td.Cpu()]) as s, s.memory.import_(sys.argv[1]).map() as array:
    array[...] = 7
"""


def test_a_segment_survives_a_child_that_imports_it(tmp_path):
    segment = SharedMemory(create=True, size=16)
    try:
        in_child(tmp_path, IMPORT_AND_FILL, path := f"/dev/shm/{segment.name}")
        assert os.path.exists(path) and bytes(segment.buf) == bytes([7] * 16)
    finally:
        segment.close()
        segment.unlink()


async def test_a_memmap_exports_its_place_in_the_file(s, tmp_path):
    ramp(4096).tofile(path := tmp_path / "data")
    handle = s.memory.import_(np.memmap(path, "f4", offset=8200)[::-3])
    with await handle.export(SHARED) as shared:
        assert np.array_equal(await read(s.memory.import_(shared)), ramp(4096)[2050:][::-3])
    path.unlink()
    path.touch()
    with pytest.raises(td.MemoryExportError, match="no longer"):
        await handle.export(SHARED)


async def test_all_views_of_one_file_are_ordered(s, tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(8192))
    first = s.memory.import_(path)[4096:]
    views = s.memory.import_(path)[4100:], np.memmap(path, offset=4096), np.memmap(path)[4000:]
    with Gate() as gate:
        await s.submit(gate, first, 9, writes=[first])
        readers = [await s.submit(np.max, view) for view in views]
        assert await s.run(np.max, np.memmap(path)[:4096]) == 0, "disjoint, so it doesn't wait"
    assert [await reader.result() for reader in readers] == [9, 9, 9]


async def test_out_aliases_an_input_through_another_mapping(s, device, memfd):
    fd = memfd(ramp(4 * N))
    one, other = (s.memory.import_(fd, dtype="f4") for _ in range(2))
    await s.run(double, one[::-1], out=other, device=device)
    assert np.array_equal(await read(one), 2 * ramp(4 * N)[::-1])


async def test_read_only_and_sealed_descriptors(s, device, memfd):
    allow_sealing, add_seals, seal_write = 2, 1033, 8  # not every build of Python names these
    sealed = memfd(ramp(), allow_sealing)
    fcntl.fcntl(sealed, add_seals, seal_write)
    with open(f"/proc/self/fd/{memfd(ramp())}", "rb") as file:
        handles = [s.memory.import_(each, dtype="f4") for each in (file, sealed)]
    for handle in handles:
        assert np.array_equal(await s.run(double, handle, device=device), 2 * ramp())
        with pytest.raises(td.ValidationError, match="read-only"):
            await s.submit(double, handle, out=handle)


async def test_every_device_works_between_a_dma_bufs_syncs(s, device, memfd, monkeypatch):
    fd, seen = memfd(ramp()), []

    def note(edge):
        return lambda _, write: seen.append((edge, write, *np.frombuffer(os.pread(fd, 4, 4), "f4")))

    monkeypatch.setattr(dma_buf, "is_dma_buf", lambda _: True)
    monkeypatch.setattr(dma_buf.Sync, "begin", note("begin"))
    monkeypatch.setattr(dma_buf.Sync, "end", note("end"))
    handle = s.memory.import_(fd, dtype="f4")
    await s.run(double, handle, out=handle, device=device)
    assert seen == [("begin", False, 1), ("begin", True, 1), ("end", True, 2), ("end", False, 2)]


async def test_refusals_and_closes_leave_no_descriptor(memfd, tmp_path):
    async with td.open_scheduler([td.Cpu()]) as s:
        fd, (pipe, closed) = memfd(bytes(16)), os.pipe()
        os.close(closed)
        before = set(os.listdir("/proc/self/fd"))
        errors = []  # which must not keep anything open
        for obj, options, why in [
            (closed, {}, "closed"),
            (pipe, {}, "pipe"),
            (tmp_path / "missing", {}, "can't be opened"),
            (fd, {"shape": 17}, "past the end"),
            (fd, {"source": td.MemorySource.DMA_BUF}, "no dma-buf"),
        ]:
            with pytest.raises(td.MemoryImportError, match=why) as error:
                s.memory.import_(obj, **options)
            errors.append(error)
        handle = s.memory.import_(fd)
        await handle.aclose()
        assert set(os.listdir("/proc/self/fd")) == before
        os.close(pipe)


@pytest.mark.parametrize(
    ("source", "why"),
    [(SHARED, "allocate it with"), (2, "is MALLOC"), (4, "Mali"), (8, "Android"), (32, "OpenCL")],
)
async def test_export_refusals(source, why):
    async with td.open_scheduler([td.Cpu()]) as s:
        with pytest.raises(td.MemoryExportError, match=why):
            await s.memory.allocate(4, "f4").export(td.MemorySource(source))
        if source is not SHARED:
            with pytest.raises(td.UnsupportedError):
                s.memory.allocate(4, "f4", td.MemorySource(source))
