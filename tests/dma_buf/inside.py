"""Real dma-bufs. `make dma-buf` runs this in a virtual machine that has a driver to make them.

An emulated processor takes too long over OpenCL's builds, so only the pool is used here.
"""

import fcntl
import json
import mmap
import os
import struct

import numpy as np
import pytest

import treadle as td
from support.memory import Gate, copies, double, ramp, read
from treadle.cli import main
from treadle.cli.stress import dumb_buffers
from treadle.memory.sources.descriptor import create_memfd

DMA_BUF = td.MemorySource.DMA_BUF
SYNC, READ, READ_WRITE, END = 0x40086200, 1, 3, 4
COUNT = 4096


@pytest.fixture
def fd():
    yield (fd := dumb_buffers.create(dumb_buffers.find_card(), 4 * COUNT))
    os.close(fd)


@pytest.fixture
def owners_view(fd):
    array = np.frombuffer(mmap.mmap(fd, 4 * COUNT), "f4")
    array[...] = ramp(COUNT)
    return array


@pytest.fixture
def syncs(monkeypatch, owners_view):
    """The flags of each sync that the kernel accepted, with the buffer's second element then."""
    seen, ioctl = [], fcntl.ioctl

    def spy(fd, request, argument):
        answer = ioctl(fd, request, argument)
        if request == SYNC:
            seen.append((*struct.unpack("Q", argument), owners_view[1]))
        return answer

    monkeypatch.setattr(fcntl, "ioctl", spy)
    return seen


@pytest.fixture
async def s():
    async with td.open_scheduler([td.Cpu()]) as scheduler:
        yield scheduler


async def test_a_pipeline_works_in_place_between_syncs(s, fd, owners_view, syncs):
    handle = s.memory.import_(fd, dtype="f4", copy=False)
    assert (handle.source, handle.shape) == (DMA_BUF, (COUNT,))
    with copies(s, 0):
        await s.run(double, handle, out=handle)
    assert syncs == [(READ, 1), (READ_WRITE, 1), (END | READ_WRITE, 2), (END | READ, 2)]
    assert np.array_equal(owners_view, 2 * ramp(COUNT))


async def test_maps_functions_snapshots_and_failures_are_bracketed(s, fd, syncs):
    handle = s.memory.import_(fd, DMA_BUF, dtype="f4")
    async with handle.map() as array:
        array[1] = 5
    assert await s.run(np.max, handle[:2]) == 5
    assert (await read(s.memory.import_(fd, dtype="f4", copy=True)))[1] == 5
    with pytest.raises(ValueError, match="reshape"):
        await s.run(np.reshape, handle, 7)
    assert syncs == [(READ_WRITE, 1), (END | READ_WRITE, 5), *[(READ, 5), (END | READ, 5)] * 3]


async def test_an_export_is_the_same_buffer_and_is_ordered_with_it(s, fd):
    handle = s.memory.import_(fd, shape=(8, 10), dtype="f4", offset=64, strides=(64, 4))
    with await handle[2:].export(DMA_BUF) as exported:
        assert (exported.offset, exported.strides) == (192, (64, 4))
        again = s.memory.import_(exported, DMA_BUF)
    with Gate() as gate:
        await s.submit(gate, handle, 7, writes=[handle])
        reader = await s.submit(np.min, again)
    assert await reader.result() == 7
    with pytest.raises(td.MemoryExportError, match="bracketed"):
        await handle.export()


async def test_other_descriptors_are_no_dma_bufs(s):
    with open(create_memfd("plain"), "r+b") as plain, dumb_buffers.find_card().open() as card:
        for file in plain, card:
            with pytest.raises(td.MemoryImportError, match="no dma-buf"):
                s.memory.import_(file, DMA_BUF)


def test_stress_includes_them(capsys):
    assert main(["stress", "--device=cpu", "--seed=2", "--operations=200", "--json"]) == 0
    assert "DMA_BUF" in {cell["source"] for cell in json.loads(capsys.readouterr().out)["cells"]}
