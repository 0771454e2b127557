"""How the CPU pool may split a custom workload into tiles."""

import enum
import operator

import attrs

from ...errors import ValidationError


class Strategy(enum.Enum):
    """How many tiles the pool splits a workload into."""

    #: One tile for each thread. Best when every tile takes as long.
    STATIC = "static"
    #: More tiles than threads, each taken by the next free thread.
    DYNAMIC = "dynamic"


def _whole_number(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ValidationError(f"{name} must be a whole number, not {value!r}") from None


def _as_split_axis(value: int | tuple[int, ...]) -> int | tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return _whole_number("split_axis", value)
    axes = tuple(_whole_number("split_axis", axis) for axis in value)
    if not axes or len(set(axes)) < len(axes):
        raise ValidationError(f"split_axis must name one or more different axes, not {value!r}")
    return axes


def _as_strategy(value: Strategy) -> Strategy:
    try:
        return Strategy(value)
    except ValueError:
        message = f"strategy must be td.Strategy.STATIC or td.Strategy.DYNAMIC, not {value!r}"
        raise ValidationError(message) from None


def _as_min_size(value: int) -> int:
    size = _whole_number("min_size", value)
    if size < 1:
        raise ValidationError(f"min_size must be at least 1, not {size}")
    return size


@attrs.frozen
class Hints:
    """A promise that a workload gives the same result when run on tiles of its arrays."""

    #: An axis of the first output, or several for a grid.
    split_axis: int | tuple[int, ...] = attrs.field(default=0, converter=_as_split_axis)
    strategy: Strategy = attrs.field(default=Strategy.STATIC, converter=_as_strategy)
    #: The least length of a tile along a split axis.
    min_size: int = attrs.field(default=1, converter=_as_min_size)

    def axes(self, ndim: int) -> tuple[int, ...]:
        """The split axes of an output of this rank, counted from the front."""
        given = self.split_axis if isinstance(self.split_axis, tuple) else (self.split_axis,)
        axes = tuple(axis % ndim for axis in given if -ndim <= axis < ndim)
        if len(set(axes)) < len(given):
            raise ValidationError(
                f"split_axis={self.split_axis} doesn't fit an output of rank {ndim}"
            )
        return axes
