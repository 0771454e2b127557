"""Keeps the first launch of a user's kernel in each size apart from its launches in other sizes.

PoCL 3.1 and 5.0 load a kernel anew when its grid grows, and charge a launch that ends to the
latest copy. If an earlier one was still running, they abort, or may unload code that is in use.
Generated kernels need none of this, as their grid never changes.
"""

import functools
import threading

from .programs import Sizes

_KEPT = 4096


class Turnstile:
    """The condition guards it all."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: list[Sizes] = []
        self._known: set[Sizes] = set()

    def enter(self, sizes: Sizes) -> None:
        def is_safe() -> bool:
            return all(each == sizes or {each, sizes} <= self._known for each in self._running)

        with self._changed:
            self._changed.wait_for(is_safe)
            self._running.append(sizes)

    def leave(self, sizes: Sizes) -> None:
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
