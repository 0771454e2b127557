"""Arguments and results, which may hold their arrays inside lists, tuples and dicts."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs

#: Containers nested deeper than this are left as they are, so one that holds itself is harmless.
_MAX_DEPTH = 8
_ATOMS = frozenset([int, float, bool, str, type(None)])

#: `type`, without the type checker's guesses about the value.
kind_of: Callable[[Any], Any] = cast(Any, type)


def items_of(value: Any) -> Sequence[Any] | None:
    """What a list, tuple, named tuple or dict holds; `None` for anything else."""
    kind = kind_of(value)
    if kind is dict:
        return list(value.values())
    if kind is list or kind is tuple or (hasattr(kind, "_make") and issubclass(kind, tuple)):
        return value
    return None


def replace_leaves(value: Any, replace: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
    """`value` with `replace` applied to its leaves. What doesn't change stays the same object."""
    kind = kind_of(value)
    if kind in _ATOMS:
        return value
    items = items_of(value)
    if items is None or depth == 0:
        return replace(value)
    replaced = [replace_leaves(item, replace, depth - 1) for item in items]
    if all(new is old for new, old in zip(replaced, items, strict=True)):
        return value
    if kind is dict:
        return dict(zip(value, replaced, strict=True))
    return getattr(kind, "_make", kind)(replaced)


@attrs.frozen
class Slot:
    """Where an array goes."""

    index: int


@attrs.frozen
class Template:
    """Arranges values in containers that hold a `Slot` for each."""

    layout: Any

    def __call__(self, values: Sequence[Any]) -> Any:
        return replace_leaves(
            self.layout, lambda leaf: values[leaf.index] if isinstance(leaf, Slot) else leaf
        )
