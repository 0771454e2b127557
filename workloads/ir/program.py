"""A program: the steps that compute a dataflow, over numbered buffers, on no particular device."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

import attrs

from ...memory.info import Strides, TensorInfo

# To a type checker, only a plain property implements one of a protocol's.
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
        """Equal for launchables that differ only in sizes, so that timings carry over."""
        ...

    @property
    def traffic(self) -> int:
        """Bytes read and written."""
        ...

    @property
    def arithmetic(self) -> int:
        """Work, in additions."""
        ...

    def may_share(self, input: int, output: int) -> bool:
        """Whether that output may start at the same address as that input, with its layout.

        True promises that a device which reads each element before it stores it gets it right.
        """
        ...


@attrs.frozen
class Buffer:
    info: TensorInfo
    #: In elements. `None` is C order, which every intermediate has.
    strides: Strides | None = None


@attrs.frozen
class Step:
    workload: Launchable
    #: Positions in `Program.buffers`.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@attrs.frozen(eq=False)
class Program:
    """Steps in an order that works.

    Each element is written once, and before any step reads its buffer, but several steps may each
    write a part of one buffer. No step writes an input, and no step is left that computes nothing.
    """

    #: The dataflow's inputs, then its roots, each with a buffer of its own, then intermediates.
    buffers: tuple[Buffer, ...]
    input_count: int
    output_count: int
    steps: tuple[Step, ...]
