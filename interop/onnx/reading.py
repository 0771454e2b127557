"""ONNX's files, tensors and attributes, as ordinary Python values."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

from ...errors import UnsupportedError, ValidationError
from ...memory.info import COMPUTE_DTYPES, Array, DType


def read_model(source: Any) -> tuple[str, ModelProto]:
    """The model's name, and the model with its external data inside."""
    if isinstance(source, ModelProto):
        name, model, folder = source.graph.name or "model", source, None
    elif isinstance(source, str | os.PathLike):
        path = Path(source)  # pyright: ignore[reportUnknownArgumentType]
        name, model, folder = path.stem, _parse(path), path.parent
    else:
        raise ValidationError(f"path must be a path or a ModelProto, not {type(source).__name__}")
    for tensor in _tensors_of(model.graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = _external_bytes(tensor, folder)
            tensor.data_location = TensorProto.DEFAULT
    return name, model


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


def _tensors_of(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == AttributeProto.GRAPH:
                yield from _tensors_of(attribute.g)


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
