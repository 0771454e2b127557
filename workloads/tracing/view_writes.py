"""Functionalising writes: assignment through a view becomes a new value for the whole array."""

import numpy as np

from ..ir.dataflow import Node, apply
from ..ir.primitives import Elementwise, Part, Reshape, View
from ..reference.complexes import COMPLEX
from . import nodes
from .recording import Recording


def overwrite(
    recording: Recording, whole: Node, view_op: View | Reshape | Part, part: Node
) -> Node:
    """`whole`, with the elements that `view_op` selects replaced by `part`. None may repeat."""
    if isinstance(view_op, Reshape):
        return nodes.reshape(part, whole.info.shape)
    if isinstance(view_op, Part):
        parts = [part if each == view_op.index else apply(Part(each), whole) for each in (0, 1)]
        return apply(Elementwise(COMPLEX, whole.info.dtype), *parts)
    if part.info.size == 0:
        return whole
    if nodes.apply_view(whole, view_op) is whole:
        return part
    part, starts, steps = _align(view_op, part)
    # Each entry is the one before it, narrowed along one more axis to what the part spans.
    surroundings = [whole]
    stops: list[int] = []
    for axis, length in enumerate(part.info.shape):
        stops.append(starts[axis] + (length - 1) * steps[axis] + 1)
        surroundings.append(nodes.cut(surroundings[-1], axis, starts[axis], stops[axis]))
    part = _interleave(recording, part, steps, surroundings.pop())
    for axis, around in reversed(list(enumerate(surroundings))):
        before = nodes.cut(around, axis, 0, starts[axis])
        after = nodes.cut(around, axis, stops[axis], around.info.shape[axis])
        part = nodes.join([before, part, after], axis)
    return part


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


def _interleave(recording: Recording, part: Node, steps: list[int], old: Node) -> Node:
    """`old`, with the part's elements written at intervals of `steps`."""
    spread = nodes.repeat(part, steps, [1] * len(steps))
    for axis, span in enumerate(old.info.shape):
        spread = nodes.cut(spread, axis, 0, span)
    for axis, span in enumerate(old.info.shape):
        if steps[axis] > 1:
            step = recording.add_scalar(np.int64(steps[axis]))
            between = nodes.compute(np.remainder, nodes.INT64, nodes.iota(span), step)
            between = nodes.reshape(between, (span,) + (1,) * (len(steps) - axis - 1))
            spread = nodes.select(between, old, spread)
    return spread
