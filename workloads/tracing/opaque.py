"""Tracers of a dtype, such as complex64, that only a custom workload can compute with."""

from typing import Any

from ...memory.info import DType, Shape
from ..ir.dataflow import Node
from .recording import Recording
from .tracer import Tracer, node_of


class Opaque(Tracer):
    """A tracer that can only be passed to a custom workload or returned.

    Any other use reads `node`, which raises `NotRecordable`.
    """

    __slots__ = ("held",)

    def __init__(self, recording: Recording, held: Node) -> None:
        self.recording, self.held = recording, held

    @property
    def node(self) -> Node:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.recording.refuse_dtype(self.dtype)

    @property
    def shape(self) -> Shape:
        return self.held.info.shape

    @property
    def dtype(self) -> DType:
        return self.held.info.dtype

    @property
    def real(self) -> Any:
        return self.node

    def __array_function__(self, *_: Any) -> Any:
        return self.node


def held_node(value: Any) -> Node:
    """As `node_of`, but it accepts an `Opaque` too: for callers that only pass the array on."""
    return value.held if isinstance(value, Opaque) else node_of(value)
