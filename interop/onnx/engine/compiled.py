"""Treadle's own engine: a model recorded as a graph, once for each shape of its inputs."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....memory.info import Array, Tensor, TensorInfo
from ....runtime.cache import Cache
from ....workloads.graph import Graph, trace
from ....workloads.pipeline import NotRecordable
from ....workloads.tracing import Tracer
from ..signature import Signature
from .network import Network
from .weights import Weights

ModelGraph = Graph[tuple[Array, ...]]

_KEPT_GRAPHS = 256
#: For the constants that depend on a shape, such as masks, of which each graph has its own.
_KEPT_BYTES = 256 << 20


class Compiled:
    """Any thread may call."""

    def __init__(self, signature: Signature, network: Network, named: dict[str, Array]) -> None:
        """Those of the `named` weights that the network uses become views of its own."""
        self._signature, self.network = signature, network
        self._weights = Weights(network.constants, named)
        #: Whether work that stays on the pool gets graphs of its own, with rounded products.
        self.may_round = network.rounded is not None
        plain: set[int] = set()
        network.body.add_plain_inputs(plain)
        #: The inputs whose values decide a shape, an axis or a branch.
        self.plain = [number for number in range(len(signature.inputs)) if number in plain]
        self._graphs = Cache[Hashable, ModelGraph](_KEPT_GRAPHS, _KEPT_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._signature, self.network, {})

    def recorded(self, infos: tuple[TensorInfo, ...], is_on_pool: bool) -> ModelGraph | None:
        return self._graphs.get((infos, is_on_pool and self.may_round))

    def graph(
        self, infos: tuple[TensorInfo, ...], plain: dict[int, Array], is_on_pool: bool
    ) -> ModelGraph:
        """It takes the inputs that aren't `plain`. Recording a large model takes long."""
        rounds = is_on_pool and self.may_round
        key = infos, rounds, *[value.tobytes() for value in plain.values()]
        if (graph := self._graphs.get(key)) is None:
            examples = [info for number, info in enumerate(infos) if number not in plain]
            graph = trace(functools.partial(self._interpret, plain, rounds), *examples)
            graph.name = self._signature.name
            own = [each.array for each in graph.constants if each not in self._weights.packs]
            nbytes = sum(array.nbytes for array in (*own, *plain.values()))
            graph = self._graphs.put(key, graph, nbytes)
        return graph

    def specialise(
        self, inputs: Sequence[Any], is_on_pool: bool = False
    ) -> tuple[ModelGraph, tuple[Any, ...]]:
        """The graph for these inputs, and those of them that it takes."""
        plain = {number: self._value_of(number, inputs[number]) for number in self.plain}
        graph = self.graph(self._signature.check(inputs), plain, is_on_pool)
        return graph, tuple([each for number, each in enumerate(inputs) if number not in plain])

    def run(self, inputs: Sequence[Any], is_on_pool: bool = False) -> tuple[Any, ...]:
        """With NumPy, or as a part of the recording that is under way."""
        graph, tensors = self.specialise(inputs, is_on_pool)
        with np.errstate(all="ignore"):
            return graph(*tensors)

    def _value_of(self, number: int, given: Any) -> Array:
        if not isinstance(given, Tensor):
            return np.array(given, given.dtype.newbyteorder("="))
        name, port = self._signature.name, self._signature.inputs[number]
        reason = f"the value of {name}'s input {port.name!r} decides a shape, and is in a handle"
        raise NotRecordable(reason, name, 0)

    def _interpret(self, plain: dict[int, Array], rounds: bool, *tracers: Any) -> tuple[Any, ...]:
        inputs, lift = list(tracers), self._weights.lift
        for number, value in plain.items():
            inputs.insert(number, value)
        results = self.network.run(inputs, lift, rounds)
        return tuple(each if isinstance(each, Tracer) else lift(each) for each in results)
