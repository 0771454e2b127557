"""`td.Stage`, and the stages of one stream with their options checked and resolved."""

import functools
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import ModuleType, NoneType
from typing import Any, TypeAlias, TypeVar, cast

import attrs
import numpy as np

from ...devices.device import Device
from ...errors import ValidationError
from ...memory.ordering.region import Region, any_overlap
from ...runtime.pytree import ATOMS, kind_of
from ...runtime.validation import check_count, check_seconds
from ...workloads.tracing.breaking.captures import Captures
from ..core import Core, check_function, is_recordable, unwrap_partial
from ..frontends.frontend import LoopFrontend
from ..jobs.arguments import Arguments
from ..options import parse_options
from .batching import Batched, BlockingBatched, name_of
from .copies import copy_arguments
from .limiter import Limiter
from .stats import StageCounters

_HOLD_ELEMENTS: Any = (np.ndarray, list, tuple, range)


@attrs.frozen(eq=False)
class Stage:
    """A stage of `map`, with options. `work` may also be async, or the result of `batched`."""

    work: Callable[..., Any]
    #: The most items that are in it at once.
    concurrency: int | None = attrs.field(default=None, kw_only=True)
    #: Whether it takes items one at a time in the stream's order, so that it may keep state.
    ordered: bool = attrs.field(default=False, kw_only=True)
    #: Those arguments, bound with `functools.partial`, that it changes. It implies `ordered`.
    writes: Any = attrs.field(default=None, kw_only=True)
    #: How many more times an item is tried after a failure.
    retries: int = attrs.field(default=0, kw_only=True)
    #: The seconds after its start at which an attempt is cancelled, and fails with `TimeoutError`.
    timeout: float | None = attrs.field(default=None, kw_only=True)
    #: Whether each element of what it returns or yields goes on as an item.
    flatten: bool = attrs.field(default=False, kw_only=True)
    device: str | Device | Sequence[str | Device] | None = attrs.field(default=None, kw_only=True)
    #: For `Outcome.stage` and the stream's `stats`. By default, the work's.
    name: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not callable(self.work):
            check_function(self.work)
        if self.concurrency is not None:
            check_count("concurrency", self.concurrency)
        check_count("retries", self.retries, least=0)
        if self.timeout is not None and not check_seconds("timeout", self.timeout):
            raise ValidationError("timeout must be more than 0 seconds, or None")
        for option, kind in (("ordered", bool), ("flatten", bool), ("name", str | None)):
            if not isinstance(value := getattr(self, option), kind):
                wanted = "True or False" if kind is bool else "a string"
                raise ValidationError(f"{option} must be {wanted}, not {value!r}")


T = TypeVar("T")
#: What `map` takes as its work.
Stages: TypeAlias = (
    Callable[[Any], Awaitable[T]]
    | Callable[[Any], T]
    | Stage
    | Sequence[Callable[[Any], Any] | Stage]
)


class BoundStage:
    """A stage of one stream. Only its limiter and its counters change, and they guard that."""

    def __init__(self, core: Core, stage: Stage, given: Mapping[str, Any], name: str) -> None:
        function, args, keywords = unwrap_partial(stage.work, ())
        if kind_of(function) is BlockingBatched and function.batched.core is core:
            function = function.batched
        batched: Batched[Any] | None = function if kind_of(function) is Batched else None
        self.is_recordable = is_recordable(function)
        #: Whether it runs as a task, not as a job.
        self.is_async = not self.is_recordable and _is_async(function)
        self.name = name
        self.retries, self.flatten = stage.retries, stage.flatten
        self.options = parse_options({**given, "writes": stage.writes}, core.planner)
        executor = self.options.choice.executor or core.pool
        is_job = not (self.is_async or self.is_recordable)
        in_process = is_job and executor is not None and not executor.is_automatic
        self._check(core, stage, function, in_process)
        is_ordered = stage.ordered or bool(self.options.writes)
        keeps_state = is_ordered and not (in_process or batched)
        if (stage.flatten or keeps_state) and not self.is_recordable:
            function = _detaching(function, self.is_async, stage.flatten, keeps_state)
        #: What the stream's timer thread enforces. A task of a loop is timed by the loop's clock.
        self.timeout = stage.timeout
        if stage.timeout and self.is_async and isinstance(core.frontend, LoopFrontend):
            function, self.timeout = _timed(function, core.frontend, name, stage.timeout), None
        self.work: Any = (
            functools.partial(function, *args, **keywords) if args or keywords else function
        )
        limit = 1 if is_ordered else stage.concurrency
        #: An item takes its turn here before the stage, and gives that of `releases` back after it.
        self.limiter = self.releases = Limiter(limit, is_ordered) if limit else None
        #: Whether it reads its argument later than a job's place in the order can cover.
        self.needs_own_copy = bool(stage.retries or batched)
        #: Whether its results stay on their device.
        self.keeps = False
        #: The items that it adds to the default `ahead`: two batches, so that one fills meanwhile.
        self.width = stage.concurrency or (2 * batched.max_size if batched else 0)
        workers = None if self.is_async or executor is None else executor.workers.count
        self.counters = StageCounters(name, min(filter(None, (limit, workers)), default=None))

    def regions(self, core: Core) -> tuple[list[Region], list[Region]]:
        """What it reads and writes apart from the items."""
        function, args, keywords = unwrap_partial(self.work, ())
        reads, writes = Arguments(core.system, args, keywords, self.options).regions()
        return [*reads, *Captures([function]).regions()], writes

    def _check(self, core: Core, stage: Stage, function: Any, in_process: bool) -> None:
        problem, writes = None, self.options.writes
        is_batched = kind_of(function) is Batched
        if (stage.ordered or writes) and stage.concurrency not in (None, 1):
            problem = "takes items one at a time, so it can't have a concurrency above 1"
        elif writes and stage.retries:
            problem = "can't have both writes and retries: a failure leaves its arrays half written"
        elif self.is_async and (writes or stage.device is not None):
            problem = "is async or batched, so writes and device go to the jobs that it starts"
        elif self.is_async and not is_batched and core.frontend.thread is None:
            problem = "is async, which needs an event loop: use td.open_scheduler"
        elif inspect.isasyncgenfunction(function) and not stage.flatten:
            problem = "is an async generator: to send on what it yields, give it flatten=True"
        elif in_process and stage.ordered and not writes and _has_own_state(function):
            problem = (
                "is ordered, but a worker process gets a new copy of its object for each item:"
                " bind the state with functools.partial, and name it in writes="
            )
        if problem:
            raise ValidationError(f"the stage {self.name} {problem}")


def bind_stages(core: Core, work: Any, given: Mapping[str, Any]) -> list[BoundStage]:
    """`given` has the job options of the `map`."""
    options = parse_options(given, core.planner)
    options.check_suits_many_jobs("map")
    works = cast("Sequence[Any]", work) if isinstance(work, list | tuple) else [work]
    if not works:
        raise ValidationError("work must have at least one stage")
    stages = [each if isinstance(each, Stage) else Stage(each) for each in works]
    # Among stages of both kinds, the map's `device=` is about the pipelines, except that worker
    # processes are for the plain functions.
    is_mixed = len({is_recordable(stage.work) for stage in stages}) > 1
    for_pipelines = any(each.is_automatic for each in options.choice.devices)
    for_functions = (executor := options.choice.executor) and not executor.is_automatic
    bound: list[BoundStage] = []
    for stage, name in zip(stages, _names(stages), strict=True):
        device: Any = stage.device
        applies = for_pipelines if is_recordable(stage.work) else for_functions
        if device is None and (applies or not is_mixed):
            device = given.get("device")
        bound.append(BoundStage(core, stage, {**given, "device": device}, name))
    for stage, following in itertools.pairwise(bound):
        stage.keeps = stage.is_recordable and following.is_recordable
    return bound


def order_shared_state(core: Core, stages: Sequence[BoundStage]) -> None:
    """Gives one limiter to the stages from the first to the last that touch what one writes.

    An item then passes them all before the next enters, as it would in a plain loop.
    """
    if not any(stage.options.writes for stage in stages):
        return
    regions = [stage.regions(core) for stage in stages]
    first = last = 0
    for index, (reads, writes) in enumerate(regions):
        for later, (later_reads, later_writes) in enumerate(regions[index:], index):
            if any_overlap(writes, later_reads) or any_overlap(reads, later_writes):
                last = max(last, later)
        if last <= index:
            if first < index:
                for stage in stages[first : index + 1]:
                    stage.limiter = stage.releases = None
                stages[first].limiter = stages[index].releases = Limiter(1, is_ordered=True)
                # A job that took its place early would hold up the later stages of the item ahead.
                stages[first].needs_own_copy = True
            first = index + 1


def _names(stages: Iterable[Stage]) -> Iterable[str]:
    seen = Counter[str]()
    for stage in stages:
        name = stage.name or name_of(unwrap_partial(stage.work, ())[0])
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} #{seen[name]}"


def _is_async(function: Any) -> bool:
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )


def timeout_error(name: str, seconds: float) -> TimeoutError:
    return TimeoutError(f"the stage {name} took more than {seconds:g} s")


def _timed(function: Any, frontend: LoopFrontend, name: str, seconds: float) -> Any:
    async def timed(*args: Any, **keywords: Any) -> Any:
        if results := await frontend.await_at_most(function(*args, **keywords), seconds):
            return results[0]
        raise timeout_error(name, seconds)

    return timed


def _has_own_state(function: Any) -> bool:
    """Whether it is a method of an object, or an object that can be called."""
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    return not isinstance(owner, NoneType | ModuleType | type | np.ufunc)


def _detaching(function: Any, is_async: bool, flattens: bool, keeps_state: bool) -> Any:
    """The function, made to return nothing that it could change while the item goes on.

    A generator runs to its end within the call, and may reuse a buffer for its elements.
    """

    def finish(result: Any, unshared: object) -> Any:
        kind = kind_of(result)
        if flattens and issubclass(kind, Iterable) and not issubclass(kind, _HOLD_ELEMENTS):
            return list(map(copy_arguments, result))
        if not keeps_state or kind in ATOMS:
            return result
        owns_memory = kind is np.ndarray and result.base is None
        is_fresh = owns_memory and sys.getrefcount(result) <= sys.getrefcount(unshared)
        return result if is_fresh else copy_arguments(result)

    def detached(*args: Any, **keywords: Any) -> Any:
        return finish(function(*args, **keywords), object())

    async def detached_async(*args: Any, **keywords: Any) -> Any:
        if inspect.isasyncgen(result := function(*args, **keywords)):
            return [copy_arguments(each) async for each in result]
        return finish(await result, object())

    detached.__name__ = name_of(function)
    return detached_async if is_async else detached
