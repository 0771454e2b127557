"""Joins a job's tensors to a plan's ports."""

import mmap
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..memory.extent import Extent
from ..memory.foreign import address_of
from ..memory.info import Array, Strides, TensorInfo, is_array
from ..memory.layout import misfit
from ..memory.region import Region, any_overlap, owner_of, regions_of
from ..memory.source import MemorySource
from ..memory.space import Block, View, is_dense
from ..memory.system import MemorySystem
from ..workloads.dataflow import Constant
from .planning.plan import Port
from .tensors import Held

#: An array, a tensor in a storage, or the type of a result that is yet to be allocated.
Operand: TypeAlias = View | Extent | TensorInfo


class Operands:
    """One for each scheduler, as lasting constants keep their copies on its devices."""

    def __init__(self, system: MemorySystem) -> None:
        self._system = system
        self._on_host = frozenset([system.host])
        # Any thread may fill this: a race costs only a second upload.
        self._constants = weakref.WeakKeyDictionary[Constant, Extent]()

    def of(self, tensor: Any) -> View | Extent:
        if isinstance(tensor, Held):
            if tensor.info.size:
                return tensor.extent
            tensor = np.empty(tensor.info.shape, tensor.info.dtype)  # its storage may have closed
        if not isinstance(tensor, Constant):
            return View.of(tensor, self._system.host)
        if not tensor.lasting:
            return View.of(tensor.array, self._system.host)
        if (extent := self._constants.get(tensor)) is None:
            view = View.of(tensor.array, self._system.host)
            extent = Extent.zeros(self._system, view.info)
            extent.storage.fill(view.block)
            self._constants[tensor] = extent
        return extent

    def ports(
        self, inputs: Sequence[View | Extent], outputs: Sequence[Operand], keeps_results: bool
    ) -> tuple[Port, ...]:
        ports = [self._port(each) for each in inputs]
        given = [each for each in outputs if not isinstance(each, TensorInfo)]
        read = [_regions(each) for each in inputs] if given else []
        for output in outputs:
            if isinstance(output, TensorInfo):
                ports.append(_KEPT_RESULT if keeps_results else _FRESH_RESULT)
                continue
            written = _regions(output)
            overlaps = tuple(
                (index, _is_same_view(output, inputs[index]))
                for index, regions in enumerate(read)
                if any_overlap(written, regions)
            )
            ports.append(self._port(output)._replace(overlaps=overlaps))
            for index, _ in overlaps:  # a copy of what the job overwrites would be stale at once
                ports[index] = ports[index]._replace(is_keepable=False)
        return tuple(ports)

    def _port(self, operand: View | Extent) -> Port:
        strides = None if is_dense(operand.info, operand.strides) else operand.strides
        if isinstance(operand, View):
            return self._fixed_port(operand, strides)
        storage = operand.storage
        if (home := storage.home) is not None:
            return self._fixed_port(operand.view(storage.block_in(home)), strides)
        swapped = None if operand.info.dtype.isnative else "its bytes are in the other order"
        return Port(storage.spaces, strides, swapped, True, operand.is_whole and not swapped)

    def _fixed_port(self, view: View, strides: Strides | None) -> Port:
        space, memory = view.block
        if space is not self._system.host:
            return Port(frozenset([space]), strides, misfit(view))
        needs_staging = memory.size > _LARGE_BYTES and (
            strides is not None
            or not any(each.is_pinned(memory) for each in self._system.device_spaces)
        )
        return Port(self._on_host, strides, misfit(view), needs_staging=needs_staging)


_LARGE_BYTES = 4 << 20
_FRESH_RESULT = Port(frozenset(), is_fresh=True)
_KEPT_RESULT = Port(frozenset(), is_fresh=True, is_keepable=True)


def as_array_at_hand(tensor: Any) -> Array | None:
    """The tensor, if it is an array that can be touched without waiting for a disk."""
    if isinstance(tensor, Constant):
        return tensor.array
    if isinstance(tensor, Held):
        # With its home on the host it has no other copy, and so needs no claim.
        storage = tensor.extent.storage
        is_plain = storage.home is storage.system.host and storage.source is MemorySource.MALLOC
        if not (is_plain and tensor.info.size):
            return None
        tensor = tensor.extent.view(storage.block_in(storage.system.host)).array()
    if is_array(tensor) and (tensor.base is None or not isinstance(owner_of(tensor), mmap.mmap)):
        return tensor
    return None


def _regions(operand: View | Extent) -> list[Region]:
    return operand.regions() if isinstance(operand, Extent) else regions_of(operand.array())


def _is_same_view(one: View | Extent, other: View | Extent) -> bool:
    same_layout = (one.info, one.strides) == (other.info, other.strides)
    return same_layout and _first_element(one) == _first_element(other)


def _first_element(operand: View | Extent) -> object:
    if isinstance(operand, Extent):
        host = operand.storage.system.host
        if operand.storage.home is not host:
            return operand.storage, operand.offset
        block: Block = operand.storage.block_in(host)
    else:
        block = operand.block
    return address_of(block.memory) + operand.offset
