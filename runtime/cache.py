"""A bounded cache that, unlike `functools.lru_cache`, has separate look-ups and a byte limit."""

import contextlib
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

K = TypeVar("K")
V = TypeVar("V")

#: The flag of a class that was made at run time.
_HEAP_TYPE = 1 << 9


class Cache(dict[K, V]):
    """A dict that drops its oldest entries. Read it with `get`, and fill it only with `put`.

    A hit is a plain dict lookup, and records nothing: an entry that is in constant use is made
    again once in `max_entries` misses. The newest entry stays, however large it is.

    Keys and values are held strongly, so a cache that outlives a user's function or array must
    not refer to it.

    Any thread may call. Each step is one call on a dict or a deque, which is atomic with or
    without the GIL, so there is no lock for a fork or a signal to find held. A race drops one
    entry too many at worst.
    """

    __slots__ = ("_max_bytes", "_max_entries", "_order", "_sizes")

    def __init__(self, max_entries: int, max_bytes: float = math.inf) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        self._order = deque[K]()
        self._sizes: dict[K, int] = {}

    def put(self, key: K, value: V, nbytes: int = 0) -> V:
        """Stores a value, and returns the one that is kept: if threads race, the first one's."""
        kept = self.setdefault(key, value)
        if kept is value:
            if nbytes:
                self._sizes[key] = nbytes
            self._order.append(key)
            while len(self._order) > 1 and self._is_overfull():
                self._drop_oldest()
        return kept

    def clear(self) -> None:
        while self._order:
            self._drop_oldest()

    def _is_overfull(self) -> bool:
        if len(self._order) > self._max_entries:
            return True
        return bool(self._sizes) and sum(self._sizes.copy().values()) > self._max_bytes

    def _drop_oldest(self) -> None:
        with contextlib.suppress(IndexError):  # another thread took the last
            key = self._order.popleft()
            self._sizes.pop(key, None)
            self.pop(key, None)


class _PerClass(Cache[Any, V]):
    def __init__(self, function: Callable[[Any], V]) -> None:
        super().__init__(1024)
        self._function = function
        self._weak = weakref.WeakKeyDictionary[Any, Any]()
        self._recent = Cache[Any, V](8)

    def __missing__(self, kind: Any) -> V:
        if (known := self._recent.get(kind) or self._weak.get(kind, self)) is not self:
            return cast("V", known)
        value, module = self._function(kind), sys.modules.get(kind.__module__)
        if not kind.__flags__ & _HEAP_TYPE or getattr(module, kind.__qualname__, None) is kind:
            return self.put(kind, value)
        if value is True or not value:
            return self._weak.setdefault(kind, value)
        return self._recent.put(kind, value)


def per_class(function: Callable[[Any], V]) -> Callable[[Any], V]:
    """Caches a function of a class. A local class may close over data, so it is held weakly.

    Unless it is a bool or empty, a result may refer to its class: only the last few such are kept.
    """
    return _PerClass(function).__getitem__
