"""Finds arrays, handles and jobs inside lists, tuples and dicts."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ..memory.info import Tensor


class Promised:
    """The base of jobs and their outputs, which stand for values still to come."""

    __slots__ = ()


#: Types that are certain to hold no leaf.
ATOMS = frozenset([int, float, str, bytes, bool, complex, type(None)])
_LEAVES: Any = (np.ndarray, Tensor, Promised)
_CONTAINERS: Any = (list, tuple, dict)
_DICT: Any = dict
_BASES: Sequence[Any] = (tuple, list, OrderedDict, defaultdict, dict)
# Far beyond real arguments, and well within the interpreter's stack.
_MAX_DEPTH = 100


def map_leaves(value: Any, convert: Callable[[Any], Any], copies: list[Any] | None = None) -> Any:
    """The value with its leaves converted. Only containers in which one changed are copied.

    Those copies are added to `copies`.
    """
    if isinstance(value, _LEAVES):
        return convert(value)
    if not isinstance(value, _CONTAINERS):
        return value
    return _map_container(value, convert, {}, [] if copies is None else copies, 0)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, lambda leaf: found.append(leaf) or leaf)
    return found


def members_of(container: Any) -> Collection[Any]:
    return container.values() if isinstance(container, _DICT) else container


def _map_container(
    container: Any,
    convert: Callable[[Any], Any],
    seen: dict[int, Any],
    copies: list[Any],
    depth: int,
) -> Any:
    if id(container) in seen:
        return seen[id(container)]
    members = members_of(container)
    if depth > _MAX_DEPTH or _is_plainly_bare(members):
        return container
    seen[id(container)] = container
    mapped = list(members)
    has_changed = False
    for index, member in enumerate(mapped):
        if isinstance(member, _LEAVES):
            mapped[index] = convert(member)
        elif isinstance(member, _CONTAINERS):
            mapped[index] = _map_container(member, convert, seen, copies, depth + 1)
        has_changed = has_changed or mapped[index] is not member
    if has_changed:
        copies.append(rebuilt := _rebuild(container, mapped))
        seen[id(container)] = rebuilt
    return seen[id(container)]


def _is_plainly_bare(members: Collection[Any]) -> bool:
    """Sees through a long list of numbers, or of rows of them, without a loop in Python."""
    kinds = set(map(type, members))
    if kinds <= ATOMS:
        return True
    if kinds == {dict}:
        return ATOMS.issuperset(
            map(type, itertools.chain.from_iterable(map(_DICT.values, members)))
        )
    are_rows = kinds <= {list, tuple}
    return are_rows and ATOMS.issuperset(map(type, itertools.chain.from_iterable(members)))


def _rebuild(container: Any, members: list[Any]) -> Any:
    """Goes around a subclass's constructor and setters, which may take or refuse anything."""
    kind: Any = container.__class__
    base = next(each for each in _BASES if each in kind.__mro__)
    rebuilt = base.__new__(kind, members)  # which only a tuple takes its members from
    if base is list:
        rebuilt += members
    elif base is not tuple:
        for key, member in zip(container, members, strict=True):
            base.__setitem__(rebuilt, key, member)
    if base is defaultdict:
        rebuilt.default_factory = container.default_factory
    if attributes := getattr(container, "__dict__", None):
        # Some dicts serve as their own attributes.
        own = rebuilt if attributes is container else dict(attributes)
        object.__setattr__(rebuilt, "__dict__", own)
    return rebuilt
