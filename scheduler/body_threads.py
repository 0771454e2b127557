"""The threads for pipelines' bodies that aren't recorded on their caller's, and their histories."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from ..runtime.cache import Cache
from ..runtime.workers import Workers

_KEPT_HISTORIES = 4096
#: Beyond so many at once, a body that has run before waits for its job's turn and for a worker.
_MOST_THREADS = 32


class Bodies:
    """Any thread may call. The lock guards the list of threads."""

    def __init__(self, count: int) -> None:
        self.histories = Cache[Hashable, Any](_KEPT_HISTORIES)
        #: For bodies whose job's turn has come. They wait for nothing that needs one of these.
        self.workers = Workers("bodies", count)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def start(self, body: Callable[[], object], is_new: bool) -> bool:
        """Starts a thread for a body that may come to wait for any earlier job, if it can."""
        with self._lock:
            self._threads = [each for each in self._threads if each.is_alive()]
            if len(self._threads) >= _MOST_THREADS and not is_new:
                return False
            thread = threading.Thread(target=body, name="treadle body", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the process can start no more threads
                return False
            self._threads.append(thread)
            return True

    def close(self) -> None:
        """Blocks until every body has ended."""
        self.workers.close()
        for thread in self._threads:
            thread.join()
