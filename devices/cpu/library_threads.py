"""Gives BLAS and OpenMP a number of threads, for the length of a call on an `OPENMP` pool."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import threadpoolctl  # pyright: ignore[reportMissingTypeStubs]

T = TypeVar("T")

# Some libraries' setting is the whole process's, and calls on several pools may overlap. So the
# first call's record of the settings is put back by the last. The lock guards the records.
_lock = threading.Lock()
_records: list[Any] = []


class LibraryThreads:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._libraries: Any = threadpoolctl.ThreadpoolController()

    def call(self, function: Callable[..., T], *args: Any) -> T:
        with _lock:
            _records.append(self._libraries.limit(limits=self._threads))
        try:
            return function(*args)
        finally:
            with _lock:
                record = _records.pop()
                if not _records:
                    record.restore_original_limits()
