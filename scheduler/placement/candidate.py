"""A plan as placement sees it: its predicted time, and whether it is short-running."""

from collections.abc import Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from ...devices.device import Device
from ...runtime.completion import Completion
from .backlog import Backlog
from .timing import COLD_SLOWDOWN, Timing

#: The longest that work may take for the calling thread to run it, or await it on an event loop.
SHORT_SECONDS = 5e-4
#: The most that two thread hand-offs add to work that is not run as short.
_HAND_OFF_SECONDS = 3e-4
#: Work that keeps overrunning as short is tried that way again after at most so many runs.
_LONGEST_PAUSE = 256
#: Among devices that share hardware, this tips a close choice to one that is idle.
_BUSY_PENALTY = 1.1


class Placeable(Protocol):
    """What placement needs to know of a plan. It must be hashable."""

    @property
    def estimate(self) -> float:
        """A first guess at its seconds."""
        ...

    @property
    def structure(self) -> Hashable:
        """Equal for the same work on the same kind of device at any size. It outlives the plan."""
        ...

    @property
    def traffic(self) -> float:
        """Its size: the bytes that it reads and writes."""
        ...

    @property
    def devices(self) -> Sequence[Device]: ...

    @property
    def host_share(self) -> float:
        """The share of its time for which the host's cores stage its data."""
        ...

    @property
    def may_run_inline(self) -> bool:
        """Whether it is all built-in work, on devices that let the calling thread drive them."""
        ...

    @property
    def is_built(self) -> bool:
        """Whether it can start at once, or has failed to build."""
        ...

    @property
    def build_error(self) -> BaseException | None: ...

    def build(self) -> Completion[None]: ...


P = TypeVar("P", bound=Placeable)


class Candidate(Generic[P]):
    """One way to run a job. Any thread changes it, without a lock: a race costs one choice."""

    __slots__ = (
        "_may_be_short",
        "_overruns",
        "_pause",
        "demands",
        "estimate",
        "is_short",
        "plan",
        "repeats",
        "rivals",
        "timing",
    )

    def __init__(
        self,
        plan: P,
        timing: Timing,
        rivals: Sequence[Timing],
        demands: Sequence[tuple[Backlog, float]],
    ) -> None:
        self.plan = plan
        self.estimate = max(plan.estimate, 1e-9)  # a plan with nothing to do has none
        self.timing = timing
        self.rivals = rivals
        #: The backlogs that it joins, with the share of its time for each. Its own is first.
        self.demands = demands
        #: For how many more jobs it is the cached choice.
        self.repeats = 0
        self._may_be_short = plan.may_run_inline
        #: Whether the calling thread may run it, or await it on an event loop.
        self.is_short = self._may_be_short and self.seconds() <= SHORT_SECONDS
        #: How often in a row it has overrun as short, and the runs until it may try again.
        self._overruns = self._pause = 0

    def seconds(self) -> float:
        return self.estimate * self.timing.ratio

    def wait(self) -> float:
        """The longest backlog on any hardware that it needs."""
        longest = 0.0
        for backlog, _ in self.demands:
            if (seconds := backlog.hardware_seconds()) > longest:
                longest = seconds
        return longest

    def finish(self) -> float:
        """The predicted seconds until a job that is given to it now ends."""
        wait = self.wait()
        is_busy = wait and self.demands[0][0].jobs
        return wait + self.seconds() * (_BUSY_PENALTY if is_busy else 1.0)

    def contention(self) -> float:
        """By what fraction other devices on its hardware slow it down now."""
        total = 0.0
        for backlog, share in self.demands:
            total += share * backlog.contention()
        return total

    def note_use(self, seconds: float) -> None:
        """Brings each rival's trial nearer, and puts off its own."""
        for rival in self.rivals:
            rival.passed_over += seconds
        timing = self.timing
        timing.passed_over = 0.0
        if timing.is_due:
            timing.back_off()

    def note_time(self, seconds: float) -> None:
        if self.timing.add(seconds / self.estimate):
            self.repeats = 0
        if not self.is_short:
            # Only a run without the hand-offs shows how much of its time they were.
            self._pause -= 1
            is_near = seconds <= SHORT_SECONDS + _HAND_OFF_SECONDS
            self.is_short = is_near and self._pause <= 0 and self._may_be_short
        elif seconds <= SHORT_SECONDS:
            self._overruns = 0
        else:
            self._overruns += 1
            if self._overruns > 1 or seconds > COLD_SLOWDOWN * SHORT_SECONDS:
                self.is_short = False
                self._pause = min((self._overruns - 1) ** 3, _LONGEST_PAUSE)
