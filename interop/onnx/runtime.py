"""ONNX Runtime as an engine, with the threads and the cancellation of the job that calls it."""

import ctypes
import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from onnx import NodeProto

from ...devices.cpu.foreign_caller import caller
from ...errors import JobCancelled, OutOfMemoryError, UnsupportedError, ValidationError
from ...memory.info import is_array
from ...runtime.completion import Completion
from ...runtime.limits import usable_cores
from ..extras import require
from .reading import Source
from .signature import Signature

# It would report to Microsoft, from a thread for which a forked child waits for ever as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
onnxruntime: Any = require("onnxruntime", "onnx")

NAME = "ONNX Runtime"
_ONLY_FATAL = 4
#: By their messages. Any other error of a run is its inputs' fault.
_ERRORS = {
    "Failed to allocate": OutOfMemoryError,
    "NOT_IMPLEMENTED": UnsupportedError,
    "Unsupported": UnsupportedError,
}
#: A model with more weights than this gets no second session, as each has a copy of them.
_SMALL_BYTES = 512 << 20

# The runs that are under way on any pool. It changes by atomic calls.
_runs: set["_Run"] = set()
_runtimes = weakref.WeakSet["Runtime"]()


class Runtime:
    """Any thread may call. The lock guards making sessions."""

    def __init__(self, signature: Signature, source: Source) -> None:
        self._signature, self._source = signature, source
        self._names = [port.name for port in signature.inputs]
        self._cores = usable_cores()
        self.is_small = sum(each.nbytes for each in source.weights.values()) < _SMALL_BYTES
        self._lock = threading.Lock()
        #: By their number of threads, and the cores that those inherit.
        self._sessions: dict[Hashable, Any] = {}
        _runtimes.add(self)

    def abandon_sessions(self) -> None:
        """In a forked child, where freeing one would wait for ever for threads that are gone."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions))
        self._sessions, self._lock = {}, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self._signature, self._source)

    def load(self) -> None:
        """Raises `UnsupportedError` if ONNX Runtime can't run the model."""
        for port in (*self._signature.inputs, *self._signature.outputs):
            if port.dtype.isbuiltin == 2:
                raise UnsupportedError(f"{NAME} takes and gives no arrays of {port.dtype}")
        self._session(self._cores, None)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        feed = dict(zip(self._names, map(_native, inputs), strict=True))
        if (calling := caller.get()) is None:
            return self._run(self._session(self._cores, None), feed, None)
        job_context, pool = calling
        if job_context.is_with_caller:  # it is short, and nobody else can cancel it yet
            return self._run(self._session(pool.threads, pool.affinity), feed, None)
        # Runs that fill the pool by themselves are a quarter quicker with a thread each.
        is_crowded = 2 * len(_runs) >= pool.threads and self.is_small
        job_context.watch(run := _Run())
        _runs.add(run)
        try:
            session = self._session(1 if is_crowded else pool.threads, pool.affinity)
            return self._run(session, feed, run.options)
        finally:
            _runs.discard(run)
            run.completion.finish()

    def _run(self, session: Any, feed: dict[str, Any], options: Any) -> list[Any]:
        try:
            return session.run(None, feed, options)
        except Exception as error:  # its errors have no base class of their own
            reason = str(error)
        if options is not None and options.terminate:
            raise JobCancelled("the job was cancelled")
        kind = next((kind for words, kind in _ERRORS.items() if words in reason), ValidationError)
        raise kind(f"{NAME} can't run {self._signature.name} on these inputs: {reason}")

    def _session(self, threads: int, affinity: frozenset[int] | None) -> Any:
        if (session := self._sessions.get(key := (threads, affinity))) is not None:
            return session
        with self._lock:
            if key not in self._sessions:
                self._sessions[key] = self._new_session(threads)
            return self._sessions[key]

    def _new_session(self, threads: int) -> Any:
        options, (_, model, weights) = onnxruntime.SessionOptions(), self._source
        options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_FATAL
        # Its threads would poll for 50 ms after a run, on cores that the pool needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = False  # it would keep one for every shape, for ever
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(each) for each in weights.values()]
        options.add_external_initializers(list(weights), values)
        try:
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise UnsupportedError(f"{NAME} can't load it: {error}") from None


class _Run:
    """ONNX Runtime looks at `terminate` between nodes."""

    def __init__(self) -> None:
        self.completion = Completion[None]()
        self.options = onnxruntime.RunOptions()

    def stop(self) -> None:
        self.options.terminate = True

    def promote(self) -> None:
        pass


def _after_fork() -> None:
    _runs.clear()
    for runtime in _runtimes:
        runtime.abandon_sessions()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def departs_from_the_text(node: NodeProto) -> bool:
    """Whether ONNX Runtime is known to compute something else than ONNX specifies."""
    given = {each.name: each for each in node.attribute}
    if node.op_type == "AveragePool":
        return "dilations" in given and max(given["dilations"].ints, default=1) > 1
    # In the scores that it gives out, what is masked is finite.
    return node.op_type == "Attention" and "is_causal" in given and any(node.output[3:])


def _native(value: Any) -> Any:
    is_swapped = is_array(value) and not value.dtype.isnative
    return value.astype(value.dtype.newbyteorder("=")) if is_swapped else value
