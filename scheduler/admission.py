"""Bounds the number of jobs. A job takes its slot at submission, and frees it when it is done."""

import threading
from typing import Any

from ..errors import Busy
from ..memory.system import MemorySystem, raise_own_map_conflict
from ..runtime.completion import Completion
from ..runtime.priority import Priority, ShareQueue


class Admission:
    """`pending` and `_taken` change by atomic calls. The lock guards the rest.

    One who waits sets `_is_watched` and then counts; one who leaves uncounts and then reads it.
    So one of them sees the other.
    """

    def __init__(self, system: MemorySystem, slots: int, option: str) -> None:
        self.pending: set[Any] = set()
        self._system = system
        self._slots = slots
        self._option = option
        self._lock = threading.Lock()
        #: An entry for each caller who has a slot, or waits for one.
        self._taken: list[None] = []
        #: How many entries `try_take` allows: none, once it drains.
        self._offered = slots
        self._waiting = ShareQueue[Completion[None]]()
        self._waiting_count = 0
        self._drained: Completion[None] | None = None
        self._is_watched = False

    def try_take(self) -> bool:
        taken = self._taken
        taken.append(None)
        if len(taken) <= self._offered:
            return True
        with self._lock:  # of two that raced for the last slot, the second gets it
            if len(taken) <= self._offered:
                return True
            taken.pop()
        self._wake()
        return False

    async def take(self, priority: Priority, wait: bool) -> None:
        granted = self.request(priority, wait)
        try:
            if self._system.open_maps and not granted.done:
                self.check_can_wait()
            await self._system.waiter.wait(granted)
        except BaseException:
            self.withdraw(granted, priority)
            raise

    def request(self, priority: Priority, wait: bool) -> Completion[None]:
        """Done once the caller has a slot. One who gives up must `withdraw`."""
        self._system.check_open()
        if not wait:
            raise Busy(f"all {self._option}={self._slots} slots are taken, and wait=False")
        granted = Completion[None]()
        with self._lock:
            self._is_watched = True
            self._taken.append(None)
            self._waiting_count += 1
            self._waiting.push(granted, priority)
        self._wake()
        return granted

    def check_can_wait(self) -> None:
        """Raises if every slot is held by a job that waits for the calling task's maps."""
        stuck = self._system.held_up_by_own_maps()
        if len(stuck.intersection(self.pending.copy())) >= self._slots:
            raise_own_map_conflict()

    def leave(self) -> None:
        """Frees a slot, or hands it straight to someone who waits."""
        self._taken.pop()
        if self._is_watched:
            self._wake()

    def drain(self) -> Completion[None]:
        """Done once every slot is free. Waiters get theirs, and find the scheduler closed."""
        with self._lock:
            drained = self._drained = Completion[None]()
            self._offered, self._is_watched = 0, True
        self._wake()
        return drained

    def withdraw(self, granted: Completion[None], priority: Priority) -> None:
        with self._lock:
            self._waiting_count -= self._waiting.remove(granted, priority)
            self._taken.pop()
        self._wake()

    def _wake(self) -> None:
        """Gives the free slots to those who wait."""
        with self._lock:
            count = self._waiting_count
            if self._drained is None:
                count = min(max(self._slots - (len(self._taken) - count), 0), count)
            woken = [self._waiting.pop() for _ in range(count)]
            self._waiting_count -= count
            self._is_watched = bool(self._waiting_count) or self._drained is not None
            if not self._taken:
                woken.append(self._drained)
        for each in woken:
            if each is not None:
                each.finish()
