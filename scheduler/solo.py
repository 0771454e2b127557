"""A brief pipeline for a loop's only caller. With nothing to be ordered against, it needs no job.

A job's bookkeeping would add a quarter to the time of a kernel over a few megabytes.
"""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

import numpy as np

from ..devices.device import Help
from ..devices.operations import Slots
from ..errors import DeviceError, OutOfMemoryError
from ..memory.allocation.memory_space import HOUSEKEEPING, View
from ..memory.extent import Extent
from ..memory.info import Array, TensorInfo
from ..runtime.completion import Completion
from ..workloads.ir.dataflow import Call
from ..workloads.pipeline import NotRecordable, Recordable
from .core import Core
from .leaves import ATOMS
from .operands import Operands
from .options import Options
from .planning.plan import Plan
from .planning.planner import Choice

_PLAIN = ATOMS | {np.ndarray}


def is_alone(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> bool:
    """Whether the work names nothing but its arrays, and nothing else can start or be under way."""
    system = core.system
    return (
        isinstance(work, Recordable)
        and not (work.reads_values or options.names_others or core.admission.pending)
        and _PLAIN.issuperset(map(type, args))
        and core.frontend.thread == get_ident()
        and system.closed_because is None
        and system.log.is_empty
    )


class Solo(Recordable):
    """Work that has been recorded. If it has to be a job after all, its body doesn't run again."""

    #: Kernels that were late. They write no memory of the caller's, but may still be reading it.
    straggler: Completion[None] | None = None

    def __init__(self, work: Recordable, args: tuple[Any, ...]) -> None:
        self.name, self.function = work.name, work.function
        self._outcome: Call | NotRecordable
        try:
            self._outcome = work.record(args, {})
        except NotRecordable as refusal:
            self._outcome = refusal

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if isinstance(self._outcome, NotRecordable):
            raise self._outcome
        return self._outcome

    def perform(self, core: Core, choice: Choice) -> Any:
        """Its result, or `None` if it takes a job."""
        if isinstance(call := self._outcome, NotRecordable):
            return None
        if choice.inlining.takes(call):
            results = choice.inlining.evaluate(call, self.name)
        elif core.pausing or (results := self._repeat(core, call, choice)) is None:
            return None
        return call.deliver(results)

    def _repeat(self, core: Core, call: Call, choice: Choice) -> Sequence[Array] | None:
        """Runs the plan that has been winning for these arrays' types, if there is one."""
        operands = core.surveyor.survey(call, (), keeps_results=False)
        contest = core.planner.known(call.dataflow, operands.ports, choice)
        is_plain = operands.are_at_hand and Extent not in map(type, operands.tensors)
        if not (contest and is_plain and (plan := core.placement.solo(contest))):
            return None
        budget, reservation = core.system.budget, None
        if plan.needs and not (reservation := budget.try_reserve(plan.needs, HOUSEKEEPING)):
            return None
        results = None
        try:
            results = self._launch(core, plan, operands, call.scalars)
        except (DeviceError, OutOfMemoryError):
            pass  # the job will find out whose fault that is
        finally:
            if reservation and self.straggler:
                self.straggler.on_done(lambda: budget.release(reservation))
            elif reservation:
                budget.release(reservation)
        if results is None:
            contest.encores = 0
        return results

    def _launch(
        self, core: Core, plan: Plan, operands: Operands, scalars: Sequence[Any]
    ) -> Sequence[Array] | None:
        slots, results = Slots(scalars), list[Array]()
        for port, operand in enumerate(operands.tensors):
            if isinstance(operand, View):
                slots[port] = operand.block
                if operand.offset:
                    slots.offsets[port] = operand.offset
            else:
                assert isinstance(operand, TensorInfo)
                block = slots[port] = core.system.host.allocate(operand.nbytes)
                results.append(np.ndarray(operand.shape, operand.dtype, block.memory))
        for space, nbytes in plan.bins:
            slots[len(slots)] = space.allocate(nbytes)
        ended = plan.tasks[0].device.launch(plan.scripts[0], slots, HOUSEKEEPING, Help.FINISH)
        if ended.done and ended.error is None:
            return results
        self.straggler = ended
        ended.on_done(slots.clear)
        return None
