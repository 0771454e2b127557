"""Profiles: what ran, where and when."""

import threading
from collections import deque
from typing import Self

from ..meter import Event, Meter


class Profile:
    def __init__(self, meter: Meter, max_events: int) -> None:
        self._meter = meter
        self._lock = threading.Lock()
        self._events = deque[Event](maxlen=max_events)

    @property
    def events(self) -> list[Event]:
        with self._lock:
            return sorted(self._events, key=lambda event: event.start)

    def __enter__(self) -> Self:
        self._meter.listen(self._add)
        return self

    def __exit__(self, *exception: object) -> None:
        self._meter.stop_listening(self._add)

    def _add(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
