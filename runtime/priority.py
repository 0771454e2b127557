"""Priorities, and a queue that serves them by weighted round robin."""

import enum
import sys
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Priority(enum.IntEnum):
    """A job's priority.

    When all three have work waiting they are served 12:3:1, so none starves.
    """

    LOW = 0
    MEDIUM = 1
    HIGH = 2


#: Whose turn each is, in a round of sixteen.
SHARES = (*(([Priority.HIGH] * 4 + [Priority.MEDIUM]) * 3), Priority.LOW)


class ShareQueue(Generic[T]):
    """A weighted round-robin queue, first in and first out within a priority.

    Deques are atomic, so any thread may call. Threads that race may use the same slot of the round,
    which only skews the shares a little.
    """

    def __init__(self) -> None:
        self._queues = low, medium, high = deque[T](), deque[T](), deque[T]()
        #: The order in which each turn looks, the last turn first.
        self._turns = deque((self._queues[due], high, medium, low) for due in SHARES)
        self._turns.rotate()

    def __bool__(self) -> bool:
        return any(self._queues)

    def push(self, item: T, priority: Priority) -> None:
        self._queues[priority].append(item)

    def push_near_front(self, item: T, priority: Priority, behind: int) -> None:
        self._queues[priority].insert(behind, item)

    def remove(self, item: T, priority: Priority, searched: int = sys.maxsize) -> bool:
        """Removes an item if it is among the first `searched`, and returns whether it was."""
        queue = self._queues[priority]
        try:
            queue.index(item, 0, searched)
            queue.remove(item)
        except ValueError:
            return False
        return True

    def pop(self) -> T | None:
        self._turns.rotate(-1)
        for queue in self._turns[0]:
            if queue:
                try:
                    return queue.popleft()
                except IndexError:  # another thread was quicker
                    continue
        return None
