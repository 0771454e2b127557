"""Binds a job's tensors to a plan's ports: the signature that keys its plans."""

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...memory.allocation.memory_space import BlockView, MemorySpace, is_dense
from ...memory.extent import Extent
from ...memory.info import Array, DType, Shape, Strides, is_array
from ...memory.layout import misfit
from ...memory.ordering.region import Region, any_overlap, origin_of, owner_of, regions_of
from ...memory.spans import address_of
from ...memory.system import MemorySystem
from ...runtime.cache import Cache
from ...workloads.ir.dataflow import Call, Constant
from ..tensors import Held
from .port import Port

#: An array, or a tensor in a storage.
Operand: TypeAlias = Array | Extent

_LARGE_BYTES = 4 << 20
_KEPT_LAYOUTS = 4096
_ARRAY: Any = np.ndarray
#: The bits of `flags.num` for C order and alignment, which NumPy's C interface fixes.
_DENSE_ALIGNED = 0x101
_FRESH_RESULT = [Port(frozenset(), is_fresh=True)]
_KEPT_RESULT = [Port(frozenset(), is_fresh=True, is_keepable=True)]


class Binder:
    """One for each scheduler, as lasting constants keep their copies on its devices.

    Any thread may fill the caches: a race costs only a second upload.
    """

    def __init__(self, system: MemorySystem) -> None:
        self._system = system
        self._device_spaces = system.device_spaces
        self._on_host = frozenset([system.host])
        self._dense = Port(self._on_host)
        self._whole = functools.cache(_port_of_whole)
        self._layouts = Cache[tuple[Shape, Strides, DType, bool], Port](_KEPT_LAYOUTS)
        self._constants = weakref.WeakKeyDictionary[Constant, Extent]()

    def bind(
        self, call: Call, outs: Sequence[Any], keeps_results: bool
    ) -> tuple[list[Any], list[Port]]:
        """The operands as they lie now, and a port for each input and output.

        With `keeps_results`, those that aren't in `outs` may stay on their device.
        """
        operands: list[Any] = []
        ports: list[Port] = []
        for tensor in (*call.tensors, *outs) if outs else call.tensors:
            if type(tensor) is not _ARRAY and type(tensor := self._operand(tensor)) is Extent:
                port = self._port_of_extent(tensor)
            else:
                is_plain = tensor.flags.num & _DENSE_ALIGNED == _DENSE_ALIGNED
                port = self._dense if is_plain and tensor.dtype.isnative else self._port_of(tensor)
                if self._device_spaces and tensor.nbytes > _LARGE_BYTES:
                    port = self._with_staging(port, tensor)
                if tensor.base is not None and _is_mapped(tensor):
                    port = port._replace(may_stall=True)
            operands.append(tensor)
            ports.append(port)
        if outs:
            _note_overlaps(operands, ports, call.tensors)
        fresh = _KEPT_RESULT if keeps_results and self._device_spaces else _FRESH_RESULT
        return operands, ports + fresh * (len(call.dataflow.roots) - len(outs))

    def _operand(self, tensor: Any) -> Any:
        if type(tensor) is Held:
            info, extent = tensor.info, tensor.extent
            if not info.size:  # its storage may have closed
                return np.empty(info.shape, info.dtype)
            storage, host = extent.storage, self._system.host
            if storage.location is host and not storage.is_fenced:
                return extent.array(storage.block_in(host))  # it has no other copy, and can't move
            return extent
        if type(tensor) is not Constant:
            return np.asarray(tensor)
        if tensor.lasting and self._device_spaces:
            return self._constants.get(tensor) or self._keep(tensor)
        return tensor.array

    def _keep(self, constant: Constant) -> Extent:
        view = BlockView.of(constant.array, self._system.host)
        extent = Extent.zeros(self._system, view.info)
        extent.storage.fill(view.block)
        self._constants[constant] = extent
        return extent

    def _port_of(self, array: Array) -> Port:
        key = array.shape, array.strides, array.dtype, array.flags.aligned
        return self._layouts.get(key) or self._layouts.put(
            key, _port_of_view(BlockView.of(array, self._system.host))
        )

    def _with_staging(self, port: Port, array: Array) -> Port:
        separate = [each for each in self._device_spaces if not each.shares_host]
        is_direct = port.strides is None and any(each.is_pinned(array) for each in separate)
        return port._replace(needs_staging=True) if separate and not is_direct else port

    def _port_of_extent(self, extent: Extent) -> Port:
        storage, _, info, strides = extent
        if (location := storage.location) is None:
            if info.dtype.isnative and extent.is_whole:
                return self._whole(storage.spaces)
            swapped = None if info.dtype.isnative else "its byte order isn't native"
            return Port(
                storage.spaces,
                None if is_dense(info, strides) else strides,
                swapped,
                True,
                is_stored=True,
            )
        view = extent.view(storage.block_in(location))
        port = _port_of_view(view)._replace(is_stored=True, may_stall=storage.is_fenced)
        is_large = location is self._system.host and info.nbytes > _LARGE_BYTES
        return self._with_staging(port, extent.array(view.block)) if is_large else port


def _port_of_view(view: BlockView) -> Port:
    strides = None if is_dense(view.info, view.strides) else view.strides
    return Port(frozenset([view.block.space]), strides, misfit(view))


def _port_of_whole(spaces: frozenset[MemorySpace]) -> Port:
    """That of a tensor which fills a storage with no location yet."""
    return Port(spaces, is_movable=True, is_keepable=True, is_stored=True)


def is_resident_array(value: Any) -> bool:
    """Whether it is an array that can be touched without waiting for a disk."""
    return is_array(value) and not _is_mapped(value)


def _is_mapped(array: Array) -> bool:
    return isinstance(owner_of(array), mmap.mmap)


def _note_overlaps(operands: list[Operand], ports: list[Port], inputs: Sequence[Any]) -> None:
    for port in range(len(inputs), len(operands)):
        output = operands[port]
        for index, given in enumerate(inputs):
            if type(given) is not Constant and _overlap(output, operands[index]):
                shared = index, _is_same_view(output, operands[index])
                ports[port] = ports[port]._replace(overlaps=(*ports[port].overlaps, shared))
                # A copy of what the job overwrites would be stale at once.
                ports[index] = ports[index]._replace(is_keepable=False)


def _overlap(one: Operand, other: Operand) -> bool:
    if one is other:
        return isinstance(one, Extent) or one.size > 0
    if isinstance(one, Extent) and isinstance(other, Extent):
        is_seen = (
            one.storage.location or other.storage.location
        )  # only then can two share their bytes
        if one.storage is not other.storage and not is_seen:
            return False
    elif not (isinstance(one, Extent) or isinstance(other, Extent) or _may_overlap(one, other)):
        return False
    return any_overlap(_regions(one), _regions(other))


def _may_overlap(one: Array, other: Array) -> bool:
    if one.base is None and other.base is None:  # each owns its memory
        return False
    # Apart in the address space, they can still be two mappings of one file.
    return np.may_share_memory(one, other) or bool(origin_of(one) and origin_of(other))


def _regions(operand: Operand) -> list[Region]:
    return operand.regions() if isinstance(operand, Extent) else regions_of(operand)


def _is_same_view(one: Operand, other: Operand) -> bool:
    return one is other or _layout(one) == _layout(other)


def _layout(operand: Operand) -> tuple[object, ...]:
    if isinstance(operand, Extent):
        storage, host = operand.storage, operand.storage.system.host
        if storage.location is not host:
            return operand
        operand = operand.array(storage.block_in(host))
    return address_of(operand), operand.shape, operand.strides, operand.dtype
