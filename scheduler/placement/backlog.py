"""The work that each device has waiting, and how overlapping jobs divide the time they took.

Placement's lock guards every change. Backlogs are read without it: a race costs one choice.
"""

from collections import deque

from .timing import Timing

_KEPT_ENDINGS = 16


class Backlog:
    """One device's unfinished jobs on one piece of hardware."""

    __slots__ = ("_endings", "_on_hardware", "_share", "ended", "jobs", "seconds")

    def __init__(self, on_hardware: list["Backlog"]) -> None:
        self.jobs = 0
        #: How many jobs have ended so far.
        self.ended = 0
        self.seconds = 0.0
        #: How much of the hardware the device uses while it has jobs.
        self._share = 0.0
        #: When each of the last few jobs ended, with its plan's estimate and timing.
        self._endings = deque[tuple[float, float, Timing]](maxlen=_KEPT_ENDINGS)
        self._on_hardware = on_hardware
        on_hardware.append(self)

    def add(self, seconds: float, share: float) -> None:
        self.jobs += 1
        self.seconds += seconds * share
        self._share = share

    def remove(self, seconds: float, share: float) -> None:
        self.jobs -= 1
        # A sum of floats would never quite return to zero.
        self.seconds = self.seconds - seconds * share if self.jobs else 0.0

    def hardware_seconds(self) -> float:
        """The backlog of all the devices on this hardware."""
        total = 0.0
        for each in self._on_hardware:
            total += each.seconds
        return total

    def contention(self) -> float:
        """How many other devices are using this hardware, each weighted by its share."""
        total = 0.0
        for each in self._on_hardware:
            if each.jobs and each is not self:
                total += each._share
        return total

    def note_ending(self, at: float, estimate: float, timing: Timing) -> None:
        self.ended += 1
        self._endings.append((at, estimate, timing))

    def work_done(self, start: float, ended_before: int) -> float:
        """The predicted seconds of the jobs that have ended since `start`.

        Jobs too old to be kept are taken to be like the rest, but for the first `ended_before`.
        """
        total = 0.0
        for at, estimate, timing in reversed(self._endings):
            if at <= start:
                return total
            total += min(estimate * timing.ratio, at - start)
        forgotten = self.ended - ended_before - len(self._endings)
        return total * (1 + forgotten / _KEPT_ENDINGS) if forgotten > 0 else total
