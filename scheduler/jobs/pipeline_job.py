"""The job of a pipeline: where and when its body runs, which it does exactly once.

A body that has proved quick is recorded on its caller's thread. Any other gets a `BodyRun`, unless
it is quicker as a plain function, or can't be given tracers.
"""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, cast

import attrs

from ...errors import JobCancelled, UnsupportedError, ValidationError
from ...runtime.completion import Completion, drive
from ...runtime.metrics import now
from ...workloads.ir.dataflow import Call, Dataflow, in_order
from ...workloads.ir.extern import Custom
from ...workloads.pipeline import NotRecordable, Pipeline, Recordable
from ...workloads.tracing.breaking.screening import screen
from ...workloads.tracing.tracers.recording import capture_check
from ..options import Options
from ..planning.plan_set import PlanSet
from ..services import Services
from ..tensors import Pending
from .arguments import Arguments, match_outs
from .bodies.body_run import BodyRun
from .bodies.history import History, history_key
from .bodies.writing import Writing
from .calling import FunctionCall, call_with_handles, resolve_arguments
from .recorded_job import RecordedJob

_QUICKER = "that was measured to be quicker than recording it"


@attrs.define
class _Whole:
    reading: Completion[None]
    rejection: None = None


class PipelineJob(RecordedJob):
    __slots__ = ("_history", "_keeps_results", "body", "outs")

    #: The call of the plain function that takes the place of a recording, and why it does.
    plain: tuple[FunctionCall, str] | None = None
    explains = False

    def __init__(
        self,
        core: Services,
        work: Recordable,
        arguments: Arguments,
        options: Options,
        keeps_results: bool,
        explains: bool = False,
    ) -> None:
        """With `keeps_results`, they stay on their device until someone asks for them.

        One that `explains` never runs, but its body does, and writes into copies.
        """
        RecordedJob.__init__(self, core, work.name, options.priority)
        self.needs, self.exports = arguments.needs, arguments.exports
        if options.names_others:
            self.out, self.out_at_submit = options.out, arguments.out
            self.is_writer = bool(arguments.written or arguments.outs)
            if arguments.written and isinstance(work, Pipeline) and work.identity is not None:
                work = Writing(cast("Recordable", work), arguments)
        args, kwargs = arguments.args, arguments.kwargs
        self.choice = choice = options.choice
        self._keeps_results, self.outs = keeps_results, arguments.outs
        self._source = (work, args, kwargs, contextvars.copy_context(), arguments)
        self._call = None
        self.body: BodyRun | None = None
        is_late = work.reads_values or not arguments.is_known
        if (is_late or explains or core.system.log.has_writers) and self._defer(is_late, explains):
            return
        if work.identity is not None:
            key = history_key((work.identity, choice), args, kwargs)
            self._history = history = core.bodies.histories.get(key)
            if history is None or not history.is_quick:
                self._start_body(args, kwargs)
                return
        try:
            self._record(args, kwargs)
        except BaseException as error:
            if not self.has_entered:
                raise
            if self.body is not None:  # or it was cancelled before its turn
                self.body.fail(error)
        if self.plain is not None:
            self.read_captures()
            self._captures = None
        elif self.body is not None and not self.has_entered:
            self.body = None

    def _defer(self, is_late: bool, explains: bool) -> bool:
        """Whether it can't be recorded yet. If so, it is ordered by what it captures."""
        if is_late:
            self.read_captures()
            self._captures = None  # nothing is promised of the variables that it reads late
        else:
            # The search costs as much as all the rest of a job, so a stream on handles skips it.
            log, has_maps = self.core.system.log, self.core.system.open_maps
            may_conflict = log.has_writers and (has_maps or not log.writes_only_private_memory())
            is_blocked = may_conflict and log.is_being_written(self.find_captures().regions())
            if not (is_blocked or explains):
                return False
            if self._captures is not None:
                self.read_captures()
        self._history: Any = None
        return True

    @property
    def recording(self) -> Call | None:
        return self._call

    def runner(self) -> BodyRun:
        if self.body is None:
            self.body = BodyRun(self, self._history)
            self.body.adopt_caller()
        return self.body

    def resume(self) -> None:
        if self.body is not None:
            self.body.end()

    def begin(self) -> None:
        self.start()

    def begin_with_caller(self, waits: bool) -> None:
        if self.body is not None:  # its thread is the one that may drive devices
            self.start()
            return
        self.is_with_caller, self.is_awaited = True, waits
        self.start()
        self.is_with_caller = self.is_awaited = False  # another thread will go on with it

    def let_go(self) -> None:
        if self.body is not None:
            self.body.turn.finish(error=JobCancelled(f"the job {self.name} was cancelled"))
        self._call = self._source = self.body = None
        self.outs = ()
        if self.plain or self._captures:
            self.plain = self._captures = None

    def run(self) -> None:
        if (call := self._call) is not None and self.body is None:
            drive(self.run_call(call, self.outs, self._keeps_results), self.conclude)
        else:
            drive(self._run(), self.conclude)

    def start_explaining(self) -> Completion[None] | None:
        """Starts the body, if the types of its arguments are known."""
        work, args, kwargs, _, arguments = self._source
        if self.needs and (work.reads_values or not arguments.is_known):
            return None
        self.explains = self.has_entered = (
            True  # it needs no place, as what it reads decides no result
        )
        if work.identity is None:
            self._record(args, kwargs)
            return None
        if self._route(args, kwargs, may_try=False):
            self.body = BodyRun(self, History(), explains=True)
            self.body.start_now(self._bound(args, kwargs))
        return self.body and self.body.ended

    def stop_explaining(self) -> None:
        self.is_cancelled = True
        self.stop_watched()

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any], may_try: bool = True) -> bool:
        """Finds the body's history. False if it is to be called as a plain function."""
        key = history_key((self._source[0].identity, self.choice), args, kwargs)
        if (history := self.core.bodies.histories.get(key)) is None:
            history = self.core.bodies.histories.put(key, History(screen(self._roots())))
        self._history = history
        if history.obstacle is not None:
            self._call_plainly(args, kwargs, history.obstacle)
        elif may_try and history.prefers_plain():
            self._call_plainly(args, kwargs, None)
        return self.plain is None

    @property
    def plain_choice(self) -> str | None:
        """For `explain`: how the plain function runs, if that is the quicker way."""
        return self._history.plain_choice if self.body is not None else None

    def _start_body(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A body that has never broken starts at once, to read what it captures as that is now."""
        is_recorded, history = self._route(args, kwargs), self._history
        self.find_captures()
        if is_recorded and not history.breaks:
            body = self.body = BodyRun(self, history)
            if not body.start_now(self._bound(args, kwargs)):
                self.body = None
            elif self._absorb(body):
                return
            self.reader = self.body
        self.read_captures()
        if history.breaks or history.obstacle or (self.is_writer and self.body is None):
            self._captures = None  # like a plain function, it reads its variables when it runs

    def _absorb(self, body: BodyRun) -> bool:
        """Goes on as if a body that has ended, and never stopped, had run on this thread."""
        if not body.ended.done or body.stops:
            return False
        self.body = body.rejection = None
        body.raise_error()
        return self._call is not None

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return functools.partial(self._source[3].run, self._record, args, kwargs)

    def _run_guarded(self, source: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Runs a body that could capture what a job is writing, or change its containers."""
        work, _, _, _, arguments = source
        token = None
        if self.core.system.log.has_writers:
            token = capture_check.set(functools.partial(self._check_capture, arguments))
        if snapshot := arguments.snapshot:
            snapshot.lend({})
        try:
            call = work.record_for(self, args, kwargs)
        finally:
            if token is not None:
                capture_check.reset(token)
        if snapshot:
            snapshot.write_back(self.name, None)
        return call

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        work, _, _, _, arguments = source = self._source
        try:
            if self.core.system.log.has_writers or arguments.snapshot:
                call = self._run_guarded(source, args, kwargs)
            else:
                call = work.record_for(self, args, kwargs)
        except NotRecordable as refusal:  # the body hasn't begun
            self._call_plainly(args, kwargs, refusal)
            return
        if not (self._keeps_results or self.is_writer or self.body):
            self._call = call
            return
        # What a body that broke returns may be anything, so later jobs wait to see it.
        has_preview = self._keeps_results and not (self.body and self.body.stops)
        if isinstance(work, Writing):
            self.outs = work.outs(call)
            self.preview = work.preview(call) if has_preview else None
        elif arguments.written and any(
            isinstance(node.workload, Custom) and not node.workload.built_in
            for node in in_order(call.dataflow.outputs)
        ):
            raise ValidationError("a td.workload can't change its arguments: use out=, not writes=")
        elif arguments.outs:
            preview = call.assemble(_pending_outputs(call.dataflow))
            self.outs = match_outs(arguments.out, arguments.outs, preview)
        elif has_preview:
            self.preview = call.assemble(_pending_outputs(call.dataflow))
        if self._source is source:  # or it was cancelled meanwhile
            self._call = call

    def _call_plainly(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: NotRecordable | None
    ) -> None:
        work, _, _, context, arguments = self._source
        why = f"{refusal.filename}:{refusal.lineno}: {refusal.reason}" if refusal else _QUICKER
        if (executor := self.choice.executor) is None:
            raise UnsupportedError(
                f"{self.name} can't be recorded, so only the CPU pool could run it: {why}"
            ) from None
        context = context.copy()  # the body's thread may not have left it yet
        self.plain = (
            FunctionCall(executor, work.function, args, kwargs, context, arguments, True),
            why,
        )

    async def _run(self) -> Any:
        body, succeeded = self.body, False
        if body is None and self.plain is None:
            body = await self._record_late()
        elif body is None and self._captures is not None:
            self.require_same_captures()
            if self.is_with_caller:  # a long body, which reads its variables all the way through
                self.reader = _Whole(self.completion)
        try:
            if body is not None:
                await body.complete()
            if self.plain is not None:
                return await self._run_plainly(*self.plain)
            assert self._call is not None
            pick = PlanSet.choose if body is None else body.pick
            value = await self.run_call(self._call, self.outs, self._keeps_results, pick)
            succeeded = True
            return value
        finally:
            if body is not None:
                await body.close(succeeded=succeeded)

    async def _run_plainly(self, call: FunctionCall, why: str) -> Any:
        if why is not _QUICKER:
            return await call_with_handles(self, call)
        start, history = now(), self._history
        call.function = functools.partial(history.call_plainly, self.core.system, call.function)
        value = await call_with_handles(self, call)
        history.note_plain(now() - start)
        return value

    async def _record_late(self) -> BodyRun | None:
        """Once it is the job's turn: records work that has no body, or makes the body's run."""
        work, args, kwargs, _, arguments = self._source
        self.require_same_captures()
        self._captures = None
        if arguments.snapshot:
            arguments.snapshot.catch_up()
        args, kwargs = resolve_arguments(args, kwargs)
        record = self._bound(args, kwargs)
        if work.identity is None:
            # Another device may be idle until this has run, so it passes the pool's backlog.
            pool = self.core.pool
            recorded = pool.call(self, record, soon=True) if pool else None
            await (recorded or self.core.system.background.call(record))
        elif self._history is not None or self._route(args, kwargs):
            self.body = BodyRun(self, cast("History", self._history))
            self.body.start_on_worker(record)
        return self.body


@functools.lru_cache(1024)
def _pending_outputs(dataflow: Dataflow) -> Sequence[Pending]:
    return [Pending(node.info, index) for index, node in enumerate(dataflow.outputs)]
