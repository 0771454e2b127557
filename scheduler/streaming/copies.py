"""Copies of arguments that are read later than the call which has their place in the order."""

from typing import Any

from ...memory.info import is_array
from ...memory.ordering.region import regions_of
from ...memory.sources.producers import is_producer
from ...memory.system import MemorySystem
from ...runtime import pytree
from ..leaves import LEAVES
from ..planning.binding import is_resident_array

#: Copying more than this is left to the pool, as it would hold up a loop.
LARGEST_INLINE_COPY = 1 << 20


def can_copy_now(system: MemorySystem, value: Any, may_block: bool = False) -> bool:
    """Whether its tensors are all small arrays that no job is writing. If not, it takes a job.

    For a thread that `may_block`, they may also be large, or mapped from a file.
    """
    tensors = [x for x in pytree.leaves_of(value) if isinstance(x, LEAVES) or is_producer(x)]
    if not all(map(is_array if may_block else _is_quick_to_copy, tensors)):
        return False
    log = system.log
    return not (
        log.has_writers and log.is_being_written([r for x in tensors for r in regions_of(x)])
    )


def _is_quick_to_copy(tensor: Any) -> bool:
    return is_resident_array(tensor) and tensor.nbytes <= LARGEST_INLINE_COPY


def copy_arguments(value: Any) -> Any:
    """Copies its containers and arrays. As a job, whose result is its own, also other tensors."""
    return pytree.copy_tree(value, copy_if_array)


def copy_if_array(leaf: Any) -> Any:
    return leaf.copy() if is_array(leaf) else leaf
