"""What a scheduler does for a body that needs values before it has returned."""

from collections.abc import Sequence
from typing import Any, Protocol

from ....memory.info import Array
from ...ir.dataflow import Call
from .refusals import NotRecordable


class Runner(Protocol):
    """The body's thread calls it, and is blocked meanwhile."""

    #: Whether the body is on its caller's thread, and so should end as soon as it can.
    is_in_a_hurry: bool
    memory_limit: int | None

    def allows_numpy(self, nbytes: int) -> bool:
        """Whether the rest of the body may run with NumPy, whose temporaries take that much."""
        ...

    def reach(self, why: NotRecordable, is_cut: bool) -> None:
        """Notes a break or a cut, and waits until the job may touch its tensors."""

    def report(self, seconds: float, tracing: float, nbytes: int, *, gave_up: bool) -> None:
        """At the end: NumPy's estimated time, tracing's, NumPy's bytes, and if it took over."""

    def run(self, call: Call, outs: Sequence[Any]) -> Sequence[Any]:
        """The tensor of each output. The first ones are written to `outs`."""
        ...

    def fetch(self, tensor: Any, *, is_own: bool) -> Array:
        """A tensor on the host. If it `is_own`, it came from `run`, and is not an argument."""
        ...

    def fail(self, error: BaseException) -> BaseException:
        """Fails the job, and returns what to raise: no `except Exception` in the body stops it."""
        ...


class RunnerSource(Protocol):
    def runner(self) -> Runner:
        """Made only when it is needed, as most bodies never break."""
        ...
