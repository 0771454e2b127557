"""Foreign calls: work that another library runs on the pool, and that may be compiled instead."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import attrs

from ...errors import ValidationError
from ...memory.info import Array, TensorInfo
from ...runtime.metrics import now
from .dataflow import Call
from .extern import Custom

_serials = itertools.count()


@attrs.define(eq=False)
class Usage:
    """The runs of one callee on one set of shapes. Any thread changes it: a race loses a run."""

    runs: int = 0
    total: float = 0.0
    #: The shortest time. Until there is one, it is too long for a run on an event loop.
    seconds: float = 2e-3
    serial: int = attrs.field(factory=_serials.__next__)

    def add(self, seconds: float) -> None:
        self.seconds = min(self.seconds, seconds) if self.runs else seconds
        self.runs += 1
        self.total += seconds

    def __reduce__(self) -> tuple[Any, ...]:
        return Usage, ()


class Callee(Protocol):
    """What a foreign call calls. It is among a call's scalars, so no plan keeps it alive."""

    @property
    def has_library(self) -> bool:
        """If not, the call only stands for its `body`, which takes long to record."""
        ...

    @property
    def may_have_body(self) -> bool: ...

    def body(self, is_on_pool: bool) -> Call | None:
        """The same work as a dataflow, once it is recorded. Its tensors are only the constants.

        `is_on_pool` promises that no other device will run it.
        """
        ...

    def is_worth_recording(self, has_accelerator: bool) -> bool: ...

    def record_body(self, is_on_pool: bool) -> None:
        """Blocks. It leaves no `body` if only the library can do the work."""

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """New arrays."""
        ...


@attrs.frozen(cache_hash=True)
class ForeignCall(Custom):
    """A call of the `Callee` at the index `functions`. Only a pool runs it."""

    usage: Usage
    #: Whether its time depends only on shapes, so that a run that was short will be so again.
    is_steady: bool
    #: Whether the pool may call it on a few rows at a time, from several threads.
    may_split: bool

    is_foreign = True

    def evaluate(self, *operands: Any) -> Any:
        scalars, *inputs = operands
        start = now()
        results = scalars[self.functions].run(inputs)
        self.require(self.output_infos, results)
        self.usage.add(now() - start)
        return results

    @staticmethod
    def require(
        promised: Sequence[Array | TensorInfo], actual: Sequence[Array | TensorInfo]
    ) -> None:
        for one, other in zip(promised, actual, strict=True):
            if one.shape != other.shape:
                raise ValidationError(
                    f"a model's output has shape {other.shape}, but its file says {one.shape} for"
                    " these inputs: correct that shape in the file, or remove it"
                )

    @property
    def built_in(self) -> bool:
        return self.is_steady

    @property
    def structure(self) -> Hashable:
        return ForeignCall, self.usage.serial
