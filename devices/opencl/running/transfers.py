"""Copies to, from and within a device's memory."""

import functools
from collections.abc import Callable

import numpy as np

from ....memory.allocation.memory_space import Block, BlockView, is_dense
from ....memory.info import Array, TensorInfo
from ....memory.layout import element_strides
from ....memory.system import MemorySystem
from ....runtime.metrics import now
from ....workloads.ir.dataflow import Dataflow, apply
from ....workloads.ir.primitives import Input
from ....workloads.ir.steps.program import Launchable
from ....workloads.passes.fusion import fuse
from ...commands import Launch, Slots, Transfer
from ...copying import copy_chunk, describe
from ..buffer_space import BufferSpace
from ..executables import GeneratedExecutable
from .bound_launches import BoundLaunches
from .command_batch import CommandBatch, Label

# Up to this size a driver takes ordinary memory as fast as we could stage it.
_DIRECT_UPLOAD_BYTES = 32 << 10


class Transfers:
    """Ordinary memory passes through pinned memory, and strided tensors through dense ones."""

    def __init__(
        self,
        space: BufferSpace,
        system: MemorySystem,
        compile: Callable[[Launchable], GeneratedExecutable],
    ) -> None:
        self._space = space
        self._host = system.host
        self._metrics = system.metrics
        self._compile = compile

    def enqueue(
        self, transfer: Transfer, counted: int | None, batch: CommandBatch, slots: Slots
    ) -> None:
        """The statistics take a copy's bytes, as `counted`, with its first chunk."""
        if counted is not None:
            self._metrics.count_copy(counted)
        source, target, _ = copy = slots.copy_for(transfer)
        if not source.info.size:
            return
        batch.held.append(copy)
        details = functools.partial(describe, copy)
        if source.block.space is target.block.space is self._host:
            copy_chunk(copy, self._space.name, self._metrics)
        elif source.block.space is self._host:
            dense = self._dense_for(target, batch)
            self._upload(source.array(), dense, batch, ("upload", "copy", details))
            if dense is not target:
                self._within(dense, target, batch, details)
        elif target.block.space is self._host:
            dense = self._dense_for(source, batch)
            if dense is not source:
                self._within(source, dense, batch, details)
            self._download(dense, target.array(), batch, ("download", "copy", details))
        else:
            self._within(source, target, batch, details)

    def needs_staging(self, transfer: Transfer, slots: Slots) -> bool:
        """As far as is known: memory that has yet to be allocated for a download is pinned."""
        for place in transfer.places:
            if place.space is self._host and (array := slots.memory[place.slot]) is not None:
                is_small = place is transfer.source and place.info.nbytes <= _DIRECT_UPLOAD_BYTES
                if not is_dense(place.info, place.strides):
                    return True
                if not (array.dtype.isnative and (is_small or self._space.is_pinned(array))):
                    return True
        return False

    def _is_direct(self, array: Array, info: TensorInfo, is_upload: bool) -> bool:
        """Whether the driver can copy from or to the array itself."""
        is_plain = array.flags.c_contiguous and array.dtype == info.dtype
        is_small_upload = is_upload and array.nbytes <= _DIRECT_UPLOAD_BYTES
        return is_plain and (is_small_upload or self._space.is_pinned(array))

    def _upload(self, array: Array, target: BlockView, batch: CommandBatch, label: Label) -> None:
        if not self._is_direct(array, target.info, is_upload=True):
            staged = self._staging(target.info)
            self._copy_on_host(staged, array, label)
            array = staged
        batch.upload(_as_bytes(array), *self._space.bind(target), label)

    def _download(self, source: BlockView, array: Array, batch: CommandBatch, label: Label) -> None:
        if not self._is_direct(array, source.info, is_upload=False):
            staged = self._staging(source.info)
            unstage = functools.partial(self._copy_on_host, array, staged, label)
            batch.after_success = *batch.after_success, unstage
            array = staged
        batch.download(*self._space.bind(source), _as_bytes(array), label)

    def _within(
        self,
        source: BlockView,
        target: BlockView,
        batch: CommandBatch,
        details: Callable[[], dict[str, str]],
    ) -> None:
        if is_dense(source.info, source.strides) and is_dense(target.info, target.strides):
            places = self._space.bind(source), self._space.bind(target)
            batch.move(*places, source.info.nbytes, ("copy", "copy", details))
            return
        source, target = _as_words(source), _as_words(target)
        layouts = tuple(element_strides(view.info, view.strides) for view in (source, target))
        identity = Dataflow((source.info,), (apply(Input(0, source.info)),))
        (step,) = fuse(identity, layouts).steps
        executable = self._compile(step.workload)
        executable.build().block()
        slots = Slots(self._host)
        launch = Launch(executable, (slots.hold(source),), (slots.hold(target),), None)
        BoundLaunches.of(self._space, launch)(batch, slots)

    def _dense_for(self, view: BlockView, batch: CommandBatch) -> BlockView:
        if is_dense(view.info, view.strides):
            return view
        batch.held.append(block := self._space.allocate(view.info.nbytes))
        return BlockView.dense(block, view.info)

    def _staging(self, info: TensorInfo) -> Array:
        pinned = self._space.allocate_pinned(info.nbytes)
        block = self._host.allocate(info.nbytes) if pinned is None else Block(self._host, pinned)
        return BlockView.dense(block, info).array()

    def _copy_on_host(self, target: Array, source: Array, label: Label) -> None:
        start = now()
        np.copyto(target, source)
        if self._metrics.listeners:
            self._metrics.report_since(start, "staging", self._space.name, "copy", label[2]())


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _as_words(view: BlockView) -> BlockView:
    """The same bytes as unsigned integers, which every device can move whatever they mean."""
    dtype = view.info.dtype
    word = min(dtype.alignment, 8)
    info = TensorInfo((*view.info.shape, dtype.itemsize // word), f"u{word}")
    return BlockView(view.block, view.offset, info, (*view.strides, word))
