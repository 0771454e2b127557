"""Fusion: from a dataflow to the few steps that compute it.

`lowering` sweeps the graph once, from its roots, and builds a kernel for each tensor that has to be
stored. `merging` fuses steps that iterate over the same memory. `canonical` normalises each.
"""

from ....memory.info import Strides
from ...ir.dataflow import Dataflow
from ...ir.program import Program, Step
from ..complex_pairs import as_complex, as_pairs
from .canonical import canonical
from .lowering import lower
from .merging import merge


def fuse(dataflow: Dataflow, layouts: tuple[Strides | None, ...]) -> Program:
    """Compiles a dataflow into a program.

    `layouts` has the element strides, or `None` for C order, of each input, then each root.
    """
    buffers, steps = lower(*as_pairs(dataflow, layouts))
    steps = [canonical(step) for step in merge(steps, first_intermediate=len(layouts))]

    # Merging has left some intermediates unused.
    used = {buffer for step in steps for buffer in (*step.inputs, *step.outputs)}
    kept = sorted(used.union(range(len(layouts))))
    number = {buffer: position for position, buffer in enumerate(kept)}.__getitem__
    return Program(
        buffers=tuple(as_complex(buffers[buffer]) for buffer in kept),
        input_count=len(dataflow.inputs),
        output_count=len(dataflow.roots),
        steps=tuple(
            Step(step.workload, tuple(map(number, step.inputs)), tuple(map(number, step.outputs)))
            for step in steps
        ),
    )
