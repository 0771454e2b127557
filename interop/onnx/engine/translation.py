"""From ONNX's graphs to a `Network`: finds the operators, and folds what is constant."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Generator, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from onnx import GraphProto, NodeProto, OperatorSetIdProto, TensorProto, defs

from ....errors import TreadleError, UnsupportedError, ValidationError
from ....memory.info import Array
from ....workloads.tracing import lift
from ..operators.table import NEWEST_OPSET, OLDEST_OPSET, OPERATORS, Operator, Role
from ..reading import Source, array_of, dtype_of, value_of, with_types
from ..signature import Signature
from .network import Branch, Network, OperatorCall, Subgraph, widened
from .rewriting import simplified
from .rounding import with_pairs

#: The numbers of the values that a graph can see, by name.
Scope: TypeAlias = ChainMap[str, int]

_DEFAULT_DOMAIN = ("", "ai.onnx")


def translate_model(signature: Signature, source: Source, *, rounds: bool) -> Network:
    graph, opsets = with_types(source.model).graph, source.model.opset_import
    translator = Translator(source.name, opsets, source.weights, widens=True)
    ports = (*signature.inputs, *signature.outputs)
    for port, declared in zip(ports, (*graph.input, *graph.output), strict=True):
        with translator.noting_missing():
            if port.kind != "tensor":
                raise UnsupportedError(f"inputs or outputs of {port.kind} type")
            dtype_of(declared.type.tensor_type.elem_type)
    network = translator.network([port.name for port in signature.inputs], graph)
    network = translator.with_rounding(network) if rounds else network
    return attrs.evolve(network, dtypes=tuple(port.dtype for port in signature.outputs))


class Translator:
    """It goes on past what is unsupported, so as to name all of that at once."""

    def __init__(
        self,
        name: str,
        opsets: Iterable[OperatorSetIdProto],
        weights: dict[str, Array] | None = None,
        *,
        widens: bool = False,
    ) -> None:
        """If it `widens`, float16 values are float32 between the nodes."""
        self._name, self._weights, self._widens = name, weights or {}, widens
        self._opset = max((o.version for o in opsets if o.domain in _DEFAULT_DOMAIN), default=0)
        self._numbers = itertools.count()
        self._constants: dict[int, Array] = {}
        self._missing: set[str] = set()
        #: The names of the widened values.
        self._halves: set[str] = set()

    @contextlib.contextmanager
    def noting_missing(self) -> Generator[None]:
        try:
            yield
        except UnsupportedError as error:
            self._missing.add(str(error))

    def supports(self, node: NodeProto) -> bool:
        """Whether it has the node's operator, with those attributes. An `If` doesn't count."""
        try:
            self._step(node, tuple(0 if name else None for name in node.input), ())
        except TreadleError:
            return False
        return True

    def network(self, inputs: Sequence[str], graph: GraphProto) -> Network:
        body = self._block(graph, ChainMap({name: next(self._numbers) for name in inputs}))
        if self._missing:
            listed = ", ".join(sorted(self._missing))
            raise UnsupportedError(f"{self._name} needs what Treadle doesn't have: {listed}")
        needed = body.reads()
        return Network(body, {n: array for n, array in self._constants.items() if n in needed})

    def with_rounding(self, network: Network) -> Network:
        rounded = with_pairs(network.body, network.constants, self._numbers)
        return attrs.evolve(network, rounded=rounded)

    def _block(self, graph: GraphProto, scope: Scope) -> Subgraph:
        for each in (*graph.input, *graph.value_info, *graph.output) if self._widens else ():
            if each.type.tensor_type.elem_type == TensorProto.FLOAT16:
                self._halves.add(each.name)
        for tensor in graph.initializer:
            scope[tensor.name] = number = next(self._numbers)
            with self.noting_missing():
                is_apart = tensor.data_location == TensorProto.EXTERNAL
                array = self._weights[tensor.name] if is_apart else array_of(tensor)
                self._constants[number] = widened(array) if self._widens else array
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = next(self._numbers)
            self._missing.add("sparse weights")
        steps: list[OperatorCall | Branch] = []
        for node in graph.node:
            inputs = tuple(self._find(name, scope) if name else None for name in node.input)
            outputs = tuple(next(self._numbers) if name else None for name in node.output)
            with self.noting_missing():
                if node.op_type == "If" and node.domain in _DEFAULT_DOMAIN:
                    steps.append(self._choice(node, outputs, scope))
                elif not self._fold(step := self._step(node, inputs, outputs)):
                    steps.append(step)
            scope.update((k, n) for k, n in zip(node.output, outputs, strict=True) if n is not None)
        results = tuple(self._find(each.name, scope) for each in graph.output)
        return Subgraph(simplified(steps, results, self._constants, self._numbers), results)

    def _find(self, name: str, scope: Scope) -> int:
        if name not in scope:
            raise ValidationError(f"{self._name} uses {name!r} before anything defines it")
        return scope[name]

    def _choice(self, node: NodeProto, outputs: tuple[int | None, ...], scope: Scope) -> Branch:
        branches = {each.name: self._block(each.g, scope.new_child()) for each in node.attribute}
        if branches.keys() != {"then_branch", "else_branch"} or len(node.input) != 1:
            raise ValidationError(f"{self._name} has an If without a condition and two branches")
        condition = self._find(node.input[0], scope)
        return Branch(condition, branches["then_branch"], branches["else_branch"], outputs)

    def _step(
        self, node: NodeProto, inputs: tuple[int | None, ...], outputs: tuple[int | None, ...]
    ) -> OperatorCall:
        operator = self._operator(node)
        label = f"{node.op_type} node {node.name or ', '.join(node.output)!r}"
        attributes: dict[str, Any] = {each.name: value_of(each) for each in node.attribute}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        try:
            attributes = operator.keywords(inputs, attributes, node, self._opset)
        except TypeError as error:
            raise ValidationError(f"{self._name} has a malformed {label}: {error}") from None
        if not self._halves.isdisjoint(node.input[:1]):
            if node.op_type == "Cast" and attributes["to"] == np.float16:
                attributes["to"] = np.dtype(np.float32)  # in the file, it changes nothing
            elif node.op_type == "Clip":
                attributes["largest"] = np.float32(np.finfo(np.float16).max)
        return OperatorCall(label, operator, attributes, inputs, outputs, self._widens)

    def _operator(self, node: NodeProto) -> Operator:
        name = node.op_type
        if node.domain not in _DEFAULT_DOMAIN:
            raise UnsupportedError(f"{node.domain}.{name}")
        if name not in OPERATORS:
            raise UnsupportedError(name)
        # An older or newer opset will do, if the operator means there what it does in ours.
        known = min(max(self._opset, OLDEST_OPSET), NEWEST_OPSET)
        if not defs.has(name, self._opset) or (
            defs.get_schema(name, self._opset).since_version
            != defs.get_schema(name, known).since_version
        ):
            raise UnsupportedError(f"{name} of opset {self._opset}")
        return next(each for each in OPERATORS[name] if known <= each.until)

    def _fold(self, step: OperatorCall) -> bool:
        """Runs a step now if its inputs are constants, so that no shape has to do it again."""
        if self._missing or not step.inputs_as(*Role) <= self._constants.keys():
            return False
        try:
            step.run(self._constants, lift)
        except TreadleError:  # It may be in a branch that is never taken.
            return False
        return True
