"""What a scheduler counts and times. Every layer reports here."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

import attrs

Kind: TypeAlias = Literal["compute", "copy", "build"]

#: The clock of every event, whichever device it ran on.
now = time.perf_counter


@attrs.frozen
class Event:
    """One span of work. `start` and `end` are in seconds, on `time.perf_counter`'s clock."""

    name: str
    device: str
    kind: Kind
    start: float
    end: float
    #: The thread or queue that the work ran on: its track in a profile.
    lane: str
    parameters: Mapping[str, str] = attrs.field(factory=dict[str, str], hash=False)


class Metrics:
    """A scheduler's counters, and the listeners for its events.

    Any thread may report. The lock guards the counts; `listeners` is replaced, never changed.
    """

    def __init__(self) -> None:
        self.launches = 0
        self.builds = 0
        self.copies = 0
        self.bytes_copied = 0
        self.listeners: tuple[Callable[[Event], object], ...] = ()
        #: Each is told the work's name and the size of every batch. It changes by atomic calls.
        self.batch_listeners: list[Callable[[str, int], object]] = []
        self._lock = threading.Lock()

    def count_launch(self, count: int = 1) -> None:
        with self._lock:
            self.launches += count

    def count_build(self) -> None:
        with self._lock:
            self.builds += 1

    def count_copy(self, nbytes: int) -> None:
        with self._lock:
            self.copies += 1
            self.bytes_copied += nbytes

    def count_batch(self, name: str, size: int) -> None:
        for listener in self.batch_listeners.copy():
            listener(name, size)

    def listen(self, listener: Callable[[Event], object]) -> None:
        with self._lock:
            self.listeners += (listener,)

    def stop_listening(self, listener: Callable[[Event], object]) -> None:
        with self._lock:
            self.listeners = tuple(other for other in self.listeners if other != listener)

    def report(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    def report_since(
        self, start: float, name: str, device: str, kind: Kind, parameters: Mapping[str, str]
    ) -> None:
        """Reports an event that ran on the calling thread, from `start` until now."""
        if self.listeners:
            lane = threading.current_thread().name.removeprefix("treadle ")
            self.report(Event(name, device, kind, start, now(), lane, parameters))
