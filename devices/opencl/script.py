"""A task's operations, sorted once into the chains that will run them."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from ...memory.allocation.memory_space import View, is_dense
from ...memory.info import TensorInfo
from ..commands import Command, Copy, Launch, Slots, Transfer
from ..copying import CHUNK_BYTES, chunks, copy_on_host
from ..phase import Phase
from .burst import Burst
from .chain import Chain, Link
from .executables import Generated, Workshop
from .launches import GridLaunch
from .transfers import Transfers

#: About how long one chain may hold a lane, so that priorities and cancellation act soon.
_CHAIN_SECONDS = 0.002
_LARGEST_CHUNK = 32 << 20


class _WholeCopy(NamedTuple):
    transfer: Transfer
    transfers: Transfers

    def __call__(self, chain: Chain, slots: Slots) -> None:
        chain.metrics.count_copy(self.transfer.source.info.nbytes)
        self.transfers.enqueue(slots.copy_for(self.transfer), chain)

    def is_direct_upload(self, slots: Slots) -> bool:
        return self.transfers.is_direct_upload(self.transfer, slots)


class Script:
    """It joins what is brief into one chain, and spreads what is wide over the lanes.

    Any number of jobs may run it at once.
    """

    def __init__(
        self, operations: Sequence[Command], workshop: Workshop, transfers: Transfers, lanes: int
    ) -> None:
        self.revision = workshop.revision
        self._operations = operations
        self._revised: Script | None = None
        self._workshop = workshop
        self._transfers = transfers
        self._lanes = lanes
        self._stages: list[Callable[[Slots], Phase]] = []
        #: The chain that is being filled, and at the end the last one.
        self.links: list[Link] = []
        self._seconds = 0.0
        copies = [each for each in operations if isinstance(each, Transfer)]
        self.has_copies = bool(copies)
        #: A strided copy on the device is a kernel, whose build is waited for as it is enqueued.
        self.may_build = any(
            place.space is workshop.space and not is_dense(place.info, place.strides)
            for each in copies
            for place in each.places
        )
        #: Whether it is a piece of a stream, with nothing to stage or to build.
        self.is_freight = (
            self.has_copies and not self.may_build and all(each.is_pinned for each in copies)
        )
        for operation in operations:
            if isinstance(operation, Transfer):
                self._add_transfer(operation)
            elif isinstance(executable := operation.executable, Generated):
                planned = operation.scratch.info.nbytes if operation.scratch else 0
                if executable.scratch_bytes > planned:
                    self._add_link(functools.partial(self._run_with_own_scratch, operation))
                else:
                    self._add_generated(operation, executable)
            else:
                self._add_link(functools.partial(operation.executable.enqueue, operation))
                self._end_chain()
        self.is_one_chain = not self._stages

    def revised(self) -> "Script":
        """The same operations, with the recipes that their executables have now."""
        script = self._revised
        if script is None or script.revision is not self._workshop.revision:
            script = Script(self._operations, self._workshop, self._transfers, self._lanes)
            self._revised = script
        return script

    def stages(self, slots: Slots) -> Generator[Phase]:
        slots.require(())
        for stage in self._stages:
            yield stage(slots)
        if self.links:
            yield self._side_by_side([self.links], slots)

    def quick_links(self, slots: Slots) -> int:
        """How many of the first links leave all their work to the driver."""
        for count, link in enumerate(self.links):
            if isinstance(link, _WholeCopy) and not link.is_direct_upload(slots):
                return count
        return len(self.links)

    def _add_generated(self, operation: Launch, executable: Generated) -> None:
        bursts: list[Burst] = []
        for stage in executable.stages:
            if len(stage) > 1 and self._workshop.target.is_cpu:
                apart = [self._lone_burst(operation, launch) for launch in stage]
                self._add_stage(functools.partial(self._side_by_side, [[each] for each in apart]))
                bursts += apart
                continue
            for launch in stage:
                if self._seconds > _CHAIN_SECONDS:
                    self._end_chain()
                if not (self.links and isinstance(burst := self.links[-1], Burst)):
                    self._add_link(burst := Burst(self._workshop.space))
                burst.add(operation, launch)
                bursts.append(burst)
                self._seconds += executable.launch_seconds
        bursts[0].operation_count += 1

    def _lone_burst(self, operation: Launch, launch: GridLaunch) -> Burst:
        burst = Burst(self._workshop.space)
        burst.add(operation, launch)
        return burst

    def _add_transfer(self, transfer: Transfer) -> None:
        nbytes = transfer.source.info.nbytes
        # Each chunk costs the lanes some contended Python, so there are no more than needed.
        share = min(max(nbytes // self._lanes + 1, CHUNK_BYTES), _LARGEST_CHUNK)
        if self._workshop.space not in (transfer.source.space, transfer.target.space):
            self._add_stage(functools.partial(self._copy_on_host, transfer))
        elif transfer.is_chunk or nbytes <= share:
            self._add_link(_WholeCopy(transfer, self._transfers))
        else:
            self._add_stage(functools.partial(self._copy_in_chunks, transfer, share))

    def _add_link(self, link: Link) -> None:
        # A link makes its buffers over host memory as it is enqueued, before earlier ones have run.
        if self._seconds > _CHAIN_SECONDS or self._workshop.space.needs_write_back:
            self._end_chain()
        self.links.append(link)

    def _add_stage(self, stage: Callable[[Slots], Phase]) -> None:
        self._end_chain()
        self._stages.append(stage)

    def _end_chain(self) -> None:
        if self.links:
            self._stages.append(functools.partial(self._side_by_side, [self.links]))
        self.links, self._seconds = [], 0.0

    def _run_with_own_scratch(self, operation: Launch, chain: Chain, slots: Slots) -> None:
        """For a recipe that was generated again, and needs more scratch than the plan set aside."""
        info = TensorInfo(operation.executable.recipe.scratch_bytes, "u1")
        space, own = self._workshop.space, Slots(slots.host, slots.scalars)
        chain.held.append(own)
        operation = operation._replace(scratch=None).moved(lambda each: own.hold(slots.view(each)))
        scratch = own.hold(View.dense(space.allocate(info.nbytes), info))
        Burst.of(space, operation._replace(scratch=scratch))(chain, own)

    def _copy_on_host(self, transfer: Transfer, slots: Slots) -> Phase:
        queues = self._workshop.queues
        return copy_on_host(slots.copy_for(transfer), queues.name, queues.metrics)

    def _copy_in_chunks(self, transfer: Transfer, nbytes: int, slots: Slots) -> Phase:
        def link(part: Copy) -> Link:
            return lambda chain, _: self._transfers.enqueue(part, chain)

        self._workshop.queues.metrics.count_copy(transfer.source.info.nbytes)
        parts = chunks(slots.copy_for(transfer), nbytes)
        return self._side_by_side([[link(part)] for part in parts], slots)

    def _side_by_side(self, chains: Sequence[Sequence[Link]], slots: Slots) -> Phase:
        def run(window: int) -> None:
            Chain(self._workshop.queues, chains[window], slots).finish()

        return Phase(len(chains), run)
