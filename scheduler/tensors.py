"""The forms that tensors take inside a job."""

from typing import Any

from ..memory.extent import Extent
from ..memory.info import Tensor, TensorInfo


class Held(Tensor):
    """A handle's tensor, or a result on a device. A job's hold outlasts the call to `aclose`."""

    __slots__ = ("extent", "info", "is_written")

    def __init__(self, extent: Extent, is_written: bool = False) -> None:
        self.extent = extent
        self.info = extent.info
        self.is_written = is_written

    def __getitem__(self, index: Any) -> "Held":
        return Held(self.extent.part(index))


class Pending(Tensor):
    """An output of an earlier job, whose type is known already."""

    __slots__ = ("index", "info", "job_state")

    def __init__(self, info: TensorInfo, index: int, job_state: Any = None) -> None:
        self.info = info
        #: Among the leaves of the job's value.
        self.index = index
        #: `None` in the job's own preview, which would otherwise keep it alive.
        self.job_state = job_state
