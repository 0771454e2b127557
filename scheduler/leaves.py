"""The leaves that the scheduler looks after: arrays, handles and jobs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..memory.info import Tensor
from ..runtime import pytree
from ..runtime.pytree import ATOMS

__all__ = ["ATOMS", "LEAVES", "Promised", "leaves_of", "map_leaves"]


class Promised:
    """The base of jobs and their outputs, which stand for values still to come."""

    __slots__ = ()


LEAVES: Any = (np.ndarray, Tensor, Promised)


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """The value with those leaves converted. Only containers in which one changed are copied."""
    if isinstance(value, LEAVES):
        return convert(value)
    return pytree.map_leaves(value, lambda x: convert(x) if isinstance(x, LEAVES) else x)


def leaves_of(value: Any) -> list[Any]:
    return [leaf for leaf in pytree.leaves_of(value) if isinstance(leaf, LEAVES)]
