"""Memoised recording, so that tracing the same NumPy call again is one look-up.

What a call records depends only on its arguments: on a tracer's node, which identifies its whole
graph, and on plain values. A call with anything else, such as an array, is never memoised.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NamedTuple, TypeAlias

from ...memory.info import COMPUTE_DTYPES
from ...runtime.cache import Cache
from ...runtime.pytree import kind_of
from ..ir.dataflow import Check, Constant, Node
from .breaking.breaks import attempt
from .tracers.recording import Recording, active, error_state
from .tracers.tracer import (
    ORDINARY_TRACERS,
    ArrayTracer,
    ScalarTracer,
    Tracer,
    ViewSpec,
    ViewTracer,
)

#: Records a function, given its arguments and keywords.
Recorder: TypeAlias = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

#: Immutable types whose values, if equal, mean the same.
_LITERALS = frozenset(
    [int, bool, str, type, NoneType, EllipsisType, *map(type, COMPUTE_DTYPES.built_in)]
)
_ENDS = frozenset([int, NoneType])
_NUMBERS = frozenset(dtype.type for dtype in COMPUTE_DTYPES.built_in)
_bits_of = struct.Struct("d").pack
#: A longer sequence is probably data, and not worth a cache entry.
_MAX_ITEMS = 64


class _Memo(NamedTuple):
    kind: type[Tracer]
    node: Node
    #: Set if the result is a view of the first argument.
    spec: ViewSpec | None
    scalars: list[Any]
    checks: list[Check]
    #: The inputs that it added, such as a filter's weights.
    constants: list[Constant]


_memos = Cache[tuple[Any, ...], _Memo](32_768)
#: Those with constants, whose nodes also depend on how many inputs came before.
_memos_with_constants = Cache[tuple[tuple[Any, ...], int], _Memo](256, max_bytes=16 << 20)


def recall(
    recording: Recording,
    recorder: Recorder,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    plain: Callable[..., Any],
) -> Any:
    """Replays what `recorder(function, args, kwargs)` recorded for equal arguments, or calls it.

    If it refuses, `plain` does the work on the arguments' values.
    """
    has_room = len(recording.tracers) < recording.limit
    if has_room and error_state() is recording.error_state and recording is active.get():
        result, _ = _replay(recording, function, args, kwargs)
        if result is not None:
            return result

    def record(*args: Any, **kwargs: Any) -> Any:
        result, key = _replay(recording, function, args, kwargs)
        if result is not None:
            return result
        if key is None:
            return recorder(function, args, kwargs)
        return _remember(key, recording, recorder, function, args, kwargs)

    return attempt(recording, record, plain, args, kwargs)


def _replay(
    recording: Recording, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tracer | None, tuple[Any, ...] | None]:
    """The result if the call is in the cache, and its key if it can be."""
    parts = [function, len(recording.scalars), *kwargs]
    values = (*args, *kwargs.values()) if kwargs else args
    if not _describe(recording, values, parts):
        return None, None
    key = tuple(parts)
    memo = _memos.get(key) or _memos_with_constants.get((key, len(recording.inputs)))
    if memo is None:
        return None, key
    kind, node, spec, scalars, checks, constants = memo
    if checks:
        if recording.may_be_caught():
            return None, None
        recording.checks += checks
    recording.scalars += scalars
    for constant in constants:
        recording.add_input(constant, constant.array.shape, constant.array.dtype)
    return kind(recording, node) if spec is None else ViewTracer(args[0], spec, node), key


def _describe(recording: Recording, values: Iterable[Any], parts: list[Any]) -> bool:
    """Appends a cache key for `values` to `parts`. False if one of them can't be in a key."""
    for value in values:
        kind = kind_of(value)
        if kind in _LITERALS:
            parts += kind, value
        elif kind in ORDINARY_TRACERS and value.recording is recording:
            parts += kind, value.node
        elif kind is slice:
            start, stop, step = value.start, value.stop, value.step
            if not (type(start) in _ENDS and type(stop) in _ENDS and type(step) in _ENDS):
                return False
            parts += kind, start, stop, step
        elif kind is tuple or kind is list:
            parts += kind, len(value)
            if len(value) > _MAX_ITEMS or not _describe(recording, value, parts):
                return False
        elif kind is float:  # By its bits, as 0.0 == -0.0.
            parts += kind, _bits_of(value)
        elif kind in _NUMBERS:
            parts += kind, value.tobytes()
        else:
            return False
    return True


def _remember(
    key: tuple[Any, ...],
    recording: Recording,
    recorder: Recorder,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    inputs, scalars, checks = len(recording.inputs), len(recording.scalars), len(recording.checks)
    host_steps = recording.host_steps  # each names its line, so none is remembered
    lifts = len(recording.lifts)
    result = recorder(function, args, kwargs)
    new_inputs = recording.inputs[inputs:]
    is_view = kind_of(result) is ViewTracer and args and result.parent is args[0]
    if (
        (is_view or kind_of(result) in (ArrayTracer, ScalarTracer))
        and not any(result is given for given in (*args, *kwargs.values()))
        # An input that an earlier call added is not there in another recording.
        and set(new_inputs).issuperset(recording.lifts[lifts:])
        and recording.host_steps == host_steps
        and not (recording.has_unknowable or recording.refusal)
    ):
        spec = result.spec if is_view else None
        constants: list[Constant] = [*map(recording.tensor_of, new_inputs)]
        added = recording.scalars[scalars:], recording.checks[checks:], constants
        memo = _Memo(kind_of(result), result.node, spec, *added)
        if constants:
            nbytes = sum(each.array.nbytes for each in constants)
            _memos_with_constants.put((key, inputs), memo, nbytes)
        else:
            _memos.put(key, memo)
    return result
