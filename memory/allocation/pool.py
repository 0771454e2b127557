"""A caching allocator.

It keeps freed memory briefly, as fresh pages cost more than most kernels.
"""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SWEEP_SECONDS = 0.5
#: Up to this many bytes are freed quickly enough to do it on an event loop's thread.
_QUICKLY_FREED = 64 << 20


@functools.lru_cache(1024)
def size_class(nbytes: int) -> int:
    """Rounds a size up by at most an eighth, so that similar sizes share memory."""
    step = 1 << max(nbytes.bit_length() - 4, 9)
    return max(-(-nbytes // step), 1) * step


class Lease(Generic[T]):
    """A block of pooled memory in use. It returns to the pool when the lease is collected."""

    __slots__ = ("_size", "memory", "pool")

    def __init__(self, pool: "Pool[T]", size: int, memory: T) -> None:
        self.pool = pool
        self._size = size
        self.memory = memory

    def __del__(self) -> None:
        self.pool.take_back(self._size, self.memory)


class Pool(Generic[T]):
    """Free lists of memory by size class.

    There is no lock, as a finalizer may interrupt any code: every change is one atomic call.
    """

    def __init__(
        self,
        create: Callable[[int], T],
        reaper: "Reaper",
        max_idle: int,
        linger: float = 2.0,
        may_free: Callable[[], bool] = lambda: True,
    ) -> None:
        self._create = create
        self._reaper = reaper
        self._max_idle = max_idle
        self._linger = linger
        self._may_free = may_free
        # By size: when each was returned and its memory, the oldest first.
        self._idle: dict[int, deque[tuple[float, T]]] = {}
        reaper.pools.append(self)

    def lease(self, nbytes: int) -> Lease[T]:
        size = size_class(nbytes)
        try:
            _, memory = self._idle[size].pop()
        except (KeyError, IndexError):
            self._idle.setdefault(size, deque())
            self.trim(self._max_idle - size, freed_here=max(2 * size, _QUICKLY_FREED))
            memory = self._create(size)
        return Lease(self, size, memory)

    def has_idle(self, nbytes: int) -> bool:
        return bool(self._idle.get(size_class(nbytes)))

    def take_back(self, size: int, memory: T) -> None:
        if not self._reaper.is_closed:
            self._idle[size].append((time.monotonic(), memory))
            self._reaper.notice()

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in list(self._idle.items()))

    def sweep(self) -> None:
        self.trim(self._max_idle, time.monotonic() - self._linger)

    def trim(self, keep_bytes: int, keep_since: float = 0.0, freed_here: float = math.inf) -> None:
        """Frees the oldest idle memory until what is left is within both bounds.

        Any block that is larger than `freed_here` is freed by the reaper's thread.
        """
        excess = self.idle_bytes - keep_bytes
        if (excess <= 0 and not keep_since) or not self._may_free():
            return
        ages = [(at, size) for size, idle in list(self._idle.items()) for at, _ in idle.copy()]
        for returned_at, size in sorted(ages):
            if excess <= 0 and returned_at >= keep_since:
                break
            try:
                blocks = [self._idle[size].popleft()]
            except IndexError:  # leased meanwhile
                continue
            if size > freed_here:
                self._reaper.free(blocks)
            excess -= size


class Reaper:
    """A thread that frees the pools' idle memory. It doesn't wake while there is none.

    Finalizers call `notice`, so there is no lock: a race costs only a needless wake-up.
    """

    def __init__(self) -> None:
        self.pools: list[Pool[Any]] = []
        self.is_closed = False
        self._is_asleep = True
        self._wakeups = SimpleQueue[list[Any] | None]()  # the one queue that a finalizer may use
        self._thread = threading.Thread(target=self._serve, name="treadle reaper", daemon=True)
        self._thread.start()

    def notice(self) -> None:
        if self._is_asleep:
            self._is_asleep = False
            self._wakeups.put(None)

    def free(self, blocks: list[Any]) -> None:
        self._wakeups.put(blocks)

    def close(self) -> None:
        self.is_closed = True
        self._wakeups.put(None)
        self._thread.join()
        while not self._wakeups.empty():
            self._wakeups.get()
        for pool in self.pools:
            pool.trim(0)

    def _serve(self) -> None:
        while not self.is_closed:
            # Set before checking, so that memory returned after the check wakes this thread.
            self._is_asleep = True
            if any(pool.idle_bytes for pool in self.pools):
                self._is_asleep = False
            try:
                if blocks := self._wakeups.get(timeout=None if self._is_asleep else _SWEEP_SECONDS):
                    blocks.clear()
            except Empty:
                for pool in self.pools:
                    pool.sweep()
