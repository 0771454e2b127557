"""The memory limit: accounting, the queue of reservations, and spilling to make room.

A job reserves all that it needs at once, and holds nothing while it waits. The memory that it waits
for is held either by a running job, which will end, or by an idle copy on a device, which can be
spilled. So a reservation that fits the limit is always granted in the end.
"""

import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Protocol

from ...errors import JobCancelled
from ...runtime.completion import DONE, Completion, call_flat
from ...runtime.priority import ShareQueue
from .memory_space import JobContext, MemorySpace

Needs = Mapping[MemorySpace, int]


class Spillable(Protocol):
    def is_idle(self, space: MemorySpace) -> bool: ...

    def spill(self, space: MemorySpace) -> Completion[None]:
        """Saves the bytes on the host, then drops the copy in `space` if it is still idle."""
        ...


class Charge:
    """The budget's entry for a copy that stays on a device. Collecting it frees those bytes."""

    __slots__ = ("_budget", "key")

    def __init__(self, budget: "Budget") -> None:
        self._budget = budget
        self.key = object()

    def __del__(self) -> None:
        self._budget.dropped.append(self.key)  # a finalizer must take no lock


class Reservation:
    """A request for one job's working memory. It is granted when `completion` succeeds."""

    __slots__ = ("_budget", "completion", "is_waiting", "job_context", "needs")

    def __init__(self, budget: "Budget", needs: Needs, job_context: JobContext) -> None:
        self.completion = DONE
        self.needs = dict(needs)
        self.job_context = job_context
        self.is_waiting = True
        self._budget = budget

    def stop(self) -> None:
        self._budget.refuse(self, JobCancelled("the job was cancelled"))

    def promote(self) -> None:
        self._budget.enqueue(self)


class Budget:
    """Grants reservations within the memory limit, and spills idle copies to make room.

    Any thread may call. The lock guards the counts, the copies and the head of the queue. `dropped`
    and `_waiting` are added to without it, by one atomic call. `_is_spilling` is set under it, and
    cleared by the one spill that is running.
    """

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.peak = 0
        self.dropped = deque[object]()
        self._lock = threading.Lock()
        self._used = defaultdict[MemorySpace, int](int)
        self._waiting = ShareQueue[Reservation]()
        self._next: Reservation | None = None
        self._has_waiters = self._is_spilling = False
        # Copies on devices by their charge's key, the least recently used first.
        self._copies = OrderedDict[object, tuple[weakref.ref[Spillable], MemorySpace, int]]()

    @property
    def in_use(self) -> int:
        with self._lock:
            self._collect()
            return sum(self._used.values())

    def could_hold(self, needs: Needs) -> bool:
        if self.limit is not None and sum(needs.values()) > self.limit:
            return False
        return all(nbytes <= space.capacity for space, nbytes in needs.items())

    def reserve(self, needs: Needs, job_context: JobContext) -> Reservation:
        reservation = Reservation(self, needs, job_context)
        with self._lock:
            if not self._has_waiters and self._try_grant(reservation):
                return reservation
        reservation.completion = Completion[None]()
        self.enqueue(reservation)
        job_context.watch(reservation)
        return reservation

    def release(self, reservation: Reservation | None) -> None:
        """Returns an ended job's memory, and serves those that wait.

        Call it even for a job that reserved nothing, as it may have kept a copy from being spilled.
        """
        if reservation is not None:
            with self._lock:
                for space, nbytes in reservation.needs.items():
                    self._used[space] -= nbytes
        if self._has_waiters:
            self.grant()

    def charge(
        self, owner: Spillable, space: MemorySpace, nbytes: int, reservation: Reservation
    ) -> Charge:
        """Moves bytes from a reservation to a charge, for a copy that outlasts its job."""
        charge = Charge(self)
        with self._lock:
            reservation.needs[space] -= nbytes
            self._copies[charge.key] = (weakref.ref(owner), space, nbytes)
        return charge

    def touch(self, charge: Charge) -> None:
        with self._lock:
            self._copies.move_to_end(charge.key)

    def enqueue(self, reservation: Reservation) -> None:
        with self._lock:
            self._waiting.push(reservation, reservation.job_context.priority)
            self._has_waiters = True
        self.grant()

    def refuse(self, reservation: Reservation, error: BaseException) -> None:
        with self._lock:
            was_waiting, reservation.is_waiting = reservation.is_waiting, False
        if was_waiting:
            reservation.needs = {}  # it took nothing, so `release` has nothing to return
            reservation.completion.finish(error=error)
            self.grant()

    def grant(self) -> None:
        """Grants waiting reservations in order, and starts a spill if the next doesn't fit."""
        granted: list[Reservation] = []
        victim = None
        with self._lock:
            while True:
                self._collect()
                while (first := self._first()) and self._try_grant(first):
                    granted.append(first)
                if first and not self._is_spilling:
                    victim = self._choose_victim(first)
                    self._is_spilling = victim is not None
                # Dropping a copy doesn't call `grant`, so one dropped just now must be counted.
                if victim or not self.dropped:
                    break
        calls: list[Callable[[], object]] = [each.completion.finish for each in granted]
        if first and victim:
            calls.append(lambda: self._spill(*victim, first))
        if calls:
            call_flat(calls)

    def _try_grant(self, reservation: Reservation) -> bool:
        """Gives it its memory, if that fits."""
        if self.dropped:
            self._collect()
        used, needs = self._used, reservation.needs
        total = sum(used.values())
        for space, nbytes in needs.items():
            total += nbytes
            if used[space] + nbytes > space.capacity:
                return False
        if self.limit is not None and total > self.limit:
            return False
        for space, nbytes in needs.items():
            used[space] += nbytes
        if total > self.peak:
            self.peak = total
        reservation.is_waiting = False
        return True

    def _first(self) -> Reservation | None:
        while self._next is None or not self._next.is_waiting:
            self._next = self._waiting.pop()
            if self._next is None:
                self._has_waiters = False
                break
        return self._next

    def _collect(self) -> None:
        while self.dropped:
            if (copy := self._copies.pop(self.dropped.popleft(), None)) is not None:
                _, space, nbytes = copy
                self._used[space] -= nbytes

    def _choose_victim(self, reservation: Reservation) -> tuple[Spillable, MemorySpace] | None:
        for key, (reference, space, _) in self._copies.items():
            if (owner := reference()) is None:  # another thread is collecting it
                self.dropped.append(key)
            elif (self.limit is not None or space in reservation.needs) and owner.is_idle(space):
                return owner, space
        return None

    def _spill(self, owner: Spillable, space: MemorySpace, reservation: Reservation) -> None:
        def spilled() -> None:
            self._is_spilling = False
            if spill.error is not None:
                self.refuse(reservation, spill.error)
            self.grant()

        spill = owner.spill(space)
        spill.on_done(spilled)
