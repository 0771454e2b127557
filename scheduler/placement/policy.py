"""The choice among candidates, and the bookkeeping of the jobs that follow it.

A job goes to the built candidate that should finish first. A rival gets a trial run instead once
the others have run for some multiple of what that trial would lose. The multiple is the rival's
patience, which grows with each trial, so exploring is quick at first and cheap in the long run.
"""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, Generic

from ...devices.device import HOST_CORES, Device
from ...errors import ClosedError
from ...runtime.cache import Cache
from .backlog import Backlog
from .candidate import SHORT_SECONDS, Candidate, P, Placeable
from .timing import Timing

logger = logging.getLogger("treadle")

_FAILURES_TO_RETIRE = 3
_KEPT_STRUCTURES = 4096
_MOST_REPEATS = 64
_MOST_SPECULATIVE_BUILDS = 4
#: A rival is built at once if it is predicted within this factor of the best plan,
_PROMISING = 3.0
#: and otherwise only after the others have run this long, as a build is costly too.
_SECONDS_BEFORE_BUILD = 1.0
#: A trial is taken to lose at least this share of a run, as changing device cools the caches.
_LEAST_LOSS = 0.5
#: Cold caches can slow a trial by this factor, so a rival that is so close gets two runs in a row.
_COLD_CACHES = 1.5
#: A plan without rivals that is this quick needs no further timing after so many runs.
_FAR_FROM_LONG, _ENOUGH_RUNS = SHORT_SECONDS / 5, 16


class Candidates(Generic[P]):
    """The ways to run one signature. Any thread replaces the cached choice, without a lock."""

    __slots__ = ("all", "choice", "epoch", "only")

    def __init__(self, candidates: Sequence[Candidate[P]]) -> None:
        self.all = candidates
        self.only = candidates[0] if len(candidates) == 1 else None
        self.choice = candidates[0]
        #: The state of the backlogs for which the choice was made.
        self.epoch = 0


class Assignment:
    """One waiting job's place in the backlogs, and what they held when it joined."""

    __slots__ = ("ahead", "candidate", "contention", "ended_before", "seconds")

    def __init__(self, candidate: Candidate[Any]) -> None:
        own = candidate.demands[0][0]
        self.candidate = candidate
        self.seconds = candidate.seconds()
        self.contention = candidate.contention()
        self.ahead = own.seconds
        self.ended_before = own.ended

    def charge(self, started_at: float, ended_at: float) -> float:
        """The seconds that the job would have taken alone. It must have left the backlogs."""
        candidate = self.candidate
        own = candidate.demands[0][0]
        # Busy devices share their hardware equally, however many jobs each has queued.
        span = (ended_at - started_at) / (1 + (self.contention + candidate.contention()) / 2)
        done, arrived = own.work_done(started_at, self.ended_before), own.seconds - self.ahead
        own.note_ending(ended_at, candidate.estimate, candidate.timing)
        if not (done or own.jobs) or not (predicted := candidate.seconds()):
            return span
        # A device's jobs divide its time by their predictions. Those that arrived later took
        # none of it if they queued, and a full share if they ran alongside.
        most = span * predicted / (predicted + done)
        least = span * predicted / (predicted + done + max(arrived, 0.0))
        return min(max(predicted, least), most)


class Placement:
    """Any thread may call. The lock guards the backlogs, the failures and the tables of timings.

    `retired` is replaced, never changed. `_building` changes by atomic calls alone.
    """

    def __init__(self) -> None:
        self.retired: frozenset[Device] = frozenset()
        self._lock = threading.Lock()
        # By structure, then by the binary logarithm of the size.
        self._timings = Cache[Hashable, dict[int, Timing]](_KEPT_STRUCTURES)
        self._backlogs: dict[tuple[Device | None, Hashable], Backlog] = {}
        self._on_hardware = defaultdict[Hashable, list[Backlog]](list)
        self._assigned = self._changes = 0
        #: Zero while no job is assigned, and otherwise new with each change to the backlogs.
        self._epoch = 0
        self._failures = Counter[Device]()
        self._building: set[Placeable] = set()

    def enter(self, plans: Sequence[P]) -> Candidates[P]:
        """The candidates for one signature, which share what is known of plans like them."""
        with self._lock:
            timings = [self._timing(plan) for plan in plans]
            demands = [self._demands(plan) for plan in plans]
        rivals = [[each for each in timings if each is not own] for own in timings]
        return Candidates(list(map(Candidate[P], plans, timings, rivals, demands)))

    def choose(self, candidates: Candidates[P]) -> Candidate[P]:
        """The candidate for the next job. It is unbuilt or broken only if all of them are."""
        if (only := candidates.only) is not None:
            return only
        choice = candidates.choice
        if choice.repeats > 0 and candidates.epoch == self._epoch:
            choice.repeats -= 1
            return choice
        candidates.epoch = self._epoch
        candidates.choice = choice = self._decide(candidates.all)
        return choice

    def observe(self, candidate: Candidate[P], seconds: float) -> None:
        """Records a job that succeeded without having been assigned."""
        if candidate.rivals:
            candidate.note_use(seconds)
        if candidate.rivals or seconds > _FAR_FROM_LONG or candidate.timing.runs < _ENOUGH_RUNS:
            candidate.note_time(seconds)
        if self._failures:
            self._forgive(candidate.plan)

    def assign(self, candidate: Candidate[P]) -> Assignment:
        """Adds a job to the backlogs, until it is passed to `complete`."""
        with self._lock:
            assignment = Assignment(candidate)
            for backlog, share in candidate.demands:
                backlog.add(assignment.seconds, share)
            self._count(+1)
        candidate.note_use(assignment.seconds)
        return assignment

    def complete(
        self, assignment: Assignment, started_at: float | None, ended_at: float, succeeded: bool
    ) -> None:
        """Ends an assignment. `started_at` is when a device first touched the job, if one did."""
        candidate = assignment.candidate
        with self._lock:
            for backlog, share in candidate.demands:
                backlog.remove(assignment.seconds, share)
            self._count(-1)
            if succeeded and started_at is not None:
                candidate.note_time(assignment.charge(started_at, ended_at))
        if succeeded and self._failures:
            self._forgive(candidate.plan)

    def blame(self, device: Device, error: BaseException) -> None:
        """Counts a device's failure, and retires it at the third in a row."""
        with self._lock:
            self._failures[device] += 1
            if self._failures[device] < _FAILURES_TO_RETIRE or device in self.retired:
                return
            self.retired |= {device}
        logger.warning(
            "%s keeps failing, so only jobs that name it run there: %s", device.name, error
        )

    def why(self, candidate: Candidate[P]) -> str:
        """What is predicted of a candidate, in words for `explain`."""
        plan, timing = candidate.plan, candidate.timing
        text = f"{'measured' if timing.runs else 'estimated'} {candidate.seconds() * 1e3:.3g} ms"
        if wait := candidate.wait():
            text += f", after a backlog of {wait * 1e3:.3g} ms"
        if not plan.is_built:
            return f"{text}, once it is built"
        if plan.build_error is not None:
            return "it doesn't build"
        return f"{text}, and due a trial run" if timing.is_due else text

    def _decide(self, candidates: Sequence[Candidate[P]]) -> Candidate[P]:
        finishes = {each: each.finish() for each in candidates}
        ranked = sorted(candidates, key=finishes.__getitem__)
        usable = [each for each in ranked if each.plan.build_error is None] or ranked
        best = next((each for each in usable if each.plan.is_built), usable[0])
        best.repeats, best.timing.is_due = 0, False
        seconds, until_trial = best.seconds(), math.inf
        for rival in usable:
            if rival is best:
                continue
            timing = rival.timing
            delay = finishes[rival] - finishes[best]
            loss = max(delay, rival.seconds() - seconds, _LEAST_LOSS * seconds)
            left = timing.patience * loss * (len(usable) - 1) - timing.passed_over
            if not rival.plan.is_built:
                is_promising = finishes[rival] < _PROMISING * finishes[best]
                left = 0 if is_promising else max(left, _SECONDS_BEFORE_BUILD - timing.passed_over)
                if left <= 0:
                    self._build(rival.plan)
            elif left <= 0 and rival.plan.build_error is None:
                is_close = timing.runs > 1 and rival.seconds() < _COLD_CACHES * seconds
                rival.repeats, timing.is_due = int(is_close), True
                return rival
            until_trial = min(until_trial, left)
        if seconds and best.plan.is_built and best.plan.build_error is None:
            best.repeats = int(min(until_trial / seconds, _MOST_REPEATS))
        return best

    def _build(self, plan: Placeable) -> None:
        if plan not in self._building and len(self._building) < _MOST_SPECULATIVE_BUILDS:
            self._building.add(plan)
            plan.build().on_done(lambda: self._built(plan))

    def _built(self, plan: Placeable) -> None:
        self._building.discard(plan)
        if (error := plan.build_error) is not None and not isinstance(error, ClosedError):
            logger.warning("running elsewhere, as %s", error)

    def _forgive(self, plan: Placeable) -> None:
        with self._lock:
            for device in plan.devices:
                del self._failures[device]

    def _count(self, change: int) -> None:
        self._assigned += change
        self._changes += 1
        self._epoch = self._changes if self._assigned else 0

    def _timing(self, plan: Placeable) -> Timing:
        by_size = self._timings.put(plan.structure, {})
        octave = round(math.log2(1 + plan.traffic))
        timing = by_size.setdefault(octave, Timing())
        if not timing.runs:
            timing.borrow(octave, by_size)
        return timing

    def _demands(self, plan: Placeable) -> list[tuple[Backlog, float]]:
        devices = plan.devices
        if not devices:
            return [(self._backlog(None, None), 1.0)]
        demands = [(self._backlog(each, each.hardware), 1 / len(devices)) for each in devices]
        if plan.host_share and devices[0].hardware != HOST_CORES:
            demands.append((self._backlog(devices[0], HOST_CORES), plan.host_share))
        return demands

    def _backlog(self, device: Device | None, hardware: Hashable) -> Backlog:
        if (device, hardware) not in self._backlogs:
            self._backlogs[device, hardware] = Backlog(self._on_hardware[hardware])
        return self._backlogs[device, hardware]
