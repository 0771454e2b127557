"""Chooses the plan that should finish first, from measured times and each device's backlog."""

import logging
import math
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Sequence

import attrs

from ...devices.device import HOST_CORES, Device, Help
from ...errors import ClosedError
from ...meter import now
from .plan import Plan

logger = logging.getLogger("treadle")

#: By how much a plan is given the benefit of the doubt, after no, one and two timed runs.
_OPTIMISM = (3.0, 2.0, 1.4)
#: A close second is timed again after the others have had this many times its own duration.
_RETRY_AFTER = 200
#: Sooner, if it used to win or has had only its first runs: others' threads or page faults may have
#: made those far too long.
_DOUBT_AFTER = 10
_FORGETTING = 1.02
_MOST_SPECULATIVE_BUILDS = 4
_FAILURES_TO_RETIRE = 3
_KEPT_TIMINGS = 4096
#: Up to this, as measured, a thread of the device would cost about as much as the work.
_BRIEF_SECONDS = 1e-3
#: Issuing an operation holds the GIL on any thread, so that doesn't count, up to as much again.
_ISSUING_SECONDS = 15e-6
_TRIAL_EVERY = 64
#: A brief plan that has won twice running is taken so often more, while all devices are idle.
_ENCORES = 15
#: A backlog is a sum of floats, so it never quite returns to zero.
_IDLE_SECONDS = 1e-6
# Among devices that share hardware, this tips the choice to the one with less to do.
_OWN_BACKLOG_WEIGHT = 0.05


@attrs.define(on_setattr=attrs.setters.NO_OP)
class _Timing:
    #: Measured time over the plan's first guess.
    ratio: float = 1.0
    #: The least of late.
    best: float = math.inf
    runs: int = 0
    #: Seconds that rivals have been given since this last ran.
    passed_over: float = 0.0

    def add(self, ratio: float) -> None:
        # Noise only ever slows a run down, so a quicker one is believed more than a slower one.
        weight = 1.0 if not self.runs else 0.6 if ratio < self.ratio else 0.1
        self.ratio += weight * ((min(ratio, 3 * self.ratio) if self.runs else ratio) - self.ratio)
        self.best = min(ratio, self.best * _FORGETTING)
        self.runs += 1
        self.passed_over = 0.0


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class _Load:
    """The work of a device, or of all that share some hardware.

    Its clock runs slower the more jobs share it, so each job is charged only its own share.
    """

    backlog: float = 0.0
    active: int = 0
    clock: float = 0.0
    read_at: float = 0.0

    def change(self, active: int) -> float:
        moment = now()
        if self.active:
            self.clock += (moment - self.read_at) / self.active
        self.read_at = moment
        self.active += active
        return self.clock


@attrs.frozen(eq=False)
class Entrant:
    """A plan, with all that placing it would otherwise have to look up."""

    plan: Plan
    timing: _Timing
    #: That of its first device's hardware, by whose clock it is timed.
    load: _Load | None
    #: The loads that it adds to, and by what share of its time.
    burdens: Sequence[tuple[_Load, float]]
    #: The loads of its hardware and of its devices, which it waits behind.
    queues: Sequence[tuple[_Load, _Load]]
    #: Whether it is all built-in work, on devices that let a caller help.
    may_be_helped: bool
    #: If it takes less than this, a caller may do all the driving.
    brief_seconds: float

    def backlog(self) -> float:
        longest = 0.0
        for hardware, own in self.queues:
            longest = max(longest, hardware.backlog + _OWN_BACKLOG_WEIGHT * own.backlog)
        return longest

    def is_brief(self, may_try: bool) -> bool:
        """Hand-offs may be most of its time, which only running it without them shows."""
        timing = self.timing
        is_trial = may_try and timing.runs % _TRIAL_EVERY == len(_OPTIMISM)
        return self.plan.estimate * timing.best < self.brief_seconds * (2 if is_trial else 1)

    def hoped_finish(self) -> float:
        timing = self.timing
        seconds = self.plan.estimate * timing.ratio
        if timing.runs < len(_OPTIMISM):
            is_due = timing.runs and timing.passed_over > _DOUBT_AFTER * seconds
            seconds = 0.0 if is_due else seconds / _OPTIMISM[timing.runs]
        elif timing.passed_over > _RETRY_AFTER * seconds:
            seconds = min(seconds / _OPTIMISM[0], self.plan.estimate * timing.best)
        elif timing.passed_over > _DOUBT_AFTER * seconds:
            seconds = self.plan.estimate * timing.best
        return seconds + self.backlog()


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Contest:
    """The plans that could run some work. Races over the winner cost one choice at worst."""

    entrants: Sequence[Entrant]
    winner: Entrant | None = None
    encores: int = 0

    @property
    def plans(self) -> list[Plan]:
        return [entrant.plan for entrant in self.entrants]


class Booking:
    """One job's use of a plan."""

    __slots__ = ("_lock", "culprit", "entrant", "help", "plan", "seconds", "started_at")

    def __init__(self, entrant: Entrant, lock: threading.Lock) -> None:
        self.entrant = entrant
        self.plan = entrant.plan
        self.seconds = self.plan.estimate * entrant.timing.ratio
        self.help = Help.NONE
        self.started_at: float | None = None
        #: The device to blame if the job fails now.
        self.culprit: Device | None = None
        self._lock = lock

    def start(self) -> None:
        with self._lock:
            if self.started_at is None and (load := self.entrant.load):
                self.started_at = load.change(+1)


class Placement:
    """Any thread may call. The lock guards the timings, the loads, the bookings and the failures.

    `retired` is replaced, never changed. `_building` changes by atomic calls alone.
    """

    def __init__(self) -> None:
        self.retired: frozenset[Device] = frozenset()
        self._lock = threading.Lock()
        # By device, and by hardware.
        self._loads = defaultdict[Hashable, _Load](_Load)
        self._timings = OrderedDict[Hashable, _Timing]()
        self._bookings = 0
        self._failures = Counter[Device]()
        self._building: set[Plan] = set()

    def enter(self, plans: Sequence[Plan]) -> Contest:
        with self._lock:
            return Contest([self._entrant(plan) for plan in plans])

    def choose(self, contest: Contest) -> Entrant:
        """The best that is built. A rival that might beat it starts building meanwhile."""
        if len(contest.entrants) == 1:
            return contest.entrants[0]
        ranked = sorted(contest.entrants, key=Entrant.hoped_finish)
        unbuilt = None
        for entrant in ranked:
            if not entrant.plan.is_built:
                unbuilt = unbuilt or entrant
                self._build_meanwhile(entrant.plan)
            elif entrant.plan.build_error is None:
                return entrant
        return unbuilt or ranked[0]

    def why(self, entrant: Entrant) -> str:
        plan, timing = entrant.plan, entrant.timing
        basis = "measured" if timing.runs else "estimated"
        text = f"{basis} {plan.estimate * timing.ratio * 1e3:.3g} ms"
        if (backlog := entrant.backlog()) > _IDLE_SECONDS:
            text += f", after a backlog of {backlog * 1e3:.3g} ms"
        if not plan.is_built:
            return f"{text}, once it is built"
        return text if plan.build_error is None else "it doesn't build"

    def book(self, contest: Contest, offered: Help) -> Booking:
        """Books the best plan, with as much of the help that is offered as it can use."""
        if contest.encores > 0 and not self._bookings and (entrant := contest.winner):
            contest.encores -= 1
        else:
            entrant = self._decide(contest)
        booking = Booking(entrant, self._lock)
        with self._lock:
            if offered and entrant.may_be_helped:
                is_idle = not self._bookings or entrant.backlog() < _IDLE_SECONDS
                if entrant.is_brief(is_idle and offered is Help.FINISH):
                    booking.help = offered if is_idle else Help.CARRY
                elif is_idle:
                    booking.help = Help.START
            self._bookings += 1
            for load, share in entrant.burdens:
                load.backlog += booking.seconds * share
            for rival in contest.entrants:
                rival.timing.passed_over += booking.seconds
            entrant.timing.passed_over = 0.0
        return booking

    def end(self, booking: Booking, succeeded: bool) -> None:
        plan, entrant = booking.plan, booking.entrant
        with self._lock:
            self._bookings -= 1
            for load, share in entrant.burdens:
                load.backlog -= booking.seconds * share
            if booking.started_at is None or entrant.load is None:
                return
            seconds = entrant.load.change(-1) - booking.started_at
            if succeeded:
                if booking.help is not Help.FINISH:  # hand-offs are outside the timed span
                    seconds += plan.devices[0].speed.latency / 2
                entrant.timing.add(seconds / plan.estimate)
                if self._failures:
                    for device in plan.devices:
                        del self._failures[device]

    def blame(self, device: Device, error: BaseException) -> None:
        with self._lock:
            self._failures[device] += 1
            if self._failures[device] < _FAILURES_TO_RETIRE or device in self.retired:
                return
            self.retired |= {device}
        logger.warning(
            "%s keeps failing, so only jobs that name it run there: %s", device.name, error
        )

    def _build_meanwhile(self, plan: Plan) -> None:
        if plan not in self._building and len(self._building) < _MOST_SPECULATIVE_BUILDS:
            self._building.add(plan)
            plan.build().on_done(lambda: self._built(plan))

    def _built(self, plan: Plan) -> None:
        self._building.discard(plan)
        if (error := plan.build_error) is not None and not isinstance(error, ClosedError):
            logger.warning("running elsewhere, as %s", error)

    def _decide(self, contest: Contest) -> Entrant:
        entrant = self.choose(contest)
        timing = entrant.timing
        is_brief = entrant.plan.estimate * timing.ratio < entrant.brief_seconds
        is_proven = entrant is contest.winner and timing.runs > len(_OPTIMISM)
        contest.encores = _ENCORES if is_brief and is_proven and not self._bookings else 0
        contest.winner = entrant
        return entrant

    def _entrant(self, plan: Plan) -> Entrant:
        queues = [(self._loads[each.hardware], self._loads[each]) for each in plan.devices]
        burdens = [(load, 1 / len(queues)) for pair in queues for load in pair]
        load = queues[0][0] if queues else None
        if plan.host_share and load is not (cores := self._loads[HOST_CORES]):
            queues.append((cores, _Load()))
            burdens.append((cores, plan.host_share))
        is_built_in = all(each.workload.built_in for each in plan.executables)
        may_be_helped = is_built_in and all(task.device.allows_inline for task in plan.tasks)
        return Entrant(
            plan, self._timing(plan), load, burdens, queues, may_be_helped, _brief_seconds(plan)
        )

    def _timing(self, plan: Plan) -> _Timing:
        if plan.kind not in self._timings:
            if len(self._timings) >= _KEPT_TIMINGS:
                self._timings.popitem(last=False)
            self._timings[plan.kind] = _Timing()
        return self._timings[plan.kind]


def _brief_seconds(plan: Plan) -> float:
    if len(plan.tasks) != 1:
        return 0.0
    return _BRIEF_SECONDS + min(len(plan.tasks[0].operations) * _ISSUING_SECONDS, _BRIEF_SECONDS)
