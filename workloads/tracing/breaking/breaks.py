"""Breaks: where an operation can't be recorded, NumPy does it on the values and the body goes on.

Every operation on a tracer that isn't replayed from a cache comes through `attempt`.
"""

import inspect
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from ....memory.info import COMPLEX_DTYPES, COMPUTE_DTYPES, is_array
from ....runtime.pytree import ATOMS, kind_of, leaves_of, map_leaves
from ..tracers.proxies import PROXIES, unwrapped
from ..tracers.recording import SEGMENT_OPERATIONS, Recording, active, error_state
from ..tracers.refusals import NotRecordable, read_only_argument
from ..tracers.tracer import ArrayTracer, ReadOnlyTracer, Tracer
from .segments import Segments, root_of

#: How far past its length a segment may grow, in search of the place where the last one ended.
_LONGEST_SEARCH = 4 * SEGMENT_OPERATIONS
_TRACING = __name__.rsplit(".", 2)[0]
_LONG = "it is long"
_TOO_SMALL = "its operations are too many and too small for fusing to pay"
_STRICT = "np.errstate asks NumPy to report floating-point errors"
_THREAD = "it uses an array in another thread, or in another recording"


def attempt(
    recording: Recording,
    record: Callable[..., Any],
    plain: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Records an operation with `record`, or else does it with `plain`. Both take the arguments.

    A handler holds nodes, which a break would outdate. So if one of the operations that it is
    made of is refused, the outermost is refused with it.
    """
    is_own = recording is active.get()
    if is_own and recording.is_nested:
        return record(*args, **kwargs)
    why = _obstacle(recording) if is_own else recording.locate(_THREAD)
    if why is None:
        checks = len(recording.checks)
        recording.is_nested = True
        try:
            result = record(*args, **kwargs)
            if recording.refusal is None:
                return result
            del result
        except Exception:
            if recording.refusal is None:
                raise
        finally:
            recording.is_nested = False
        why = recording.refusal
        if recording.job is not None:
            recording.refusal = None
        del recording.checks[checks:]
    return in_numpy(recording, why, plain, args, kwargs)


def in_numpy(
    recording: Recording,
    why: NotRecordable | str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    lends: bool = True,
    adopts: bool = True,
) -> Any:
    """Calls a function with values in the place of tracers.

    Unless it `lends`, the function neither changes nor keeps them. If it `adopts`, the new arrays
    that it returns become tracers, so that what the body does with them is fused too.
    """
    if recording.job is None or (recording.is_nested and recording is active.get()):
        recording.refuse(why)
    why = recording.locate(why) if isinstance(why, str) else why
    segments = segments_of(recording)
    with segments.lock:
        if recording is not active.get() or segments.should_stop:
            segments.is_eager = True
        if segments.is_eager and recording.tracers:
            segments.release_all(why, is_cut=False)
        leaves = leaves_of((args, kwargs))
        for each in leaves:
            if issubclass(kind_of(each), Tracer) and each.is_selection:
                each.settle(segments, why)
        tracers = [x for x in leaves if isinstance(x, Tracer) and x.recording is recording]
        found = segments.values(tracers, why, lends=lends) if tracers else []
    values = {id(tracer): value for tracer, value in zip(tracers, found, strict=True)}
    args, kwargs = map_leaves((args, kwargs), lambda leaf: values.get(id(leaf), unwrapped(leaf)))
    try:
        result = function(*args, **kwargs)
    except ValueError as error:
        arguments = [x for x in tracers if type(root_of(x)) is ReadOnlyTracer]
        if arguments and "read-only" in str(error):
            raise read_only_argument(arguments[0].node.info) from error
        raise
    if segments.is_eager or not lends:
        return result
    ordinary = [each for each in map(unwrapped, leaves) if issubclass(kind_of(each), np.ndarray)]
    return _returned(segments, result, list(zip(tracers, found, strict=True)), ordinary, adopts)


def method_caller(name: str) -> Callable[..., Any]:
    """A function that calls this method of its first argument, be that an array or a scalar."""
    if name.startswith("__") and hasattr(operator, name):
        return getattr(operator, name)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, name)(*args, **kwargs)

    return call


def segments_of(recording: Recording) -> Segments:
    if recording.segments is None:
        assert recording.job is not None
        recording.segments = Segments(recording, recording.job.runner())
    return recording.segments


def _returned(
    segments: Segments,
    result: Any,
    lent: Sequence[tuple[Tracer, Any]],
    ordinary: Sequence[Any],
    adopts: bool,
) -> Any:
    """What the body gets of a result. Tracers whose memory it can now reach become proxies."""
    lent = [(tracer, value) for tracer, value in lent if kind_of(tracer) not in PROXIES]
    writable = [(root_of(x), value) for x, value in lent if type(root_of(x)) is ArrayTracer]
    reached: dict[int, Tracer] = {}
    leaves = [] if kind_of(result) is list and not _holds_arrays(result) else leaves_of(result)
    arrays = [each for each in leaves if kind_of(each) is np.ndarray]
    replaced: dict[int, Any] = {}
    for leaf in leaves:
        if kind_of(leaf) in ATOMS or isinstance(leaf, np.generic | Tracer):
            continue
        if adopts and (same := [tracer for tracer, value in lent if value is leaf]):
            replaced[id(leaf)] = same[0]
            continue
        sharers = [x for x, value in writable if not is_array(leaf) or _overlap(leaf, value)]
        reached |= {id(root): root for root in sharers}
        if adopts and not sharers and kind_of(leaf) is np.ndarray and _is_computable(leaf):
            others = (*ordinary, *(each for each in arrays if each is not leaf))
            if not any(each is leaf or _overlap(leaf, each) for each in others):
                replaced[id(leaf)] = segments.adopt(leaf)
    if reached:
        with segments.lock:
            segments.release(reached.values())
    return map_leaves(result, lambda leaf: replaced.get(id(leaf), leaf)) if replaced else result


def _holds_arrays(items: Any) -> bool:
    """False for what `tolist` returns, which may be very long."""
    while kind_of(items) is list and items:
        items = items[0]
    return kind_of(items) not in ATOMS


def _overlap(one: Any, other: Any) -> bool:
    return one is other or np.may_share_memory(one, other)


def _is_computable(array: Any) -> bool:
    return array.dtype in COMPUTE_DTYPES or array.dtype in COMPLEX_DTYPES


def _obstacle(recording: Recording) -> NotRecordable | None:
    """Why NumPy must do the next operation, if it must. A recording that is long is cut here."""
    if len(recording.tracers) >= recording.limit:
        if recording.job is None:
            recording.raise_exhausted()
        segments = segments_of(recording)
        if not segments.is_eager and _is_at_anchor(segments):
            segments.cut(recording.locate(_LONG))
            if segments.should_stop:
                segments.is_eager = True
                segments.release_all(recording.locate(_TOO_SMALL), is_cut=True)
        if segments.is_eager:
            return recording.locate(_TOO_SMALL)
    if (state := error_state()) is not recording.error_state:
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            return recording.locate(_STRICT)
        recording.error_state = state
    return None


def _is_at_anchor(segments: Segments) -> bool:
    """Cuts come at one place in a loop's code, so that its segments are equal and share plans."""
    recording = segments.recording
    place: list[tuple[int, int]] = []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and frame.f_code is not Recording.run.__code__:
        if not frame.f_globals.get("__name__", "").startswith(_TRACING):
            place.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    if segments.anchor is None or len(recording.tracers) > recording.limit + _LONGEST_SEARCH:
        segments.anchor = place
    return segments.anchor == place
