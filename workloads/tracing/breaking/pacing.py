"""Decides whether a long body, or one that keeps breaking, gains enough to go on recording."""

import functools

from ...ir.dataflow import Dataflow
from ...ir.update import Update
from ...reference.numpy_costs import BYTE_COST, CALL_COST

# What recording adds, in nanoseconds: for an operation, and for running a segment.
_OPERATION = 1_500
_SEGMENT = 60_000
#: The same for a segment that is new, and so has to be planned.
_NEW_OPERATION = 200_000
_NEW_SEGMENT = 1_000_000
#: What a body may lose before NumPy takes over, and the new segments that cost it nothing: later
#: jobs find those planned.
_SLACK = 2_000_000
_FREE_SEGMENTS = 24
#: With so many different ones, planning never catches up, unless NumPy takes this long for each.
_MOST_SEGMENTS, _LONG_SEGMENT = 96, 50_000_000
#: Below this average time of NumPy's for an operation, no operation is free.
_SMALL_OPERATION = 2 * _OPERATION


@functools.lru_cache(maxsize=1024)
def _weigh(dataflow: Dataflow) -> tuple[float, int]:
    """The nanoseconds that the body itself would take for a segment, and its largest tensor."""
    cost, order = 0.0, dataflow.order
    for node in order:
        if isinstance(node.workload, Update):
            cost += CALL_COST + BYTE_COST * node.operands[1].info.nbytes
        elif node.operands:
            cost += node.cost
    sizes = [node.info.nbytes for node in order if node.workload.allocates]
    return cost, max([*sizes, *(info.nbytes for info in dataflow.inputs)], default=0)


class Pace:
    """The account of one run of a body. Only the body's thread uses it."""

    def __init__(self) -> None:
        #: Estimated nanoseconds: what plain NumPy would have taken, and what recording added.
        self.numpy = self.added = 0.0
        #: The bytes of the largest tensor so far.
        self.largest = 0
        self._seen: set[Dataflow] = set()

    @property
    def pays(self) -> bool:
        if len(self._seen) == _MOST_SEGMENTS and self.numpy < _MOST_SEGMENTS * _LONG_SEGMENT:
            return False
        return self.added <= self.numpy + _SLACK

    def add(self, dataflow: Dataflow, operations: int) -> None:
        cost, largest = _weigh(dataflow)
        self.numpy += cost
        self.largest = max(self.largest, largest)
        self.added += _SEGMENT + _OPERATION * operations
        if dataflow.roots and dataflow not in self._seen:
            if len(self._seen) < _MOST_SEGMENTS:
                self._seen.add(dataflow)
            is_small = cost < _SMALL_OPERATION * operations and operations > 64
            if is_small or len(self._seen) > _FREE_SEGMENTS:
                self.added += _NEW_SEGMENT + _NEW_OPERATION * operations
