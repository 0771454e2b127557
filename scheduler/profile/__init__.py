"""Profiles: what ran, where and when."""

import os
import threading
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from ...errors import ValidationError
from ...runtime.metrics import Event, Metrics, now
from .busy import BusyTime
from .perfetto import as_trace
from .timeline import as_timeline
from .totals import Totals

_FORMATS = {".json": as_trace, ".svg": as_timeline}


class Profile:
    """What ran during a `with` block. Print it for a table, or `save` it.

    It may be read while it records. Any thread adds events; the lock guards all that they change.
    """

    def __init__(self, metrics: Metrics, max_events: int, devices: Iterable[str] = ()) -> None:
        self._metrics = metrics
        self._lock = threading.Lock()
        self._events = deque[Event](maxlen=max_events)
        self._count = 0
        self._totals = Totals()
        self._busy = {device: BusyTime() for device in devices}
        self._start: float | None = None
        self._end: float | None = None

    @property
    def events(self) -> list[Event]:
        """The latest `max_events` events, in the order in which they started."""
        with self._lock:
            events = list(self._events)
        return sorted(events, key=lambda event: event.start)

    @property
    def dropped(self) -> int:
        """How many earlier events are only in the totals."""
        with self._lock:
            return self._count - len(self._events)

    @property
    def duration(self) -> float:
        """The seconds for which it has recorded."""
        return 0.0 if self._start is None else (self._end or now()) - self._start

    @property
    def busy(self) -> dict[str, float]:
        """For each device, the seconds of `duration` in which it computed or copied anything."""
        with self._lock:
            return {device: busy.seconds for device, busy in self._busy.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the events: `.json` opens at ui.perfetto.dev, and `.svg` is a timeline."""
        render = _FORMATS[check_profile_path(path).suffix.lower()]
        Path(path).write_text(render(self.events, self.dropped), encoding="utf-8")

    def __enter__(self) -> Self:
        if self._start is not None:
            raise ValidationError("a profile records once: call scheduler.profile() for another")
        self._start = now()
        self._metrics.listen(self._add)
        return self

    def __exit__(self, *exception: object) -> None:
        self._metrics.stop_listening(self._add)
        self._end = now()

    def __str__(self) -> str:
        with self._lock:
            lines = self._totals.table()
        busy, duration = self.busy, self.duration
        lines += [
            f"{device} was busy for {seconds * 1e3:,.1f} of {duration * 1e3:,.1f} ms"
            f" ({seconds / (duration or 1):.0%})"
            for device, seconds in busy.items()
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Profile of {self._count:,} events in {self.duration:.3f} s>"

    def _add(self, event: Event) -> None:
        with self._lock:
            self._count += 1
            self._events.append(event)
            self._totals.add(event)
            if event.kind != "build":  # the host compiles, and the device is free meanwhile
                if event.device not in self._busy:
                    self._busy[event.device] = BusyTime()
                self._busy[event.device].add(max(event.start, self._start or 0.0), event.end)


def check_profile_path(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValidationError(
            f"a profile's path must end in .json (for Perfetto) or .svg, not {os.fspath(path)!r}"
        )
    return Path(path)
