"""A bound plan: what every run of a plan needs besides its tensors, worked out once."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ...memory.allocation.liveness import Allocation
from ...memory.allocation.memory_space import BlockView, MemorySpace
from ...memory.info import TensorInfo
from ...memory.system import MemorySystem
from .port import Port


class BoundPlan:
    """A table of a plan's slots: the job supplies the first ones, and the rest are allocated."""

    __slots__ = (
        "allocators",
        "claims",
        "empty_results",
        "empty_slots",
        "needs",
        "outs",
        "pinned_sizes",
        "results",
    )

    def __init__(
        self,
        system: MemorySystem,
        ports: Sequence[tuple[Port, TensorInfo, MemorySpace | None]],
        input_count: int,
        kept: Collection[int],
        downloads: Collection[int],
        allocations: Sequence[Allocation],
        needs: Mapping[MemorySpace, int],
    ) -> None:
        """Each port comes with its type and the space in which the plan uses it, if it does."""
        self.needs = needs
        #: The tensors in storages that it uses: the slot, the space, and whether it is written.
        self.claims = [
            (slot, space, slot >= input_count)
            for slot, (port, _, space) in enumerate(ports)
            if port.is_stored and space is not None
        ]
        #: The slots of the outputs that the caller supplies.
        self.outs = frozenset(n for n in range(input_count, len(ports)) if not ports[n][0].is_fresh)
        self.results = slice(input_count, len(ports))
        self.empty_slots = [None] * (sum(port.is_fresh for port, _, _ in ports) + len(allocations))
        fresh = {
            slot: info
            for slot, (port, info, _) in enumerate(ports)
            if port.is_fresh and slot not in kept
        }
        #: The fresh results that have no elements.
        self.empty_results = [slot for slot, info in fresh.items() if not info.size]
        #: The bytes of each result that a device downloads into.
        self.pinned_sizes = [info.nbytes for slot, info in fresh.items() if slot in downloads]
        #: By slot, what allocates a job's results on the host, and its working memory.
        self.allocators: dict[int, Callable[[], Any]] = {
            slot: functools.partial(system.array_for_transfers, info)
            if slot in downloads
            else system.host.array_maker(info)
            for slot, info in fresh.items()
        }
        for slot, (space, nbytes) in enumerate(allocations, len(ports)):
            info = TensorInfo(nbytes, "u1")
            if space is system.host:
                self.allocators[slot] = system.host.array_maker(info, is_aligned=True)
            else:
                self.allocators[slot] = functools.partial(_new_view, space, info)


def _new_view(space: MemorySpace, info: TensorInfo) -> BlockView:
    return BlockView.dense(space.allocate(info.nbytes), info)
