"""Chooses the plan that should finish first, from measured times and each device's backlog."""

import logging
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Sequence

import attrs

from ...devices.device import HOST_CORES, Device
from ...errors import ClosedError
from ...meter import now
from .plan import Plan

logger = logging.getLogger("treadle")

#: By how much a plan is given the benefit of the doubt, after no, one and two timed runs.
_OPTIMISM = (3.0, 2.0, 1.4)
#: A close second is timed again after the others have had this many times its own duration.
_RETRY_AFTER = 200
_MOST_SPECULATIVE_BUILDS = 4
_FAILURES_TO_RETIRE = 3
_KEPT_TIMINGS = 4096
#: As measured, with the fixed costs of a launch.
_INLINE_SECONDS = 1e-3
#: A backlog is a sum of floats, so it never quite returns to zero.
_IDLE_SECONDS = 1e-6
# Among devices that share hardware, this tips the choice to the one with less to do.
_OWN_BACKLOG_WEIGHT = 0.05


@attrs.define
class _Timing:
    #: Measured time over the plan's first guess.
    ratio: float = 1.0
    runs: int = 0
    #: Seconds that rivals have been given since this last ran.
    passed_over: float = 0.0

    def add(self, ratio: float) -> None:
        # Noise only ever slows a run down, so a quicker one is believed more than a slower one.
        weight = 1.0 if not self.runs else 0.6 if ratio < self.ratio else 0.1
        self.ratio += weight * ((min(ratio, 3 * self.ratio) if self.runs else ratio) - self.ratio)
        self.runs += 1
        self.passed_over = 0.0


@attrs.define
class _Hardware:
    """Its clock runs slower the more jobs share it, so each job is charged only its own share."""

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


@attrs.define(eq=False)
class Booking:
    plan: Plan
    seconds: float
    #: Whether it should take no longer than handing it to a device's thread and back would.
    is_inline: bool = False
    started_at: float | None = None


class Placement:
    """Any thread may call. The lock guards the timings, the backlogs and the failures.

    `retired` is replaced, never changed. `_building` changes by atomic calls alone.
    """

    def __init__(self, devices: Sequence[Device]) -> None:
        self.retired: frozenset[Device] = frozenset()
        self._lock = threading.Lock()
        self._hardware = defaultdict[Hashable, _Hardware](_Hardware)
        self._backlogs = dict.fromkeys(devices, 0.0)
        self._timings = OrderedDict[Hashable, _Timing]()
        self._failures = Counter[Device]()
        self._building: set[Plan] = set()

    def choose(self, plans: Sequence[Plan]) -> Plan:
        """The best that is built. A rival that might beat it starts building meanwhile."""
        if len(plans) == 1:
            return plans[0]
        is_built = {plan: plan.is_built for plan in plans}
        with self._lock:
            ranked = sorted(plans, key=self._hoped_finish)
        for plan in ranked:
            if not is_built[plan]:
                self._build_meanwhile(plan)
            elif plan.build_error is None:
                return plan
        return next((plan for plan in ranked if not is_built[plan]), ranked[0])

    def why(self, plan: Plan) -> str:
        with self._lock:
            timing, backlog = self._timing(plan), self._backlog(plan)
        basis = "measured" if timing.runs else "estimated"
        text = f"{basis} {plan.estimate * timing.ratio * 1e3:.3g} ms"
        if backlog > _IDLE_SECONDS:
            text += f", after a backlog of {backlog * 1e3:.3g} ms"
        if not plan.is_built:
            return f"{text}, once it is built"
        return text if plan.build_error is None else "it doesn't build"

    def book(self, plan: Plan, rivals: Sequence[Plan], may_be_inline: bool) -> Booking:
        with self._lock:
            timing = self._timing(plan)
            booking = Booking(plan, plan.estimate * timing.ratio)
            if may_be_inline and timing.runs and booking.seconds < _INLINE_SECONDS:
                booking.is_inline = self._backlog(plan) < _IDLE_SECONDS and _is_one_bounded_task(
                    plan
                )
            self._add_backlog(plan, booking.seconds)
            for rival in rivals:
                self._timing(rival).passed_over += booking.seconds
            timing.passed_over = 0.0
        return booking

    def start(self, booking: Booking) -> None:
        with self._lock:
            if booking.started_at is None:
                booking.started_at = self._hardware[booking.plan.devices[0].hardware].change(+1)

    def end(self, booking: Booking, succeeded: bool) -> None:
        plan = booking.plan
        with self._lock:
            self._add_backlog(plan, -booking.seconds)
            if booking.started_at is None:
                return
            seconds = self._hardware[plan.devices[0].hardware].change(-1) - booking.started_at
            if succeeded:
                self._timing(plan).add(
                    (seconds + plan.devices[0].speed.latency / 2) / plan.estimate
                )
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

    def _timing(self, plan: Plan) -> _Timing:
        timing = self._timings.get(plan.kind)
        if timing is None:
            if len(self._timings) >= _KEPT_TIMINGS:
                self._timings.popitem(last=False)
            timing = self._timings[plan.kind] = _Timing()
        return timing

    def _hoped_finish(self, plan: Plan) -> float:
        timing = self._timing(plan)
        seconds = plan.estimate * timing.ratio
        if timing.runs < len(_OPTIMISM):
            seconds /= _OPTIMISM[timing.runs]
        elif timing.passed_over > _RETRY_AFTER * seconds:
            seconds /= _OPTIMISM[0]
        return seconds + self._backlog(plan)

    def _backlog(self, plan: Plan) -> float:
        backlog = self._hardware[HOST_CORES].backlog if plan.host_share else 0.0
        for device in plan.devices:
            own = _OWN_BACKLOG_WEIGHT * self._backlogs[device]
            backlog = max(backlog, self._hardware[device.hardware].backlog + own)
        return backlog

    def _add_backlog(self, plan: Plan, seconds: float) -> None:
        for device in plan.devices:
            self._hardware[device.hardware].backlog += seconds / len(plan.devices)
            self._backlogs[device] += seconds / len(plan.devices)
        if plan.host_share and plan.devices[0].hardware != HOST_CORES:
            self._hardware[HOST_CORES].backlog += seconds * plan.host_share


def _is_one_bounded_task(plan: Plan) -> bool:
    is_built_in = all(each.workload.built_in for each in plan.executables)
    return is_built_in and len(plan.tasks) == 1 and plan.tasks[0].device.allows_inline
