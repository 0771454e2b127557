"""Bounds the number of jobs. A job takes its slot at submission, and frees it when it is done."""

import threading
from typing import Any

from ..errors import Busy
from ..memory.system import MemorySystem, raise_own_map_conflict
from ..runtime.completion import DONE, Completion
from ..runtime.priority import Priority, ShareQueue


class Admission:
    """The lock guards the count and the queue. `pending` changes by atomic calls alone."""

    def __init__(self, system: MemorySystem, slots: int, option: str) -> None:
        self.pending: set[Any] = set()
        self._system = system
        self._slots = slots
        self._option = option
        self._lock = threading.Lock()
        self._taken = 0
        self._waiting = ShareQueue[Completion[None]]()
        self._waiting_count = 0
        self._drained: Completion[None] | None = None

    def try_take(self) -> bool:
        with self._lock:
            if self._taken >= self._slots or self._drained is not None:
                return False
            self._taken += 1
            return True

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
            self._taken += 1
            if self._taken - self._waiting_count <= self._slots:
                return DONE
            self._waiting_count += 1
            self._waiting.push(granted, priority)
        return granted

    def check_can_wait(self) -> None:
        """Raises if every slot is held by a job that waits for the calling task's maps."""
        stuck = self._system.held_up_by_own_maps()
        if len(stuck.intersection(self.pending.copy())) >= self._slots:
            raise_own_map_conflict()

    def leave(self, job_state: object = None) -> None:
        """Frees a slot, or hands it straight to someone who waits."""
        if job_state is not None:
            self.pending.discard(job_state)
        with self._lock:
            self._taken -= 1
            wakes = self._drained if not self._taken else None
            if self._waiting_count:
                self._waiting_count -= 1
                wakes = self._waiting.pop()
        if wakes is not None:
            wakes.finish()

    def drain(self) -> Completion[None]:
        """Done once every slot is free. Waiters get theirs, and find the scheduler closed."""
        with self._lock:
            drained = self._drained = Completion[None]()
            waiting = [self._waiting.pop() for _ in range(self._waiting_count)]
            self._waiting_count = 0
            is_empty = not self._taken
        for each in [*waiting, drained if is_empty else None]:
            if each is not None:
                each.finish()
        return drained

    def withdraw(self, granted: Completion[None], priority: Priority) -> None:
        with self._lock:
            if was_waiting := self._waiting.remove(granted, priority):
                self._waiting_count -= 1
                self._taken -= 1
        if not was_waiting:
            self.leave()
