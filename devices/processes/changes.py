"""What a function changed in the containers among its arguments, to be repeated on the caller's.

Only the difference travels, so that jobs which change different parts of one don't undo each other.
"""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ...runtime.pytree import kind_of, node_for


class Change(NamedTuple):
    container: Any
    how: Literal["keys", "set", "extend", "items", "replace"]
    added: Any
    removed: Any = ()


def change_of(container: Any, before: Any, refer: Callable[[Any], Any]) -> Change | None:
    """`before` has its earlier contents. `refer` gives what is to be sent for an object."""
    node = node_for(kind_of(container))
    assert node is not None
    after: Any = node.contents(container)
    if kind_of(after) is dict:
        put = {k: refer(v) for k, v in after.items() if k not in before or before[k] is not v}
        dropped = [key for key in before if key not in after]
        return Change(refer(container), "keys", put, dropped) if put or dropped else None
    is_extended = len(after) >= len(before) and all(map(operator.is_, before, after))
    if is_extended and len(after) == len(before):
        return None
    if node.base is set:
        old, new = set(before), set(after)
        return Change(refer(container), "set", [*map(refer, new - old)], [*map(refer, old - new)])
    if is_extended:
        return Change(refer(container), "extend", [*map(refer, after[len(before) :])])
    if len(after) == len(before):
        moved = {at: refer(each) for at, each in enumerate(after) if each is not before[at]}
        return Change(refer(container), "items", moved)
    return Change(refer(container), "replace", [*map(refer, after)])


def repeat(change: Change) -> None:
    container, how, added, removed = change
    node = node_for(kind_of(container))
    assert node is not None
    match how:
        case "keys":
            present = node.contents(container)
            for key in removed:
                if key in present:
                    node.drop(container, key)
            for key, member in added.items():
                node.put(container, key, member)
        case "set":
            container.difference_update(removed)
            container.update(added)
        case "items":
            for index, member in added.items():
                container[index] = member
        case "extend":
            container.extend(added)
        case "replace":
            container.clear()
            container.extend(added)
