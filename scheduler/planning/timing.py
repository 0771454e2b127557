"""How long plans really take. Placement's lock guards the clocks and each measurement.

Timings are read, and passed over, without it: a race costs one choice at worst.
"""

import math

import attrs

from ...runtime.metrics import now

#: By how much a plan is given the benefit of the doubt, after no, one and two timed runs.
_OPTIMISM = (3.0, 2.0, 1.4)
FIRST_RUNS = len(_OPTIMISM)
#: A close second is timed again after the others have had this many times its own duration.
_RETRY_AFTER = 200
#: Sooner, if it used to win or has had only its first runs: others' threads or page faults may have
#: made those far too long.
_DOUBT_AFTER = 10
#: By how much each run raises the best time, so that one lucky run is forgotten.
_FORGETTING = 1.02


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Timing:
    #: Measured time over the plan's first guess.
    ratio: float = 1.0
    #: The least of late.
    best: float = math.inf
    runs: int = 0
    #: Seconds that rivals have been given since this last ran.
    passed_over: float = 0.0

    def add(self, ratio: float) -> None:
        if self.runs < FIRST_RUNS:
            self.ratio = min(ratio, self.best)
        else:  # noise only ever slows a run down, so a quicker one is believed more
            weight = 0.6 if ratio < self.ratio else 0.1
            self.ratio += weight * (min(ratio, 3 * self.ratio) - self.ratio)
        self.best = min(ratio, self.best * _FORGETTING)
        self.runs += 1
        self.passed_over = 0.0

    def hoped_seconds(self, estimate: float) -> float:
        seconds = estimate * self.ratio
        if self.runs < FIRST_RUNS:
            if self.runs == 1:  # on fresh pages, it may have taken thirty times as long
                seconds = min(seconds, estimate)
            is_due = self.runs and self.passed_over > _DOUBT_AFTER * seconds
            return 0.0 if is_due else seconds / _OPTIMISM[self.runs]
        if self.passed_over > _RETRY_AFTER * seconds:
            return min(seconds / _OPTIMISM[0], estimate * self.best)
        return estimate * self.best if self.passed_over > _DOUBT_AFTER * seconds else seconds


class Clock:
    """Times one device's jobs, charging each only its share of the hardware.

    Busy devices share that equally, and their jobs share theirs: most of those are only queued.
    """

    __slots__ = ("_active", "_busy", "_read_at", "_seconds")

    def __init__(self, busy: list["Clock"]) -> None:
        #: The clocks of this hardware that have jobs.
        self._busy = busy
        self._active = 0
        self._seconds = self._read_at = 0.0

    def change(self, active: int) -> float:
        moment, busy = now(), self._busy
        for clock in busy:
            clock._seconds += (moment - clock._read_at) / (clock._active * len(busy))
            clock._read_at = moment
        if not self._active:
            busy.append(self)
            self._read_at = moment
        self._active += active
        if not self._active:
            busy.remove(self)
        return self._seconds
