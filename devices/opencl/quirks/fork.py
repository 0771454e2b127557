"""Notices a driver that was loaded before a fork, whether by Treadle or by the user's own code.

A driver's threads don't survive a fork, so in the child its commands would never end.
"""

import os
import sys
from pathlib import Path

from ....errors import ClosedError
from ..installed import driver_libraries

#: Linux's flag for a process that was forked and has started no program since.
_PF_FORKNOEXEC = 0x40


def is_inherited() -> bool:
    return _is_inherited


def claim_drivers() -> None:
    """Call this before any use of a driver."""
    global _is_claimed
    if _is_inherited:
        raise ClosedError(
            "OpenCL was in use before this process was forked, and does not survive a fork:"
            ' use the "spawn" start method'
        )
    _is_claimed = True


def _after_fork() -> None:
    global _is_inherited
    _is_inherited = _is_inherited or _is_claimed or _has_driver("self")


def _has_driver(process: int | str) -> bool:
    """Importing pyopencl loads no driver yet. Where Linux can't tell, doubt means that it has."""
    if "pyopencl" not in sys.modules:
        return False
    try:
        mapped = Path(f"/proc/{process}/maps").read_text(errors="replace")
    except OSError:
        return True
    return any(
        f"/{Path(each).name.partition('.so')[0]}.so" in mapped for each in driver_libraries()
    )


def _was_forked_with_driver() -> bool:
    """For a process that imports Treadle only after the fork."""
    try:
        if not _has_driver("self"):
            return False
        status = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    flags, thread_count = int(status[6]), int(status[17])
    # The parent may be gone, but a driver that was loaded here would have started threads.
    return bool(flags & _PF_FORKNOEXEC) and (thread_count == 1 or _has_driver(os.getppid()))


_is_claimed = False
_is_inherited = _was_forked_with_driver()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
