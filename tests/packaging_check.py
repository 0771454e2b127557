"""A user's program. `make package` type-checks it against an installed Treadle, then runs it."""

from typing import assert_type

import numpy as np
import numpy.typing as npt
import trio

import treadle as td

Floats = npt.NDArray[np.float32]


@td.pipeline
def halve(x: Floats) -> Floats:
    return x / np.float32(2)


async def main() -> None:
    x = np.ones(1 << 20, np.float32)
    async with td.open_scheduler() as s:
        job = assert_type(await s.submit(halve, x, device="opencl"), td.Job[Floats])
        assert assert_type(await job.result(), Floats).sum() == 1 << 19
        assert assert_type(await s.run(len, job), int) == 1 << 20
        async with s.map(halve, [x], outcomes=True) as outcomes:
            async for outcome in outcomes:
                assert assert_type(outcome.value, Floats | None) is not None
        async with assert_type(s.memory.import_(x), td.ITensorHandle) as handle:
            assert (await handle[:2].export()).shape == (2,)
    with td.BlockingScheduler() as blocking:
        assert assert_type(blocking.submit(halve, x).result(), Floats)[0] == 0.5


trio.run(main)
