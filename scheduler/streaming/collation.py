"""Which calls of batched work may share a batch, and how their arguments become the work's."""

import math
import numbers
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...errors import ValidationError
from ...memory.info import Tensor
from ..core import check_function
from ..leaves import Promised
from .copies import copy_arguments

Call: TypeAlias = tuple[Any, ...]
Collate: TypeAlias = Callable[[list[Call]], Call]

_NUMBERS: Any = (np.generic, numbers.Number)
_STACKABLE: Any = (np.ndarray, *_NUMBERS, list, tuple, Tensor, Promised)
_ABOUT_SHAPES = re.compile(r"shape|dimension|ax[ei]s|matmul|size|length|, but got")


class Collation:
    """Stacks arrays of one shape and dtype, unless the user has a `collate` function."""

    def __init__(self, collate: Collate | None, key: Callable[..., Hashable] | None) -> None:
        for option, function in (("collate", collate), ("key", key)):
            if function is not None and not callable(function):
                raise ValidationError(f"{option} must be a function, not {function!r}")
            if function is not None:
                check_function(function)
        self._collate = collate
        self._key = key

    def check(self, args: Call) -> None:
        if not args:
            raise ValidationError("a batched call needs at least one array to stack")
        for position, argument in enumerate(() if self._collate else args):
            if not isinstance(argument, _STACKABLE) or hasattr(argument, "mask"):
                raise ValidationError(
                    f"argument {position} is a {type(argument).__name__}, but a batched call stacks"
                    " plain arrays and numbers: bind anything else with functools.partial, or pass"
                    " collate="
                )

    def copy(self, *args: Any) -> Call:
        return copy_arguments(args) if self._collate else tuple(map(np.array, args))

    def key_of(self, given: Call, args: Call) -> Hashable:
        """The user's `key` sees the copies in `args`, but numbers as they were `given`."""
        layout = None if self._collate else tuple((array.shape, array.dtype) for array in args)
        if self._key is None:
            return layout
        pairs = zip(given, args, strict=True)
        key = self._key(*(x if isinstance(x, _NUMBERS) else copy for x, copy in pairs))
        if not isinstance(key, Hashable):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise ValidationError(f"key must return something hashable, not {key!r}")
        return layout, key

    def cost(self, calls: Sequence[Call]) -> float:
        """The bytes that `join` copies. The user's function may take any time."""
        if self._collate:
            return math.inf
        return len(calls) * sum(array.nbytes for array in calls[0]) if len(calls) > 1 else 0

    def join(self, calls: list[Call]) -> Call:
        if self._collate is None:
            if len(calls) == 1:  # its arrays are our own copies already
                return tuple(array[None] for array in calls[0])
            return tuple(map(np.stack, zip(*calls, strict=True)))
        # If the batch fails, each call is collated again, and must be as it was.
        args: Any = self._collate(copy_arguments(calls) if len(calls) > 1 else calls)
        if not isinstance(args, tuple):
            raise ValidationError(
                f"collate must return a tuple of the work's arguments, not {type(args).__name__}:"
                " for one argument, write `return (batch,)`"
            )
        if not args:
            raise ValidationError("collate must return at least one argument for the work")
        return args  # pyright: ignore[reportUnknownVariableType]

    def explain_shapes(self, error: Exception, arrays: Call, is_apart: bool) -> None:
        """Adds to a lone call's error about shapes what the user can't see: how it was stacked."""
        if (
            self._collate
            or not _ABOUT_SHAPES.search(str(error))
            or "functools.partial" in str(error)
        ):
            return
        shapes = " and ".join(str((1, *array.shape)) for array in arrays)
        hint = (
            f"Every argument of a batched call is stacked, so the work got {shapes}:"
            " bind any that the callers share with functools.partial"
        )
        if is_apart:
            hint += ". Each call runs alone, as the work may mix the rows of a batch"
        elif len(arrays) == 1:
            return
        if error.args == (str(error),):
            error.args = (f"{error}\n{hint}",)
        else:
            error.add_note(hint)
