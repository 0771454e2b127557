"""Says what a job would do, without running it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ValidationError
from ..runtime.completion import carry_on, spawn
from ..workloads.ir.dataflow import Call
from .core import Core, unwrap_partial
from .jobs.arguments import resolve
from .jobs.job import BaseJob, state_of
from .jobs.pipeline_job import PipelineJob
from .leaves import map_leaves
from .options import Options
from .planning.explanation import Explanation, explain_call, explain_plan
from .tensors import Pending


async def explain(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Explanation:
    core.check_caller()
    core.system.check_open()
    await core.frontend.checkpoint()
    if type(work) is functools.partial:
        function, args, keywords = unwrap_partial(work, args)
        work = functools.partial[Any](function, **map_leaves(keywords, _known))
    job = core.prepare(work, map_leaves(args, _known), options, keeps=False, explains=True)
    executor = options.choice.executor
    if not isinstance(job, PipelineJob):
        assert executor is not None
        return explain_call(job.name, executor, "a plain function")
    if (ended := job.start_explaining()) is not None:
        await core.frontend.wait(ended, job.stop_explaining)
        assert job.body is not None
        await core.frontend.wait(spawn(job.body.close(succeeded=False)), carry_on)
        job.body.raise_error()
    if job.plain is not None:
        plain, why = job.plain
        return explain_call(job.name, plain.executor, f"a plain function, because of {why}")
    if (call := job.recording) is None:
        raise ValidationError(
            "an argument is a job whose result has no shape yet: wait for it first"
        )
    last = await _explain_segment(core, job, call, job.outs)
    if job.body is None or not (job.body.stops or job.plain_choice):
        return last
    lines = [job.plain_choice] if job.plain_choice else []
    for stop, count in job.body.stops.items():
        if (segment := job.body.segments.get(stop)) is not None:
            lines += (await _explain_segment(core, job, segment, ())).lines
        where, is_cut = stop
        lines.append(f"{'cut' if is_cut else 'break'} at {where}" + f" (x{count})" * (count > 1))
    return Explanation(job.name, last.plan, [*lines, *last.lines])


async def _explain_segment(
    core: Core, job: PipelineJob, call: Call, outs: Sequence[Any]
) -> Explanation:
    if not call.dataflow.roots:
        return Explanation(job.name, None, [])
    call.tensors = [_stand_in(tensor) for tensor in call.tensors]
    choice = job.choice
    if not isinstance(found := core.expansions.resolve(call, choice), Call):
        await core.frontend.wait(found)
    call = found if isinstance(found, Call) else found.unwrap()
    if choice.is_free:
        choice = core.planner.free_choice(core.placement.retired)
    _, ports = core.binder.bind(call, outs, keeps_results=False)
    plans = core.planner.plans(call.dataflow, ports, choice)
    await core.frontend.wait(planning := plans.plan())
    planning.unwrap()
    assert plans.compiled is not None
    best = core.placement.choose(plans.compiled)
    rivals = [
        (each.plan, core.placement.why(each)) for each in plans.compiled.all if each is not best
    ]
    basis = "the earliest finish" if rivals else "the only choice"
    why = f"{basis if choice.is_free else 'as device= asks'}; {core.placement.why(best)}"
    if plans.interim and not (best.plan.is_built or call.dataflow.foreign):
        why += f", and with {plans.interim.plan.executables[0].workload.name} until then"
    return explain_plan(job.name, best.plan, why, rivals, core.pool)


def _known(leaf: Any) -> Any:
    """A finished job's result, whose type the recorder can see."""
    if isinstance(leaf, BaseJob):
        job_state, _ = state_of(leaf)
        if job_state.is_done and job_state.failure is None:
            return resolve(leaf)
    return leaf


def _stand_in(tensor: Any) -> Any:
    """Where a result will be isn't known before it exists, so assume the host."""
    return np.empty(tensor.info.shape, tensor.info.dtype) if isinstance(tensor, Pending) else tensor
