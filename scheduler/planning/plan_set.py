"""The plans for one signature: at first NumPy's, and then those that were compiled."""

import logging
from collections.abc import Callable, Sequence

from ...errors import ClosedError
from ...runtime.completion import Completion
from ...runtime.workers import Workers
from ..placement import Candidate, Candidates, Placement
from .plan import Plan

logger = logging.getLogger("treadle")

#: Planning and building are worth it once NumPy has spent so many seconds on a signature,
_SECONDS_BEFORE_PLANNING = 100e-6
#: where each job counts this much besides.
_JOB_SECONDS = 25e-6


class PlanSet:
    """Any thread may call. A race plans twice at worst."""

    __slots__ = (
        "_background",
        "_make",
        "_make_reference",
        "_numpy_seconds",
        "_placement",
        "_planning",
        "_spent",
        "compiled",
        "interim",
    )

    def __init__(
        self,
        make: Callable[[], Sequence[Plan]],
        make_reference: Callable[[], Plan | None],
        placement: Placement,
        background: Workers,
        numpy_seconds: float,
    ) -> None:
        """`make` takes as long as the graph is large, so it is called in the `background`."""
        self.compiled: Candidates[Plan] | None = None
        #: Serves the jobs that come before any compiled plan is built.
        self.interim: Candidate[Plan] | None = None
        self._make, self._make_reference = make, make_reference
        self._placement, self._background = placement, background
        self._planning: Completion[None] | None = None
        self._spent, self._numpy_seconds = 0.0, numpy_seconds

    def allow_numpy(self) -> None:
        """Lets NumPy serve whenever no compiled plan is built, if it can run this signature."""
        if self.interim is None and (plan := self._make_reference()) is not None:
            self.interim = self._placement.enter([plan]).all[0]

    def survives_failed_build(self) -> bool:
        """Whether the next job has another plan to try, even if that is NumPy's."""
        plans = [each.plan for each in self.compiled.all] if self.compiled else []
        if any(plan.build_error is None for plan in plans):
            return True
        if all(plan.is_built_in for plan in plans):  # NumPy can't stand in for a user's kernel
            self.allow_numpy()
        self._report()
        return self.interim is not None

    def choose(self, may_plan: bool = True) -> Candidate[Plan] | None:
        """How the next job should run. With `None`, it must wait for `plan`."""
        if (compiled := self.compiled) is not None:
            candidate = self._placement.choose(compiled)
            if candidate.plan.prepared or self.interim is None or not candidate.plan.tasks:
                return candidate
            if candidate.plan.build_error is None:
                candidate.plan.build()
        elif self.interim is not None and self._planning is None and may_plan:
            self._spent += self._numpy_seconds + _JOB_SECONDS
            if self._spent >= _SECONDS_BEFORE_PLANNING:
                self.plan().on_done(self._build)
        return self.interim

    def plan(self) -> Completion[None]:
        """Done once there are `compiled` plans, which may be unbuilt. A failure is tried again."""
        if self._planning is None or self._planning.error is not None:
            self._planning = self._background.call(self._plan)
        return self._planning

    def _plan(self) -> None:
        self.compiled = self._placement.enter(self._make())

    def _build(self) -> None:
        if self.compiled is None:
            self._report()
        else:
            self._placement.choose(self.compiled).plan.build().on_done(self._report)

    def _report(self) -> None:
        errors = [each.plan.build_error for each in self.compiled.all] if self.compiled else []
        for error in {*errors, self._planning and self._planning.error}:
            if self.interim and error is not None and not isinstance(error, ClosedError):
                logger.warning("running elsewhere, as %s", error)
