"""Chooses the plan that should finish first, from measured times and each device's backlog."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import attrs

from ...devices.device import HOST_CORES, Device, Help
from ...errors import ClosedError
from ...runtime.cache import Cache
from .plan import Plan
from .timing import FIRST_RUNS, Clock, Timing

logger = logging.getLogger("treadle")

_MOST_SPECULATIVE_BUILDS = 4
_FAILURES_TO_RETIRE = 3
_KEPT_TIMINGS = 4096
#: Up to this, as measured, a thread of the device would cost about as much as the work.
_BRIEF_SECONDS = 1e-3
#: Issuing an operation holds the GIL on any thread, so that doesn't count, up to as much again.
_ISSUING_SECONDS = 15e-6
#: Once in so many runs, work of up to twice the brief time is tried as if it were brief.
_TRIAL_EVERY = 64
#: Work without a job is done again if it is late, so it must be far from that.
_SOLO_SECONDS = 5e-4
#: A brief plan that has won twice running is taken so often more, while all devices are idle.
_ENCORES = 15
#: A backlog is a sum of floats, so it never quite returns to zero.
_IDLE_SECONDS = 1e-6
# Among devices that share hardware, this tips the choice to the one with less to do.
_OWN_BACKLOG_WEIGHT = 0.05


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class _Load:
    """The work of a device, or of all that share some hardware."""

    backlog: float = 0.0


@attrs.frozen(eq=False)
class Entrant:
    """A plan, with all that placing it would otherwise have to look up."""

    plan: Plan
    timing: Timing
    #: That of its first device.
    clock: Clock | None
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
        is_trial = may_try and timing.runs % _TRIAL_EVERY == FIRST_RUNS
        return self.plan.estimate * timing.best < self.brief_seconds * (2 if is_trial else 1)

    def hoped_finish(self) -> float:
        return self.timing.hoped_seconds(self.plan.estimate) + self.backlog()


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Contest:
    """The plans that could run some work. Races over the winner cost one choice at worst."""

    entrants: Sequence[Entrant]
    winner: Entrant | None = None
    encores: int = 0

    @property
    def plans(self) -> list[Plan]:
        return [entrant.plan for entrant in self.entrants]

    def pass_over(self, chosen: Entrant, seconds: float) -> None:
        for rival in self.entrants:
            rival.timing.passed_over += seconds
        chosen.timing.passed_over = 0.0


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
            if self.started_at is None and (clock := self.entrant.clock):
                self.started_at = clock.change(+1)


class Placement:
    """Any thread may call. The lock guards the timings, the loads, the bookings and the failures.

    `retired` is replaced, never changed. `_building` changes by atomic calls alone.
    """

    def __init__(self) -> None:
        self.retired: frozenset[Device] = frozenset()
        self._lock = threading.Lock()
        # By device, and by hardware.
        self._loads = defaultdict[Hashable, _Load](_Load, {HOST_CORES: _Load()})
        self._clocks: dict[Device, Clock] = {}
        self._busy = defaultdict[Hashable, list[Clock]](list)
        self._timings = Cache[Hashable, Timing](_KEPT_TIMINGS)
        self._bookings = 0
        self._failures = Counter[Device]()
        self._building: set[Plan] = set()

    @property
    def is_host_busy(self) -> bool:
        return self._loads[HOST_CORES].backlog > 2 * _BRIEF_SECONDS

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

    def solo(self, contest: Contest) -> Plan | None:
        """The plan for an encore that is neither booked nor timed. All devices must be idle."""
        if contest.encores <= 0 or (entrant := contest.winner) is None or self.retired:
            return None
        plan = entrant.plan
        seconds = plan.estimate * entrant.timing.ratio
        if seconds > _SOLO_SECONDS or not (entrant.may_be_helped and plan.is_only_kernels):
            return None
        contest.encores -= 1
        contest.pass_over(entrant, seconds)
        return plan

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
            contest.pass_over(entrant, booking.seconds)
        return booking

    def end(self, booking: Booking, succeeded: bool) -> None:
        plan, entrant = booking.plan, booking.entrant
        with self._lock:
            self._bookings -= 1
            for load, share in entrant.burdens:
                load.backlog -= booking.seconds * share
            if booking.started_at is None or entrant.clock is None:
                return
            seconds = entrant.clock.change(-1) - booking.started_at
            if succeeded:
                if booking.help < Help.CARRY:  # the hand-offs are outside the span that was timed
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
        is_proven = entrant is contest.winner and timing.runs > FIRST_RUNS
        contest.encores = _ENCORES if is_brief and is_proven and not self._bookings else 0
        contest.winner = entrant
        return entrant

    def _entrant(self, plan: Plan) -> Entrant:
        queues = [(self._loads[each.hardware], self._loads[each]) for each in plan.devices]
        burdens = [(load, 1 / len(queues)) for pair in queues for load in pair]
        first = next(iter(plan.devices), None)
        clock = first and self._clocks.setdefault(first, Clock(self._busy[first.hardware]))
        if plan.host_share and first and first.hardware != HOST_CORES:
            cores = self._loads[HOST_CORES]
            queues.append((cores, _Load()))
            burdens.append((cores, plan.host_share))
        is_built_in = all(each.workload.built_in for each in plan.executables)
        may_be_helped = is_built_in and all(task.device.allows_inline for task in plan.tasks)
        timing = self._timings.put(plan.kind, Timing())
        return Entrant(plan, timing, clock, burdens, queues, may_be_helped, _brief_seconds(plan))


def _brief_seconds(plan: Plan) -> float:
    if len(plan.tasks) != 1:
        return 0.0
    return _BRIEF_SECONDS + min(len(plan.tasks[0].operations) * _ISSUING_SECONDS, _BRIEF_SECONDS)
