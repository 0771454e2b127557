"""Functions that hold the GIL, in worker processes, against `ProcessPoolExecutor`.

Both run under asyncio with a worker for each core, for some concurrent callers. Meanwhile a task
that sleeps for a millisecond at a time measures how late the loop wakes it.
"""

import argparse
import asyncio
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from timing import describe_machine, print_header, print_row

import treadle as td
from treadle.runtime.limits import usable_cores

NAP = 0.001


def count(steps):
    total = 0
    for step in range(steps):
        total += step * step % 7
    return total


def count_and_negate(x):
    count(20_000)
    return np.negative(x)


async def watch_loop(lags):
    while True:
        start = time.perf_counter()
        await asyncio.sleep(NAP)
        lags.append(time.perf_counter() - start - NAP)


async def calls_per_second(call, callers, seconds):
    async def keep_calling():
        done = 0
        while not done or time.perf_counter() < start + seconds:
            await call()
            done += 1
        return done

    start = time.perf_counter()
    done = await asyncio.gather(*(keep_calling() for _ in range(callers)))
    return sum(done) / (time.perf_counter() - start)


async def compare(name, rivals, callers, seconds, rounds=7):
    """They take turns, so that the machine's noise falls on both alike."""
    rates, lags = [[] for _ in rivals], [[] for _ in rivals]
    for _ in range(rounds):
        for call, own_rates, own_lags in zip(rivals, rates, lags, strict=True):
            await calls_per_second(call, callers, 0)
            watcher = asyncio.create_task(watch_loop(own_lags))
            own_rates.append(await calls_per_second(call, callers, seconds / rounds))
            watcher.cancel()
    ours, theirs = map(statistics.median, rates)
    p99 = [float(np.percentile(each, 99)) * 1e3 for each in lags]
    print_row(name, callers, ours, theirs, f"{ours / theirs:.2f}x", *p99)


async def main(seconds):
    cores, loop = usable_cores(), asyncio.get_running_loop()
    large = np.ones(1 << 23)
    cases = [
        ("an empty loop", count, 0, 1),
        ("an empty loop", count, 0, 4 * cores),
        ("2,000 steps", count, 2_000, 4 * cores),
        ("20,000 steps", count, 20_000, 4 * cores),
        ("200,000 steps", count, 200_000, 4 * cores),
        ("20,000 steps, 64 MiB in and out", count_and_negate, large, 1),
        ("20,000 steps, 64 MiB in and out", count_and_negate, large, min(cores, 4)),
    ]
    print(describe_machine())
    print_header(
        "function", "callers", "calls/s", "executor's", "ratio", "p99 lag, ms", "executor's"
    )
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as executor:
        async with td.open_scheduler() as s:
            for name, function, argument, callers in cases:
                ours = functools.partial(s.run, function, argument, device="process")
                theirs = functools.partial(loop.run_in_executor, executor, function, argument)
                await compare(name, [ours, theirs], callers, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each rival in each row")
    asyncio.run(main(parser.parse_args().seconds))
