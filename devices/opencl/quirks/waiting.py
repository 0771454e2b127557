"""Waits for events without `Event.wait`, which spins a core on a GPU and wakes late on a CPU."""

import functools
import os
import time
from typing import Any

from ..driver import cl

_LONGEST_NAP = 0.002
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_COMPLETE = cl.command_execution_status.COMPLETE
_yield_core = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


def nap_seconds(waited: float) -> float:
    """How long to sleep between polls, so that a wait ends only a little late."""
    return min(waited / 16, _LONGEST_NAP)


def doze_until(event: Any) -> None:
    """Waits for an event that may take long, at little cost in CPU time."""
    start = time.perf_counter()
    while event.get_info(_STATUS) > _COMPLETE:
        time.sleep(nap_seconds(time.perf_counter() - start))
    event.wait()  # raises, if it failed


def spin_until(event: Any, seconds: float) -> bool:
    """Whether the event ends within so long. A CPU driver's threads may have this core."""
    deadline = time.perf_counter() + seconds
    while event.get_info(_STATUS) > _COMPLETE:
        if time.perf_counter() >= deadline:
            return False
        _yield_core()
    return True
