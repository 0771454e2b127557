"""A program: the steps that compute a dataflow, over numbered buffers, on no particular device."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

import attrs

from ....memory.info import Strides, TensorInfo

# A type checker accepts only a plain property as the implementation of a protocol's.
if TYPE_CHECKING:
    cached = property
else:
    from functools import cached_property

    cached = cached_property


class Launchable(Protocol):
    """What one step runs. Hashable and equal by value, as it keys what devices compile."""

    @property
    def name(self) -> str:
        """A short label for plans and profiles, such as `cast·divide·sum`."""
        ...

    @property
    def built_in(self) -> bool:
        """False for a user's workload, whose time is unknown and which may leave bytes unset."""
        ...

    @property
    def structure(self) -> Hashable:
        """A key that is equal for launchables that differ only in sizes, so they share timings."""
        ...

    @property
    def traffic(self) -> int:
        """The number of bytes read and written."""
        ...

    @property
    def arithmetic(self) -> int:
        """The amount of arithmetic, in units of one addition."""
        ...

    def may_share(self, input: int, output: int) -> bool:
        """Whether that output may alias that input: the same address and the same layout.

        If so, the result is right on any device that reads each element before it stores it.
        """
        ...


@attrs.frozen
class Buffer:
    info: TensorInfo
    #: Strides in elements. `None` is C order, which every intermediate has.
    strides: Strides | None = None


@attrs.frozen
class Step:
    workload: Launchable
    #: Indices into `Program.buffers`.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@attrs.frozen(eq=False)
class Program:
    """Steps in topological order, and the buffers that they read and write.

    Several steps may each write a part of one buffer, and there are no dead steps. Unless it
    `overwrites`, each element is written once, before any step reads its buffer, and no step
    writes an input.
    """

    #: The dataflow's inputs, then its roots, each with a buffer of its own, then intermediates.
    buffers: tuple[Buffer, ...]
    input_count: int
    output_count: int
    steps: tuple[Step, ...]
    #: Whether a step may write what an earlier one read or wrote, so that they must run in turn.
    overwrites: bool = False
    #: The outputs that start with the contents of an input, which is the same memory.
    updated: frozenset[int] = frozenset()
