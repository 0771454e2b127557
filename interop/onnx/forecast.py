"""What is known of a model at every shape, so that a new one can be recorded without tracing it.

A file's declared shapes are often wrong. So an output's axis counts as known only if ONNX's shape
inference derives it, or if a trace at unusual sizes bears the declaration out.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from onnx import ModelProto

from ...errors import TreadleError
from ...memory.info import TensorInfo
from ...scheduler.streaming.independence import are_rows_independent
from ...workloads.ir.dataflow import Call
from .engine.compiled import Compiled
from .reading import with_types
from .signature import Declaration, Signature

#: The length of an output's axis, as a sum of numbers and of the names of inputs' axes.
Length: TypeAlias = tuple[int | str, ...]

_ROWS, _LONG = 3, 1031
#: For the other dynamic axes: the first size and the step, for text and then for images.
_PROBES = (10, 7), (224, 32)


@attrs.frozen
class Forecast:
    inputs: tuple[Declaration, ...]
    outputs: tuple[tuple[Any, tuple[Length, ...]], ...] | None = None
    #: Whether each row of the outputs depends only on that row of the inputs, if that is known.
    is_rowwise: bool | None = None

    def output_types(self, infos: Sequence[TensorInfo]) -> tuple[TensorInfo, ...] | None:
        if self.outputs is None or (sizes := _sizes(self.inputs, infos)) is None:
            return None
        if self.is_rowwise and len({info.shape[0] for info in infos}) > 1:  # one is broadcast
            return None
        return tuple(
            TensorInfo([_total(length, sizes) for length in shape], dtype)
            for dtype, shape in self.outputs
        )


def forecast(signature: Signature, model: ModelProto, compiled: Compiled | None) -> Forecast:
    inputs = tuple(map(_with_names, signature.inputs))
    if not all(port.is_numeric and port.shape is not None for port in inputs):
        return Forecast(inputs)
    names = {axis for port in inputs for axis in port.shape or () if isinstance(axis, str)}
    guesses = [[each] for each in _inferred_shapes(model, inputs)]
    actual: Sequence[Sequence[int | None]] = [[None] * len(each or ()) for (each,) in guesses]
    sizes, is_rowwise = dict[str, int](), None
    is_probed = compiled and not compiled.plain and not (names and compiled.network.branches)
    if compiled and is_probed and (probe := _probe(inputs, compiled)):
        sizes, call, is_rowwise = probe
        actual = [node.info.shape for node in call.dataflow.outputs]
        for each, port, shape in zip(guesses, signature.outputs, actual, strict=True):
            each += [port.shape] if names else [shape]
            if is_rowwise:
                each.append(((inputs[0].shape or [0])[0], *"?" * (len(shape) - 1)))
    elif any(each is None for (each,) in guesses):
        return Forecast(inputs)

    outputs: list[Any] = []
    for port, shapes, shape in zip(signature.outputs, guesses, actual, strict=True):
        lengths: list[Length] = []
        for axis, size in enumerate(shape):
            options = (_length(x[axis]) for x in shapes if x and len(x) == len(shape))
            known = (x for x in options if all(type(term) is int or term in names for term in x))
            lengths += [x for x in known if size is None or _total(x, sizes) == size][:1]
        if len(lengths) < len(shape) or not port.is_numeric:
            return Forecast(inputs, None, is_rowwise)
        outputs.append((port.dtype, tuple(lengths)))
    result = Forecast(inputs, tuple(outputs), is_rowwise)
    holds = not (compiled and sizes) or _holds_at_extremes(result, sizes, compiled)
    return result if holds else Forecast(inputs, None, is_rowwise)


def _holds_at_extremes(result: Forecast, sizes: dict[str, int], compiled: Compiled) -> bool:
    """A slice stops at the end of its axis, so its length may follow that only up to a point."""
    others = [name for name, size in sizes.items() if size != _ROWS]
    # More long axes than that could make huge constants.
    extremes = [1, _LONG][: 1 + (len(others) <= 2)] if others and compiled.network.slices else []
    for size in extremes:
        with contextlib.suppress(TreadleError, MemoryError):
            arrays, call = _record(result.inputs, sizes | dict.fromkeys(others, size), compiled)
            if result.output_types(arrays) != tuple(node.info for node in call.dataflow.outputs):
                return False
    return True


def _with_names(port: Declaration) -> Declaration:
    """Axes without a name are taken to be equal by position. Each call checks that."""
    shape = port.shape and tuple(f"?{n}" if x == "?" else x for n, x in enumerate(port.shape))
    return attrs.evolve(port, shape=shape)


def _inferred_shapes(model: ModelProto, inputs: Sequence[Declaration]) -> list[Any]:
    bare = ModelProto.FromString(model.SerializeToString())
    del bare.graph.value_info[:]
    for declared, port in zip(bare.graph.input, inputs, strict=True):
        for dim, axis in zip(declared.type.tensor_type.shape.dim, port.shape or (), strict=True):
            if isinstance(axis, str):
                dim.dim_param = axis
    for declared in bare.graph.output:
        if declared.type.HasField("tensor_type"):
            declared.type.tensor_type.ClearField("shape")
    return [Declaration.of(each).shape for each in with_types(bare).graph.output]


def _probe(
    inputs: Sequence[Declaration], compiled: Compiled
) -> tuple[dict[str, int], Call, bool | None] | None:
    """Sizes at which the model can be traced, its call there, and whether that keeps rows apart."""
    for sizes in _probe_sizes(inputs):
        try:
            stacked, call = _record(inputs, sizes, compiled)
            firsts = [(port.shape or [0])[0] for port in inputs]
            if not (firsts and all(isinstance(axis, str) for axis in firsts)):
                return sizes, call, None if sizes else False
            _, lone = _record(inputs, sizes | dict.fromkeys(map(str, firsts), 1), compiled)
        except (TreadleError, MemoryError):
            continue
        return sizes, call, are_rows_independent(call, stacked, lambda: lone)  # noqa: B023
    return None


def _probe_sizes(inputs: Sequence[Declaration]) -> Iterator[dict[str, int]]:
    axes = {x: n for port in inputs for n, x in enumerate(port.shape or ()) if isinstance(x, str)}
    for first, step in _PROBES[: 1 + any(axes.values())]:
        others = iter(range(first, first + step * len(axes), step))
        yield {name: next(others) if axis else _ROWS for name, axis in axes.items()}


def _record(
    inputs: Sequence[Declaration], sizes: dict[str, int], compiled: Compiled
) -> tuple[Any, Call]:
    arrays = [
        np.broadcast_to(np.zeros((), port.dtype), [_total((x,), sizes) for x in port.shape or ()])
        for port in inputs
    ]
    return arrays, compiled.specialise(arrays)[0].bind(arrays)


def _length(axis: int | str) -> Length:
    terms = [term.strip() for term in str(axis).split("+")]
    return tuple(int(term) if term.isdecimal() else term for term in terms)


def _total(length: Length, sizes: dict[str, int]) -> int:
    return sum(sizes[term] if isinstance(term, str) else term for term in length)


def _sizes(inputs: Sequence[Declaration], infos: Sequence[TensorInfo]) -> dict[str, int] | None:
    """Those of the named axes, unless two of one name differ."""
    sizes: dict[str, int] = {}
    for port, info in zip(inputs, infos, strict=True):
        for axis, size in zip(port.shape or (), info.shape, strict=True):
            if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                return None
    return sizes
