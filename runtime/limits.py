"""How much of the machine this process may use."""

import math
import os
import sys
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores in the process's affinity, or its container's CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _settings("", "cpu.max") + _settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """The machine's bytes of memory, or its container's limit if that is less."""
    physical = sys.maxsize  # where the system doesn't say, its allocator is the limit
    if hasattr(os, "sysconf"):
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = _settings("", "memory.max") + _settings("memory", "memory.limit_in_bytes")
    return min([physical, *(limit for (limit,) in limits)])


def _settings(controller: str, *files: str) -> list[list[int]]:
    """The numbers in these files, for each group above this process that sets a limit there.

    Version 2 of cgroups has one hierarchy, whose controller is named "".
    """
    found: list[list[int]] = []
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                words = [w for file in files for w in _words(_CGROUPS / controller / folder / file)]
                if words and all(word.isdigit() for word in words):
                    found.append([int(word) for word in words])
    return found


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
