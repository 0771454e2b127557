"""A loaded model: a pipeline that is recorded once for each shape of its inputs."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...memory.info import Array, Tensor, TensorInfo
from ...runtime.cache import Cache
from ...workloads.graph import Graph, array_types, trace
from ...workloads.ir.dataflow import Call
from ...workloads.pipeline import OWN_CALL, NotRecordable, Recordable
from ...workloads.tracing import Tracer
from .network import Network
from .signature import Signature
from .weights import Weights

_KEPT_GRAPHS = 256
#: For the constants that depend on a shape, such as masks, of which each graph has its own.
_KEPT_BYTES = 256 << 20


class OnnxModel(Recordable):
    """Made by `td.load_onnx`. Called directly, it runs with NumPy. Any thread may use it."""

    function = OWN_CALL

    def __init__(self, name: str, signature: Signature, network: Network) -> None:
        self.name = name
        #: Each has a `name`, a `dtype` and a `shape`, in which a dynamic axis is a string.
        self.inputs, self.outputs = signature.inputs, signature.outputs
        self._signature, self._network = signature, network
        self._weights = Weights(network.constants)
        plain: set[int] = set()
        network.body.add_plain_inputs(plain)
        #: The inputs whose values decide a shape, an axis or a branch.
        self._plain = [number for number in range(len(self.inputs)) if number in plain]
        self.reads_values = bool(self._plain)
        self._graphs = Cache[Hashable, Graph[tuple[Array, ...]]](_KEPT_GRAPHS, _KEPT_BYTES)

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not kwargs and (graph := self._graphs.get((array_types(args),))):
            return graph.bind(args)
        graph, tensors = self._specialise(args, kwargs)
        return graph.record(tensors, {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Array, ...]:
        graph, tensors = self._specialise(args, kwargs)
        with np.errstate(all="ignore"):
            return graph(*tensors)

    def __repr__(self) -> str:
        return f"<ONNX model {self._signature} -> {', '.join(map(str, self.outputs))}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxModel, (self.name, self._signature, self._network)

    def _specialise(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Graph[tuple[Array, ...]], tuple[Any, ...]]:
        """The graph for these arguments, and those of them that it takes."""
        inputs = self._signature.bind(args, kwargs)
        described = [each.info if isinstance(each, Tensor) else each for each in inputs]
        types = tuple([(each.shape, each.dtype) for each in described])
        plain = {number: self._value_of(number, inputs[number]) for number in self._plain}
        key = types, *[value.tobytes() for value in plain.values()]
        if (graph := self._graphs.get(key)) is None:
            graph = self._trace([TensorInfo(*each) for each in types], plain)
            own = [each.array for each in graph.constants if each not in self._weights.packs]
            nbytes = sum(array.nbytes for array in (*own, *plain.values()))
            graph = self._graphs.put(key, graph, nbytes)
        return graph, tuple([each for number, each in enumerate(inputs) if number not in plain])

    def _value_of(self, number: int, given: Any) -> Array:
        if not isinstance(given, Tensor):
            return np.array(given, given.dtype.newbyteorder("="))
        reason = f"the value of {self.name}'s input {self.inputs[number].name!r} decides a shape"
        raise NotRecordable(f"{reason}, and is in a handle", self.name, 0)

    def _trace(self, infos: list[TensorInfo], plain: dict[int, Array]) -> Graph[tuple[Array, ...]]:
        self._signature.check(infos)
        examples = [info for number, info in enumerate(infos) if number not in plain]
        graph = trace(functools.partial(self._interpret, plain), *examples)
        graph.name = self.name
        return graph

    def _interpret(self, plain: dict[int, Array], *tracers: Any) -> tuple[Any, ...]:
        inputs, lift = list(tracers), self._weights.lift
        for number, value in plain.items():
            inputs.insert(number, value)
        results = self._network.run(inputs, lift)
        return tuple(each if isinstance(each, Tracer) else lift(each) for each in results)
