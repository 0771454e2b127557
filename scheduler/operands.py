"""Joins a job's tensors to a plan's ports."""

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..memory.allocation.memory_space import Block, MemorySpace, View, is_dense
from ..memory.extent import Extent
from ..memory.foreign import address_of
from ..memory.info import Array, TensorInfo, is_array, known_info
from ..memory.kinds import MemorySource
from ..memory.layout import misfit
from ..memory.ordering.region import Region, any_overlap, owner_of, regions_of
from ..memory.system import MemorySystem
from ..workloads.ir.dataflow import Call, Constant
from .planning.plan import Port
from .tensors import Held

#: An array, a tensor in a storage, or the type of a result that is yet to be allocated.
Operand: TypeAlias = View | Extent | TensorInfo

_LARGE_BYTES = 4 << 20
_FRESH_RESULT = Port(frozenset(), is_fresh=True)
_KEPT_RESULT = Port(frozenset(), is_fresh=True, is_keepable=True)


class Operands(NamedTuple):
    """A job's inputs and then its outputs, as they lie at one moment."""

    tensors: Sequence[Operand]
    ports: tuple[Port, ...]
    #: Whether no page fault on a file, or fence, could hold up whoever touches or frees them.
    are_at_hand: bool

    def extent(self, port: int) -> Extent:
        extent = self.tensors[port]
        assert isinstance(extent, Extent)
        return extent


class Surveyor:
    """One for each scheduler, as lasting constants keep their copies on its devices."""

    def __init__(self, system: MemorySystem) -> None:
        self._system = system
        self._on_host = frozenset([system.host])
        self._plain = Port(self._on_host)
        self._whole = functools.cache(_port_of_whole)
        self._separate = [each for each in system.device_spaces if not each.shares_host]
        # Any thread may fill this: a race costs only a second upload.
        self._constants = weakref.WeakKeyDictionary[Constant, Extent]()

    def survey(self, call: Call, outs: Sequence[Any], keeps_results: bool) -> Operands:
        """With `keeps_results`, those that aren't in `outs` may stay on their device."""
        tensors: list[Any] = []
        ports: list[Port] = []
        are_at_hand = True
        for tensor in (*call.tensors, *outs):
            if type(tensor) is Constant and tensor.lasting:
                operand = self._constants.get(tensor) or self._keep(tensor)
                port = self._whole(operand.storage.spaces)
            elif type(tensor) is Held and tensor.info.size:
                operand, port = tensor.extent, self._port_of_extent(tensor.extent)
                if operand.storage.borrowed is not None:
                    are_at_hand &= as_array_at_hand(tensor) is not None
            else:
                array: Array = tensor if type(tensor) is np.ndarray else _as_array(tensor)
                operand, port = self._of_array(array)
                are_at_hand &= array.base is None or not _is_mapped(array)
            tensors.append(operand)
            ports.append(port)
        if outs:
            _note_overlaps(tensors, ports, call.tensors)
        fresh = [root.info for root in call.dataflow.roots[len(outs) :]]
        keeps = keeps_results and self._system.device_spaces
        ports += [_KEPT_RESULT if keeps else _FRESH_RESULT] * len(fresh)
        tensors += fresh
        return Operands(tensors, tuple(ports), are_at_hand)

    def _keep(self, constant: Constant) -> Extent:
        view = View.of(constant.array, self._system.host)
        extent = Extent.zeros(self._system, view.info)
        extent.storage.fill(view.block)
        self._constants[constant] = extent
        return extent

    def _of_array(self, array: Array) -> tuple[View, Port]:
        flags, dtype, host = array.flags, array.dtype, self._system.host
        is_plain = flags.c_contiguous and flags.aligned and dtype.isnative
        if not is_plain or (self._separate and array.nbytes > _LARGE_BYTES):
            view = View.of(array, host)
            return view, self._port_of_view(view)
        block = Block(host, array.ravel().view(np.uint8))
        return View(block, 0, known_info(array.shape, dtype), array.strides), self._plain

    def _port_of_extent(self, extent: Extent) -> Port:
        storage, _, info, strides = extent
        if (home := storage.location) is not None:
            return self._port_of_view(extent.view(storage.block_in(home)))
        if info.dtype.isnative and extent.is_whole:
            return self._whole(storage.spaces)
        swapped = None if info.dtype.isnative else "its bytes are in the other order"
        return Port(storage.spaces, None if is_dense(info, strides) else strides, swapped, True)

    def _port_of_view(self, view: View) -> Port:
        space, memory = view.block
        strides = None if is_dense(view.info, view.strides) else view.strides
        if space is not self._system.host:
            return Port(frozenset([space]), strides, misfit(view))
        needs_staging = memory.size > _LARGE_BYTES and (
            strides is not None or not any(each.is_pinned(memory) for each in self._separate)
        )
        return Port(self._on_host, strides, misfit(view), needs_staging=needs_staging)


def _port_of_whole(spaces: frozenset[MemorySpace]) -> Port:
    """That of a tensor which fills a storage with no home."""
    return Port(spaces, is_movable=True, is_keepable=True)


def _as_array(tensor: Any) -> Array:
    if type(tensor) is Held:  # an empty one, whose storage may have closed
        return np.empty(tensor.info.shape, tensor.info.dtype)
    return np.asarray(tensor.array if type(tensor) is Constant else tensor)


def as_array_at_hand(tensor: Any) -> Array | None:
    """The tensor, if it is an array that can be touched without waiting for a disk."""
    if isinstance(tensor, Constant):
        return tensor.array
    if isinstance(tensor, Held):
        # With its home on the host it has no other copy, and so needs no claim.
        storage = tensor.extent.storage
        is_plain = storage.location is storage.system.host and storage.source is MemorySource.MALLOC
        if not (is_plain and tensor.info.size):
            return None
        tensor = tensor.extent.view(storage.block_in(storage.system.host)).array()
    return tensor if is_array(tensor) and (tensor.base is None or not _is_mapped(tensor)) else None


def _is_mapped(array: Array) -> bool:
    return isinstance(owner_of(array), mmap.mmap)


def _note_overlaps(tensors: list[View | Extent], ports: list[Port], inputs: Sequence[Any]) -> None:
    changeable = [index for index, each in enumerate(inputs) if type(each) is not Constant]
    for port in range(len(inputs), len(tensors)):
        output = tensors[port]
        shared = [index for index in changeable if _overlap(output, tensors[index])]
        if shared:
            overlaps = tuple((index, _is_same_view(output, tensors[index])) for index in shared)
            ports[port] = ports[port]._replace(overlaps=overlaps)
        for index in shared:  # a copy of what the job overwrites would be stale at once
            ports[index] = ports[index]._replace(is_keepable=False)


def _overlap(one: View | Extent, other: View | Extent) -> bool:
    if isinstance(one, Extent) and isinstance(other, Extent):
        is_seen = (
            one.storage.location or other.storage.location
        )  # only then can two share their bytes
        if one.storage is not other.storage and not is_seen:
            return False
    return any_overlap(_regions(one), _regions(other))


def _regions(operand: View | Extent) -> list[Region]:
    return operand.regions() if isinstance(operand, Extent) else regions_of(operand.array())


def _is_same_view(one: View | Extent, other: View | Extent) -> bool:
    same_layout = (one.info, one.strides) == (other.info, other.strides)
    return same_layout and _first_element(one) == _first_element(other)


def _first_element(operand: View | Extent) -> object:
    if isinstance(operand, Extent):
        host = operand.storage.system.host
        if operand.storage.location is not host:
            return operand.storage, operand.offset
        block: Block = operand.storage.block_in(host)
    else:
        block = operand.block
    return address_of(block.memory) + operand.offset
