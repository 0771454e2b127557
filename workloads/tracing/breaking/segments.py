"""Segments: the parts of a recording that run while its body is still under way.

After a segment has run, each array that the body still holds is an input of the next one.
"""

import math
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from ....errors import OutOfMemoryError
from ....memory.info import Array, Shape, Tensor
from ...ir.dataflow import Call, Constant, Dataflow, Node
from ...ir.primitives import Input, Scalar, View
from ..tracers import layouts, nodes
from ..tracers.proxies import ArrayProxy, Proxy
from ..tracers.recording import SEGMENT_OPERATIONS, Recording
from ..tracers.refusals import NotRecordable
from ..tracers.runner import Runner
from ..tracers.tracer import ArrayTracer, ReadOnlyTracer, ScalarTracer, Tracer, ViewTracer
from .pacing import Pace

_ROOTS = frozenset([ArrayTracer, ReadOnlyTracer, ScalarTracer])
#: NumPy takes over under a memory limit only if that has room for so many of the largest tensor.
_TEMPORARIES = 4


class Segments:
    """A body that has broken or been cut. The lock serves one that starts threads of its own."""

    def __init__(self, recording: Recording, runner: Runner) -> None:
        self.recording, self.runner = recording, runner
        self.lock = threading.RLock()
        self.pace = Pace()
        #: Whether NumPy does each operation at once from now on.
        self.is_eager = False
        #: The place in the body's code at which long recordings are cut.
        self.anchor: object = None
        #: By id, the tensors that were made for this body, and that nobody else has.
        self._own: dict[int, Any] = {}
        #: How many tracers the present segment began with.
        self._carried = 0

    @property
    def should_stop(self) -> bool:
        """Whether to leave the rest of the body to NumPy."""
        runner = self.runner
        if math.isinf(self.pace.numpy):  # a user's workload may have no other way to run
            return False
        is_wanted = runner.is_in_a_hurry or not self.pace.pays
        return is_wanted and runner.allows_numpy(_TEMPORARIES * self.pace.largest)

    def cut(self, why: NotRecordable) -> None:
        """Runs what is recorded, unless the arrays that the body holds don't fit in memory."""
        if not self._run_all(why, self._live(), is_cut=True):
            self.recording.limit = len(self.recording.tracers) + SEGMENT_OPERATIONS

    def values(self, tracers: Sequence[Tracer], why: NotRecordable, *, lends: bool) -> list[Any]:
        """The arrays and scalars that tracers stand for. If it `lends`, they may be written to."""
        roots = list({id(root): root for root in map(root_of, tracers)}.values())
        written = [root for root in roots if lends and type(root) is ArrayTracer]
        if written or not all(map(_is_settled, roots)) or any(map(_is_indexed, tracers)):
            live = self._live()
            roots = list({id(root): root for root in map(root_of, tracers)}.values())
            if not self._run_all(why, live, is_cut=False):
                self._run_only(why, roots)
        else:
            self.runner.reach(why, is_cut=False)
            self.pace.add(_NOTHING, 0)
        arrays = {id(root): self._on_host(root, lends) for root in roots}
        return [_derive(tracer, arrays) for tracer in tracers]

    def adopt(self, array: Array) -> Tracer:
        """A tracer for an array that NumPy returned, and that shares no memory which changes."""
        recording = self.recording
        if array.flags.writeable:
            return ArrayTracer(recording, self.add_own(array))
        return ReadOnlyTracer(recording, recording.add_input(array, array.shape, array.dtype))

    def add_own(self, array: Array) -> Node:
        """The node for an array that nobody else has."""
        self._own[id(array)] = array
        return self.recording.add_input(array, array.shape, array.dtype)

    def release(self, roots: Collection[Tracer]) -> None:
        """Turns settled tracers, and all their views, into proxies."""
        arrays = {id(root): self._on_host(root, lends=True) for root in roots}
        tracers = self.recording.tracers
        released = [each for each in tracers if id(root_of(each)) in arrays]
        tracers[:] = [each for each in tracers if id(root_of(each)) not in arrays]
        for tracer, value in [(each, _derive(each, arrays)) for each in released]:
            tracer.stand_for(Proxy if tracer.is_scalar else ArrayProxy, value)
        self._carried = min(self._carried, len(tracers))

    def release_all(self, why: NotRecordable, *, is_cut: bool) -> None:
        """Runs what is recorded, and leaves the body no tracer."""
        recording = self.recording
        if not self._run_all(why, live := self._live(), is_cut):
            raise self._too_large(why, _bytes_to_compute(live))
        del live
        for selection in [each for each in recording.tracers if each.is_selection]:
            selection.settle(self, why)
        self.release([each for each in self._live() if type(each) in _ROOTS])

    def report(self, last: Call) -> None:
        """Tells the runner how the body went, given its last segment."""
        pace = self.pace
        pace.add(last.dataflow, 0)
        nbytes = _TEMPORARIES * pace.largest
        self.runner.report(pace.numpy * 1e-9, pace.added * 1e-9, nbytes, gave_up=self.is_eager)

    def has_others(self, known: Collection[Tracer]) -> bool:
        """Whether the body has left a tracer somewhere, besides these."""
        return bool({*map(id, self._live())} - {*map(id, known)})

    def _live(self) -> list[Tracer]:
        """Forgets the tracers that the body has let go of, and returns the others."""
        tracers = self.recording.tracers
        count = len(tracers)
        for _ in range(2):  # a view that turns out to be a copy lets go of its parent
            references = list(map(weakref.ref, tracers))
            tracers.clear()
            tracers += [each for reference in references if (each := reference()) is not None]
            unsure = [x for x in tracers if type(x) is ViewTracer and not x.spec.certain]
            if not unsure:
                break
            while unsure:
                unsure.pop(0).decide()
        self._carried -= count - len(tracers)
        return list(tracers)

    def _run_all(self, why: NotRecordable, live: list[Tracer], is_cut: bool) -> bool:
        """Computes every array that the body holds, and begins a new segment.

        It does nothing, and returns false, if they would take over half of the memory limit.
        """
        recording, limit = self.recording, self.runner.memory_limit
        positions = _positions(live)
        live = [*live, *(position for _, position in positions)]
        homes = {id(x): home for x, home in recording.written if type(x) is ArrayTracer}
        roots = [each for each in live if type(each) in _ROOTS]
        others = [each for each in roots if id(each) not in homes]
        if limit is not None and _bytes_to_compute(others) > limit // 2:
            return False
        tensors = {id(root): self._tensor(root.node) for root in roots}
        changed = [x for x in roots if id(x) in homes and tensors[id(x)] is not homes[id(x)]]
        at_home = {*map(id, homes.values())}
        computed = [
            root
            for root in others
            if (tensor := tensors[id(root)]) is None
            or (id(tensor) in at_home and type(root) is not ReadOnlyTracer)
        ]
        outs = [homes[id(root)] for root in changed]
        tensors |= self._run(why, changed, outs, computed, is_cut)
        recording.written = [
            (x, tensors[id(x)] if id(x) in homes else home) for x, home in recording.written
        ]
        infos = [root.node.info for root in roots]
        recording.restart()
        made: dict[int, Node] = {}
        for root, info in zip(roots, infos, strict=True):
            if id(tensor := tensors[id(root)]) not in made:
                is_scalar = isinstance(tensor, np.generic)
                made[id(tensor)] = (
                    recording.add_scalar(tensor)
                    if is_scalar
                    else recording.add_input(tensor, info.shape, info.dtype)
                )
            root.rebind(made[id(tensor)])
        self._own = {key: tensor for key, tensor in self._own.items() if key in made}
        for each in live:
            if type(each) is ViewTracer:
                each.refresh()
        self._fix(positions)
        self._carried = len(live)
        recording.limit = -1 if self.is_eager else len(live) + SEGMENT_OPERATIONS
        return True

    def _run_only(self, why: NotRecordable, roots: Sequence[Tracer]) -> None:
        """Computes just these. The other arrays stay recorded, and will be computed again."""
        recording, limit = self.recording, self.runner.memory_limit
        assert limit is not None
        if any(root is tracer for root in roots for tracer, _ in recording.written):
            raise self._too_large(why, _bytes_to_compute(recording.tracers))
        wanted = [root for root in roots if type(root) is ArrayTracer or not _is_settled(root)]
        positions = _positions(recording.tracers)
        wanted += [position for _, position in positions]
        if (nbytes := sum(root.node.info.nbytes for root in wanted)) > limit:
            raise self._too_large(why, nbytes)
        tensors = self._run(why, [], [], wanted, is_cut=False)
        recording.checks.clear()
        for root in wanted:
            info = root.node.info
            root.rebind(recording.add_input(tensors[id(root)], info.shape, info.dtype))
        self._fix(positions)
        recording.writes += 1

    def _fix(self, positions: Sequence[tuple[ViewTracer, Tracer]]) -> None:
        """Turns views at positions that have now been computed into slices, parents first."""
        for view, position in positions:
            shape, at = view.parent.shape, int(self._on_host(position, lends=False))
            view.spec = view.spec._replace(
                view_op=_row(shape, cast("nodes.Indexed", view.spec.view_op).axis, at)
            )

    def _run(
        self,
        why: NotRecordable,
        changed: Sequence[Tracer],
        outs: Sequence[Any],
        computed: Sequence[Tracer],
        is_cut: bool,
    ) -> dict[int, Any]:
        """Runs a segment. It returns the tensor of each of these tracers, by id."""
        recording, runner = self.recording, self.runner
        orders = self._orders(computed)
        places: dict[Node, int] = {}
        stored = [_transposed(root.node, orders.get(id(root))) for root in computed]
        numbers = [places.setdefault(node, len(changed) + len(places)) for node in stored]
        call = recording.call((*(root.node for root in changed), *places), tuple)
        self.pace.add(call.dataflow, max(len(recording.tracers) - self._carried, 0))
        runner.reach(why, is_cut)
        results = runner.run(call, outs) if call.dataflow.roots else ()
        tensors = {id(root): tensor for root, tensor in zip(changed, results, strict=False)}
        for root, number in zip(computed, numbers, strict=True):
            tensor = results[number]
            if order := orders.get(id(root)):
                if numbers.count(number) > 1:
                    tensor = np.array(runner.fetch(tensor, is_own=True))
                tensor = runner.fetch(tensor, is_own=True).transpose(np.argsort(order))
            tensors[id(root)] = self._own[id(tensor)] = tensor
        return tensors

    def _orders(self, roots: Sequence[Tracer]) -> dict[int, tuple[int, ...]]:
        """By id, the order of axes in memory of each array that NumPy wouldn't have in C order."""
        recording = self.recording
        roots = [root for root in roots if root.ndim > 1]
        origins = tuple([root.origin for root in roots])
        if not roots or (recording.is_all_dense() and not layouts.may_reorder(origins)):
            return {}
        strides = layouts.infer_strides(origins, recording.tensor_of)
        orders = (layouts.axis_order(node.info.shape, strides[node]) for node in origins)
        pairs = zip(roots, orders, strict=True)
        return {id(root): order for root, order in pairs if list(order) != sorted(order)}

    def _tensor(self, node: Node) -> Any:
        """The value of a node that needs no computing, or else `None`."""
        if isinstance(node.workload, Scalar):
            return self.recording.scalars[node.workload.index]
        return self.recording.tensor_of(node)

    def _on_host(self, root: Tracer, lends: bool) -> Any:
        recording, node = self.recording, root.node
        given = tensor = self._tensor(node)
        is_own, is_written = id(tensor) in self._own, any(x is root for x, _ in recording.written)
        if isinstance(tensor, Constant):
            tensor = tensor.array
        elif isinstance(tensor, Tensor) or is_written:
            tensor = self.runner.fetch(tensor, is_own=is_own)
        if root.is_scalar:
            return tensor[()]
        array = np.asanyarray(tensor)
        is_lent = lends and type(root) is ArrayTracer
        if is_lent and not is_written:
            is_shared = any(
                type(x) in _ROOTS and x.node is node and x is not root for x in recording.tracers
            )
            if is_shared or not is_own:
                array = np.array(array, node.info.dtype)
        if array is not given and (is_lent or isinstance(given, Tensor)):
            root.rebind(recording.add_input(array, array.shape, array.dtype))
            recording.writes += 1
            recording.written = [(x, array if x is root else home) for x, home in recording.written]
            if is_lent:
                self._own[id(array)] = array
        return array if is_lent else _read_only(array)

    def _too_large(self, why: NotRecordable, nbytes: int) -> BaseException:
        limit = self.runner.memory_limit
        message = f"the body has to hold {nbytes:,} bytes, with memory_limit={limit:,}, as {why}"
        return self.runner.fail(OutOfMemoryError(message))


_NOTHING = Dataflow((), ())


def root_of(tracer: Tracer) -> Tracer:
    """The tracer that has the memory which this one is a view of."""
    while type(tracer) is ViewTracer:
        tracer = tracer.parent
    return tracer


def _is_settled(root: Tracer) -> bool:
    return isinstance(root.node.workload, Input | Scalar)


def _is_indexed(tracer: Tracer) -> bool:
    while type(tracer) is ViewTracer and not isinstance(tracer.spec.view_op, nodes.Indexed):
        tracer = tracer.parent
    return type(tracer) is ViewTracer


def _positions(tracers: Sequence[Tracer]) -> list[tuple[ViewTracer, Tracer]]:
    """Each view at a computed position, and a new tracer for that position."""
    return [
        (view, ScalarTracer(view.recording, view.spec.view_op.position))
        for view in list(tracers)
        if type(view) is ViewTracer and isinstance(view.spec.view_op, nodes.Indexed)
    ]


def _row(shape: Shape, axis: int, position: int) -> View:
    others = tuple(each for each in range(len(shape)) if each != axis)
    starts = tuple(position * (each == axis) for each in range(len(shape)))
    return View(tuple(shape[each] for each in others), starts, others, (1,) * len(others))


def _bytes_to_compute(tracers: Sequence[Tracer]) -> int:
    roots = {each.node for each in tracers if type(each) in _ROOTS and not _is_settled(each)}
    return sum(node.info.nbytes for node in roots)


def _transposed(node: Node, order: Sequence[int] | None) -> Node:
    return nodes.apply_view(node, nodes.transposition(node.info.shape, order)) if order else node


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _derive(tracer: Tracer, arrays: dict[int, Any]) -> Any:
    """A tracer's value, given that of its root."""
    specs: list[Any] = []
    while type(tracer) is ViewTracer:
        specs.append(tracer.spec)
        tracer = tracer.parent
    array = arrays[id(tracer)]
    for spec in reversed(specs):
        view_op = spec.view_op
        take = view_op.prepare() if isinstance(view_op, View) else view_op.evaluate
        array = _read_only(take(array)) if spec.read_only else take(array)
    return array
