"""Says what a job would do, without running it."""

import functools
from typing import Any

import numpy as np

from ..errors import ValidationError
from .core import Core, unwrap_partial
from .intake import resolve
from .job import BaseJob, ticket_of
from .leaves import map_leaves
from .options import Options
from .pipeline_job import PipelineJob
from .planning.explanation import Explanation, explain_call, explain_plan
from .tensors import Pending


async def explain(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Explanation:
    core.check_caller()
    core.system.check_open()
    await core.frontend.checkpoint()
    if type(work) is functools.partial:
        function, args, keywords = unwrap_partial(work, args)
        work = functools.partial[Any](function, **map_leaves(keywords, _known))
    job, intake = core.prepare(work, map_leaves(args, _known), options, keeps=False)
    pool = options.choice.pool
    if not isinstance(job, PipelineJob):
        assert pool is not None
        return explain_call(job.name, pool, "a plain function")
    if job.recording is None and job.fallback is None and intake and not intake.needs:
        job.record_late()  # work that reads its arguments' values has put it off
    if job.fallback is not None:
        plain, why = job.fallback
        return explain_call(job.name, plain.pool, f"a plain function, because of {why}")
    call = job.recording
    if call is None:
        raise ValidationError(
            "an argument is a job whose result has no shape yet: wait for it first"
        )
    call.tensors = [_stand_in(tensor) for tensor in call.tensors]
    if pool := job.inline_pool():
        return explain_call(job.name, pool, "inline with NumPy, which costs less than a hand-off")

    choice = options.choice
    if choice.is_free:
        choice = core.planner.free_choice(core.placement.retired)
    request = call.dataflow, job.survey().ports, choice
    await core.frontend.wait(planning := core.system.background.call(core.planner.plan, *request))
    contest = planning.unwrap()
    best = core.placement.choose(contest)
    rivals = [
        (each.plan, core.placement.why(each)) for each in contest.entrants if each is not best
    ]
    basis = "the earliest finish" if rivals else "the only choice"
    why = f"{basis if choice.is_free else 'as device= asks'}; {core.placement.why(best)}"
    return explain_plan(job.name, best.plan, why, rivals, core.pool)


def _known(leaf: Any) -> Any:
    """A finished job's result, whose type the recorder can see."""
    if isinstance(leaf, BaseJob):
        ticket, _ = ticket_of(leaf)
        if ticket.completion.done and ticket.failure is None:
            return resolve(leaf)
    return leaf


def _stand_in(tensor: Any) -> Any:
    """Where a result will be isn't known before it exists, so assume the host."""
    return np.empty(tensor.info.shape, tensor.info.dtype) if isinstance(tensor, Pending) else tensor
