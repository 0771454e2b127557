"""Keeps busy workers from holding up the event loop when they occupy every core."""

import contextlib
import ctypes
import os
import struct

_NICENESS = 10
#: In nanoseconds. Since Linux 6.12, a waking thread preempts one with a longer time slice than its
#: own, where it would otherwise wait for the next tick. Earlier kernels ignore this.
_SLICE = 6_000_000
#: The number of `sched_setattr`, which most C libraries don't wrap, and the layout of its argument.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_ATTRIBUTES = struct.Struct("IIQiIQQQ")


def give_way() -> None:
    """Lowers the calling thread's priority for good, and that of all that it starts."""
    with contextlib.suppress(OSError):  # a sandbox may refuse
        niceness = os.nice(_NICENESS)
        number = _SCHED_SETATTR.get(os.uname().machine)
        if number and os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH):
            # With this policy, it preempts no other thread when it wakes.
            fields = _ATTRIBUTES.size, os.SCHED_BATCH, 0, niceness, 0, _SLICE, 0, 0
            ctypes.CDLL(None).syscall(number, 0, _ATTRIBUTES.pack(*fields), 0)
