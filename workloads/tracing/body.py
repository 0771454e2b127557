"""Runs a pipeline's body on tracers, and turns what it returns into a `Call`."""

import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...memory.info import Array, Tensor, TensorInfo, is_array
from ...runtime.pytree import Slot, Template, copy_tree, kind_of, map_leaves
from ..ir.dataflow import Call, Constant, Node
from .recording import Recording, active
from .refusals import NotRecordable, definition_line, users_line
from .tracer import ORDINARY_TRACERS, ReadOnlyTracer, Tracer, node_of

_ONLY = operator.itemgetter(0)


def record(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """Traces one call of `function`. Raises `NotRecordable` if it can't be recorded faithfully."""
    recording = Recording(function)
    token = active.set(recording)
    try:
        stand_ins: list[Any] = []
        for value in args:
            if type(value) is np.ndarray:
                stand_ins.append(_tracer_for(recording, value, value))
            elif isinstance(value, Tensor):
                stand_ins.append(_tracer_for(recording, value, value.info))
            else:
                stand_ins.append(_with_tracers(recording, value))
        result = recording.run(stand_ins, kwargs and _with_tracers(recording, kwargs))
        if kind_of(result) in ORDINARY_TRACERS and result.recording is recording:
            return recording.finish((result.node,), _ONLY)
        return recording.finish(*_outputs(recording, result))
    except Exception as error:
        refusal = recording.refusal or _refusal_behind(error, function)
        if refusal is None or refusal is error:
            raise
        raise refusal from None
    finally:
        active.reset(token)
        recording.close()


def _tracer_for(recording: Recording, tensor: object, like: Array | TensorInfo) -> Tracer:
    return ReadOnlyTracer(recording, recording.add_input(tensor, like.shape, like.dtype))


def _with_tracers(recording: Recording, argument: Any) -> Any:
    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _tracer_for(recording, value, value.info)
        if isinstance(value, Tracer):
            value.recording.refuse("it starts another recording with one of its arrays")
        if is_array(value):
            recording.require_plain(value)
            return _tracer_for(recording, value, value)
        return value

    return map_leaves(argument, stand_in)


def _outputs(
    recording: Recording, result: Any
) -> tuple[tuple[Node, ...], Callable[[Sequence[Any]], Any]]:
    if isinstance(result, Tracer):
        return (node_of(result),), _ONLY
    if kind_of(result) is tuple and result and ORDINARY_TRACERS.issuperset(map(type, result)):
        return tuple(map(node_of, result)), tuple
    outputs: list[Node] = []

    def slot(value: Any) -> Slot:
        if not isinstance(value, Tracer | np.ndarray | np.generic | Constant | Tensor):
            recording.refuse(f"it returns a {type(value).__name__}, not an array")
        outputs.append(node_of(value))
        return Slot(len(outputs) - 1)

    layout = copy_tree(result, slot)
    if not outputs:
        recording.refuse("it returns no array")
    return tuple(outputs), Template(layout)


def _refusal_behind(error: Exception, function: Callable[..., Any]) -> NotRecordable | None:
    """The `NotRecordable` that an error amounts to, if it came from passing a tracer to C code.

    Compiled code that needs a real array or buffer raises without calling any method of the tracer.
    """
    if type(error) not in (TypeError, AttributeError):
        return None
    if not any(sign in str(error) for sign in ("Tracer", "buffer API", "buffer protocol")):
        return None
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    line = users_line(lines[::-1]) or definition_line(function)
    return NotRecordable(f"it needs an ordinary array: {error}", *line)
