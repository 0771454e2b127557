"""Submitting and running, in the caller's task."""

import time
from threading import get_ident
from typing import Any

from ..runtime.completion import all_of, carry_on
from .core import Core
from .options import Options
from .solo import Solo, is_alone
from .ticket import Ticket, cancel_together


async def admit(
    core: Core, work: Any, args: tuple[Any, ...], options: Options, keeps: bool, waits: bool = False
) -> Ticket:
    if core.frontend.thread != get_ident():
        core.check_caller()
    if core.frontend.defers_cancellation:
        await core.frontend.raise_if_cancelled()
    if not core.admission.try_take():
        await core.admission.take(options.priority, options.wait)
    return core.submit(work, args, options, keeps, waits)


async def submit(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Ticket:
    ticket = await admit(core, work, args, options, True)
    if core.frontend.is_pause_due():
        try:
            if core.pool is not None and core.pool.workers.has_backlog:
                # The loop's own pause lets go of the GIL too briefly for a worker to wake and take
                # it, so a burst of jobs would pile up, and the garbage collector would crawl them.
                time.sleep(1e-5)
            await core.frontend.pause()
        except BaseException:  # the caller will never see this job
            await abandon(core, [ticket])
            raise
    return ticket


async def run(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Any:
    if not is_alone(core, work, args, options):
        return await _run_as_job(core, work, args, options)
    if core.frontend.defers_cancellation:
        await core.frontend.raise_if_cancelled()
    solo = Solo(work, args)
    try:
        if (result := solo.perform(core, options.choice)) is None:
            return await _run_as_job(core, solo, args, options)
    finally:
        if solo.straggler is not None:
            await core.frontend.wait(solo.straggler, carry_on)
    await _let_others_run(core)
    return result


async def _let_others_run(core: Core) -> None:
    core.pausing.append(None)
    try:
        await core.frontend.pause()
    finally:
        core.pausing.pop()


async def _run_as_job(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Any:
    # Where callers take turns, each one's Python had better overlap another's kernels.
    ticket = await admit(core, work, args, options, False, not core.pausing)
    try:
        if ticket.completion.done:
            await _let_others_run(core)
        else:
            if core.system.open_maps:
                core.system.check_can_wait_for(ticket)
            await core.frontend.wait(ticket.completion, ticket.cancel)
    except BaseException:
        await abandon(core, [ticket])
        raise
    if ticket.failure is not None:
        raise ticket.take_error()
    return ticket.value


async def abandon(core: Core, tickets: list[Ticket]) -> None:
    """Cancels jobs, and waits until they have ended even if the caller is cancelled again."""
    cancel_together(tickets)
    await core.frontend.wait(all_of([ticket.completion for ticket in tickets]), carry_on)
