"""Lets a bounded number of a stream's items into a stage, in the stream's order if need be."""

import threading
from collections import OrderedDict

from ...memory.ordering.shared_error import Failure
from ...runtime.completion import DONE, Completion, call_flat


class Limiter:
    """Any thread may call. The lock guards who is inside and who is queued."""

    def __init__(self, limit: int, is_ordered: bool) -> None:
        self.is_ordered = is_ordered
        #: Set by an item that left the stage's arrays half written, before it leaves.
        self.poison: Failure | None = None
        self._limit = limit
        self._lock = threading.Lock()
        self._inside: set[object] = set()
        #: The turn that each item waits for, or `None` if it is expected and has yet to arrive.
        self._queued = OrderedDict[object, Completion[None] | None]()

    def expect(self, item: object) -> None:
        """Keeps the item's place, so that no later one passes it."""
        with self._lock:
            self._queued[item] = None

    def enter(self, item: object) -> Completion[None]:
        """Done once it is the item's turn. It must `leave`, even if it gives up before that."""
        with self._lock:
            queued = self._queued
            if len(self._inside) < self._limit and next(iter(queued), item) is item:
                queued.pop(item, None)
                self._inside.add(item)
                return DONE
            turn = queued[item] = Completion[None]()
            return turn

    def leave(self, item: object) -> None:
        with self._lock:
            queued, inside = self._queued, self._inside
            inside.discard(item)
            queued.pop(item, None)
            if not queued or len(inside) >= self._limit:
                return
            if (turn := queued[following := next(iter(queued))]) is None:
                return
            del queued[following]
            inside.add(following)
        call_flat([turn.finish])
