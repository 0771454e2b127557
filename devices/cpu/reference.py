"""A whole dataflow computed with plain NumPy, which serves its jobs while their kernels build."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

import attrs
import numpy as np

from ...memory.info import Array
from ...workloads.ir.dataflow import Dataflow
from ...workloads.ir.foreign_call import ForeignCall
from ..phase import Phase


@attrs.frozen
class Reference:
    """A step whose inputs are the dataflow's, and whose outputs are its roots."""

    dataflow: Dataflow
    #: Whether an output overlaps an input, so that none may be written before the end.
    overwrites: bool

    arithmetic = 0

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(call.name for call in self._foreign)) or "NumPy"

    @property
    def built_in(self) -> bool:
        return all(call.built_in for call in self._foreign)

    @property
    def seconds(self) -> float:
        return self.dataflow.cost * 1e-9 + sum(call.usage.seconds for call in self._foreign)

    @property
    def _foreign(self) -> list[ForeignCall]:
        return [cast("ForeignCall", node.workload) for node in self.dataflow.foreign]

    @property
    def structure(self) -> Hashable:
        return Reference, id(self.dataflow)

    @property
    def traffic(self) -> int:
        return sum(info.nbytes for info in self.dataflow.inputs)

    def may_share(self, input: int, output: int) -> bool:
        return False

    def phases(
        self, inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]
    ) -> Iterator[Phase]:
        """Priorities and cancellation act between long operations."""
        results: list[Array] = []
        outs = () if self.overwrites else outputs
        operations = self.dataflow.evaluate_in_steps(inputs, scalars, results, outs)

        def advance(tile: int) -> None:
            next(operations, None)

        def deliver(number: int) -> None:
            if results[number] is not outputs[number]:
                np.copyto(outputs[number], results[number])

        while not results:
            yield Phase(1, advance)
        yield Phase(len(outputs), deliver)
