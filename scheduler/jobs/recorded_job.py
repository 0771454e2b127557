"""What a pipeline's job does for any part of its recording: bind, choose a plan, execute."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ...devices.device import Device
from ...errors import DeviceError, OutOfMemoryError, ValidationError
from ...memory.extent import Extent
from ...memory.info import Array, is_array
from ...memory.ordering.region import any_overlap, regions_of
from ...runtime import pytree
from ...workloads.ir.dataflow import Call, Constant
from ...workloads.tracing.breaking.captures import Captures
from ..leaves import LEAVES
from ..placement import Candidate
from ..planning.plan import Plan
from ..planning.plan_set import PlanSet
from ..planning.planner import Choice
from ..tensors import Held
from .arguments import Arguments, resolve
from .execution import execute
from .state import JobState
from .workspace import Moved

logger = logging.getLogger("treadle")

Pick: TypeAlias = Callable[[PlanSet], Candidate[Plan] | None]

_NO_DEVICES = frozenset[Device]()


class RecordedJob(JobState):
    """The base of `PipelineJob`, with all that a body's segments need of it."""

    __slots__ = ("_call", "_source", "choice")

    choice: Choice
    #: The last segment, once the body has returned.
    _call: Call | None
    #: What the body can reach, if it doesn't end on its caller's thread.
    _captures: Captures | None = None
    #: The work, its arguments and keywords, its context, and the `Arguments`.
    _source: Any

    @property
    def has_traced_nothing(self) -> bool:
        """Whether the body had no tracer, and returned ordinary arrays."""
        if (call := self._call) is None or any(node.operands for node in call.dataflow.roots):
            return False
        return all(type(each) is Constant and not each.lasting for each in call.tensors)

    def locate(self) -> None:
        if (source := self._source) is not None:
            self.reads, self.writes = source[-1].regions()

    async def run_call(
        self, call: Call, outs: Sequence[Any], keeps_results: bool, pick: Pick = PlanSet.choose
    ) -> Any:
        """With `keeps_results`, those that aren't in `outs` may stay on their device."""
        if self.needs:
            call.tensors = [resolve(tensor) for tensor in call.tensors]
        is_last = call is self._call
        if call.dataflow.foreign:
            found = self.core.expansions.resolve(call, self.choice)
            call = found if isinstance(found, Call) else await self.until(found)
        core, choice, dataflow, failed = self.core, self.choice, call.dataflow, _NO_DEVICES
        if not dataflow.roots:
            return call.assemble(())
        while True:
            if (core.placement.retired or failed) and choice.is_free:
                choice = core.planner.free_choice(core.placement.retired | failed)
            operands, ports = core.binder.bind(call, outs, keeps_results)
            plans = core.planner.plans(dataflow, ports, choice)
            while (candidate := pick(plans)) is None:
                await self.until(plans.plan())
            try:
                results = await execute(self, candidate, operands, call.scalars)
                break
            except Moved:
                for each in operands:
                    if isinstance(each, Extent):
                        await self.until(each.storage.at_rest())
            except (DeviceError, OutOfMemoryError) as error:
                is_unbuilt = error is candidate.plan.build_error
                if not (is_unbuilt and choice.is_free and plans.survives_failed_build()):
                    failed |= {self._blame(error, plans, choice)}
        if dataflow.checks:
            await _fetch_flags(results, len(dataflow.outputs))
            value = call.deliver(results)
        else:
            value = call.assemble(results)
        return self.out if self.out is not None and is_last else value

    def find_captures(self) -> Captures:
        if self._captures is None:
            self._captures = Captures(self._roots())
        return self._captures

    def read_captures(self) -> None:
        """Orders the job by what its body captures, as that has yet to be read."""
        for tensor in self.find_captures().tensors:
            self._source[-1].add_read(tensor)

    def require_same_captures(self) -> None:
        if self._captures and (name := self._captures.reassigned()):
            raise ValidationError(
                f"{self.name} had to wait before it could go on, and {name!r}, which it uses, was"
                " assigned meanwhile: pass it as an argument"
            )

    def require_ready(self) -> None:
        """For a job that has no place in the order, and so can't wait."""
        reads, writes = self._source[-1].regions()
        is_pending = not all(need.is_done and need.failure is None for need in self.needs)
        if is_pending or self.core.system.log.is_being_written([*reads, *writes]):
            raise ValidationError(
                f"{self.name} needs the values of arguments that a job has yet to compute:"
                " wait for that job first"
            )

    def _roots(self) -> list[Any]:
        """All that the body is given, apart from the arrays that get tracers."""
        work, args, kwargs, _, arguments = self._source
        given = (*args, *kwargs.values())
        if arguments.snapshot:  # containers' classes have methods too
            given = (*pytree.leaves_of(given), *arguments.snapshot.types())
        roots = (x for x in given if not isinstance(x, LEAVES) or (is_array(x) and x.dtype == "O"))
        return [work.function, *roots]

    def _check_capture(self, arguments: Arguments, array: Array) -> None:
        """For an array that the search missed, and that the job therefore hasn't waited for."""
        captured = regions_of(array)
        if not self.core.system.log.is_being_written(captured):
            return
        reads, writes = arguments.regions()
        if not (self.has_entered and any_overlap(captured, [*reads, *writes])):
            raise ValidationError(
                f"{self.name} captures an array that a pending job writes, in a way that can't be"
                " followed: pass the array as an argument, or wait for that job first"
            )

    def _blame(self, error: Exception, plans: PlanSet, choice: Choice) -> Device:
        """The device that failed, if the job can run elsewhere. If not, it raises the error."""
        culprit, self.culprit = self.culprit, None
        if culprit is not None and isinstance(error, DeviceError):
            self.core.placement.blame(culprit, error)
        candidates = plans.compiled.all if plans.compiled else ()
        has_others = any(culprit not in each.plan.devices for each in candidates)
        if culprit is None or self.has_written or not (choice.is_free and has_others):
            raise error
        logger.info("running %s elsewhere, as %s", self.name, error)
        return culprit


async def _fetch_flags(results: list[Any], first: int) -> None:
    for index in range(first, len(results)):
        if isinstance(flag := results[index], Held):
            results[index] = flag.extent.view(await flag.extent.storage.settle_on_host()).array()
