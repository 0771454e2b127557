"""Counts what a finished program should have given back."""

import contextlib
import gc
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import trio

from ...scheduler.api import Scheduler
from .owners import FILE_PREFIX

# Drivers open and map files of their own whenever they like, so only ours count.
_OURS = (FILE_PREFIX, "memfd:treadle", "dmabuf")
_PATIENCE_SECONDS = 1.0


def held(scheduler: Scheduler) -> Counter[str]:
    return files(_OURS) + Counter(bytes=scheduler.stats().bytes_in_use)


def files(marks: Sequence[str]) -> Counter[str]:
    """The descriptors and mappings of files whose names have one of these in them."""
    opened: list[str] = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            opened.append(os.readlink(f"/proc/self/fd/{fd}"))
    mapped = Path("/proc/self/maps").read_text().splitlines()
    return Counter(
        descriptors=sum(any(mark in name for mark in marks) for name in opened),
        mappings=sum(any(mark in line for mark in marks) for line in mapped),
    )


async def leaked(scheduler: Scheduler, before: Counter[str]) -> Counter[str]:
    """What is held beyond `before`, once the threads that ended the last jobs have moved on."""
    deadline, nap = trio.current_time() + _PATIENCE_SECONDS, 0.001
    while (excess := held(scheduler) - before) and trio.current_time() < deadline:
        await trio.sleep(nap := nap * 2)
        gc.collect()  # cancelled jobs' tracebacks keep the program's own mappings in cycles
    return excess
