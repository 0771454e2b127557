"""A model as the callee of a foreign call: ONNX Runtime runs it, until its graph is quicker."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ...errors import UnsupportedError, ValidationError
from ...memory.info import Array, Shape, TensorInfo
from ...workloads.ir.dataflow import Call, Dataflow, Node, apply
from ...workloads.ir.extern import Definition, Result, TensorArgument
from ...workloads.ir.foreign_call import ForeignCall, Usage
from ...workloads.ir.primitives import Input
from .engine.compiled import Compiled
from .runtime import NAME, Runtime

logger = logging.getLogger("treadle")

#: A shape is recorded once it has had enough runs to pay for a few slow trials, and enough seconds
#: to pay for planning. Those double with each shape that is recorded, as a model may have many.
_LEAST_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 64, 0.25, 8.0
#: A longer run is mostly products, and its trials would stall a service for seconds.
_LONGEST_TRIED = 0.1
#: Beside a GPU, or with rounded products, a gain is likely, and so many runs are enough.
_LEAST_RUNS_WITH_GAIN = 3
_DONE = (TensorInfo((), bool),)
_WHOLE = Definition(NAME, has_cpu=True, opencl=None, has_sizes=False, hints=None)


@attrs.define(eq=False)
class Engines:
    """Those that can run a model: at least one."""

    name: str
    runtime: Runtime | None
    compiled: Compiled | None
    definition: Definition
    #: Whether its operators are all ones whose time depends only on shapes.
    is_steady: bool
    #: The seconds that the next shape must have taken before it is recorded.
    threshold: float = _LEAST_SECONDS

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Where ONNX Runtime refuses the inputs, the other engine answers, or raises its error."""
        if self.runtime is not None:
            try:
                return self.runtime.run(inputs)
            except (UnsupportedError, ValidationError):
                if self.compiled is None:
                    raise
        assert self.compiled is not None
        return self.compiled.run(inputs)


class Variant:
    """A model at one set of input types. Any thread changes it: a race records it twice."""

    def __init__(
        self,
        engines: Engines,
        infos: tuple[TensorInfo, ...] | None,
        outputs: Sequence[TensorInfo] | None,
    ) -> None:
        """Without `infos` it stands for any types, and its calls bring their inputs along."""
        self.engines, self.infos = engines, infos or ()
        self._is_steady = engines.is_steady and infos is not None
        #: The outputs' types, if they are known before it runs.
        self.outputs = outputs
        self.usage = Usage()
        self.has_library = engines.runtime is not None
        self.may_have_body = engines.compiled is not None and self._is_steady
        self.is_recorded = False
        #: The outputs' shapes when ONNX Runtime first ran it as an `Unshaped`.
        self.seen: list[Shape] | None = None
        self._dataflows: dict[Sequence[TensorInfo] | None, Dataflow] = {}

    def body(self, is_on_pool: bool) -> Call | None:
        compiled = self.engines.compiled
        graph = compiled.recorded(self.infos, is_on_pool) if compiled and self.is_recorded else None
        return graph and graph.bind(())

    def is_worth_recording(self, has_accelerator: bool) -> bool:
        usage = self.usage
        if self.is_recorded or not self.has_library:
            return True
        if has_accelerator or (self.engines.compiled and self.engines.compiled.may_round):
            return usage.runs >= _LEAST_RUNS_WITH_GAIN
        has_recurred = usage.runs >= _LEAST_RUNS and usage.total >= self.engines.threshold
        return has_recurred and usage.seconds < _LONGEST_TRIED

    def record_body(self, is_on_pool: bool) -> None:
        engines = self.engines
        assert engines.compiled is not None
        try:
            graph = engines.compiled.graph(self.infos, {}, is_on_pool)
            outputs = tuple(node.info for node in graph.bind(()).dataflow.outputs)
            if self.seen not in (None, [info.shape for info in outputs]):
                raise UnsupportedError("the engines disagree on the shapes of its outputs")
        except Exception as error:
            if not self.has_library:
                raise
            logger.info("%s stays with %s at these shapes, as %s", engines.name, NAME, error)
            self.may_have_body = False
            return
        if not self.is_recorded:
            engines.threshold = min(2 * engines.threshold, _MOST_SECONDS)
        self.outputs, self.is_recorded = outputs, True

    def run(self, inputs: Sequence[Array]) -> Sequence[Any]:
        return self.engines.run(inputs)

    def note_shapes(self, shapes: list[Shape]) -> None:
        self.seen = shapes
        if self.outputs and shapes != [info.shape for info in self.outputs]:
            self.outputs = None

    def nodes(
        self, operands: Sequence[Node], position: int, outputs: Sequence[TensorInfo] | None
    ) -> tuple[Node, ...]:
        """The outputs of a call of the scalar at `position`: this, or if none, an `Unshaped`."""
        engines = self.engines
        has_rows = len({info.shape[:1] for info in (*self.infos, *(outputs or ()))}) == 1
        definition = engines.definition if outputs and has_rows else _WHOLE
        types, usage = tuple(outputs or _DONE), self.usage
        may_split = bool(definition.hints and engines.runtime and engines.runtime.is_small)
        arguments = tuple(map(TensorArgument, range(len(operands))))
        call = ForeignCall(
            definition, position, arguments, self.infos, types, usage, self._is_steady, may_split
        )
        node = apply(call, *operands)
        return tuple([apply(Result(*each), node) for each in enumerate(types)])

    def bind(
        self,
        tensors: Sequence[Any],
        outputs: Sequence[TensorInfo] | None,
        given: Sequence[Array] = (),
    ) -> Call:
        """The call of the model alone."""
        if (dataflow := self._dataflows.get(outputs)) is None:
            # These needn't be interned, as the dataflow is kept.
            inputs = [Node(Input(n, info), (), info) for n, info in enumerate(self.infos)]
            dataflow = self._dataflows[outputs] = Dataflow(
                self.infos, self.nodes(inputs, 0, outputs)
            )
        if outputs:
            return Call(dataflow, tensors, (self,), tuple)
        callee = Unshaped(self, given)
        return Call(dataflow, tensors, (callee,), callee.take)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataflows": {}, "is_recorded": False}


class Unshaped:
    """One call whose outputs' types aren't known. It keeps them, and its step gives only a flag."""

    has_library = True

    def __init__(self, variant: Variant, given: Sequence[Array] = ()) -> None:
        """`given` are the inputs, if they are no operands of the step."""
        self.may_have_body = variant.may_have_body and not variant.is_recorded
        self.is_worth_recording, self.record_body = variant.is_worth_recording, variant.record_body
        self._variant, self._given = variant, given
        self._results: tuple[Any, ...] | None = None

    def body(self, is_on_pool: bool) -> None:
        return None

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        self._results = results = tuple(self._variant.run(inputs or self._given))
        if self._variant.seen is None and (self.may_have_body or self._variant.outputs):
            self._variant.note_shapes([each.shape for each in results])
        return [np.array(True)]

    def take(self, flag: object) -> tuple[Any, ...] | None:
        """The outputs, once it has run."""
        results, self._results = self._results, None
        return results
