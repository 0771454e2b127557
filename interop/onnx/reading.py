"""ONNX's files, tensors and attributes, as ordinary Python values."""

import contextlib
import copy
import graphlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from ...errors import UnsupportedError, ValidationError
from ...memory.info import COMPUTE_DTYPES, Array, DType

#: Larger weights are kept apart from the graph. Smaller ones may decide shapes.
_LARGE_BYTES = 4096
#: From this version on, a weight needn't be listed among the inputs.
_LEAST_IR_VERSION = 4


class Source(NamedTuple):
    """A model that refers to no file, with its nodes in order and its own functions inlined."""

    name: str
    model: ModelProto
    #: The large weights, which the model marks as external. Both engines use these.
    weights: dict[str, Array]


def read_model(source: Any) -> Source:
    if isinstance(source, ModelProto):
        name, model, folder = source.graph.name or "model", copy.copy(source), None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)  # pyright: ignore[reportUnknownArgumentType]
        name, model, folder = path.stem, _parse(path), path.parent
    else:
        raise ValidationError(f"path must be a path or a ModelProto, not {type(source).__name__}")
    for tensor in _tensors_of(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = _external_bytes(tensor, folder)
            tensor.data_location = TensorProto.DEFAULT
    weights = _take_weights(model.graph)
    model.ir_version = max(model.ir_version, _LEAST_IR_VERSION)
    _sort(model.graph)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    # A message holds on to the memory of the fields that it has lost.
    return Source(name, ModelProto.FromString(model.SerializeToString()), weights)


def with_types(model: ModelProto) -> ModelProto:
    """With all the types and shapes that ONNX can infer."""
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return model


def nodes_in(graph: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """With those of its branches and loops."""
    for node in graph.node:
        yield node
        for inner in _graphs_of(node):
            yield from nodes_in(inner)


def names_read(node: NodeProto) -> set[str]:
    """Its inputs, and what its branches or its body take from outside."""
    names = set(node.input)
    for graph in _graphs_of(node):
        read = {each.name for each in graph.output}.union(*map(names_read, graph.node))
        own = [each.name for each in (*graph.input, *graph.initializer)]
        names |= read.difference(own, *(each.output for each in graph.node))
    return names - {""}


def _graphs_of(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.type == AttributeProto.GRAPH]


def _take_weights(graph: GraphProto) -> dict[str, Array]:
    names = {tensor.name for tensor in graph.initializer}
    used = {each.name for each in graph.output}.union(*map(names_read, graph.node))
    for field, is_dropped in (graph.input, names), (graph.initializer, names - used):
        for index in reversed(range(len(field))):
            if field[index].name in is_dropped:
                del field[index]
    weights: dict[str, Array] = {}
    for tensor in graph.initializer:
        with contextlib.suppress(UnsupportedError):  # such a dtype stays in the graph
            if (array := array_of(tensor)).nbytes > _LARGE_BYTES and array.dtype.isbuiltin == 1:
                weights[tensor.name] = array
                bare = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
                bare.data_location = TensorProto.EXTERNAL
                bare.external_data.add(key="location", value="weights")
                tensor.CopyFrom(bare)
    return weights


def _sort(graph: GraphProto) -> None:
    """Puts each node after those that it reads, where a converter has left them out of order."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [makers[name] for name in sorted(names_read(node)) if name in makers]
        for index, node in enumerate(graph.node)
    }
    if any(need >= index for index, each in needs.items() for need in each):
        try:
            nodes = [
                graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()
            ]
        except graphlib.CycleError:
            raise ValidationError(f"the nodes of graph {graph.name!r} form a cycle") from None
        graph.ClearField("node")
        graph.node.extend(nodes)
    for node in graph.node:
        for inner in _graphs_of(node):
            _sort(inner)


def _parse(path: Path) -> ModelProto:
    damaged = f"{path} is truncated, or is not an ONNX model"
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError as error:
        raise ValidationError(f"{damaged}: {error}") from None
    # A file that is cut between two fields still parses, but these come last.
    if not (model.graph.output and model.opset_import):
        raise ValidationError(f"{damaged}: it has no outputs or no opset")
    return model


def _tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for each in (model.graph, *model.functions) for node in nodes_in(each)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(graph for node in nodes for graph in _graphs_of(node))]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (each.t for each in attributes if each.type == AttributeProto.TENSOR)
    yield from (tensor for each in attributes for tensor in each.tensors)
    sparse = [each.sparse_tensor for each in attributes if each.HasField("sparse_tensor")]
    for each in (*sparse, *(tensor for graph in graphs for tensor in graph.sparse_initializer)):
        yield from (each.values, each.indices)


def _external_bytes(tensor: TensorProto, folder: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"the data of tensor {tensor.name!r} is in {location!r}"
    if folder is None:
        raise ValidationError(f"{where}: load the model by its path, so that it can be found")
    path = (folder / location.replace("\0", "")).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ValidationError(f"{where}, which is outside the model's folder {folder}")
    if not path.is_file():
        raise ValidationError(f"{where}, but {path} is not a file")
    size = path.stat().st_size
    offset, length = entries.get("offset", "0"), entries.get("length")
    if not (offset + (length or "")).isdecimal() or int(offset or 0) + int(length or 0) > size:
        raise ValidationError(
            f"{where} at offset {offset} with length {length}, but that file has {size} bytes: "
            "is it truncated?"
        )
    with path.open("rb") as file:
        file.seek(int(offset or 0))
        return file.read(int(length or -1))


def dtype_of(code: int) -> DType:
    """The dtype that ONNX means by a number."""
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise UnsupportedError(f"dtype number {code}")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    if dtype not in COMPUTE_DTYPES:
        raise UnsupportedError(f"dtype {TensorProto.DataType.Name(code).lower()}")
    return dtype


def array_of(tensor: TensorProto) -> Array:
    dtype_of(tensor.data_type)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ValidationError(f"tensor {tensor.name!r} is damaged: {error}") from None


def value_of(attribute: AttributeProto) -> Any:
    """A number, string, array or list. Graphs stay as they are."""
    value: Any = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto):
        return array_of(value)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
