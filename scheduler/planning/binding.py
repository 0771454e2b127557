"""Binds a job's tensors to a plan's ports: the signature that keys its plans."""

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ...memory.allocation.memory_space import MemorySpace, View, is_dense
from ...memory.extent import Extent
from ...memory.foreign import address_of
from ...memory.info import Array, DType, Shape, Strides, is_array
from ...memory.layout import misfit
from ...memory.ordering.region import Region, any_overlap, origin_of, owner_of, regions_of
from ...memory.system import MemorySystem
from ...runtime.cache import Cache
from ...workloads.ir.dataflow import Call, Constant
from ..tensors import Held
from .plan import Port

#: An array, or a tensor in a storage.
Operand: TypeAlias = Array | Extent

_LARGE_BYTES = 4 << 20
_KEPT_LAYOUTS = 4096
_FRESH_RESULT = Port(frozenset(), is_fresh=True)
_KEPT_RESULT = Port(frozenset(), is_fresh=True, is_keepable=True)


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
    ) -> tuple[list[Any], list[Port], bool]:
        """The operands as they lie now, a port for each input and output, and whether they are
        resident: no page fault on a file, or fence, could hold up whoever touches them.

        With `keeps_results`, those that aren't in `outs` may stay on their device.
        """
        operands: list[Any] = []
        ports: list[Port] = []
        is_resident, has_devices = True, self._device_spaces
        for tensor in (*call.tensors, *outs) if outs else call.tensors:
            operand: Any = tensor if type(tensor) is np.ndarray else self._operand(tensor)
            if type(operand) is Extent:
                port = self._port_of_extent(operand)
                is_resident = is_resident and operand.storage.borrowed is None
            else:
                flags = operand.flags
                if flags.c_contiguous and flags.aligned and operand.dtype.isnative:
                    port = self._dense
                else:
                    port = self._port_of_layout(operand)
                if has_devices and operand.nbytes > _LARGE_BYTES:
                    port = self._with_staging(port, operand)
                if operand.base is not None and _is_mapped(operand):
                    is_resident = False
            operands.append(operand)
            ports.append(port)
        if outs:
            _note_overlaps(operands, ports, call.tensors)
        fresh = _KEPT_RESULT if keeps_results and has_devices else _FRESH_RESULT
        ports += [fresh] * (len(call.dataflow.roots) - len(outs))
        return operands, ports, is_resident

    def _operand(self, tensor: Any) -> Any:
        if type(tensor) is Held:  # an empty one's storage may have closed
            info, extent = tensor.info, tensor.extent
            if not info.size:
                return np.empty(info.shape, info.dtype)
            storage, host = extent.storage, self._system.host
            if storage.location is host and not (storage.borrowed and storage.borrowed.fence):
                return extent.array(storage.block_in(host))  # it has no other copy, and can't move
            return extent
        if type(tensor) is not Constant:
            return np.asarray(tensor)
        if tensor.lasting and self._device_spaces:
            return self._constants.get(tensor) or self._keep(tensor)
        return tensor.array

    def _keep(self, constant: Constant) -> Extent:
        view = View.of(constant.array, self._system.host)
        extent = Extent.zeros(self._system, view.info)
        extent.storage.fill(view.block)
        self._constants[constant] = extent
        return extent

    def _port_of_layout(self, array: Array) -> Port:
        key = array.shape, array.strides, array.dtype, array.flags.aligned
        return self._layouts.get(key) or self._layouts.put(
            key, _port_of_view(View.of(array, self._system.host))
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
        if location is not self._system.host:
            return _stored(_port_of_view(view))
        port = _stored(self._port_of_layout(array := extent.array(view.block)))
        return self._with_staging(port, array) if info.nbytes > _LARGE_BYTES else port


def _stored(port: Port) -> Port:
    return Port(port.spaces, port.strides, port.misfit, is_stored=True)


def _port_of_view(view: View) -> Port:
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
        shared: list[int] = []
        for index, given in enumerate(inputs):
            if type(given) is not Constant and _overlap(output, operands[index]):
                shared.append(index)
        if shared:
            overlaps = tuple((index, _is_same_view(output, operands[index])) for index in shared)
            ports[port] = ports[port]._replace(overlaps=overlaps)
        for index in shared:  # a copy of what the job overwrites would be stale at once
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
