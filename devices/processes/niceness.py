"""Keeps busy workers from holding up the event loop when they occupy every core."""

import contextlib
import os

_NICENESS = 5


def give_way() -> None:
    """Lowers the calling thread's priority for good, and that of all that it starts."""
    with contextlib.suppress(OSError):  # a sandbox may refuse
        os.nice(_NICENESS)
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # waking, it preempts none
