"""A model's inputs and outputs, and the matching of a call's arguments to them."""

from typing import Any, Self

import attrs
import numpy as np
from onnx import ValueInfoProto

from ...errors import UnsupportedError, ValidationError
from ...memory.info import DType, Tensor, TensorInfo
from ...workloads.tracing import Tracer
from .reading import dtype_of


@attrs.frozen
class Port:
    """An input or output, as the model declares it."""

    name: str
    dtype: DType
    #: A dynamic axis has its name, or "?". `None` if even the rank is left open.
    shape: tuple[int | str, ...] | None

    @classmethod
    def of(cls, declared: ValueInfoProto) -> Self:
        kind = declared.type.WhichOneof("value") or "no_type"
        if kind != "tensor_type":
            raise UnsupportedError(f"inputs or outputs of {kind.replace('_', ' ')}")
        tensor = declared.type.tensor_type
        shape = tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else axis.dim_param or "?"
            for axis in tensor.shape.dim
        )
        dtype = dtype_of(tensor.elem_type)
        return cls(declared.name, dtype, shape if tensor.HasField("shape") else None)

    def admits(self, info: TensorInfo) -> bool:
        shape = info.shape if self.shape is None else self.shape
        if info.dtype.newbyteorder("=") != self.dtype or len(shape) != info.ndim:
            return False
        return all(isinstance(a, str) or a == b for a, b in zip(shape, info.shape, strict=True))

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name}: {self.dtype}[{axes}]"


@attrs.frozen
class Signature:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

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

    def check(self, infos: list[TensorInfo]) -> None:
        for port, info in zip(self.inputs, infos, strict=True):
            if not port.admits(info):
                raise ValidationError(f"{self.name} takes {port}, but got {info}")

    def _array(self, port: Port, value: Any) -> Any:
        """Python's numbers, and lists of them, adapt to the input's dtype."""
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
