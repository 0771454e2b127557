"""Keeps the first launch of a user's kernel in each size apart from its launches in other sizes.

PoCL 3.1 and 5.0 load a kernel anew when its grid grows, and charge a launch that ends to the
latest copy. If an earlier one was still running, a build with assertions aborts.
Generated kernels need none of this, as their grid never changes.
"""

import functools
import threading
from collections import deque
from collections.abc import Hashable
from typing import Any

_KEPT = 4096


def is_needed_on(device: Any) -> bool:
    version = device.platform.version
    return "PoCL" in version and "+Asserts" in version


class Turnstile:
    """Launches pass in the order in which they come. The condition guards it all."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._line = deque[object]()
        self._running: list[Hashable] = []
        self._known: set[Hashable] = set()

    def enter(self, sizes: Hashable) -> None:
        def may_go() -> bool:
            is_safe = all(each == sizes or {each, sizes} <= self._known for each in self._running)
            return is_safe and self._line[0] is may_go

        with self._changed:
            self._line.append(may_go)
            self._changed.wait_for(may_go)
            self._line.popleft()
            self._running.append(sizes)
            self._changed.notify_all()

    def leave(self, sizes: Hashable) -> None:
        with self._changed:
            self._running.remove(sizes)
            if len(self._known) >= _KEPT:
                self._known.clear()
            self._known.add(sizes)
            self._changed.notify_all()


@functools.lru_cache(_KEPT)
def turnstile_of(source: str, name: str) -> Turnstile:
    """One for the whole process, as the driver's copies are."""
    return Turnstile()
