"""The job of a pipeline: record, fuse, plan, place, dispatch."""

import contextvars
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..devices.cpu.device import CpuPool
from ..devices.device import Device, Help
from ..errors import DeviceError, OutOfMemoryError, UnsupportedError, ValidationError
from ..memory.extent import Extent
from ..memory.info import Array
from ..memory.ordering.region import Region, any_overlap, regions_of
from ..runtime import pytree
from ..runtime.completion import drive
from ..workloads.ir.dataflow import Call, in_order
from ..workloads.ir.extern import Custom
from ..workloads.pipeline import NotRecordable, Recordable
from ..workloads.tracing.captures import Captures
from ..workloads.tracing.recording import capture_check
from .calling import FunctionCall, call_with_handles, resolve_arguments
from .dispatch import dispatch
from .intake import Intake, match_outs, resolve
from .leaves import LEAVES
from .operands import Operands, as_array_at_hand
from .options import Options
from .planning.inlining import Inlining
from .planning.planner import Choice
from .tensors import Held, Pending
from .ticket import Ticket
from .workspace import Moved

if TYPE_CHECKING:
    from .core import Core

logger = logging.getLogger("treadle")

_NO_DEVICES = frozenset[Device]()


class PipelineJob(Ticket):
    __slots__ = (
        "_call",
        "_captures",
        "_fallback",
        "_keeps_results",
        "_offered",
        "_options",
        "_outs",
        "_source",
    )

    def __init__(
        self,
        core: "Core",
        work: Recordable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        intake: Intake,
        options: Options,
        keeps_results: bool,
    ) -> None:
        """With `keeps_results`, they stay on their device until someone asks for them."""
        Ticket.__init__(self, core, work.name, options.priority)
        self.out, self.out_at_submit = options.out, intake.out
        self._options: Any = options
        self._keeps_results = keeps_results
        #: What the thread that starts it may do for a device.
        self._offered = Help.CARRY
        self._outs = intake.outs
        self._source: Any = (work, args, kwargs, contextvars.copy_context(), intake)
        self._call: Call | None = None
        self._fallback: tuple[FunctionCall, str] | None = None
        #: What the body can reach, if it is put off until an array among that has been written.
        self._captures: Captures | None = None
        is_late = work.reads_values or not intake.is_known
        log, captures = core.system.log, None
        if log.has_writers and not is_late:
            captures = self._find_captures()
            if log.is_being_written(captures.regions()):
                is_late, self._captures = True, captures
        if not is_late:
            self._record(args, kwargs, is_late)
        if self._call is None:  # the body has yet to run, so it reads what it captures
            for tensor in (captures or self._find_captures()).tensors:
                intake.add_read(tensor)

    @property
    def recording(self) -> Call | None:
        return self._call

    @property
    def fallback(self) -> tuple[FunctionCall, str] | None:
        """The plain call that replaces a body which couldn't be recorded, and why."""
        return self._fallback

    def begin(self) -> None:
        self.start()

    def let_go(self) -> None:
        self._call = self._fallback = self._source = self._options = self._captures = None
        self._outs = ()

    def run(self) -> None:
        drive(self._run(), self.conclude)

    def inline_pool(self) -> CpuPool | None:
        """The pool on whose behalf the job may run on the spot, if it is that cheap."""
        call = self._call
        inlining: Inlining = self._options.choice.inlining
        return inlining.pool if call and inlining.takes(call, self._outs) else None

    def begin_here(self, waits: bool) -> None:
        """Begins on the submitter's thread, which does the work if that is cheap."""
        if self.inline_pool() is None:
            self._offered = Help.FINISH if waits else Help.CARRY
            self.start()
            self._offered = Help.CARRY  # if it had to wait, another thread will go on with it
            return
        if not self.claim():
            return
        if (self.needs or self.poisoned) and (failure := self.obstacle()):
            self.settle(failure)
            return
        value = error = None
        try:
            value = self._evaluate()
        except Exception as raised:
            error = raised
        except BaseException:
            self.settle(self._cancellation())
            raise
        self.conclude(value, error)
        del error  # its traceback holds this frame

    def survey(self) -> Operands:
        assert self._call is not None
        return self.core.surveyor.survey(self._call, self._outs, self._keeps_results)

    def _find_captures(self) -> Captures:
        work, args, kwargs, _, intake = self._source
        others = pytree.leaves_of((args, kwargs))
        # Containers' classes have methods too, but the arrays in them get stand-ins.
        roots = [each for each in others if not isinstance(each, LEAVES)]
        copies = intake.snapshot.types() if intake.snapshot else ()
        return Captures([work.function, *roots, *copies])

    def _check_capture(self, ordered: list[Region], array: Array) -> None:
        """For an array that the search missed, and that the job therefore hasn't waited for."""
        captured = regions_of(array)
        if not any_overlap(captured, ordered) and self.core.system.log.is_being_written(captured):
            raise ValidationError(
                f"{self.name} captures an array that a pending job writes, in a way that can't be"
                " followed: pass the array as an argument, or wait for that job first"
            )

    def _run_body(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_late: bool) -> Call:
        work, _, _, _, intake = self._source
        token = None
        if self.core.system.log.has_writers:
            ordered = list[Region](itertools.chain(*intake.regions()) if is_late else ())
            token = capture_check.set(functools.partial(self._check_capture, ordered))
        if snapshot := intake.snapshot:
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
        work, _, _, context, intake = self._source
        try:
            self._call = call = self._run_body(args, kwargs, is_late)
        except NotRecordable as refusal:
            why = f"{refusal.filename}:{refusal.lineno}: {refusal.reason}"
            refusal.__traceback__ = refusal.__context__ = None  # their frames hold the arguments
            pool = self._options.choice.pool
            if pool is None:
                raise UnsupportedError(
                    f"{self.name} can't be recorded, so only the CPU pool could run it: {why}"
                ) from None
            self.core.warn_once(
                f"{self.name} runs as a plain function, unfused, because of {why}",
                refusal.filename,
                refusal.lineno,
            )
            plain = FunctionCall(pool, work.function, args, kwargs, context, intake, True)
            self._fallback = plain, why
            return
        outputs = call.dataflow.outputs
        if intake.written and any(isinstance(node.workload, Custom) for node in in_order(outputs)):
            raise ValidationError("a td.workload can't change its arguments: use out=, not writes=")
        if self._keeps_results or self._outs:
            preview = call.assemble([Pending(node.info, i) for i, node in enumerate(outputs)])
            if self._outs:
                self._outs = match_outs(intake.out, self._outs, preview)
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
        if pool := self.inline_pool():
            return await pool.call(self, self._evaluate)
        return await self._place_and_dispatch(call)

    def record_late(self) -> None:
        _, args, kwargs, context, intake = self._source
        if self._captures and (name := self._captures.reassigned()):
            raise ValidationError(
                f"{self.name} had to wait for an array that it captures, and {name!r}, which it"
                " uses too, was assigned meanwhile: pass them as arguments"
            )
        if intake.snapshot:
            intake.snapshot.catch_up()
        context.run(self._record, *resolve_arguments(args, kwargs), is_late=True)

    def _evaluate(self) -> Any:
        call = self._call
        assert call is not None
        results = self._options.choice.inlining.evaluate(call, self.name)
        value = self._assemble(call, results)
        outs: list[Any] = list(map(as_array_at_hand, self._outs))
        for out, result in zip(outs, results, strict=False):
            np.copyto(out, result)
        return value

    async def _place_and_dispatch(self, call: Call) -> Any:
        core = self.core
        placement = core.placement
        failed = _NO_DEVICES
        while True:
            choice: Choice = self._options.choice
            if choice.is_free and (placement.retired or failed):
                choice = core.planner.free_choice(placement.retired | failed)
            operands = self.survey()
            request = call.dataflow, operands.ports, choice
            contest = core.planner.known(*request) or await self.until(
                core.system.background.call(core.planner.plan, *request)
            )
            booking = placement.book(contest, self._offered if operands.are_at_hand else Help.NONE)
            results = None
            try:
                results = await dispatch(self, booking, operands, call.scalars)
            except Moved:
                for each in operands.tensors:
                    if isinstance(each, Extent):
                        await self.until(each.storage.at_rest())
            except (DeviceError, OutOfMemoryError) as error:
                culprit = booking.culprit
                if culprit is not None and isinstance(error, DeviceError):
                    placement.blame(culprit, error)
                others = [plan for plan in contest.plans if culprit not in plan.devices]
                if culprit is None or self.has_written or not (choice.is_free and others):
                    raise
                logger.info("running %s elsewhere, as %s", self.name, error)
                failed |= {culprit}
            finally:
                placement.end(booking, succeeded=results is not None)
            if results is not None:
                if call.dataflow.checks:
                    await _fetch_flags(results, len(call.dataflow.outputs))
                self.has_held = Held in map(type, results)
                return self._assemble(call, results)

    def _assemble(self, call: Call, results: Sequence[Array]) -> Any:
        value = call.deliver(results)
        return self.out if self._outs else value


async def _fetch_flags(results: list[Any], first: int) -> None:
    for index in range(first, len(results)):
        if isinstance(flag := results[index], Held):
            results[index] = flag.extent.view(await flag.extent.storage.settle_on_host()).array()
