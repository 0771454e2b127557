"""What the pool makes of a workload, once, to run it many times."""

from collections.abc import Sequence
from typing import Any, Protocol

from ...memory.info import Array
from ..stage import Stage


class Routine(Protocol):
    """Immutable, so any number of jobs may use it at once."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that the windows of one run share."""
        ...

    def stages(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        scalars: Sequence[Any],
        scratch: Array | None,
    ) -> Sequence[Stage]:
        """The work of one run. No element is touched until a stage runs.

        The arrays are aligned and native, with their buffers' shapes and strides. `scratch` is
        bytes, aligned for any dtype.
        """
        ...
