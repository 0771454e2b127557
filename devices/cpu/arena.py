"""Each thread's memory for temporaries, which stays in its cache from one window to the next."""

import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...memory.info import Array
from ...workloads.ir.geometry import ceil_divide

_ALIGNMENT = 64
_MAX_CARVINGS = 512


def aligned(size: int) -> int:
    return ceil_divide(size, _ALIGNMENT) * _ALIGNMENT


class Arena(threading.local):
    """A window has the whole of its thread's arena, and leaves nothing there for the next."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        #: Views of the memory, kept because making them takes as long as a small window.
        self.carvings: dict[Hashable, list[Any]] = {}

    def reserve(self, size: int) -> Array:
        """At least that many bytes, for a new carving."""
        if size > self._memory.size:
            self.carvings.clear()
            memory = np.empty(size + size // 2 + _ALIGNMENT, np.uint8)
            self._memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        elif len(self.carvings) >= _MAX_CARVINGS:
            self.carvings.clear()
        return self._memory
