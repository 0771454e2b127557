"""An extent: the part of a storage that one tensor occupies. Each handle refers to one."""

import contextlib
from collections.abc import AsyncGenerator
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from ..errors import ValidationError
from .allocation.memory_space import (
    HOUSEKEEPING,
    Block,
    BlockView,
    DeviceSpace,
    JobContext,
    is_dense,
)
from .info import Array, Strides, TensorInfo, dense_strides
from .kinds import MemorySource
from .ordering.region import Region, region_at
from .spans import UNBACKED_BASE, address_of, unbacked_array
from .storage import Storage
from .system import MemorySystem

_BASIC_INDICES = (int, np.integer, slice, EllipsisType, type(None))


class Extent(NamedTuple):
    storage: Storage
    #: The offset and the strides are in bytes.
    offset: int
    info: TensorInfo
    strides: Strides

    @classmethod
    def zeros(
        cls, system: MemorySystem, info: TensorInfo, source: MemorySource = MemorySource.MALLOC
    ) -> "Extent":
        strides = dense_strides(info.shape, info.dtype.itemsize)
        return cls(Storage(system, info.nbytes, source), 0, info, strides)

    @property
    def is_whole(self) -> bool:
        return self.info.nbytes == self.storage.nbytes and is_dense(self.info, self.strides)

    def view(self, block: Block) -> BlockView:
        return BlockView(block, self.offset, self.info, self.strides)

    def array(self, block: Block) -> Array:
        """The tensor in a block on the host. It has elements."""
        _, offset, info, strides = self
        return np.ndarray(info.shape, info.dtype, block.memory, offset, strides)

    def regions(self) -> list[Region]:
        shape, itemsize = self.info.shape, self.info.dtype.itemsize
        if 0 in shape:
            return []
        return [
            region_at(identity, start + self.offset, shape, self.strides, itemsize)
            for identity, start in self.storage.names
        ]

    def storage_regions(self) -> list[Region]:
        nbytes = self.storage.nbytes
        names = self.storage.names if nbytes else ()
        return [region_at(identity, start, (nbytes,), (1,), 1) for identity, start in names]

    def part(self, index: Any) -> "Extent":
        indices: tuple[Any, ...] = np.index_exp[index]
        for each in indices:
            if isinstance(each, bool) or not isinstance(each, _BASIC_INDICES):
                raise ValidationError(
                    f"a handle's index can be integers, slices, ... and None, not {each!r}:"
                    " anything else would copy, so do it in a pipeline"
                )
        if not any(each is ... for each in indices):
            indices = (*indices, ...)  # without it, an all-integer index would read an element
        dtype = self.info.dtype
        part = unbacked_array(self.offset, self.info.shape, self.strides, dtype.itemsize)[indices]
        offset = address_of(part) - UNBACKED_BASE if part.size else self.offset
        return Extent(self.storage, offset, TensorInfo(part.shape, dtype), part.strides)

    @contextlib.asynccontextmanager
    async def on_host(self, write: bool, job_context: JobContext) -> AsyncGenerator[Array]:
        """Yields the tensor as a host array. The caller's access to it must have begun."""
        storage, system = self.storage, self.storage.system
        if not self.info.size:  # an empty tensor isn't ordered, so its storage may have closed
            yield np.empty(self.info.shape, self.info.dtype)
            return
        async with storage.fenced(write, job_context):
            if isinstance(location := storage.location, DeviceSpace):
                block = await system.background.call(
                    system.allocate_for_transfers, self.info.nbytes
                )
                original, stand_in = (
                    self.view(storage.block_in(location)),
                    BlockView.dense(block, self.info),
                )
                await location.copy(original, stand_in, job_context)
                try:
                    yield stand_in.array(write)
                finally:
                    if write:
                        await location.copy(stand_in, original, HOUSEKEEPING)
                return
            block = await storage.claim_on_host(write)
            try:
                yield self.view(block).array(write)
            finally:
                storage.unclaim(system.host, write)
