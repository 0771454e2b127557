"""The job of a pipeline: record, bind, choose a plan, execute."""

import contextvars
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from ...devices.device import Device
from ...errors import DeviceError, OutOfMemoryError, UnsupportedError, ValidationError
from ...memory.extent import Extent
from ...memory.info import Array
from ...memory.ordering.region import Region, any_overlap, regions_of
from ...runtime import pytree
from ...runtime.completion import drive
from ...workloads.ir.dataflow import Call, Dataflow, in_order
from ...workloads.ir.extern import Custom
from ...workloads.pipeline import NotRecordable, Pipeline, Recordable
from ...workloads.tracing.captures import Captures
from ...workloads.tracing.recording import capture_check
from ..leaves import LEAVES
from ..options import Options
from ..planning.plan_set import PlanSet
from ..planning.planner import Choice
from ..services import Services
from ..tensors import Held, Pending
from .arguments import Arguments, match_outs, resolve
from .calling import FunctionCall, call_with_handles, resolve_arguments
from .execution import execute
from .state import JobState
from .workspace import Moved
from .writing import Writing

logger = logging.getLogger("treadle")

_NO_DEVICES = frozenset[Device]()


class PipelineJob(JobState):
    __slots__ = (
        "_call",
        "_captures",
        "_fallback",
        "_keeps_results",
        "_options",
        "_outs",
        "_source",
    )

    def __init__(
        self,
        core: Services,
        work: Recordable,
        arguments: Arguments,
        options: Options,
        keeps_results: bool,
    ) -> None:
        """With `keeps_results`, they stay on their device until someone asks for them."""
        JobState.__init__(self, core, work.name, options.priority)
        self.needs, self.exports = arguments.needs, arguments.exports
        if options.names_others:
            self.out, self.out_at_submit = options.out, arguments.out
            self.is_writer = bool(arguments.written or arguments.outs)
            if arguments.written and isinstance(work, Pipeline):
                work = Writing(work.name, work.function, arguments)
        args, kwargs = arguments.args, arguments.kwargs
        self._options: Any = options
        self._keeps_results = keeps_results
        self._outs = arguments.outs
        self._source: Any = (work, args, kwargs, contextvars.copy_context(), arguments)
        self._call: Call | None = None
        self._fallback: tuple[FunctionCall, str] | None = None
        #: What the body can reach, if it is put off until an array among that has been written.
        self._captures: Captures | None = None
        is_late = work.reads_values or not arguments.is_known
        log, captures = core.system.log, None
        if log.has_writers and not is_late:
            captures = self._find_captures()
            if log.is_being_written(captures.regions()):
                is_late, self._captures = True, captures
        if not is_late:
            self._record(args, kwargs, is_late)
        if self._call is None:  # the body has yet to run, so it reads what it captures
            for tensor in (captures or self._find_captures()).tensors:
                arguments.add_read(tensor)

    @property
    def recording(self) -> Call | None:
        return self._call

    @property
    def fallback(self) -> tuple[FunctionCall, str] | None:
        """The plain call that replaces a body which couldn't be recorded, and why."""
        return self._fallback

    def begin(self) -> None:
        self.start()

    def begin_with_caller(self, waits: bool) -> None:
        self.is_with_caller, self.is_awaited = True, waits
        self.start()
        self.is_with_caller = self.is_awaited = False  # another thread will go on with it

    def let_go(self) -> None:
        self._call = self._fallback = self._source = self._options = self._captures = None
        self._outs = ()

    def run(self) -> None:
        drive(self._run(), self.conclude)

    def locate(self) -> None:
        if (source := self._source) is not None:
            self.reads, self.writes = source[-1].regions()

    def plans(self, choice: Choice) -> PlanSet:
        """For its tensors as they lie now."""
        assert self._call is not None
        _, ports, _ = self.core.binder.bind(self._call, self._outs, self._keeps_results)
        return self.core.planner.plans(self._call.dataflow, ports, choice)

    def _find_captures(self) -> Captures:
        work, args, kwargs, _, arguments = self._source
        others = pytree.leaves_of((args, kwargs))
        # Containers' classes have methods too, but the arrays in them get stand-ins.
        roots = [each for each in others if not isinstance(each, LEAVES)]
        copies = arguments.snapshot.types() if arguments.snapshot else ()
        return Captures([work.function, *roots, *copies])

    def _check_capture(self, ordered: list[Region], array: Array) -> None:
        """For an array that the search missed, and that the job therefore hasn't waited for."""
        captured = regions_of(array)
        if not any_overlap(captured, ordered) and self.core.system.log.is_being_written(captured):
            raise ValidationError(
                f"{self.name} captures an array that a pending job writes, in a way that can't be"
                " followed: pass the array as an argument, or wait for that job first"
            )

    def _run_guarded(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_late: bool) -> Call:
        """Runs a body that could capture what a job is writing, or change its containers."""
        work, _, _, _, arguments = self._source
        token = None
        if self.core.system.log.has_writers:
            ordered = list[Region](itertools.chain(*arguments.regions()) if is_late else ())
            token = capture_check.set(functools.partial(self._check_capture, ordered))
        if snapshot := arguments.snapshot:
            snapshot.lend({})
        try:
            call = work.record(args, kwargs)
        finally:
            if token is not None:
                capture_check.reset(token)
        if snapshot:
            snapshot.write_back(self.name, None)
        return call

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_late: bool) -> None:
        work, _, _, context, arguments = self._source
        try:
            if self.core.system.log.has_writers or arguments.snapshot:
                self._call = call = self._run_guarded(args, kwargs, is_late)
            else:
                self._call = call = work.record(args, kwargs)
        except NotRecordable as refusal:
            why = f"{refusal.filename}:{refusal.lineno}: {refusal.reason}"
            refusal.__traceback__ = refusal.__context__ = None  # their frames hold the arguments
            executor = self._options.choice.executor
            if executor is None:
                raise UnsupportedError(
                    f"{self.name} can't be recorded, so only the CPU pool could run it: {why}"
                ) from None
            self.core.warn_once(
                f"{self.name} runs as a plain function, unfused, because of {why}",
                refusal.filename,
                refusal.lineno,
            )
            plain = FunctionCall(executor, work.function, args, kwargs, context, arguments, True)
            self._fallback = plain, why
            return
        if arguments.written:
            if isinstance(work, Writing):
                self._outs = work.outs(call)
                self.preview = work.preview(call) if self._keeps_results else None
                return
            if any(isinstance(node.workload, Custom) for node in in_order(call.dataflow.outputs)):
                raise ValidationError(
                    "a td.workload can't change its arguments: use out=, not writes="
                )
        if self._keeps_results or self._outs:
            preview = call.assemble(_pending_outputs(call.dataflow))
            if self._outs:
                self._outs = match_outs(arguments.out, self._outs, preview)
            else:
                self.preview = preview

    async def _run(self) -> Any:
        if self._call is None and self._fallback is None:
            # The body is the user's code, so it goes where their functions go. It is brief, and
            # another device may be idle until it has run, so it passes the pool's backlog.
            pool = self.core.pool
            recorded = pool.call(self, self.record_late, soon=True) if pool else None
            await (recorded or self.core.system.background.call(self.record_late))
        if self._fallback is not None:
            return await call_with_handles(self, self._fallback[0])
        call = self._call
        assert call is not None
        if self.needs:
            call.tensors = [resolve(tensor) for tensor in call.tensors]
        core, choice, failed = self.core, self._options.choice, _NO_DEVICES
        while True:
            if (core.placement.retired or failed) and choice.is_free:
                choice = core.planner.free_choice(core.placement.retired | failed)
            operands, ports, is_resident = core.binder.bind(call, self._outs, self._keeps_results)
            plans = core.planner.plans(call.dataflow, ports, choice)
            while (candidate := plans.choose()) is None:
                await self.until(plans.plan())
            try:
                is_short = is_resident and candidate.is_short
                results = await execute(self, candidate, operands, call.scalars, is_short)
                break
            except Moved:
                for each in operands:
                    if isinstance(each, Extent):
                        await self.until(each.storage.at_rest())
            except (DeviceError, OutOfMemoryError) as error:
                failed |= {self._blame(error, plans, choice)}
        if call.dataflow.checks:
            await _fetch_flags(results, len(call.dataflow.outputs))
            value = call.deliver(results)
        else:
            value = call.assemble(results)
        return value if self.out is None else self.out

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

    def record_late(self) -> None:
        _, args, kwargs, context, arguments = self._source
        if self._captures and (name := self._captures.reassigned()):
            raise ValidationError(
                f"{self.name} had to wait for an array that it captures, and {name!r}, which it"
                " uses too, was assigned meanwhile: pass them as arguments"
            )
        if arguments.snapshot:
            arguments.snapshot.catch_up()
        context.run(self._record, *resolve_arguments(args, kwargs), is_late=True)


@functools.lru_cache(1024)
def _pending_outputs(dataflow: Dataflow) -> Sequence[Pending]:
    return [Pending(node.info, index) for index, node in enumerate(dataflow.outputs)]


async def _fetch_flags(results: list[Any], first: int) -> None:
    for index in range(first, len(results)):
        if isinstance(flag := results[index], Held):
            results[index] = flag.extent.view(await flag.extent.storage.settle_on_host()).array()
