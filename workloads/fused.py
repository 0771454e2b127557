"""The fused kernel: an iteration space, index maps, an expression and optional reductions.

This is all that a device needs to know about elementwise work, data movement and reductions.
"""

from typing import TypeAlias

import attrs

from ..memory.info import DType, Shape, Strides
from .elementwise import Operation


@attrs.frozen
class Access:
    """Which element of a buffer belongs to each point of the iteration space."""

    #: A position among the step's inputs (for a load) or outputs (for a store).
    buffer: int
    #: In elements from the buffer's first, as are the strides. Either may be negative.
    offset: int
    #: One for each dimension of the space; 0 repeats the element.
    strides: Strides


@attrs.frozen
class Load:
    dtype: DType
    access: Access
    #: For a gather: an int64 value, in range, to add to the element's position.
    displacement: int | None = None


@attrs.frozen
class Parameter:
    """One of the call's scalars. It is a kernel argument, so a new value builds nothing."""

    dtype: DType
    index: int


@attrs.frozen
class Position:
    """`offset` plus the point's coordinates times `strides`, as an int64."""

    dtype: DType
    offset: int
    strides: Strides


@attrs.frozen
class Compute:
    dtype: DType
    operation: Operation
    operands: tuple[int, ...]


@attrs.frozen
class Fold:
    """A value combined over all reduced dimensions, by add, multiply, maximum or minimum.

    The operand has the fold's dtype; sums and products are never in a 16-bit float. A float sum
    must be as tight as pairwise summation, and the same on every run.
    """

    dtype: DType
    operation: Operation
    operand: int


#: Values refer to earlier values by their position in `Fused.values`.
Value: TypeAlias = Load | Parameter | Position | Compute | Fold


@attrs.frozen
class Store:
    """Writes a value of the buffer's dtype.

    If its strides are 0 in all reduced dimensions, the value doesn't vary along them, and is
    written once for each row. Otherwise each point has an element of its own.
    """

    value: int
    access: Access


@attrs.frozen(cache_hash=True)
class Fused:
    """For each row (a point of the leading dimensions), folds run over the `reduced` last ones.

    Elements may depend on their row's folds, and folds on earlier folds, as in a softmax; then
    the row is short. An output may be the very memory of an input only where `may_share` says so.
    """

    #: No length is 0 or 1, and no two neighbours could be merged, except in a piece of a cut.
    #: The order within the leading dimensions, and within the reduced ones, is free to change.
    shape: Shape
    reduced: int
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
