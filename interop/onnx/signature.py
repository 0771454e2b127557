"""A model's inputs and outputs, and the matching of a call's arguments to them."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from ...errors import ValidationError
from ...memory.info import COMPUTE_DTYPES, DType, Tensor, TensorInfo, known_info
from ...workloads.tracing import Tracer


@attrs.frozen
class Declaration:
    """An input or output, as the model declares it."""

    name: str
    #: `object` for strings, and for what is no tensor.
    dtype: DType
    #: A dynamic axis has its name, or "?". `None` if even the rank is left open.
    shape: tuple[int | str, ...] | None
    #: "tensor", or else "sequence", "map" or "optional", given as a list, a dict or `None`.
    kind: str = "tensor"

    @classmethod
    def of(cls, declared: ValueInfoProto) -> Self:
        kind = (declared.type.WhichOneof("value") or "no").removesuffix("_type")
        tensor = declared.type.tensor_type
        if kind != "tensor" or tensor.elem_type not in helper.get_all_tensor_dtypes():
            return cls(declared.name, np.dtype(object), None, kind)
        shape = tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else axis.dim_param or "?"
            for axis in tensor.shape.dim
        )
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return cls(declared.name, dtype, shape if tensor.HasField("shape") else None)

    @property
    def is_numeric(self) -> bool:
        return self.dtype in COMPUTE_DTYPES

    def admits(self, info: TensorInfo) -> bool:
        if info.dtype != self.dtype and info.dtype.newbyteorder("=") != self.dtype:
            return False
        if self.shape is None or len(self.shape) != len(info.shape):
            return self.shape is None
        return all(type(a) is str or a == b for a, b in zip(self.shape, info.shape, strict=True))

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        described = f"{self.dtype}[{axes}]" if self.kind == "tensor" else self.kind
        return f"{self.name}: {described}"


@attrs.frozen
class Signature:
    name: str
    inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]

    @classmethod
    def of(cls, name: str, graph: GraphProto) -> Self:
        return cls(
            name, tuple(map(Declaration.of, graph.input)), tuple(map(Declaration.of, graph.output))
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """An array, tracer or `Tensor` for each input, in the model's order."""
        if len(args) == 1 and type(args[0]) is dict:
            args, kwargs = (), args[0] | kwargs  # pyright: ignore[reportUnknownVariableType]
        if kwargs or len(args) != len(self.inputs):
            named = [port.name for port in self.inputs[len(args) :]]
            if len(args) > len(self.inputs) or set(named) != set(kwargs):
                got = f"{len(args)} by position and {list(kwargs) or 'none'} by name"
                raise ValidationError(f"{self} can't be called with {got}")
            args = (*args, *(kwargs[name] for name in named))
        return [
            value if isinstance(value, np.ndarray | Tracer | Tensor) else self._array(port, value)
            for port, value in zip(self.inputs, args, strict=True)
        ]

    def check(self, inputs: Sequence[Any]) -> tuple[TensorInfo, ...]:
        """The types of the numeric inputs, in native byte order."""
        infos: list[TensorInfo] = []
        for port, given in zip(self.inputs, inputs, strict=True):
            if port.is_numeric:
                like = given.info if isinstance(given, Tensor) else given
                if not port.admits(like):
                    got = f"{like.dtype}{list(like.shape)}"
                    raise ValidationError(f"{self.name} takes {port}, but got {got}")
                infos.append(known_info(like.shape, port.dtype))
        return tuple(infos)

    def _array(self, port: Declaration, value: Any) -> Any:
        """Python's numbers, and lists of them, adapt to the input's dtype."""
        if not port.is_numeric:
            return np.array(value, object) if port.kind == "tensor" else value
        try:
            array = np.asarray(value)
            if not isinstance(value, list | tuple | int | float):
                return array.astype(port.dtype, casting="equiv")
            if array.dtype.kind == "f" and port.dtype.kind in "biu" and array.size:
                raise TypeError("it has floats")
            return np.array(value, port.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            given = type(value).__name__  # pyright: ignore[reportUnknownArgumentType]
            raise ValidationError(f"{self.name} takes {port}, not this {given}: {error}") from None

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.inputs))})"
