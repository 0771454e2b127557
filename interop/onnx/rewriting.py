"""Improvements to a list of steps that need no shapes."""

from collections.abc import Sequence

import attrs

from .network import Choice, Step
from .operators.table import OPERATORS


def simplified(steps: Sequence[Step | Choice], results: Sequence[int]) -> tuple[Step | Choice, ...]:
    makers = {step.outputs[0]: step for step in steps if isinstance(step, Step) and step.outputs}
    needed, kept = set(results), list[Step | Choice]()
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(_stabilised(step, makers) if isinstance(step, Step) else step)
            needed |= kept[-1].reads()
    return tuple(reversed(kept))


def _stabilised(step: Step, makers: dict[int | None, Step]) -> Step:
    """`Log(ReduceSum(Exp(x)))` as one step, which neither overflows nor loses its small terms."""
    chain = [step]
    while len(chain) < 3 and chain[-1].inputs and (maker := makers.get(chain[-1].inputs[0])):
        chain.append(maker)
    if [each.operator.name for each in chain] != ["Log", "ReduceSum", "Exp"]:
        return step
    _, total, powers = chain
    return attrs.evolve(
        total,
        operator=OPERATORS["ReduceLogSumExp"][-1],
        inputs=(*powers.inputs, *total.inputs[1:]),
        outputs=step.outputs,
    )
