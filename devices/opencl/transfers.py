"""Copies to, from and within a device's memory."""

import functools
from collections.abc import Callable

import numpy as np

from ...memory.allocation.memory_space import Block, View, is_dense
from ...memory.info import Array, TensorInfo
from ...memory.layout import element_strides
from ...memory.system import MemorySystem
from ...runtime.metrics import now
from ...workloads.ir.dataflow import Dataflow, apply
from ...workloads.ir.primitives import Input
from ...workloads.ir.program import Launchable
from ...workloads.passes.fusion import fuse
from ..commands import Copy, Launch, Slots, Transfer
from ..copying import describe
from .burst import Burst
from .chain import Chain, Label
from .executables import Generated
from .space import BufferSpace

# Up to this size a driver takes ordinary memory as fast as we could stage it.
_DIRECT_UPLOAD_BYTES = 32 << 10


class Transfers:
    """Ordinary memory passes through pinned memory, and strided tensors through dense ones."""

    def __init__(
        self, space: BufferSpace, system: MemorySystem, compile: Callable[[Launchable], Generated]
    ) -> None:
        self._space = space
        self._host = system.host
        self._metrics = system.metrics
        self._compile = compile

    def enqueue(self, copy: Copy, chain: Chain) -> None:
        source, target = copy.source, copy.target
        if not source.info.size:
            return
        chain.held.append(copy)
        details = functools.partial(describe, copy)
        if source.block.space is self._host:
            dense = self._dense_for(target, chain)
            self._upload(source.array(), dense, chain, ("upload", "copy", details))
            if dense is not target:
                self._within(dense, target, chain, details)
        elif target.block.space is self._host:
            dense = self._dense_for(source, chain)
            if dense is not source:
                self._within(source, dense, chain, details)
            self._download(dense, target.array(), chain, ("download", "copy", details))
        else:
            self._within(source, target, chain, details)

    def is_direct_upload(self, transfer: Transfer, slots: Slots) -> bool:
        source, target = transfer.places
        if source.space is not self._host or not is_dense(target.info, target.strides):
            return False
        return self._needs_no_staging(slots.view(source).array(), target.info)

    def _needs_no_staging(self, array: Array, info: TensorInfo) -> bool:
        is_plain = array.flags.c_contiguous and array.dtype == info.dtype
        return is_plain and (array.nbytes <= _DIRECT_UPLOAD_BYTES or self._space.is_pinned(array))

    def _upload(self, array: Array, target: View, chain: Chain, label: Label) -> None:
        if not self._needs_no_staging(array, target.info):
            staged = self._staging(target.info)
            self._copy_on_host(staged, array, label)
            array = staged
        chain.upload(_as_bytes(array), *self._space.bind(target), label)

    def _download(self, source: View, array: Array, chain: Chain, label: Label) -> None:
        is_plain = array.flags.c_contiguous and array.dtype == source.info.dtype
        if not (is_plain and self._space.is_pinned(array)):
            staged = self._staging(source.info)
            chain.afterwards.append(functools.partial(self._copy_on_host, array, staged, label))
            array = staged
        chain.download(*self._space.bind(source), _as_bytes(array), label)

    def _within(
        self, source: View, target: View, chain: Chain, details: Callable[[], dict[str, str]]
    ) -> None:
        if is_dense(source.info, source.strides) and is_dense(target.info, target.strides):
            places = self._space.bind(source), self._space.bind(target)
            chain.move(*places, source.info.nbytes, ("copy", "copy", details))
            return
        source, target = _as_words(source), _as_words(target)
        layouts = tuple(element_strides(view.info, view.strides) for view in (source, target))
        identity = Dataflow((source.info,), (apply(Input(0, source.info)),))
        (step,) = fuse(identity, layouts).steps
        executable = self._compile(step.workload)
        executable.build().block()
        slots = Slots(self._host)
        operation = Launch(executable, (slots.hold(source),), (slots.hold(target),), None)
        Burst.of(self._space, operation)(chain, slots)

    def _dense_for(self, view: View, chain: Chain) -> View:
        if is_dense(view.info, view.strides):
            return view
        chain.held.append(block := self._space.allocate(view.info.nbytes))
        return View.dense(block, view.info)

    def _staging(self, info: TensorInfo) -> Array:
        pinned = self._space.allocate_pinned(info.nbytes)
        block = self._host.allocate(info.nbytes) if pinned is None else Block(self._host, pinned)
        return View.dense(block, info).array()

    def _copy_on_host(self, target: Array, source: Array, label: Label) -> None:
        start = now()
        np.copyto(target, source)
        if self._metrics.listeners:
            self._metrics.report_since(start, "staging", self._space.name, "copy", label[2]())


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _as_words(view: View) -> View:
    """The same bytes as unsigned integers, which every device can move whatever they mean."""
    dtype = view.info.dtype
    word = min(dtype.alignment, 8)
    info = TensorInfo((*view.info.shape, dtype.itemsize // word), f"u{word}")
    return View(view.block, view.offset, info, (*view.strides, word))
