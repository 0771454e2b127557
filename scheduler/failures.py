"""Makes sure that an error which nobody looked at still reaches someone."""

import functools
import logging
import weakref

from ..errors import JobCancelled
from ..memory.ordering.shared_error import Failure

logger = logging.getLogger("treadle")

_MOST_RAISED = 5


class Failures:
    """Finalizers call in, so there is no lock: every change is one atomic call."""

    def __init__(self) -> None:
        self._alive: dict[weakref.ref[Failure], None] = {}
        self._unseen: list[BaseException] = []

    def add(self, job_name: str, error: BaseException) -> Failure:
        if isinstance(error, JobCancelled):
            return Failure(error)
        failure = Failure(error, functools.partial(self._report, job_name))
        self._alive[weakref.ref(failure, self._alive.pop)] = None
        return failure

    def take_unseen(self) -> list[BaseException]:
        """Logs the errors that are still unseen, and returns the first few that ever were."""
        for reference in list(self._alive):
            if (failure := reference()) is not None:
                failure.report_if_unseen()
        unseen, self._unseen = self._unseen, []
        return unseen

    def _report(self, job_name: str, error: BaseException) -> None:
        logger.error("the job %s failed, and nobody asked for its result", job_name, exc_info=error)
        if len(self._unseen) < _MOST_RAISED:
            self._unseen.append(error)
