"""Buffer reuse: tensors share an allocation if no order of the steps has both live at once."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .memory_space import MemorySpace


class LiveRange(NamedTuple):
    """The memory that a tensor needs, and the steps during which it is live."""

    space: MemorySpace
    nbytes: int
    #: The steps that read or write the tensor, in order.
    users: Sequence[int]
    #: Whether the tensor outlives the run. Its allocation must then be exactly its size.
    is_kept: bool = False


class Allocation(NamedTuple):
    space: MemorySpace
    nbytes: int


# How many of the newest free allocations are tried, and of the oldest, which streamed chunks need.
# Trying all would make planning a wide graph quadratic.
_CANDIDATES = 16


def plan_allocations(
    live_ranges: Mapping[int, LiveRange], predecessors: Sequence[Sequence[int]]
) -> tuple[list[Allocation], dict[int, int]]:
    """The allocations to make, and the index of each tensor's. Steps are in topological order.

    A tensor may reuse an allocation only if every user of the previous occupant is an ancestor of
    every one of its own users. Being earlier in the list is not enough, as branches run
    concurrently.
    """
    ancestors: list[int] = []  # sets of steps, as bits
    for before in predecessors:
        ancestors.append(_union([ancestors[step] | 1 << step for step in before]))
    allocations: list[Allocation] = []
    allocation_of: dict[int, int] = {}
    # Allocations by the last step that uses them, each with all the users of its occupant.
    leaving: dict[int, list[tuple[int, int]]] = {}
    free: list[tuple[int, int]] = []
    reached = 0
    for tensor, live_range in sorted(live_ranges.items(), key=lambda item: item[1].users[0]):
        for step in range(reached, live_range.users[0]):
            free += leaving.pop(step, ())
        reached = live_range.users[0]
        finished = ancestors[live_range.users[0]]
        for user in live_range.users[1:]:
            finished &= ancestors[user]
        oldest = range(min(len(free), _CANDIDATES))
        latest = range(max(len(free) - _CANDIDATES, _CANDIDATES), len(free))
        fitting = [
            position
            for position in (*oldest, *latest)
            for index, users in [free[position]]
            if allocations[index].space == live_range.space
            and users & finished == users
            and (not live_range.is_kept or allocations[index].nbytes <= live_range.nbytes)
        ]
        if fitting:
            chosen = min(
                fitting, key=lambda at: _waste(allocations[free[at][0]].nbytes, live_range.nbytes)
            )
            index, _ = free.pop(chosen)
            allocations[index] = Allocation(
                live_range.space, max(allocations[index].nbytes, live_range.nbytes)
            )
        else:
            index = len(allocations)
            allocations.append(Allocation(live_range.space, live_range.nbytes))
        allocation_of[tensor] = index
        if not live_range.is_kept:
            users = _union([1 << user for user in live_range.users])
            leaving.setdefault(live_range.users[-1], []).append((index, users))
    return allocations, allocation_of


def _union(sets: Sequence[int]) -> int:
    return functools.reduce(int.__or__, sets, 0)


def _waste(capacity: int, nbytes: int) -> tuple[bool, int]:
    """A sort key: the smallest allocation that fits, then the one that must grow least."""
    return capacity < nbytes, abs(capacity - nbytes)
