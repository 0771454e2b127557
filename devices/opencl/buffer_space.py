"""A device's own memory, and the pinned host memory that feeds it."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import MemoryExportError, MemoryImportError
from ...memory.allocation.host_space import Pages, lease_behind, leased_bytes
from ...memory.allocation.memory_space import (
    Block,
    BlockView,
    Borrowed,
    DeviceSpace,
    JobContext,
    Name,
)
from ...memory.allocation.pool import Pool
from ...memory.info import Array, TensorInfo, reach
from ...memory.kinds import MemorySource
from ...memory.ordering.region import ADDRESSES
from ...memory.spans import address_of
from ...memory.system import MemorySystem
from ...runtime.completion import Completion
from ..commands import Slots, Transfer
from .driver import cl, driver_errors
from .quirks import host_memory
from .quirks.waiting import doze_until

# Pinning is so slow that it pays to keep such memory for longer.
_PINNED_LINGER_SECONDS = 20.0
#: By whether the memory is writable.
_IN_PLACE = {
    False: cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_ONLY,
    True: cl.mem_flags.USE_HOST_PTR | cl.mem_flags.READ_WRITE,
}


class _NoMorePinned(Exception):
    pass


class BufferMemory(NamedTuple):
    buffer: Any
    #: What keeps a pooled buffer from being handed out again.
    lease: object = None


class BufferSpace(DeviceSpace):
    def __init__(
        self,
        name: str,
        context: Any,
        device: Any,
        shares_host: bool,
        system: MemorySystem,
        transfer: Callable[[Transfer, Slots, JobContext], Completion[None]],
        may_free: Callable[[], bool],
    ) -> None:
        self.name = name
        self.shares_host = shares_host
        #: Whether what kernels write to host memory gets there only by `CommandBatch.write_back`.
        self.needs_write_back = shares_host and host_memory.may_keep_copies(device)
        # The rest is for idle pooled buffers, the driver, and other programs.
        self.capacity = device.global_mem_size * 3 // 4
        self.largest_block = device.max_mem_alloc_size
        #: Sub-buffers start at multiples of this.
        self.alignment = device.mem_base_addr_align // 8
        self._context = context
        self._host = system.host
        self._transfer = transfer
        #: For what belongs to no job, such as pinning.
        self.spare_queue = cl.CommandQueue(context, device)
        max_idle = min(self.capacity // 5, system.budget.limit or self.capacity)
        self._buffers = Pool(self._create_buffer, system.reaper, max_idle, may_free=may_free)
        # Pinned pages can't be swapped, and users may keep any number of results.
        self._max_pinned = system.host.largest_block // 4
        self._pinned_sizes: dict[object, int] = {}
        max_idle = min(self._max_pinned, system.budget.limit or self._max_pinned)
        self._pinned = Pool(self._pin, system.reaper, max_idle, _PINNED_LINGER_SECONDS, may_free)

    def allocate(self, nbytes: int) -> Block:
        if nbytes > self.largest_block * 7 // 8:  # the pool's rounding could exceed the limit
            return Block(self, BufferMemory(self._create_buffer(nbytes)))
        lease = self._buffers.lease(nbytes)
        return Block(self, BufferMemory(lease.memory, lease))

    def allocate_pinned(self, nbytes: int) -> Array | None:
        if self.shares_host:
            return None
        try:
            return leased_bytes(self._pinned.lease(nbytes), nbytes)
        except (_NoMorePinned, cl.Error):
            return None

    def would_pin(self, nbytes: int) -> bool:
        return not (self.shares_host or self._pinned.has_idle(nbytes))

    def is_pinned(self, array: Array) -> bool:
        lease = lease_behind(array)
        return lease is not None and lease.pool is self._pinned

    def allocate_to_give(self, nbytes: int) -> Borrowed:
        borrowed = self.adopt(self._create_buffer(nbytes))
        assert borrowed is not None
        return borrowed

    def copy(
        self, source: BlockView, target: BlockView, job_context: JobContext
    ) -> Completion[None]:
        reason = "the tensor is needed on the " + (
            "device" if target.block.space is self else "host"
        )
        slots = Slots(self._host)
        return self._transfer(
            Transfer(slots.hold(source), slots.hold(target), reason), slots, job_context
        )

    def adopt(self, obj: Any) -> Borrowed | None:
        is_array = hasattr(obj, "base_data")
        buffer = obj.base_data if is_array else obj
        if not isinstance(buffer, cl.MemoryObjectHolder):
            return None
        with driver_errors("importing a buffer"):
            if buffer.get_info(cl.mem_info.CONTEXT) != self._context:
                return None
            if buffer.get_info(cl.mem_info.TYPE) != cl.mem_object_type.BUFFER:
                raise MemoryImportError("an OpenCL image isn't a buffer")
            flags = buffer.get_info(cl.mem_info.FLAGS)
            # A reference of our own, since the user may release theirs.
            own = cl.Buffer.from_int_ptr(buffer.int_ptr, retain=True)
        block = Block(self, BufferMemory(own, obj))
        info = TensorInfo(obj.shape, obj.dtype) if is_array else None
        return Borrowed(
            block,
            own.size,
            MemorySource.CL_BUFFER,
            writable=not flags & cl.mem_flags.READ_ONLY,
            view=info and BlockView(block, obj.offset, info, tuple(obj.strides)),
            names=_names_of(own),
            fence=_PendingEvents(obj) if is_array else None,
        )

    def expose(self, view: BlockView) -> object:
        with driver_errors("exporting a buffer"):
            buffer, offset = self.bind(view)
            if not offset and buffer.size == view.info.nbytes:
                return buffer
            if part := self.sub_buffer(buffer, offset, view.info.nbytes):
                return part
        raise MemoryExportError(
            f"a buffer must start at a multiple of {self.alignment} bytes on {self.name},"
            f" and this tensor starts at {offset}"
        )

    def bind(self, view: BlockView) -> tuple[Any, int]:
        """A buffer that holds the view, and the offset of its first element in bytes."""
        if view.block.space is self:
            return view.block.memory.buffer, view.offset
        low, high = reach(view.info.shape, view.strides, view.info.dtype.itemsize)
        return self.wrap(view.block.memory[view.offset + low : view.offset + high]), -low

    def wrap(self, memory: Array) -> Any:
        """A buffer that uses this host memory in place."""
        return cl.Buffer(self._context, _IN_PLACE[memory.flags.writeable], 0, memory)

    def sub_buffer(self, buffer: Any, offset: int, nbytes: int) -> Any | None:
        if offset % self.alignment:
            return None
        if (parent := buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)) is not None:
            buffer, offset = parent, offset + buffer.get_info(cl.mem_info.OFFSET)
        return buffer.get_sub_region(offset, nbytes)

    def _create_buffer(self, nbytes: int) -> Any:
        with driver_errors(f"allocating {nbytes:,} bytes on {self.name}"):
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def _pin(self, nbytes: int) -> Pages:
        if sum(self._pinned_sizes.copy().values()) + nbytes > self._max_pinned:
            self._pinned.trim(0)
            if sum(self._pinned_sizes.copy().values()) + nbytes > self._max_pinned:
                raise _NoMorePinned
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        array, _ = cl.enqueue_map_buffer(self.spare_queue, buffer, access, 0, (nbytes,), np.uint8)
        self._pinned_sizes[key := object()] = nbytes
        weakref.finalize(array, self._pinned_sizes.pop, key)
        return Pages.of(array)


def _names_of(buffer: Any) -> list[Name]:
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    root, start = (buffer, 0) if parent is None else (parent, buffer.get_info(cl.mem_info.OFFSET))
    names: list[Name] = [(("buffer", root.int_ptr), start)]
    if root.get_info(cl.mem_info.FLAGS) & cl.mem_flags.USE_HOST_PTR:
        names.append((ADDRESSES, address_of(root.get_host_array((1,), np.uint8)) + start))
    return names


class _PendingEvents:
    """Waits for what the user's own queue has yet to do to a `pyopencl.array.Array`."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def begin(self, write: bool) -> None:
        with driver_errors("waiting for an imported array's events"):
            if self._array.queue is not None:
                self._array.queue.flush()
            for event in list(self._array.events):
                # Asking after an event doesn't flush its queue, which needn't be the array's.
                is_queued = event.command_execution_status == cl.command_execution_status.QUEUED
                if is_queued and event.command_queue is not None:
                    event.command_queue.flush()
                doze_until(event)

    def end(self, write: bool) -> None:
        pass
