"""Operators that ONNX's specification itself defines in terms of others.

A body may depend on its operands' types, so it is fetched when those are known: while recording.
"""

from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, defs, helper

from ....errors import UnsupportedError
from ....workloads.tracing import Tracer
from ..operators.table import Data, Opset, Plain, Proto, operator
from .translation import Translator
from .weights import lift_copy


@operator("Attention", "CausalConvWithState", "DynamicQuantizeLinear", "GeGLU")
@operator("GroupNormalization", "MeanVarianceNormalization", "Mish", "NegativeLogLikelihoodLoss")
@operator("RotaryEmbedding", "SoftmaxCrossEntropyLoss", "Softsign", "SwiGLU", "Swish")
def by_body(*operands: Data, node: Proto, opset: Opset, **attributes: Any) -> list[Any]:
    body = _body(node, opset, [_type_of(each) for each in operands])
    given = {
        name: each for name, each in zip(body.input, operands, strict=False) if each is not None
    }
    wanted = [inner for inner, outer in zip(body.output, node.output, strict=False) if outer]
    graph = GraphProto(node=body.node, output=map(helper.make_empty_tensor_value_info, wanted))
    _specialise(graph, set(body.input) - given.keys(), _attributes(node, opset))
    network = Translator(node.op_type, body.opset_import).network(list(given), graph)
    inputs = [each if isinstance(each, Tracer) else np.asarray(each) for each in given.values()]
    results = iter(network.run(inputs, lift_copy))
    return [next(results) if outer else None for outer in node.output]


@operator("BlackmanWindow", "HammingWindow", "HannWindow")
def _window(size: Plain, *, node: Proto, opset: Opset, **attributes: Any) -> list[Any]:
    return by_body(np.array(size), node=node, opset=opset)


@operator("AffineGrid", "CenterCropPad")
def _shaped(x: Data, shape: Plain, *, node: Proto, opset: Opset, **attributes: Any) -> list[Any]:
    return by_body(x, np.array(shape), node=node, opset=opset)


def _type_of(operand: Any) -> TypeProto:
    if operand is None:
        return TypeProto()
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(operand.dtype), operand.shape
    )


def _body(node: NodeProto, opset: int, types: list[TypeProto]) -> FunctionProto:
    schema: Any = defs.get_schema(node.op_type, opset)
    if versions := schema.context_dependent_function_opset_versions:
        encoded = schema.get_context_dependent_function_with_opset_version(
            min(versions), node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        encoded = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    if not encoded:
        raise UnsupportedError("ONNX doesn't define it for these operands")
    return FunctionProto.FromString(encoded)


def _attributes(node: NodeProto, opset: int) -> dict[str, AttributeProto]:
    declared = defs.get_schema(node.op_type, opset).attributes.values()
    defaults = {each.name: each.default_value for each in declared if each.default_value.type}
    return defaults | {each.name: each for each in node.attribute}


def _specialise(graph: GraphProto, absent: set[str], given: dict[str, AttributeProto]) -> None:
    """Fills in the caller's attributes, and leaves out the inputs that it left out."""
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if attribute.type == AttributeProto.GRAPH:
                _specialise(attribute.g, absent, given)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
