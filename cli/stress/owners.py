"""The owners of the memory that a stress program imports: one for each way of having some."""

import contextlib
import ctypes
import mmap
import tempfile
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...memory.info import Array
from ...memory.kinds import MemorySource
from ...memory.sources.descriptor import create_memfd
from ...memory.sources.dma_buf import Sync
from ...memory.spans import address_of
from ...scheduler.api import Scheduler
from . import dumb_buffers, stress_jobs

#: In the name of every file that is made here, so that leaks can be told from a driver's own.
FILE_PREFIX = "treadle-stress-"

Access: TypeAlias = Callable[[], AbstractAsyncContextManager[Array]]


class MemoryOwner(NamedTuple):
    source: MemorySource
    #: What can be imported: the same bytes, reached in different ways.
    aliases: list[Any]
    #: The bytes, as the owner reads and writes them while no job does.
    access: Access


class Order(NamedTuple):
    scheduler: Scheduler
    nbytes: int
    device: str


def direct(array: Array) -> Access:
    return lambda: contextlib.nullcontext(array)


class _Producer:
    """Another library's tensor: DLPack, and nothing else."""

    def __init__(self, array: Array) -> None:
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@contextlib.asynccontextmanager
async def _heap(order: Order) -> AsyncGenerator[MemoryOwner]:
    memory = np.empty(order.nbytes + mmap.PAGESIZE, np.uint8)
    array = memory[-address_of(memory) % mmap.PAGESIZE :][: order.nbytes]
    foreign = (ctypes.c_ubyte * order.nbytes).from_buffer(array.data)
    yield MemoryOwner(
        MemorySource.MALLOC, [array, array.data, foreign, _Producer(array)], direct(array)
    )


@contextlib.asynccontextmanager
async def _memfd(order: Order) -> AsyncGenerator[MemoryOwner]:
    with open(create_memfd(FILE_PREFIX), "r+b", buffering=0) as file:
        file.truncate(order.nbytes)
        array = np.frombuffer(mmap.mmap(file.fileno(), order.nbytes), np.uint8)
        yield MemoryOwner(MemorySource.SHARED, [file.fileno(), file], direct(array))


@contextlib.asynccontextmanager
async def _file(order: Order) -> AsyncGenerator[MemoryOwner]:
    with tempfile.NamedTemporaryFile(prefix=FILE_PREFIX) as file:
        file.truncate(order.nbytes)
        first, second = (np.memmap(file.name, np.uint8, "r+") for _ in range(2))
        yield MemoryOwner(MemorySource.SHARED, [file.name, first, second], direct(first))


@contextlib.asynccontextmanager
async def _dma_buf(order: Order) -> AsyncGenerator[MemoryOwner]:
    card = dumb_buffers.find_card()
    assert card is not None
    with open(dumb_buffers.create(card, order.nbytes), "r+b", buffering=0) as file:
        array, sync = np.frombuffer(mmap.mmap(file.fileno(), order.nbytes), np.uint8), Sync(file)

        @contextlib.asynccontextmanager
        async def access() -> AsyncGenerator[Array]:
            sync.begin(write=True)
            try:
                yield array
            finally:
                sync.end(write=True)

        yield MemoryOwner(MemorySource.DMA_BUF, [file.fileno()], access)


@contextlib.asynccontextmanager
async def _cl_buffer(order: Order) -> AsyncGenerator[MemoryOwner]:
    scheduler, source = order.scheduler, MemorySource.CL_BUFFER
    async with scheduler.memory.allocate(order.nbytes, np.uint8, source) as handle:
        # A handle is exported from the device that last used it.
        zeros = np.zeros(order.nbytes, np.uint8)
        await scheduler.run(stress_jobs.copy, zeros, out=handle, device=order.device)
        buffer = await handle.export(source)
    async with scheduler.memory.import_(buffer) as view:
        yield MemoryOwner(source, [buffer], view.map)


def kinds_at_hand(
    has_opencl: bool,
) -> Sequence[Callable[[Order], AbstractAsyncContextManager[MemoryOwner]]]:
    kinds = [_heap, _memfd, _file]
    return kinds + [_cl_buffer] * has_opencl + [_dma_buf] * bool(dumb_buffers.find_card())
