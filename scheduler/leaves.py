"""Finds arrays, handles and jobs inside lists, tuples and dicts."""

import copy
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..memory.info import Tensor


class Promised:
    """The base of jobs and their outputs, which stand for values still to come."""

    __slots__ = ()


#: Types that are certain to hold no leaf.
ATOMS = frozenset([int, float, str, bytes, bool, complex, type(None)])
_LEAVES: Any = (np.ndarray, Tensor, Promised)
_CONTAINERS: Any = (list, tuple, dict)
# Far beyond real arguments, and well within the interpreter's stack.
_MAX_DEPTH = 100


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value with its leaves converted. A container with no leaf in it is passed as it is."""
    if isinstance(value, _LEAVES):
        return convert(value)
    if not isinstance(value, _CONTAINERS):
        return value
    mapped = _map_container(value, convert, [])
    return value if mapped is None else mapped


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def _map_container(container: Any, convert: Callable[[Any], Any], path: list[int]) -> Any:
    kind = cast(Any, type(container))
    is_dict = issubclass(kind, dict)
    items: Any = container.values() if is_dict else container
    if ATOMS.issuperset(map(type, items)) or id(container) in path or len(path) > _MAX_DEPTH:
        return None
    path.append(id(container))
    mapped: list[Any] = []
    has_leaves = False
    for item in items:
        if isinstance(item, _LEAVES):
            item, has_leaves = convert(item), True
        elif isinstance(item, _CONTAINERS) and (inner := _map_container(item, convert, path)):
            item, has_leaves = inner, True
        mapped.append(item)
    path.pop()
    if not has_leaves:
        return None
    if hasattr(kind, "_make"):  # a named tuple
        return kind._make(mapped)
    if kind is list or isinstance(container, tuple):
        return kind(mapped)
    rebuilt = copy.copy(container)
    for key, item in zip(container if is_dict else range(len(mapped)), mapped, strict=True):
        rebuilt[key] = item
    return rebuilt
