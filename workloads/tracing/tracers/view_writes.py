"""Functionalising writes: assignment through a view becomes a new value for the whole array."""

import functools

from ...ir.dataflow import Node, apply
from ...ir.primitives import Elementwise, Part, Reshape, View
from ...ir.update import Update
from ...reference.complex_operations import COMPLEX
from . import nodes
from .recording import Recording


def overwrite(recording: Recording, whole: Node, view_op: nodes.ViewOp, part: Node) -> Node:
    """`whole`, with the elements that `view_op` selects replaced by `part`. None may repeat."""
    return _overwrite(whole, view_op, part, recording.writes)


@functools.lru_cache(maxsize=16_384)
def _overwrite(whole: Node, view_op: nodes.ViewOp, part: Node, sequence: int) -> Node:
    if isinstance(view_op, Reshape):
        return nodes.reshape(part, whole.info.shape)
    if isinstance(view_op, Part):
        parts = [part if each == view_op.index else apply(Part(each), whole) for each in (0, 1)]
        return apply(Elementwise(COMPLEX, whole.info.dtype), *parts)
    if part.info.size == 0:
        return whole
    if isinstance(view_op, nodes.Indexed):
        axis, shape, rank = view_op.axis, whole.info.shape, whole.info.ndim
        part = nodes.reshape(part, (*shape[:axis], 1, *shape[axis + 1 :]))
        update = Update((0,) * rank, (1,) * rank, sequence, axis)
        return apply(update, whole, part, view_op.position)
    part, starts, steps = _align(view_op, part)
    if part.info.size == whole.info.size:
        return part
    return apply(Update(tuple(starts), tuple(steps), sequence), whole, part)


def compose(outer: View, inner: View) -> View:
    """The one view that is `inner` of `outer`."""
    starts = list(outer.starts)
    for start, axis, step in zip(inner.starts, outer.axes, outer.steps, strict=True):
        if axis is not None:
            starts[axis] += start * step
    axes = tuple(None if axis is None else outer.axes[axis] for axis in inner.axes)
    steps = tuple(
        step if axis is None else step * outer.steps[axis]
        for axis, step in zip(inner.axes, inner.steps, strict=True)
    )
    return View(inner.shape, tuple(starts), axes, steps)


def _align(view_op: View, part: Node) -> tuple[Node, list[int], list[int]]:
    """The part in the whole's axis order with positive steps, and its starts and steps there."""
    rank = len(view_op.starts)
    starts, steps = list(view_op.starts), [1] * rank
    shape, directions, corner = [1] * rank, [1] * rank, [0] * part.info.ndim
    sources: list[int | None] = [None] * rank
    moves = zip(view_op.shape, view_op.axes, view_op.steps, strict=True)
    for source, (length, axis, step) in enumerate(moves):
        if axis is not None and length > 1:
            shape[axis], sources[axis], steps[axis] = length, source, abs(step)
            if step < 0:
                starts[axis] += (length - 1) * step
                corner[source], directions[axis] = length - 1, -1
    forwards = View(tuple(shape), tuple(corner), tuple(sources), tuple(directions))
    return nodes.apply_view(part, forwards), starts, steps
