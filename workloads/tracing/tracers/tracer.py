"""Tracers: what a body gets in place of arrays, and how they alias one another."""

from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from ....errors import ValidationError
from ....memory.info import DType, Shape, Strides, Tensor, dense_strides
from ....runtime.pytree import kind_of
from ...ir.dataflow import Constant, Node
from ...ir.primitives import View
from . import layouts, nodes
from .proxies import unwrapped
from .recording import Recording, active, current
from .refusals import read_only_argument
from .stand_in import StandIn, hide_what_scalars_lack
from .view_writes import compose, overwrite

_VIEW_OR_COPY = "it writes to memory that a reshape may or may not share, depending on the layout"

#: For each loop whose body is being recorded, the arrays written so far and their nodes before.
open_loops = ContextVar[tuple[list[Any], ...]]("treadle_open_loops", default=())


class ViewSpec(NamedTuple):
    """How a view is derived from its parent array."""

    view_op: nodes.ViewOp
    #: Whether it is certainly a view. False where NumPy may have made a copy instead.
    certain: bool = True
    read_only: bool = False
    #: Whether NumPy copies any array that isn't in C order, as `ravel` does and `reshape` doesn't.
    needs_dense: bool = False


class Tracer(StandIn):
    """The stand-in for an array or a NumPy scalar. `protocols` gives it operators and methods."""

    __slots__ = ()

    is_scalar = is_selection = False

    def __init__(self, recording: Recording, node: Node) -> None:
        self.recording = recording
        self.node = node
        recording.tracers.append(self)

    @property
    def shape(self) -> Shape:
        return self.node.info.shape

    @property
    def dtype(self) -> DType:
        return self.node.info.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.info.shape)

    @property
    def size(self) -> int:
        return self.node.info.size

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """NumPy's class, so that `isinstance(x, np.ndarray)` answers as it would for real data."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def origin(self) -> Node:
        """The node that it had before any write, which decided its layout."""
        return getattr(self, "_source", None) or self.node

    def describe(self) -> str:
        return f"<Tracer {self.node.info}>"

    def rebind(self, node: Node) -> None:
        """For a tracer that is no view: `node` has the value that was computed for it."""
        self.node, self._source = node, None

    def through(self, view_op: nodes.ViewOp, **options: bool) -> "Tracer":
        """Returns a view of this array. See `ViewSpec` for the options."""
        parent = ArrayTracer(self.recording, self.node) if self.is_scalar else self
        return ViewTracer(
            parent, ViewSpec(view_op, **options), nodes.apply_view(self.node, view_op)
        )

    def write(self, node: Node) -> None:
        """Assigns `node` to all elements, and updates the arrays that this one is a view of."""
        recording, tracer = self.recording, self
        if self.is_scalar:
            recording.refuse("it writes into a scalar")
        maybe_copies: list[tuple[ViewTracer, Node]] = []
        while type(tracer) is ViewTracer:
            view_op, certain, read_only, _ = tracer.spec
            if read_only:
                recording.refuse("it writes into a broadcast or sliding view")
            if not certain and recording.job is not None:
                tracer.decide()
                continue
            while isinstance(view_op, View) and certain and (outer := _slice_of(tracer.parent)):
                view_op, tracer = compose(outer, view_op), cast("ViewTracer", tracer.parent)
            if certain:
                node = overwrite(recording, tracer.parent.node, view_op, node)
            else:
                maybe_copies.append((tracer, node))
                node = recording.unknowable(tracer.parent.node, _VIEW_OR_COPY)
            tracer = tracer.parent
        if type(tracer) is ReadOnlyTracer:
            _reject_write(tracer)
        for written in open_loops.get()[-1:]:
            written.append((tracer, tracer.node))
        tracer._source, tracer.node = tracer.origin, node
        recording.writes += 1
        for view, written in reversed(maybe_copies):
            view.settle(view.parent.node, written)


def _slice_of(tracer: Tracer) -> View | None:
    """How a tracer is derived from its parent, if it is a slice that can be written to."""
    if type(tracer) is not ViewTracer:
        return None
    view_op, certain, read_only, _ = tracer.spec
    return view_op if isinstance(view_op, View) and certain and not read_only else None


def _reject_write(tracer: Tracer) -> NoReturn:
    recording = tracer.recording
    if isinstance(recording.tensor_of(tracer.node), np.ndarray | Tensor):
        raise read_only_argument(tracer.node.info)
    recording.refuse("it writes into a constant")


class ScalarTracer(Tracer):
    """The stand-in for a NumPy scalar, which has no length and can't be written to."""

    __slots__ = ()

    is_scalar = True
    __iter__ = None  # or Python would iterate by subscripts
    __getattribute__ = hide_what_scalars_lack


class ArrayTracer(Tracer):
    """The stand-in for an array. Writing to it replaces its node."""

    __slots__ = ()


class ReadOnlyTracer(ArrayTracer):
    """A tracer that can't be written to: a constant, or an argument that `writes` doesn't name."""

    __slots__ = ()


class ViewTracer(ArrayTracer):
    """A view of another tracer. It picks up writes to its parent when it is next read."""

    __slots__ = ()

    def __init__(self, parent: Tracer, spec: ViewSpec, node: Node) -> None:
        """`node` is the view's value, given the parent's present one."""
        self.recording = recording = parent.recording
        self.parent, self.spec = parent, spec
        self._source, self._node, self._writes = parent.node, node, recording.writes
        recording.tracers.append(self)

    @property
    def node(self) -> Node:
        if self._writes != self.recording.writes:
            self._catch_up()
        return self._node

    @node.setter
    def node(self, node: Node) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._node, self._writes = node, self.recording.writes

    def settle(self, source: Node, node: Node) -> None:
        """Caches `node` as the view's value, valid while the parent's value is `source`."""
        self._source, self.node = source, node

    def refresh(self) -> None:
        """Forgets its value, as its parent's now belongs to another segment."""
        self._source, self._writes = None, -1

    def decide(self) -> None:
        """Becomes a certain view or an array of its own, as NumPy's layout would have it."""
        strides, shape, spec = _strides_of(self.parent), self.parent.shape, self.spec
        may_share = not spec.needs_dense or layouts.is_dense(shape, strides)
        if may_share and layouts.viewed(spec.view_op, shape, strides) is not None:
            self.spec = spec._replace(certain=True)
            return
        node = self._node
        self.become(ArrayTracer)
        del self.parent
        self._source, self.node = nodes.in_c_order(node), node

    def _catch_up(self) -> None:
        stale: list[ViewTracer] = []
        view: Tracer = self
        while type(view) is ViewTracer and view._writes != self.recording.writes:
            stale.append(view)
            view = view.parent
        for view in reversed(stale):
            source, node = view.parent.node, view._node
            if not (view.spec.certain or source is view._source or self.recording.job is None):
                view.decide()
                if type(view) is not ViewTracer:
                    continue
            if source is not view._source and view.spec.certain:
                node = nodes.apply_view(source, view.spec.view_op)
            elif source is not view._source:
                node = self.recording.unknowable(node, _VIEW_OR_COPY)
            view.settle(source, node)


def _strides_of(tracer: Tracer) -> Strides:
    """The element strides that NumPy would have given it."""
    if type(tracer) is ViewTracer and not tracer.spec.certain:
        tracer.decide()
    if type(tracer) is ViewTracer:
        parent = tracer.parent
        strides = layouts.viewed(tracer.spec.view_op, parent.shape, _strides_of(parent))
        return dense_strides(tracer.shape) if strides is None else strides
    recording, origin = tracer.recording, tracer.origin
    if recording.is_all_dense() and not layouts.may_reorder((origin,)):
        return dense_strides(tracer.shape)
    strides = layouts.infer_strides([origin], recording.tensor_of)[origin]
    if type(tracer) is ReadOnlyTracer or any(tracer is each for each, _ in recording.written):
        return strides
    return layouts.packed(tracer.shape, layouts.axis_order(tracer.shape, strides))


#: The tracer classes whose `node` can be read.
ORDINARY_TRACERS: frozenset[type] = frozenset(
    [ArrayTracer, ReadOnlyTracer, ScalarTracer, ViewTracer]
)


def fresh(node: Node) -> Tracer:
    """The tracer for a result that aliases nothing. With shape `()` it is a NumPy scalar."""
    return (ArrayTracer if node.info.shape else ScalarTracer)(current(), node)


def fresh_array(node: Node) -> Tracer:
    """As `fresh`, but the result is an array even with shape `()`."""
    return ArrayTracer(current(), node)


def as_tracer(value: Any) -> Tracer:
    """Converts anything that NumPy takes as an array to a tracer of the current recording."""
    recording = active.get()
    if isinstance(value, Tracer):
        if value.recording is not recording:
            refuse_foreign(value)
        return value
    recording, value = recording or current(), unwrapped(value)
    if kind_of(value) is np.ndarray:
        return ReadOnlyTracer(recording, recording.capture(value))
    if isinstance(value, Constant):
        return ReadOnlyTracer(recording, recording.add_constant(value))
    if isinstance(value, Tensor):
        raise ValidationError(
            f"a pipeline can't capture a {type(value).__name__}: pass it as an argument"
        )
    if kind_of(value) in (list, tuple) and any(isinstance(item, Tracer) for item in value):
        parts: list[Any] = [as_tracer(item) for item in value]
        return as_tracer(np.stack(parts))
    if _overrides_numpy(value):
        recording.refuse(
            f"it computes with a {kind_of(value).__name__}, which has rules of its own"
        )
    array = np.asanyarray(value)
    recording.require_plain(array)
    return ReadOnlyTracer(recording, recording.capture(array))


def node_of(value: Any) -> Node:
    return as_tracer(value).node


def _overrides_numpy(value: object) -> bool:
    return not isinstance(value, np.ndarray | np.generic) and any(
        hasattr(type(value), name) for name in ("__array_ufunc__", "__array_priority__")
    )


def refuse_foreign(tracer: Tracer) -> NoReturn:
    tracer.recording.refuse("it uses an array in another thread, or in another recording")
