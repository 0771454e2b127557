"""A worker process's mappings of the files that it is sent."""

import fcntl
import os
from collections.abc import Hashable

from ...memory.info import Array
from ...memory.sources.descriptor import map_whole
from ...runtime.metrics import now
from .messages import MOST_FILES

#: How long a mapping that isn't used is kept, in seconds: as long as the pool keeps its segment.
LINGER = 2.0


class Mappings:
    """Keeps them for a while, as faulting a file's pages in again costs more than copying them."""

    def __init__(self) -> None:
        #: When each was last used, the oldest first.
        self._kept: dict[Hashable, tuple[float, Array]] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def map(self, fd: int) -> Array:
        """All the bytes of a file. It closes the descriptor."""
        try:
            status, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            key = status.st_dev, status.st_ino, status.st_size, mode
            known = self._kept.pop(key, None)
            memory = known[1] if known else map_whole(fd, status.st_size)
        finally:
            os.close(fd)
        self._kept[key] = now(), memory
        return memory

    def trim(self) -> None:
        oldest = now() - LINGER
        for key, (used, _) in list(self._kept.items()):
            if used > oldest and len(self._kept) <= 2 * MOST_FILES:
                break
            del self._kept[key]
