"""A task's commands, grouped once into the batches that every run of it will enqueue."""

import functools
from collections.abc import Sequence

from ....memory.allocation.memory_space import BlockView, is_dense
from ....memory.info import TensorInfo
from ...commands import Command, Launch, Slots, Transfer
from ...copying import CHUNK_BYTES, chunks
from ..buffer_space import BufferSpace
from ..executables import GeneratedExecutable
from .bound_launches import BoundLaunches
from .command_batch import CommandBatch, PreparedCommand
from .transfers import Transfers
from .user_launch import enqueue_user_kernel

#: About how long a batch's kernels may take, so that priorities and cancellation act soon.
BATCH_SECONDS = 0.002
_LARGEST_CHUNK = 32 << 20


class PreparedBatch:
    """What one command batch enqueues, and what is known about it beforehand."""

    def __init__(self) -> None:
        self.commands: list[PreparedCommand] = []
        #: An estimate for its generated kernels, and the bytes that it copies.
        self.seconds = 0.0
        self.copied_bytes = 0
        self.slots: set[int] = set()
        self.transfers: list[Transfer] = []
        #: Whether enqueueing it may wait: for a build, at a turnstile, or for a driver's own copy.
        self.may_block = False

    def is_allocated(self, slots: Slots) -> bool:
        return all(slots.memory[slot] is not None for slot in self.slots)


class PreparedTask:
    """Short commands share a batch, and a large copy is cut up for several workers to stage.

    Any number of jobs may run it at once.
    """

    def __init__(
        self,
        commands: Sequence[Command],
        space: BufferSpace,
        transfers: Transfers,
        workers: int,
        is_cpu: bool,
    ) -> None:
        #: They run in order. The batches of one phase may run at once.
        self.phases: list[list[PreparedBatch]] = []
        self._space = space
        self._transfers = transfers
        self._workers = workers
        self._is_cpu = is_cpu
        self._open: PreparedBatch | None = None
        for command in commands:
            if isinstance(command, Transfer):
                self._add_transfer(command)
            elif isinstance(command, Launch):  # the host runs any loops
                self._add_launch(command)
        batches = [batch for phase in self.phases for batch in phase]
        #: Its one batch, if it has just one and enqueueing that can't block.
        self.only_batch = batches[0] if len(batches) == 1 and not batches[0].may_block else None

    def would_block(self, batch: PreparedBatch, slots: Slots) -> bool:
        """Whether enqueueing the batch on this memory would stage any of it, or wait."""
        needs_staging = self._transfers.needs_staging
        return batch.may_block or any(needs_staging(each, slots) for each in batch.transfers)

    def _add_launch(self, launch: Launch) -> None:
        executable = launch.executable
        if not isinstance(executable, GeneratedExecutable):
            self._add(launch, functools.partial(enqueue_user_kernel, self._space, launch), True)
            self._open = None
        elif executable.scratch_bytes > (launch.scratch.info.nbytes if launch.scratch else 0):
            self._add(launch, functools.partial(self._launch_with_own_scratch, launch), True)
        else:
            self._add_generated(launch, executable)

    def _add_generated(self, launch: Launch, executable: GeneratedExecutable) -> None:
        is_first = True
        for grids in executable.phases:
            is_parallel = self._is_cpu and len(grids) > 1
            if is_parallel:
                self._begin_parallel_phase()
            for grid in grids:
                batch = self._parallel_batch() if is_parallel else self._open_batch()
                if not (batch.commands and isinstance(bound := batch.commands[-1], BoundLaunches)):
                    batch = self._add(launch, bound := BoundLaunches(self._space), batch=batch)
                bound.add(launch, grid, is_first)
                batch.slots.update(place.slot for place in launch.places)
                batch.seconds += executable.launch_seconds
                is_first = False

    def _add_transfer(self, transfer: Transfer) -> None:
        space, nbytes = self._space, transfer.source.info.nbytes
        # Each chunk costs the workers some contended Python, so there are no more than needed.
        share = min(max(nbytes // self._workers + 1, CHUNK_BYTES), _LARGEST_CHUNK)
        parts = [transfer] if transfer.is_chunk else chunks(transfer, share)
        # A strided copy on the device is a kernel, which may have yet to be built.
        builds = any(p.space is space and not is_dense(p.info, p.strides) for p in transfer.places)
        is_on_host = all(place.space is not space for place in transfer.places)
        # A copy on the host happens as it is enqueued, so it has a phase to itself.
        is_parallel = is_on_host or len(parts) > 1
        if is_parallel:
            self._begin_parallel_phase()
        for part in parts:
            counted = nbytes if part is parts[0] else None
            enqueue = functools.partial(self._transfers.enqueue, part, counted)
            batch = self._parallel_batch() if is_parallel else None
            batch = self._add(part, enqueue, builds or is_on_host, batch)
            batch.transfers.append(part)
            batch.copied_bytes += part.source.info.nbytes

    def _add(
        self,
        command: Command,
        prepared: PreparedCommand,
        may_block: bool = False,
        batch: PreparedBatch | None = None,
    ) -> PreparedBatch:
        batch = batch or self._open_batch()
        if batch.commands and self._space.needs_write_back:
            # Its buffers copy host memory as it is enqueued, before earlier commands have run.
            self._open = None
            batch = self._open_batch()
        batch.commands.append(prepared)
        batch.slots.update(place.slot for place in command.places)
        batch.may_block |= may_block
        return batch

    def _open_batch(self) -> PreparedBatch:
        if self._open is None or self._open.seconds > BATCH_SECONDS:
            self._open = PreparedBatch()
            self.phases.append([self._open])
        return self._open

    def _begin_parallel_phase(self) -> None:
        self._open = None
        self.phases.append([])

    def _parallel_batch(self) -> PreparedBatch:
        self.phases[-1].append(batch := PreparedBatch())
        return batch

    def _launch_with_own_scratch(self, launch: Launch, batch: CommandBatch, slots: Slots) -> None:
        """For a kernel that was generated again, and needs more scratch than the plan set aside."""
        info = TensorInfo(launch.executable.scratch_bytes, "u1")
        batch.held.append(own := Slots(slots.host, slots.scalars))
        launch = launch._replace(scratch=None).moved(lambda each: own.hold(slots.view(each)))
        scratch = own.hold(BlockView.dense(self._space.allocate(info.nbytes), info))
        BoundLaunches.of(self._space, launch._replace(scratch=scratch))(batch, own)
