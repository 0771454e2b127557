"""Splits what batched work returns among its callers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import numpy as np

from ...errors import ValidationError
from ...memory.info import is_array
from ...runtime.pytree import contents_of, kind_of, leaves_of, members_of

T = TypeVar("T", covariant=True)

#: Gives one caller's part of a result, from the number of its row. Its arrays are still views.
Picker: TypeAlias = Callable[[int], Any]

_SPELLINGS = (
    "return td.Each([...]) for one entry for each caller, or a tuple (a, b) for several outputs"
    " with a row for each caller"
)


def _as_entries(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(items)


@attrs.frozen(eq=False)
class Each(Generic[T]):
    """Returned by batched work: one entry for each caller, in the order of the batch's rows."""

    items: tuple[T, ...] = attrs.field(converter=_as_entries)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)


class AmbiguousList(Exception):
    """A list could be one entry for each caller or several outputs, at this size of batch."""


def picker(result: Any, size: int) -> Picker:
    """Raises `ValidationError` unless the result has a part for each of so many calls."""
    kind = kind_of(result)
    if result is None:
        return lambda row: None
    if issubclass(kind, dict):
        by_key = {key: picker(each, size) for key, each in result.items()}
        return lambda row: {key: pick(row) for key, pick in by_key.items()}
    if issubclass(kind, tuple):
        outputs = [picker(each, size) for each in result]
        make = getattr(result, "_make", tuple[Any, ...])
        return lambda row: make([pick(row) for pick in outputs])
    if kind is list:
        _check_list(result, size)
    if is_array(result) and result.shape[:1] == (size,):
        return lambda row: result[row, ...]
    if kind in (Each, list) and len(result) == size:
        return tuple(result).__getitem__
    found = f"this {kind.__name__}"
    if is_array(result):
        found = f"shape {result.shape}"
    elif kind in (Each, list):
        found = f"{len(result)} entries: {_SPELLINGS}"
    raise ValidationError(
        "batched work must return one row for each call, in arrays or td.Each, but for"
        f" {size} calls it returned {found}"
    )


def _check_list(entries: list[Any], size: int) -> None:
    if any(map(_is_array_like, leaves_of(entries))):
        raise ValidationError(
            "batched work returned a list that holds arrays, which could mean two things: "
            + _SPELLINGS
        )
    if size == len(entries) > 1 and any(_could_be_output(each, size) for each in entries):
        raise AmbiguousList


def _is_array_like(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, np.generic)


def _could_be_output(entry: Any, size: int) -> bool:
    kind = kind_of(entry)
    if kind in (Each, list):
        return len(entry) == size
    contents = contents_of(entry) if issubclass(kind, tuple | dict) else None
    return any(_could_be_output(each, size) for each in members_of(contents or []))
