"""Loads that skip elements, as of one channel, which Clang must be helped to vectorise.

It loads whole vectors and shuffles them only if all their elements are used. So a step visibly
reads the gaps too, and leaves at least one element to the tail, which keeps them within the run.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from ....memory.info import Strides
from ....workloads.fused import TINY, Load
from .code import Scope
from .kernel import ctype
from .points import Point
from .space import Space


class Gap(NamedTuple):
    """The unused elements after one that a lane loads."""

    load: int
    #: Where on the unrolled axes it does.
    position: tuple[int, ...]
    length: int

    def read(self, scope: Scope, point: Point) -> None:
        """Makes the load, if `point` is where it belongs and has all of its coordinates."""
        layouts, at = point.layouts, point.coordinates
        load = layouts.space.loads[self.load]
        moving = [axis for axis, stride in enumerate(load.access.strides) if stride]
        position = tuple(at[axis].shift for axis in layouts.space.unrolled)
        if position == self.position and all(axis in at for axis in moving):
            text = element = point.element(load)
            for further in range(1, self.length + 1):
                unused, zero = f"(&{element})[{further}]", layouts.size("zero", 0)
                text = layouts.kernel.call(f"beside_{ctype(load.dtype)}", text, unused, zero)
            point.take(self.load, f"NATIVE({text}, {element})", scope)


def gaps_of(space: Space) -> Iterator[Gap]:
    positions = list(itertools.product(*[range(space.shape[axis]) for axis in space.unrolled]))
    for (_, strides), loads in _strided_loads(space).items():
        steps = [strides[axis] for axis in space.unrolled]
        places = {
            load.access.offset + sum(map(operator.mul, position, steps)): (index, position)
            for index, load in loads.items()
            for position in positions
        }
        # A lane's elements fall into groups as long as the stride, of which this one ends here.
        end = min(places)
        for at, following in itertools.pairwise([*sorted(places), max(places) + TINY]):
            end = at + strides[space.along] if at >= end else end
            if length := min(following, end) - at - 1:
                yield Gap(*places[at], length)


def _strided_loads(space: Space) -> dict[tuple[int, Strides], dict[int, Load]]:
    """Those that Clang shuffles, by their buffer and strides."""
    found: dict[tuple[int, Strides], dict[int, Load]] = {}
    for index, load in space.loads.items():
        access = load.access
        if load.displacement is None and 1 < access.strides[space.along] <= TINY:
            found.setdefault((access.buffer, access.strides), {})[index] = load
    return found
