"""Submitting and running, in the caller's task."""

from threading import get_ident
from typing import Any

from ..runtime.completion import all_of, carry_on
from .core import Core
from .jobs.state import JobState, cancel_together
from .options import Options


async def admit(
    core: Core, work: Any, args: tuple[Any, ...], options: Options, keeps: bool, waits: bool = False
) -> JobState:
    frontend = core.frontend
    if frontend.thread != get_ident():
        core.check_caller()
    if frontend.defers_cancellation:
        await frontend.raise_if_cancelled()
    if not core.admission.try_take():
        await core.admission.take(options.priority, options.wait)
    return core.submit(work, args, options, keeps, waits)


async def submit(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> JobState:
    job_state = await admit(core, work, args, options, True)
    if job_state.reader is not None:
        await _await_reading(core, job_state)
    if core.frontend.is_pause_due():
        try:
            await core.frontend.pause()
        except BaseException:  # the caller will never see this job
            await abandon(core, [job_state])
            raise
    return job_state


async def _await_reading(core: Core, job_state: JobState) -> None:
    """Waits for a body on another thread to read what it captures, and raises its mistakes."""
    reader, job_state.reader = job_state.reader, None
    try:
        await core.frontend.wait(reader.reading)
        if reader.rejection is not None:
            raise reader.rejection
    except BaseException:  # the caller will never see this job
        await abandon(core, [job_state])
        if job_state.failure is not None:
            job_state.take_error()
        raise
    finally:
        reader.rejection = None  # its rejection's traceback holds this frame


async def run(core: Core, work: Any, args: tuple[Any, ...], options: Options) -> Any:
    frontend, pausing = core.frontend, core.pausing
    # Where callers take turns, each one's Python had better overlap another's kernels.
    job_state = await admit(core, work, args, options, False, not pausing)
    try:
        if not job_state.is_done:
            if core.system.open_maps:
                core.system.check_can_wait_for(job_state)
            await frontend.wait(job_state.completion, job_state.cancel)
        elif frontend.is_pause_due() or pausing or frontend.always_pauses:
            pausing.append(None)
            try:
                await frontend.pause()
            finally:
                pausing.pop()
    except BaseException:
        await abandon(core, [job_state])
        raise
    if job_state.failure is not None:
        raise job_state.take_error()
    return job_state.value


async def abandon(core: Core, job_states: list[JobState]) -> None:
    """Cancels jobs, and waits until they have ended even if the caller is cancelled again."""
    cancel_together(job_states)
    await core.frontend.wait(all_of([job_state.completion for job_state in job_states]), carry_on)
