"""Runs a pipeline's body on tracers, and turns what it returns into a `Call`."""

import operator
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...memory.info import Array, Tensor, TensorInfo, is_array
from ...runtime.pytree import ATOMS, Slot, Template, copy_tree, kind_of, leaves_of, map_leaves
from ..ir.dataflow import Call, Constant, Node
from .breaking.breaks import segments_of
from .breaking.segments import Segments
from .tracers.proxies import unwrapped
from .tracers.recording import Recording, active, input_node
from .tracers.refusals import NotRecordable, definition_line, users_line
from .tracers.runner import RunnerSource
from .tracers.tracer import ORDINARY_TRACERS, ReadOnlyTracer, Tracer, fresh_array, node_of

_ONLY = operator.itemgetter(0)


def record(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    job: RunnerSource | None = None,
) -> Call:
    """Runs a body once. It returns what remains to be computed after the segments that `job` ran.

    With a job, `NotRecordable` means that the body hasn't begun, as an argument can have no tracer.
    Without one, it is raised for any break.
    """
    recording = Recording(function, job)
    token = active.set(recording)
    has_begun = False
    try:
        stand_ins: list[Any] = []
        for value in args:
            if type(value) is np.ndarray:
                node = recording.add_input(value, value.shape, value.dtype)
            elif isinstance(value, Tensor):
                node = recording.add_input(value, value.info.shape, value.info.dtype)
            else:
                stand_ins.append(value if type(value) in ATOMS else _with_tracers(recording, value))
                continue
            stand_ins.append(ReadOnlyTracer(recording, node))
        kwargs, has_begun = kwargs and _with_tracers(recording, kwargs), True
        result = recording.run(stand_ins, kwargs)
        is_lone = kind_of(result) in ORDINARY_TRACERS and result.recording is recording
        if is_lone and recording.segments is None:
            return recording.call((result.node,), _ONLY)
        outputs, assemble = _outputs(recording, result)
        if recording.segments is None:
            return recording.call(outputs, assemble)
        del result, stand_ins, kwargs
        return _last_segment(recording, outputs, assemble)
    except Exception as error:
        refusal = recording.refusal or _refusal_behind(error, function)
        if job is not None and has_begun and refusal is not None:
            raise UnsupportedError(f"a pipeline's body can't go on, as {refusal}") from error
        if refusal is None or refusal is error:
            raise
        raise refusal from None
    finally:
        active.reset(token)
        recording.close()


def _last_segment(
    recording: Recording, outputs: tuple[Node, ...], assemble: Callable[[Sequence[Any]], Any]
) -> Call:
    """Arrays that the body has left behind get their values, as they would in a plain function."""
    segments: Segments = recording.segments
    if segments.has_others([tracer for tracer, _ in recording.written]):
        results = list(map(fresh_array, outputs))
        segments.release_all(recording.locate("it keeps an array"), is_cut=False)
        outputs = tuple(map(node_of, results))
    call = recording.call(outputs, assemble)
    segments.report(call)
    return call


def _tracer_for(recording: Recording, tensor: object, like: Array | TensorInfo) -> Tracer:
    return ReadOnlyTracer(recording, recording.add_input(tensor, like.shape, like.dtype))


def _with_tracers(recording: Recording, argument: Any) -> Any:
    def stand_in(value: Any) -> Any:
        value = unwrapped(value)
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
    if kind_of(result) is tuple and result and ORDINARY_TRACERS.issuperset(map(type, result)):
        return tuple(map(node_of, result)), tuple
    leaves = leaves_of(result)
    for leaf in leaves:
        if isinstance(leaf, Tracer) and leaf.is_selection:
            len(leaf)  # pyright: ignore[reportArgumentType]
        elif not (_is_output(leaf) or (recording.job is not None and kind_of(leaf) in ATOMS)):
            why = recording.locate(f"it returns a {kind_of(unwrapped(leaf)).__name__} of its own")
            if recording.job is None:
                recording.refuse(why)
            segments_of(recording).release_all(why, is_cut=False)
    outputs: list[Node] = []

    def slot(value: Any) -> Any:
        if not _is_output(value := unwrapped(value)):
            return value.copy() if is_array(value) else value
        outputs.append(node_of(value))
        return Slot(len(outputs) - 1)

    layout = copy_tree(result, slot)
    if not outputs and recording.job is None:
        recording.refuse("it returns no array")
    return tuple(outputs), _ONLY if type(layout) is Slot else Template(layout)


def _is_output(value: Any) -> bool:
    """Whether a returned value can come from a dataflow. Any other is passed on as it is."""
    value = unwrapped(value)
    if isinstance(value, Tracer | Constant | Tensor):
        return True
    is_plain = kind_of(value) in (np.ndarray, np.memmap) or issubclass(kind_of(value), np.generic)
    return is_plain and input_node(0, (), value.dtype) is not None


def _refusal_behind(error: Exception, function: Callable[..., Any]) -> NotRecordable | None:
    """The `NotRecordable` that an error amounts to, if it came from passing a tracer to C code.

    Compiled code that needs a real array or buffer raises without calling any method of the tracer.
    """
    if isinstance(error, NotRecordable):
        return error
    if type(error) not in (TypeError, AttributeError):
        return None
    if not any(
        sign in str(error) for sign in ("Tracer", "ArrayProxy", "buffer API", "buffer protocol")
    ):
        return None
    lines = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    line = users_line(lines[::-1]) or definition_line(function)
    return NotRecordable(f"it needs an ordinary array, so pass np.asarray(x): {error}", *line)
