"""Keeps BLAS and OpenMP from starting a team of threads under each of our workers."""

import threading
from typing import Any

import threadpoolctl  # pyright: ignore[reportMissingTypeStubs]

# BLAS's limit is the whole process's, and schedulers may open and close in any order. The lock
# guards the limits that are asked for, and the means to restore the original.
_lock = threading.Lock()
_limits: list[int] = []
_applied: list[Any] = []


class LibraryThreads:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._libraries: Any = threadpoolctl.ThreadpoolController()
        with _lock:
            _limits.append(limit)
            self._apply()

    def enter_worker(self) -> None:
        """OpenMP's limit belongs to the calling thread, and ends with it."""
        self._libraries.select(user_api="openmp").limit(limits=self._limit)

    def restore(self) -> None:
        with _lock:
            _limits.remove(self._limit)
            self._apply()

    def _apply(self) -> None:
        if _applied:
            _applied.pop().restore_original_limits()
        if _limits:
            _applied.append(self._libraries.select(user_api="blas").limit(limits=min(_limits)))
