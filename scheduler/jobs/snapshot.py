"""A job's containers as they were at submit, and the way back for what its work changes in them."""

import itertools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ...errors import ValidationError
from ...runtime.pytree import ContainerType, Contents, Walk, kind_of, map_leaves, node_for

#: The key of a change to a container whose members have no names.
_WHOLE = object()
_ABSENT = object()


class _Change(NamedTuple):
    time: int
    #: When the job that made it was submitted.
    submitted: int


class _Changes(dict[Any, _Change]):
    """The last change by a job to each key of a container. It lasts while a snapshot has that."""

    __slots__ = ("__weakref__",)


# The lock guards the clock, the changes, and jobs' writes to their callers' containers.
_lock = threading.RLock()
_clock = itertools.count()
_changes = weakref.WeakValueDictionary[int, _Changes]()


class _Lent(NamedTuple):
    node: ContainerType
    original: Any
    #: What the work gets, and what that held beforehand.
    copy: Any
    before: Any
    #: Whether its arrays had to be replaced, by read-only ones.
    has_read_only: bool


class Snapshot:
    """Its job's threads use it one after another."""

    __slots__ = ("_caught_up", "_changes", "_lent", "_live", "_mapped", "_originals", "_time")

    def __init__(self, live: Collection[int]) -> None:
        """`live` has the ids of the containers that the work gets themselves."""
        self._live = live
        self._changes: dict[int, _Changes] = {}
        self._mapped: dict[int, tuple[Any, Any]] = {}
        self._lent: list[_Lent] = []
        #: By id, each copy or stand-in for a leaf, and the caller's object.
        self._originals: dict[int, tuple[Any, Any]] = {}
        with _lock:
            self._time = self._caught_up = next(_clock)

    def take(self, tree: Any, convert: Callable[[Any], Any]) -> Any:
        walk = Walk(lambda leaf: self.stand_in(leaf, convert(leaf)), self._enter)
        walk.mapped = self._mapped
        return walk.map(tree)

    def stand_in(self, original: Any, other: Any) -> Any:
        """Returns `other`, which is to be `original` again if the work stores it in a container."""
        if other is not original:
            self._originals[id(other)] = other, self._original_of(original)
        return other

    def types(self) -> set[type]:
        return {kind_of(original) for original, _ in self._mapped.values()}

    def catch_up(self) -> None:
        """Takes in what earlier jobs have changed since, as if they had run before the submit."""
        with _lock:
            self._caught_up = next(_clock)
            for node, original, copy in self._containers():
                changes = self._changes[id(original)]
                keys = [
                    key for key, last in changes.items() if last.submitted < self._time < last.time
                ]
                if keys:
                    apply_changes(node, copy, keys, node.contents(original))

    def lend(self, mapped: dict[int, tuple[Any, Any]]) -> None:
        """Notes what the work gets: the copies, or what a further walk has `mapped` them to."""
        self._lent = []
        for original, copy in self._mapped.values():
            self.stand_in(original, copy)
        for copy, passed in mapped.values():
            self.stand_in(copy, passed)
        for node, original, copy in self._containers(with_live=True):
            _, passed = mapped.get(id(copy), (copy, copy))
            if passed is not original:
                before = node.contents(passed)
                has_read_only = passed is not copy and id(original) not in self._live
                self._lent.append(_Lent(node, original, passed, before, has_read_only))

    def write_back(self, name: str, result: Any) -> None:
        """Makes the work's changes in the caller's containers, or raises if they would be lost."""
        returned: list[Any] = [result, *(result if kind_of(result) is tuple else ())]
        lent, self._lent = self._lent, []
        is_returned = any(each.copy is value for each in lent for value in returned)
        for each in lent:
            after = each.node.contents(each.copy)
            if not (keys := _changed_keys(each.before, after)):
                continue
            kind = type(each.original).__name__
            if each.has_read_only and isinstance(each.original, list | dict):
                if is_returned:
                    continue
                raise ValidationError(
                    f"{name} changed a {kind} among its arguments, but one that holds read-only"
                    " arrays is passed as a copy, so the change would be lost. Return it, or name"
                    " it in writes="
                )
            with _lock:
                is_merged = self._merge(each, keys, after)
            if not is_merged:
                raise ValidationError(
                    f"{name} changed its copy of a {kind} among its arguments, while the same part"
                    f" of the original was changed too. To share the {kind}, name it in writes="
                )

    def _merge(self, lent: _Lent, keys: list[Any], after: Any) -> bool:
        node, original, _, before, _ = lent
        changes, now = self._changes[id(original)], node.contents(original)
        if isinstance(now, list):
            if not self._merge_items(lent, after, now):
                return False
        elif any(key in changes and changes[key].time > self._caught_up for key in keys):
            return False
        else:  # what the caller has set since is later in the order, and stays
            keys = [k for k in keys if self._is_same(before.get(k, _ABSENT), now.get(k, _ABSENT))]
            apply_changes(
                node, original, keys, {k: self._restore(after[k]) for k in keys if k in after}
            )
        changes.update(dict.fromkeys(keys, _Change(next(_clock), self._time)))
        return True

    def _merge_items(self, lent: _Lent, after: list[Any], now: list[Any]) -> bool:
        node, original, _, before, _ = lent
        moved = list(itertools.compress(itertools.count(), map(operator.is_not, before, after)))
        if node.base is set:
            original.difference_update(set(before) - set(after))
            original.update(set(after) - set(before))
        elif len(after) > len(before) and not moved:
            original.extend(map(self._restore, after[len(before) :]))
        elif len(now) == len(before) == len(after):
            if not all(self._is_same(before[index], now[index]) for index in moved):
                return False
            for index in moved:
                original[index] = self._restore(after[index])
        elif len(now) == len(before) and all(map(self._is_same, before, now)):
            apply_changes(node, original, [_WHOLE], list(map(self._restore, after)))
        else:
            return False
        return True

    def _enter(self, container: Any) -> bool:
        with _lock:
            self._changes[id(container)] = _changes.setdefault(id(container), _Changes())
        return id(container) not in self._live

    def _containers(self, with_live: bool = False) -> Iterator[tuple[ContainerType, Any, Any]]:
        for key in self._changes:
            original, copy = self._mapped[key]
            if (with_live or copy is not original) and (node := node_for(kind_of(original))):
                yield node, original, copy

    def _original_of(self, value: Any) -> Any:
        return self._originals.get(id(value), (value, value))[1]

    def _is_same(self, lent: Any, original: Any) -> bool:
        return self._original_of(lent) is original

    def _restore(self, value: Any) -> Any:
        original = self._original_of(value)
        return map_leaves(value, self._original_of) if original is value else original


def _changed_keys(before: Any, after: Any) -> list[Any]:
    if kind_of(before) is dict:
        keys = before | after
        return [key for key in keys if before.get(key, _ABSENT) is not after.get(key, _ABSENT)]
    return [] if len(before) == len(after) and all(map(operator.is_, before, after)) else [_WHOLE]


def apply_changes(node: ContainerType, container: Any, keys: list[Any], contents: Contents) -> None:
    if isinstance(contents, list):
        container.clear()
        (container.extend if node.base in (list, deque) else container.update)(contents)
        return
    present = node.contents(container)
    for key in keys:
        if key in contents:
            node.put(container, key, contents[key])
        elif key in present:
            node.drop(container, key)
