"""Keeps BLAS and OpenMP from starting a team of threads under each of our workers."""

import threading
from typing import Any

import threadpoolctl  # pyright: ignore[reportMissingTypeStubs]

# BLAS's limit is the whole process's, and schedulers may open and close in any order. The lock
# guards the limits that are asked for, and each library with its own setting, by path.
_lock = threading.Lock()
_limits: list[int] = []
_originals: dict[str, tuple[Any, int]] = {}


class LibraryThreads:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._libraries: Any = threadpoolctl.ThreadpoolController()
        with _lock:
            _limits.append(limit)
            for library in self._libraries.select(user_api="blas").lib_controllers:
                _originals.setdefault(library.filepath, (library, library.num_threads))
        apply_blas_limit()

    def enter_worker(self) -> None:
        """OpenMP's limit belongs to the calling thread, and ends with it."""
        for library in self._libraries.select(user_api="openmp").lib_controllers:
            library.set_num_threads(self._limit)

    def restore(self) -> None:
        with _lock:
            _limits.remove(self._limit)
        apply_blas_limit()


def apply_blas_limit() -> None:
    """Call it on the user's thread too: once that has set a limit, threadpoolctl heeds no other."""
    with _lock:
        for path, (library, original) in list(_originals.items()):
            wanted = min(_limits, default=original)
            if library.num_threads != wanted:
                library.set_num_threads(wanted)
            if not _limits and library.num_threads == original:
                del _originals[path]
