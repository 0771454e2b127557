"""The state of one trace: what is collected while a pipeline's body runs."""

import functools
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy._core import umath

from ....errors import ValidationError
from ....memory.info import (
    COMPLEX_DTYPES,
    COMPUTE_DTYPES,
    Array,
    DType,
    Shape,
    TensorInfo,
    is_array,
)
from ...ir.dataflow import Call, Check, Constant, Dataflow, Node, Workload, apply, in_order
from ...ir.primitives import Elementwise, Input, Scalar
from ...reference.complex_operations import COMPLEX
from ...reference.dtypes import native
from .refusals import NotRecordable, definition_line, may_be_caught, running_lines, users_line
from .runner import RunnerSource

#: The most NumPy operations in a graph, which is recorded whole.
MAX_OPERATIONS = 100_000
#: A job's body is cut into segments of about this many operations.
SEGMENT_OPERATIONS = 512

#: Returns an object that is new after each `np.errstate`. `np.geterr` takes a hundred times longer.
error_state: Callable[[], object] = vars(umath)["_extobj_contextvar"].get
_DEFAULT_ERROR_STATE = Context().run(error_state)

_LEAKED = (
    "this array was made inside a pipeline while that was being recorded, and has no data: "
    "return it from the pipeline instead of keeping it"
)

active: ContextVar["Recording | None"] = ContextVar("treadle_recording", default=None)
#: Set by a scheduler with pending writes. It raises if an array's values aren't ready to be read.
capture_check: ContextVar[Callable[[Array], None] | None] = ContextVar(
    "treadle_capture_check", default=None
)


@functools.lru_cache(maxsize=16_384)
def input_node(index: int, shape: Shape, dtype: DType) -> Node | None:
    """The node for an input, or `None` if no workload can compute with its dtype."""
    dtype = native(dtype)
    known = dtype in COMPUTE_DTYPES or dtype in COMPLEX_DTYPES
    return apply(Input(index, TensorInfo(shape, dtype))) if known else None


@functools.lru_cache(maxsize=16_384)
def scalar_node(index: int, dtype: DType) -> Node:
    return apply(Scalar(index, dtype))


@functools.lru_cache(maxsize=4096)
def shared_dataflow(
    inputs: tuple[Node, ...], outputs: tuple[Node, ...], checks: tuple[Check, ...]
) -> Dataflow:
    return Dataflow(tuple(node.info for node in inputs), outputs, checks)


@attrs.frozen(eq=False)
class Unknowable(Workload):
    """A value that tracing can't determine. The body is refused only if a result depends on it."""

    refusal: NotRecordable

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        raise NotRecordable(*self.refusal.args)


class Recording:
    """The inputs, scalars and checks of one run of a body. Only the body's thread uses it."""

    __slots__ = (
        "_closed",
        "_function",
        "_lifted",
        "_tensors",
        "checks",
        "error_state",
        "has_unknowable",
        "host_steps",
        "inputs",
        "is_nested",
        "job",
        "lifts",
        "limit",
        "refusal",
        "scalars",
        "segments",
        "tracers",
        "writes",
        "written",
    )

    def __init__(self, function: Callable[..., Any], job: RunnerSource | None = None) -> None:
        """Without a `job` to run its segments, the body is recorded whole or refused."""
        self._function, self.job = function, job
        self._tensors: list[Any] = []
        self.inputs: list[Node] = []
        self._lifted: dict[Constant, Node] = {}
        #: The node that each `add_constant` gave.
        self.lifts: list[Node] = []
        self._closed = False
        #: Whether any node is `Unknowable`.
        self.has_unknowable = False
        self.scalars: list[Any] = []
        self.checks: list[Check] = []
        #: The first refusal that `breaks` has yet to act on, as the body may swallow the exception.
        self.refusal: NotRecordable | None = None
        #: Every tracer of this segment. At `limit` of them, `breaks` sees each operation first.
        self.tracers: list[Any] = []
        self.limit = MAX_OPERATIONS if job is None else SEGMENT_OPERATIONS
        #: NumPy's error state when it was last seen to raise nothing.
        self.error_state = error_state() if job is None else _DEFAULT_ERROR_STATE
        #: Whether a handler is under way.
        self.is_nested = False
        #: The `Segments`, once there is more than one.
        self.segments: Any = None
        #: The tracer of each argument that the body may write to, and the tensor behind it.
        self.written: Sequence[tuple[Any, Any]] = ()
        #: Counts in-place changes, so that a view knows when it may be stale.
        self.writes = 0
        self.host_steps = 0

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs the body. A search of the stack for the user's line stops at this frame."""
        return self._function(*args, **kwargs)

    def add_input(self, tensor: object, shape: Shape, dtype: DType) -> Node:
        node = input_node(len(self.inputs), shape, dtype)
        if node is None:
            self.refuse(f"an array has dtype {dtype}, which only plain NumPy computes with")
        self._tensors.append(tensor)
        self.inputs.append(node)
        return node

    def tensor_of(self, node: Node) -> Any:
        """The argument or constant behind a node, if that is an input."""
        return self._tensors[node.workload.index] if isinstance(node.workload, Input) else None

    def add_constant(self, constant: Constant) -> Node:
        if constant not in self._lifted:
            array = constant.array
            self._lifted[constant] = self.add_input(constant, array.shape, array.dtype)
        self.lifts.append(node := self._lifted[constant])
        return node

    def add_scalar(self, value: np.generic) -> Node:
        if value.dtype not in COMPUTE_DTYPES:  # A kernel takes a complex number as two scalars.
            self.require_dtype(value.dtype)
            parts = self.add_scalar(value.real), self.add_scalar(value.imag)
            return apply(Elementwise(COMPLEX, value.dtype), *parts)
        self.scalars.append(value)
        return scalar_node(len(self.scalars) - 1, value.dtype)

    def capture(self, array: Array) -> Node:
        """The node for a captured array: a constant with a copy of its present values."""
        if (check := capture_check.get()) is not None:
            check(array)
        dtype = array.dtype
        if dtype not in COMPUTE_DTYPES.built_in:
            self.require_dtype(dtype := native(dtype))
        if array.ndim == 0:
            return self.add_scalar(array.flat[0])
        return self.add_input(
            Constant(np.array(array, dtype, order="C"), False), array.shape, dtype
        )

    def unknowable(self, like: Node, reason: str) -> Node:
        self.has_unknowable = True
        return Node(Unknowable(self.locate(reason)), (like,), like.info)

    def require_plain(self, array: Array) -> None:
        if type(array) is not np.ndarray and type(array) is not np.memmap:
            self.refuse(f"an array is a {type(array).__name__}, which has rules of its own")

    def require_dtype(self, dtype: DType) -> None:
        if dtype not in COMPUTE_DTYPES and dtype not in COMPLEX_DTYPES:
            self.refuse(f"it uses dtype {dtype}, which only plain NumPy computes with")

    def refuse(self, reason: str | NotRecordable) -> NoReturn:
        if self._closed:
            raise ValidationError(_LEAKED)
        refusal = self.locate(reason) if isinstance(reason, str) else reason
        if self.job is None or self.is_nested:
            self.refusal = refusal = self.refusal or refusal
        raise NotRecordable(*refusal.args)  # a copy, as its traceback keeps tracers alive

    def may_be_caught(self) -> bool:
        """Whether the body could catch an error of this operation, if it were raised at once."""
        return self.job is not None and may_be_caught(Recording.run.__code__)

    def note_fallible(self) -> None:
        """For an operation that the data can make fail, which is found out only when it runs."""
        if self.may_be_caught():
            self.refuse("it may raise an error for a `try` or `with` to catch")

    def is_all_dense(self) -> bool:
        return all(each.flags.c_contiguous for each in self._tensors if is_array(each))

    def raise_exhausted(self) -> NoReturn:
        too_long = (
            f"a graph can have at most {MAX_OPERATIONS:,} operations: run the pipeline itself"
        )
        raise ValidationError(_LEAKED if self._closed else too_long)

    def call(self, outputs: tuple[Node, ...], assemble: Callable[[Sequence[Any]], Any]) -> Call:
        if self.refusal is not None:
            raise self.refusal
        if self.has_unknowable:
            for node in in_order([*outputs, *(check.failed for check in self.checks)]):
                if isinstance(node.workload, Unknowable):
                    # A copy, or the cached node would keep the traceback and its arrays alive.
                    raise NotRecordable(*node.workload.refusal.args)
        dataflow = shared_dataflow(tuple(self.inputs), outputs, tuple(self.checks))
        return Call(dataflow, self._tensors, self.scalars, assemble)

    def restart(self) -> None:
        """Begins a segment. Its numbering starts afresh, so that a loop's segments are equal."""
        self._tensors, self.scalars, self._lifted = [], [], {}
        self.inputs, self.checks, self.lifts, self.writes = [], [], [], 0

    def close(self) -> None:
        """Drops the call's data, so that a leaked tracer neither keeps it alive nor changes it."""
        self._closed, self.limit, self.written = True, -1, ()
        self._tensors, self.scalars, self._lifted = [], [], {}
        self.tracers.clear()
        self.refusal = self.job = self.segments = None

    def locate(self, reason: str) -> NotRecordable:
        line = users_line(running_lines(Recording.run.__code__))
        return NotRecordable(reason, *(line or definition_line(self._function)))


def current() -> Recording:
    recording = active.get()
    if recording is None:
        raise ValidationError(_LEAKED)
    return recording
