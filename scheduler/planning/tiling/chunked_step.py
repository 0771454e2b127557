"""Sends a step through a device in chunks, so that its copies overlap and its memory is small."""

import functools
from collections import deque
from collections.abc import Collection, Sequence

from ....devices.commands import Place, Transfer
from ....devices.device import Device
from ....memory.allocation.memory_space import is_dense
from ....memory.info import TensorInfo, dense_strides
from ....workloads.ir.steps.program import Step
from ....workloads.passes.chunking import Chunk, Chunking, OperandSlice, split_into_chunks
from ....workloads.reference.dtypes import part_of
from ..builder import Builder, Located


def add_streamed(
    builder: Builder, step: Step, device: Device, chunk_bytes: int, depth: int
) -> None:
    """Adds the step with `depth` chunks in flight, or whole if it can't be cut or needn't be."""
    operands = (*step.inputs, *step.outputs)
    staged = {
        position: reason
        for position, buffer in enumerate(operands)
        if (reason := _staging_reason(builder, step, buffer, device))
    }
    infos = [builder.program.buffers[buffer].info for buffer in operands]
    found = _cut(step, infos, staged, chunk_bytes)
    for position, buffer in enumerate(step.inputs):
        is_kept = found and position in staged and builder.may_keep(buffer, device.space)
        if found and is_kept and not _tiles(found.chunks, position, infos[position]):
            del staged[position]  # it is to stay on the device, so it goes there whole
            found = _cut(step, infos, staged, chunk_bytes)
    if found is None:
        builder.add_whole(step, device)
        return

    stream = _Stream(builder, step, device, staged, found.chunks, found.temporaries)
    ends = deque[int]()
    if device.overwrites_gaps:  # chunks that ran at once would undo each other's part of an output
        depth = 1
    for chunk in found.chunks:
        ends.append(stream.add(chunk, [ends[-depth]] if len(ends) >= depth else []))
    if found.finish is not None:
        ends.append(stream.add(found.finish, list(ends)))
    builder.chunk_count += len(found.chunks)
    builder.wrote(step.outputs, ends)


def _cut(
    step: Step, infos: Sequence[TensorInfo], staged: Collection[int], chunk_bytes: int
) -> Chunking | None:
    is_worth_it = sum(infos[position].nbytes for position in staged) > chunk_bytes
    return split_into_chunks(step.workload, chunk_bytes, frozenset(staged)) if is_worth_it else None


def _tiles(chunks: Sequence[Chunk], operand: int, info: TensorInfo) -> bool:
    """Whether the operand's tiles are runs that cover each of its elements once."""
    tiles = [each for chunk in chunks for each in chunk.inputs if each.operand == operand]
    if len(set(tiles)) == 1 and len(tiles) == len(chunks):
        del tiles[1:]
    covered = 0
    for tile in sorted(tiles, key=lambda tile: tile.offset):
        run = TensorInfo(tile.shape or (), "u1")
        if tile.offset != covered or not is_dense(run, tile.strides):
            return False
        covered += run.size
    return covered * part_of(info.dtype).itemsize == info.nbytes


def _staging_reason(builder: Builder, step: Step, buffer: int, device: Device) -> str | None:
    """Why an operand must pass through the chunks' own memory, if it must and can."""
    host = builder.site.host
    if buffer in step.inputs or buffer in builder.held:
        place = builder.locate(buffer, device)[0].place
        if place.space is not host or builder.usable(buffer, device):
            return None
        reason = builder.obstacle(buffer, place, device)
    elif not builder.is_port(buffer):
        return None if device.space is host else "it is too large to stay on the device"
    else:
        place = builder.peek(buffer, device)
        is_free = builder.may_overwrite(buffer, step) and place.space is host
        reason = is_free and builder.obstacle(buffer, place, device)
        if builder.may_keep(buffer, device.space):
            return None
    # Tiles count in the kernel's elements, so the operand must be laid out as it expects.
    return reason if reason and builder.has_layout(buffer, place) else None


class _Stream:
    def __init__(
        self,
        builder: Builder,
        step: Step,
        device: Device,
        staged: dict[int, str],
        chunks: Sequence[Chunk],
        temporaries: Sequence[TensorInfo],
    ) -> None:
        self._builder = builder
        self._device = device
        self._reasons = staged
        self._new_place = functools.partial(builder.sequence.new_place, device.space)
        self._operands = [
            self._open(step, position, buffer)
            for position, buffer in enumerate((*step.inputs, *step.outputs))
        ]
        self._operands += [Located(self._new_place(info)) for info in temporaries]
        # Inputs that stay on the device: their tiles go straight to their places there.
        self._residences = {
            position: builder.new_place_for(buffer, device)
            for position, buffer in enumerate(step.inputs)
            if position in staged
            and builder.may_keep(buffer, device.space)
            and _tiles(chunks, position, builder.program.buffers[buffer].info)
        }
        # What every chunk reads is uploaded once.
        common = set(chunks[0].inputs).intersection(*(chunk.inputs for chunk in chunks))
        self._shared = {
            tile: self._upload(tile, [], None)
            for tile in chunks[0].inputs
            if tile in common and tile.shape is not None
        }

    def add(self, chunk: Chunk, after: list[int]) -> int:
        """Adds a chunk as one task, and returns its last operation."""
        builder, first = self._builder, len(self._builder.sequence.entries)
        inputs = [
            self._operands[tile.operand]
            if tile.shape is None
            else self._shared.get(tile) or self._upload(tile, after, first)
            for tile in chunk.inputs
        ]
        outputs = [
            self._operands[tile.operand].place
            if tile.shape is None
            else self._new_place(self._on_host(tile).info)
            for tile in chunk.outputs
        ]
        ready = [index for each in inputs for index in each.ready]
        ready += [index for tile in chunk.outputs for index in self._operands[tile.operand].ready]
        places = [each.place for each in inputs]
        last = builder.launch(
            chunk.workload, self._device, places, outputs, after=after + ready, chunk=first
        )
        for tile, place in zip(chunk.outputs, outputs, strict=True):
            if tile.shape is not None:
                download = self._transfer(tile, place, self._on_host(tile), is_chunk=True)
                last = builder.transfer(download, self._device, [last], first)
        return last

    def _open(self, step: Step, position: int, buffer: int) -> Located:
        builder, device = self._builder, self._device
        is_input = position < len(step.inputs)
        if position not in self._reasons:
            return (
                builder.readable(buffer, device)
                if is_input
                else builder.writable(buffer, step, device)
            )
        if not builder.is_port(buffer) and buffer not in builder.held:
            info = builder.program.buffers[buffer].info
            builder.held[buffer] = [Located(builder.sequence.new_place(builder.site.host, info))]
        return builder.locate(buffer, device)[0]

    def _on_host(self, tile: OperandSlice) -> Place:
        assert tile.shape is not None
        whole = self._operands[tile.operand].place
        dtype = part_of(whole.info.dtype)  # Kernels see a complex number as two elements.
        size = dtype.itemsize
        return whole._replace(
            offset=whole.offset + tile.offset * size,
            info=TensorInfo(tile.shape, dtype),
            strides=tuple(stride * size for stride in tile.strides),
        )

    def _transfer(
        self, tile: OperandSlice, source: Place, target: Place, is_chunk: bool
    ) -> Transfer:
        return Transfer(source, target, self._reasons[tile.operand], is_chunk)

    def _upload(self, tile: OperandSlice, after: list[int], chunk: int | None) -> Located:
        source = self._on_host(tile)
        if residence := self._residences.get(tile.operand):
            strides = dense_strides(source.info.shape, source.info.dtype.itemsize)
            target = residence._replace(offset=source.offset, info=source.info, strides=strides)
        else:
            target = self._new_place(source.info)
        upload = self._transfer(tile, source, target, is_chunk=chunk is not None)
        ready = [*after, *self._operands[tile.operand].ready]
        return Located(
            target, frozenset([self._builder.transfer(upload, self._device, ready, chunk)])
        )
