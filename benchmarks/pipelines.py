"""Pipelines from NumPy arrays to NumPy arrays, with default options, beside NumPy and the peers.

Every result is checked, and the cases that we lose stay in the table.
"""

import argparse
import contextlib
import functools
import statistics
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import trio
from cases import CASES, CLASSICS, Case, check, pipeline_of
from timing import describe_machine, geometric_mean, median_seconds, print_header, print_row

import treadle as td
from treadle.runtime.limits import usable_cores

SIZES = {"64K": 64 << 10, "4M": 4 << 20, "256M": 256 << 20}
_CACHED_BYTES = 16 << 20
#: Where there is a GPU, it is listed first.
GPU = "opencl:0"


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


async def mapped(s: td.Scheduler, work: Any, items: list[tuple[Any, ...]]) -> Any:
    """The last result of a stream."""
    is_spread, last = len(items[0]) > 1, None
    stage = td.pipeline(lambda item: work(*item)) if is_spread else work
    async with s.map(stage, items if is_spread else [each for (each,) in items]) as results:
        async for result in results:
            last = result
    return last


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


async def bare_launch() -> float:
    """Seconds for an empty kernel in plain pyopencl, on the best device, and a turn of trio."""
    from treadle.devices.opencl.discovery import choose
    from treadle.devices.opencl.driver import cl
    from treadle.devices.opencl.quirks.waiting import spin_until

    context = cl.Context([choose(None)[0].device])
    queue = cl.CommandQueue(context)
    kernel = cl.Kernel(cl.Program(context, "kernel void empty() {}").build(), "empty")
    times: list[float] = []
    for _ in range(500):
        sum(range(5000))  # a caller's own Python, during which the driver's threads fall asleep
        start = time.perf_counter()
        event = cl.enqueue_nd_range_kernel(queue, kernel, (64,), (1,))
        queue.flush()
        spin_until(event, 10)
        await trio.lowlevel.checkpoint()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def against_numpy(
    s: td.Scheduler, sizes: list[tuple[Case, int]], title: str, device: str | None = None
) -> None:
    print_header(title, "Treadle, ms", "NumPy, ms", "speed-up", "ran on")
    ratios: list[float] = []
    for case, nbytes in sizes:
        work, arrays = pipeline_of(case), case.arguments(nbytes)
        ours = functools.partial(s.run, work, *arrays, device=device)
        await warm_up(s, work, arrays)
        check(case.name, await ours(), np.asarray(work(*arrays)))
        times = await median_seconds({"ours": ours, "numpy": _numpy(work, arrays)}, rounds=1)
        ratios.append(times["numpy"] / times["ours"])
        where, _ = await _computing(s, ours)
        print_row(case.name, times["ours"] * 1e3, times["numpy"] * 1e3, f"{ratios[-1]:.1f}x", where)
    print_row("geometric mean", "", "", f"{geometric_mean(ratios):.1f}x", "")


async def against_peers(s: td.Scheduler, cases: list[Case], sizes: list[str], gpu: bool) -> None:
    import peers

    bandwidth = copy_bandwidth()
    print(f"Copying on every core moves {bandwidth / 1e9:.0f} GB/s, read and written.")
    launch = await bare_launch()
    print(f"A bare launch and a turn of the loop take {launch * 1e6:.0f} µs.")
    for size in sizes:
        columns = "Treadle, ms", "computing", "on", "of copy speed", "fastest peer", "ms", "over it"
        others = ["`map`, over it", "over NumPy", *["held to the GPU, over it"] * gpu]
        print_header(f"{size}iB", *columns, *others)
        ratios: list[list[float]] = []
        bounds: list[tuple[float, ...]] = []
        for case in cases:
            work, arrays = pipeline_of(case), case.arguments(SIZES[size])
            await warm_up(s, work, arrays)
            calls = (peers.on_gpu if gpu else peers.on_cpu)(case, arrays)
            rivals = {name: awaitable(call) for name, call in calls.items()}
            rivals["ours"] = functools.partial(s.run, work, *arrays)
            if gpu:
                rivals["held"] = functools.partial(s.run, work, *arrays, device=GPU)
            expected = np.asarray(work(*arrays))
            for name, call in rivals.items():
                check(f"{case.name} in {name}", await call(), expected)
            # Large items must differ, or jobs would share the cache, which the peers' calls can't.
            if SIZES[size] > _CACHED_BYTES:
                items = [*(case.arguments(SIZES[size]) for _ in range(3)), arrays]
            else:
                items = [arrays] * 32
            rivals["map"] = functools.partial(mapped, s, work, items)
            check(f"{case.name} in a stream", await rivals["map"](), expected)
            times = await median_seconds(rivals, seconds=0.16, rounds=1 if gpu else 2)
            times |= await median_seconds(
                {"numpy": _numpy(work, arrays)}, 0.05, rounds=1 if gpu else 3
            )
            ours, best = times["ours"], min(calls, key=times.__getitem__)
            ratios.append(
                [times[best] / ours, times[best] * len(items) / times["map"], times["numpy"] / ours]
            )
            if gpu:
                ratios[-1].append(times[best] / times["held"])
            share = sum(each.nbytes for each in (*arrays, expected)) / ours / bandwidth
            where, computing = await _computing(s, rivals["ours"])
            bounds.append(tuple(times[each] / (computing + launch) for each in (best, "numpy")))
            cells = ours * 1e3, computing * 1e3, where, f"{share:.0%}", best
            print_row(case.name, *cells, times[best] * 1e3, *(f"{x:.2f}x" for x in ratios[-1]))
        means = (f"{geometric_mean(column):.2f}x" for column in zip(*ratios, strict=True))
        print_row("geometric mean", *[""] * 6, *means)
        over_peer, over_numpy = map(geometric_mean, zip(*bounds, strict=True))
        print(
            f"\nOur kernels and a bare launch would be {over_peer:.2f}x the fastest peer"
            f" (at worst {min(bounds)[0]:.2f}x), and {over_numpy:.1f}x NumPy."
        )


def _numpy(work: Any, arrays: tuple[np.ndarray, ...]) -> Callable[[], Awaitable[Any]]:
    return awaitable(lambda: np.asarray(work(*arrays), order="C"))


async def _computing(s: td.Scheduler, call: Callable[[], Awaitable[Any]]) -> tuple[str, float]:
    """Where a call computes, and for how long: the floor of any scheduler with these kernels."""
    runs: list[tuple[float, str]] = []
    for _ in range(5):
        with s.profile() as profile:
            await call()
        events = [event for event in profile.events if event.kind == "compute"]
        span = max(event.end for event in events) - events[0].start
        runs.append((span, ", ".join(sorted({event.device for event in events}))))
    span, where = min(runs)
    return where, span


async def main(options: argparse.Namespace) -> None:
    cases = [CASES[name] for name in options.cases]
    async with contextlib.AsyncExitStack() as stack:
        devices = [td.Cpu()] if options.part == "pool" else None
        s = await stack.enter_async_context(td.open_scheduler(devices))
        print(describe_machine(), *s.devices, sep="\n")
        if options.part == "classics":
            await against_numpy(
                s,
                [(CASES[name], n) for name, n in CLASSICS.items()],
                "pipeline",
                GPU if options.gpu else None,
            )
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
    parser.add_argument("--gpu", action="store_true", help="run the peers, or the five, on the GPU")
    trio.run(main, parser.parse_args())
