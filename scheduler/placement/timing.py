"""How long a plan takes at one size, and how soon it is worth timing again.

Any thread changes a timing, without a lock: a race loses one measurement at worst.
"""

import math
from collections.abc import Mapping

#: How many times slower page faults and cold caches can make a plan's first run.
COLD_SLOWDOWN = 30.0
#: A time that differs from the prediction by this factor replaces it, and is not averaged in.
_STEP_CHANGE = 1.5
_SMOOTHING = 0.25
#: Each trial multiplies a plan's patience by this, up to where trials cost 1% of the time.
_BACKOFF = 8.0
_MOST_PATIENCE = 100.0
#: The weight that a measured ratio keeps for each doubling or halving of the size.
_TRUST_PER_OCTAVE = 0.9


class Timing:
    __slots__ = ("_previous", "is_due", "passed_over", "patience", "ratio", "runs")

    def __init__(self) -> None:
        #: The predicted time over the plan's estimate.
        self.ratio = 1.0
        self.runs = 0
        #: The seconds that rivals have run since this plan last did.
        self.passed_over = 0.0
        #: It is due a trial once rivals have run this many times what the trial would lose.
        self.patience = 1.0
        self.is_due = False
        self._previous = math.inf

    def borrow(self, octave: int, others: Mapping[int, "Timing"]) -> None:
        """Starts from the nearest size that has run, and trusts it less the further off it is."""
        if measured := [each for each, timing in others.items() if timing.runs]:
            nearest = min(measured, key=lambda each: abs(each - octave))
            distance = abs(nearest - octave)
            self.ratio = others[nearest].ratio ** (_TRUST_PER_OCTAVE**distance)
            self.patience = max(1.0, others[nearest].patience / 4**distance)

    def back_off(self) -> None:
        """Notes that a trial has begun. One that may be cold is no reason to wait longer."""
        self.is_due = False
        if self.runs > 1:
            self.patience = min(self.patience * _BACKOFF, _MOST_PATIENCE)

    def add(self, ratio: float) -> bool:
        """Takes a measurement, and says whether the prediction has changed by a step."""
        # Noise only slows a run down, so it takes two slow runs to raise the prediction.
        previous, predicted = self._previous, self.ratio
        lower = ratio if ratio < previous else previous
        self._previous = ratio
        self.runs += 1
        if self.runs == 1:
            self.ratio = min(ratio, max(predicted, ratio / COLD_SLOWDOWN))
        elif self.runs == 2:
            self.ratio = lower
            self.patience = max(self.patience, _BACKOFF)
        elif predicted < lower * _STEP_CHANGE and lower < predicted * _STEP_CHANGE:
            self.ratio = predicted + _SMOOTHING * (lower - predicted)
            return False
        else:
            self.ratio = lower
            if lower > predicted:  # the slowness may soon pass
                self.patience = 1.0
        return True
