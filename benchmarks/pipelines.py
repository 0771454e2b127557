"""Pipelines from NumPy arrays to NumPy arrays, with default options, beside NumPy and the peers.

Every result is checked, and the cases that we lose stay in the table.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import trio
from cases import CASES, CLASSICS, Case, check, pipeline_of
from timing import describe_machine, geometric_mean, median_seconds, print_header, print_row

import treadle as td
from treadle.machine import usable_cores

SIZES = {"64K": 64 << 10, "4M": 4 << 20, "256M": 256 << 20}


def awaitable(call: Callable[[], Any]) -> Callable[[], Awaitable[Any]]:
    async def wrapper() -> Any:
        return call()

    return wrapper


async def warm_up(s: td.Scheduler, work: Any, arrays: tuple[Any, ...]) -> None:
    """Waits for the builds, as the peers' compilation is waited for, and lets placement measure."""
    for device in s.devices:
        await s.run(work, *arrays, device=device.name)
    for _ in range(8):
        await s.run(work, *arrays)


def copy_bandwidth() -> float:
    """Bytes read and written a second, when every core copies."""
    source, target = np.ones((2, usable_cores(), (512 << 20) // usable_cores()), np.uint8)
    times: list[float] = []
    with ThreadPoolExecutor(usable_cores()) as threads:
        for _ in range(5):
            start = time.perf_counter()
            list(threads.map(np.copyto, target, source))
            times.append(time.perf_counter() - start)
    return 2 * source.nbytes / min(times)


async def against_numpy(s: td.Scheduler, sizes: list[tuple[Case, int]], title: str) -> None:
    print_header(title, "Treadle, ms", "NumPy, ms", "speed-up", "ran on")
    ratios: list[float] = []
    for case, nbytes in sizes:
        work, arrays = pipeline_of(case), case.arguments(nbytes)
        await warm_up(s, work, arrays)
        check(case.name, await s.run(work, *arrays), np.asarray(work(*arrays)))
        rivals = {"ours": functools.partial(s.run, work, *arrays), "numpy": _numpy(work, arrays)}
        times = await median_seconds(rivals, rounds=2)
        ratios.append(times["numpy"] / times["ours"])
        where = await _where(s, work, arrays)
        print_row(case.name, times["ours"] * 1e3, times["numpy"] * 1e3, f"{ratios[-1]:.1f}x", where)
    print_row("geometric mean", "", "", f"{geometric_mean(ratios):.1f}x", "")


async def against_peers(s: td.Scheduler, cases: list[Case], sizes: list[str], gpu: bool) -> None:
    import peers

    bandwidth = copy_bandwidth()
    print(f"Copying on every core moves {bandwidth / 1e9:.0f} GB/s, read and written.")
    for size in sizes:
        columns = "Treadle, ms", "fastest peer", "ms", "over it", "over NumPy", "of copy speed"
        print_header(f"{size}iB", *columns, "ran on")
        over_peer: list[float] = []
        over_numpy: list[float] = []
        for case in cases:
            work, arrays = pipeline_of(case), case.arguments(SIZES[size])
            await warm_up(s, work, arrays)
            calls = (peers.on_gpu if gpu else peers.on_cpu)(case, arrays)
            rivals = {name: awaitable(call) for name, call in calls.items()}
            rivals["ours"] = functools.partial(s.run, work, *arrays)
            expected = np.asarray(work(*arrays))
            for name, call in rivals.items():
                check(f"{case.name} in {name}", await call(), expected)
            times = await median_seconds(rivals, seconds=0.2, rounds=2)
            numpy = (await median_seconds({"": _numpy(work, arrays)}, 0.05, rounds=1))[""]
            ours, best = times["ours"], min(calls, key=times.__getitem__)
            over_peer.append(times[best] / ours)
            over_numpy.append(numpy / ours)
            traffic = sum(each.nbytes for each in (*arrays, expected))
            ratios = f"{over_peer[-1]:.2f}x", f"{over_numpy[-1]:.1f}x"
            share, where = f"{traffic / ours / bandwidth:.0%}", await _where(s, work, arrays)
            print_row(case.name, ours * 1e3, best, times[best] * 1e3, *ratios, share, where)
        means = f"{geometric_mean(over_peer):.2f}x", f"{geometric_mean(over_numpy):.1f}x"
        print_row("geometric mean", "", "", "", *means, "", "")


def _numpy(work: Any, arrays: tuple[np.ndarray, ...]) -> Callable[[], Awaitable[Any]]:
    return awaitable(lambda: np.asarray(work(*arrays), order="C"))


async def _where(s: td.Scheduler, work: Any, arrays: tuple[np.ndarray, ...]) -> str:
    with s.profile() as profile:
        await s.run(work, *arrays)
    return ", ".join(sorted({event.device for event in profile.events if event.kind == "compute"}))


async def main(options: argparse.Namespace) -> None:
    cases = [CASES[name] for name in options.cases]
    async with contextlib.AsyncExitStack() as stack:
        devices = [td.Cpu()] if options.part == "pool" else None
        s = await stack.enter_async_context(td.open_scheduler(devices))
        print(describe_machine(), *s.devices, sep="\n")
        if options.part == "classics":
            await against_numpy(s, [(CASES[name], n) for name, n in CLASSICS.items()], "pipeline")
        elif options.part == "pool":
            for size in options.sizes:
                await against_numpy(s, [(case, SIZES[size]) for case in cases], f"{size}iB")
        else:
            await against_peers(s, cases, options.sizes, options.gpu)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        nargs="?",
        default="peers",
        choices=["peers", "classics", "pool"],
        help="all cases against the peers; five against NumPy; or all on the pool alone",
    )
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--gpu", action="store_true", help="run the peers on the GPU")
    trio.run(main, parser.parse_args())
