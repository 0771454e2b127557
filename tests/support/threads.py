"""The CPU time that threads use."""

import time

import anyio

from support.frontends import PATIENCE


def cpu_seconds(threads):
    running = [each for each in threads if each.is_alive()]
    return [time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in running]


async def until_idle(threads):
    """Fails unless a tenth of a second passes in which none of them runs at all."""
    with anyio.fail_after(PATIENCE):
        spent = None
        while spent != (spent := cpu_seconds(threads)):
            await anyio.sleep(0.1)
