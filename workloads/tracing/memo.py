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
from ..ir.dataflow import Check, Node
from .recording import Recording
from .tracer import ORDINARY_TRACERS, Tracer, ViewSpec, ViewTracer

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
    node: Node
    #: Set if the result is a view of the first argument.
    spec: ViewSpec | None
    scalars: list[Any]
    checks: list[Check]


_memos = Cache[tuple[Any, ...], _Memo](32_768)


def recall(
    recording: Recording,
    recorder: Recorder,
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `recorder(function, args, kwargs)`, or replays what it recorded for equal arguments."""
    parts = [function, len(recording.scalars), *kwargs]
    values = (*args, *kwargs.values()) if kwargs else args
    if not _describe(recording, values, parts):
        return recorder(function, args, kwargs)
    key = tuple(parts)
    memo = _memos.get(key)
    if memo is None:
        return _remember(key, recording, recorder, function, args, kwargs)
    node, spec, scalars, checks = memo
    recording.scalars += scalars
    recording.checks += checks
    return Tracer(recording, node) if spec is None else ViewTracer(args[0], spec, node)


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
    result = recorder(function, args, kwargs)
    is_view = kind_of(result) is ViewTracer and args and result.parent is args[0]
    if (
        (is_view or kind_of(result) is Tracer)
        and not any(result is given for given in (*args, *kwargs.values()))
        and len(recording.inputs) == inputs
        and not (recording.has_unknowable or recording.refusal)
    ):
        spec = result.spec if is_view else None
        added = recording.scalars[scalars:], recording.checks[checks:]
        _memos.put(key, _Memo(result.node, spec, *added))
    return result
