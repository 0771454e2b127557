"""Fusion: from a dataflow to the few steps that compute it.

`lowering` sweeps the graph once, from its roots, and builds a kernel for each tensor that has to be
stored. `merging` fuses steps that iterate over the same memory. `overwrites` and `sharing` put
slice assignments in place. `canonical` normalises each step.
"""

from collections.abc import Sequence

from ....memory.info import Strides
from ...ir.dataflow import Dataflow
from ...ir.loop import Repeat
from ...ir.steps.program import Program, Step
from ..complex_pairs import as_complex, as_pairs
from .canonical import canonical
from .hoisting import repeat_of
from .lowering import lower
from .merging import merge
from .overwrites import Overwrite, resolve_overwrites
from .sharing import share_aliases, share_versions


def fuse(
    dataflow: Dataflow,
    layouts: tuple[Strides | None, ...],
    aliases: Sequence[tuple[int, int]] = (),
    *,
    is_body: bool = False,
) -> Program:
    """Compiles a dataflow into a program.

    `layouts` has the element strides, or `None` for C order, of each input, then each root.
    `aliases` pairs inputs with the roots that are the same memory, numbered in that order too.
    In a loop's body, they are the same memory only where the program has them `updated`.
    """
    buffers, steps = lower(*as_pairs(dataflow, layouts), _fuse_body)
    steps = merge(steps, first_intermediate=len(layouts))
    overwrites, updated = any(isinstance(step, Overwrite) for step in steps), frozenset[int]()
    alike = {given: result for given, result in aliases if layouts[given] == layouts[result]}
    counts = len(dataflow.inputs), len(layouts)
    steps, firsts = resolve_overwrites(steps, buffers, *counts, alike)
    steps = [canonical(step) for step in steps]
    if overwrites or is_body:
        steps = share_versions(steps, firsts, len(layouts))
        steps, updated = share_aliases(steps, buffers, alike, stages=not is_body)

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
        overwrites=overwrites,
        updated=updated,
    )


def _fuse_body(body: Dataflow) -> Repeat:
    inputs, outputs = len(body.inputs), len(body.outputs)
    aliases = [(number, inputs + number) for number in range(outputs)]
    return repeat_of(fuse(body, (None,) * (inputs + outputs), aliases, is_body=True))
