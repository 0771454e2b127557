"""The step that takes running sums."""

import attrs

from ..memory.info import DType


@attrs.frozen
class Scan:
    """Running sums along the middle axis of one dense input, into one dense output."""

    dtype: DType
    shape: tuple[int, int, int]
