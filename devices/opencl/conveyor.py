"""Runs chains that take less time than a lane for each would spend on waking and on the GIL."""

import threading
from collections import deque

from ...errors import JobCancelled
from ...memory.allocation.memory_space import JobContext
from ...runtime.completion import Completion, call_flat, finished
from ...runtime.priority import Priority, ShareQueue
from ...runtime.workers import Workers
from ..commands import Slots
from .chain import Chain, Queues
from .script import Script

_DONE = finished(None)
#: A caller waits this long for a chain that should have been brief, and then leaves it behind.
_PATIENCE_SECONDS = 0.001
#: Whoever ends a job starts those that waited for it, which a loop can't do for a crowd.
_FEW_FOLLOWERS = 16


class _Ride:
    """One run of a script. Whoever takes its slots, to board it or to stop it, ends it."""

    __slots__ = ("chain", "completion", "job_context", "script", "slots", "waiting")

    chain: Chain

    def __init__(
        self, script: Script, slots: Slots, job_context: JobContext, waiting: "ShareQueue[_Ride]"
    ) -> None:
        self.completion = Completion[None]()
        self.script = script
        self.slots = [slots]
        self.job_context = job_context
        self.waiting = waiting

    def take(self) -> Slots | None:
        try:
            return self.slots.pop()
        except IndexError:
            return None

    def stop(self) -> None:
        if self.take() is not None:
            self.completion.finish(error=JobCancelled("the job was cancelled"))

    def promote(self) -> None:
        self.waiting.push(self, self.job_context.priority)


class Conveyor:
    """Whichever thread has a chain enqueues it, up to `depth` ahead. One waits for them in turn.

    Any other may `collect` those that have ended. The lock guards the count, who is aboard and
    `_is_attended`; the waiting queue changes by atomic calls.
    """

    def __init__(self, queues: Queues, depth: int, is_express: bool) -> None:
        self._queues = queues
        self._depth = depth
        self._is_express = is_express
        self._attendant = Workers(f"{queues.name} {'express' if is_express else 'freight'}", 1)
        self._lock = threading.Lock()
        self._waiting = ShareQueue[_Ride]()
        self._aboard = deque[_Ride]()
        self._count = 0  # of those aboard or boarding
        self._is_attended = False

    def run(self, script: Script, slots: Slots, job_context: JobContext) -> Completion[None]:
        """Runs a chain while the caller waits, unless the device turns out to be busy."""
        slots.require(())
        chain = Chain(self._queues, script.links, slots, self._is_express)
        is_late = False
        try:
            is_late = not chain.ends_within(_PATIENCE_SECONDS)
        finally:  # a signal handler may raise while the kernels still use the caller's memory
            if not is_late:
                chain.finish()
        if not is_late:
            return _DONE
        ride = _Ride(script, slots, job_context, self._waiting)
        ride.take()
        with self._lock:
            self._count += 1
        self._carry(ride, chain)
        return ride.completion

    def add(
        self, script: Script, slots: Slots, job_context: JobContext, helps: bool
    ) -> Completion[None]:
        """Unless the caller `helps`, it is enqueued by the conveyor's own thread."""
        ride = _Ride(script, slots, job_context, self._waiting)
        job_context.watch(ride)
        self._waiting.push(ride, job_context.priority)
        if helps:
            self._load()
        else:
            self._call_attendant()
        return ride.completion

    def collect(self) -> None:
        """At most one load, as a quick device could keep the caller here for a whole backlog."""
        for _ in range(self._depth):
            ride = self._first()
            if not ride or ride.job_context.follower_count > _FEW_FOLLOWERS:
                return
            if not ride.chain.ends_within(0):
                return
            self._unload(ride)

    def close(self) -> None:
        self._attendant.close()

    def _first(self) -> _Ride | None:
        try:
            return self._aboard[0]
        except IndexError:
            return None

    def _load(self) -> None:
        """At most one load, which calls the attendant for any that are left."""
        room = self._depth
        while room and self._waiting:
            with self._lock:
                if self._count >= self._depth or not (ride := self._waiting.pop()):
                    return
                if (slots := ride.take()) is None:
                    continue
                self._count += 1
            room -= 1
            slots.require(())
            self._carry(ride, Chain(self._queues, ride.script.links, slots, self._is_express))

    def _carry(self, ride: _Ride, chain: Chain) -> None:
        ride.chain = chain
        with self._lock:
            self._aboard.append(ride)
        self._call_attendant()

    def _call_attendant(self) -> None:
        with self._lock:
            was_attended, self._is_attended = self._is_attended, True
        if not was_attended:
            self._attendant.push(self._attend, Priority.MEDIUM)

    def _attend(self) -> None:
        while True:
            self._load()
            with self._lock:
                if (ride := self._first()) is None:
                    # If others are boarding, they will call again.
                    if self._count or not self._waiting:
                        self._is_attended = False
                        return
                    continue
            ride.chain.wait()
            self._unload(ride)

    def _unload(self, ride: _Ride) -> None:
        with self._lock:
            if self._first() is not ride:  # another thread was quicker
                return
            self._aboard.popleft()
            self._count -= 1
        self._load()
        error = None
        try:
            ride.chain.finish()
        except BaseException as raised:
            error = raised
        call_flat([lambda: ride.completion.finish(error=error)])
