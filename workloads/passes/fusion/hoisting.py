"""Moves out of a loop the copies of what no turn changes, such as a stencil's margins."""

import attrs

from ...ir.loop import Repeat
from ...ir.steps.fused_step import Fused, Load
from ...ir.steps.program import Program, Step
from .index_maps import Layout
from .overwrites import may_meet

#: How many candidates NumPy may try. A margin of columns needs about one for each row.
_MOST_WORK = 100_000


def repeat_of(body: Program) -> Repeat:
    hoisted = [step for step in body.steps if _copies_a_constant_part(body, step)]
    steps = tuple(step for step in body.steps if step not in hoisted)
    return Repeat(attrs.evolve(body, steps=steps), attrs.evolve(body, steps=tuple(hoisted)))


def _copies_a_constant_part(body: Program, step: Step) -> bool:
    """Whether it copies between a state's two buffers a part that nothing else writes."""
    kernel = step.workload
    if not isinstance(kernel, Fused) or len(kernel.values) + len(kernel.stores) != 2:
        return False
    (load,), (store,), (new,) = kernel.values, kernel.stores, step.outputs
    old = new - body.input_count
    if not (isinstance(load, Load) and load.access == store.access and step.inputs == (old,)):
        return False
    part = Layout(kernel.shape, store.access.offset, store.access.strides)
    others = [each for each in body.steps if each is not step]
    return 0 <= old < body.output_count and not any(
        _may_write(each, buffer, part) for each in others for buffer in (old, new)
    )


def _may_write(step: Step, buffer: int, part: Layout) -> bool:
    kernel = step.workload
    if not isinstance(kernel, Fused) or kernel.shift:
        return buffer in step.outputs
    return any(
        may_meet(part, Layout(kernel.shape, store.access.offset, store.access.strides), _MOST_WORK)
        for store in kernel.stores
        if step.outputs[store.access.buffer] == buffer
    )
