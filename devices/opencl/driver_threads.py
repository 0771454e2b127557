"""The threads that a CPU driver starts when it is first asked for devices."""

import contextlib
import itertools
import os

_NICENESS = 3


def step_back() -> None:
    """Lowers the calling thread's priority for good, which the threads that it starts inherit.

    Otherwise they would preempt the loop, or a thread that holds the GIL, for whole time slices.
    """
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(_NICENESS)  # which on Linux is the calling thread's alone


def stepped_back() -> set[int]:
    """The ids of the threads that have inherited that."""
    found: set[int] = set()
    with contextlib.suppress(OSError):
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                    found.add(thread)
    return found


def spread(threads: set[int]) -> None:
    """Gives each thread a core, if there are enough of them for every core.

    Linux wakes them away from the core that enqueued a kernel, and so puts two on one of the
    others. A kernel that is over before it moves one takes twice as long.
    """
    with contextlib.suppress(AttributeError, OSError):
        cores = sorted(os.sched_getaffinity(0))
        if len(threads) >= len(cores):
            for thread, core in zip(sorted(threads), itertools.cycle(cores)):
                os.sched_setaffinity(thread, [core])
