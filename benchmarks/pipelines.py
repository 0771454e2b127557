"""Pipelines from NumPy arrays to NumPy arrays, with default options, beside NumPy and the peers.

Every result is checked, and the cases that we lose stay in the table.
"""

import argparse
import contextlib
import functools
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
import trio
from cases import CASES, CLASSICS, Case, check, pipeline_of
from timing import describe_machine, geometric_mean, median_seconds, print_header, print_row

import treadle as td
from treadle.devices.cpu.native.native_step import NativeStep
from treadle.runtime.limits import usable_cores

SIZES = {"64K": 64 << 10, "512K": 512 << 10, "4M": 4 << 20, "256M": 256 << 20}
_CACHED_BYTES = 16 << 20
_IDLE_SECONDS = 0.002
#: Where there is a GPU, it is listed first.
GPU = "opencl:0"


def awaitable(call: Callable[[], Any]) -> Callable[[], Awaitable[Any]]:
    async def wrapper() -> Any:
        return call()

    return wrapper


async def warm_up(call: Callable[..., Awaitable[Any]], devices: Sequence[str]) -> None:
    """Waits for the builds, as the peers' compilation is waited for, and lets placement measure."""
    for device in devices:
        await call(device=device)
    for _ in range(8):
        await call()
        await trio.sleep(0.004)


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


@contextlib.contextmanager
def one_busy_core() -> Generator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


async def against_numpy(
    s: td.Scheduler, sizes: list[tuple[Case, int]], title: str, device: str | None = None
) -> None:
    print_header(title, "Treadle, ms", "NumPy, ms", "speed-up", "ran on")
    ratios: list[float] = []
    for case, nbytes in sizes:
        work, arrays = pipeline_of(case), case.arguments(nbytes)
        ours = functools.partial(s.run, work, *arrays, device=device)
        await warm_up(ours, [device or "cpu"])
        check(case.name, await ours(), np.asarray(work(*arrays)))
        times = await median_seconds({"ours": ours, "numpy": _numpy(work, arrays)}, rounds=1)
        ratios.append(times["numpy"] / times["ours"])
        where, _ = await _computing(s, ours)
        print_row(case.name, times["ours"] * 1e3, times["numpy"] * 1e3, f"{ratios[-1]:.1f}x", where)
    print_row("geometric mean", "", "", f"{geometric_mean(ratios):.1f}x", "")


async def against_peers(s: td.Scheduler, cases: list[Case], sizes: list[str], gpu: bool) -> None:
    print(f"Copying on every core moves {copy_bandwidth() / 1e9:.0f} GB/s, read and written.")
    for size in sizes:
        others = ["held to the GPU"] if gpu else ["after 2 ms idle", "beside a busy core", "floor"]
        columns = "Treadle, µs", "computing", "on", "fastest peer", "µs", "`run`", "`map`"
        print_header(f"{size}iB", *columns, *others, "over NumPy")
        ratios = [await _one_case(s, case, SIZES[size], gpu) for case in cases]
        for name, summary in ("geometric mean", geometric_mean), ("worst", min):
            cells = (f"{summary(column):.2f}x" for column in zip(*ratios, strict=True))
            print_row(name, *[""] * 5, *cells)


async def _one_case(s: td.Scheduler, case: Case, nbytes: int, gpu: bool) -> list[float]:
    """Prints its row, and returns the ratios in it: each is our speed over the fastest peer's."""
    import peers

    work, arrays = pipeline_of(case), case.arguments(nbytes)
    ours = functools.partial(s.run, work, *arrays)
    await warm_up(ours, ["cpu", *[GPU] * gpu])
    calls = (peers.on_gpu if gpu else peers.on_cpu)(case, arrays)
    rivals = {name: awaitable(call) for name, call in calls.items()} | {"ours": ours}
    expected = np.asarray(work(*arrays))
    for name, call in rivals.items():
        check(f"{case.name} in {name}", await call(), expected)
    # Large items must differ, or jobs would share the cache, which the peers' calls can't.
    is_large = nbytes > _CACHED_BYTES
    items = [case.arguments(nbytes), arrays] * 2 if is_large else [arrays] * 32
    ways = {"map": functools.partial(mapped, s, work, items)}
    if gpu:
        ways["held"] = functools.partial(ours, device=GPU)
    for name, call in ways.items():
        check(f"{case.name}, {name}", await call(), expected)
    times = await median_seconds(rivals | ways, seconds=0.06, rounds=1 if is_large else 3)
    times |= await median_seconds({"numpy": _numpy(work, arrays)}, 0.01, rounds=1)
    best = min(calls, key=times.__getitem__)
    where, computing = await _computing(s, ours)
    ratios = [times[best] / times["ours"], times[best] * len(items) / times["map"]]
    if gpu:
        ratios.append(times[best] / times["held"])
    else:
        close = {name: call for name, call in rivals.items() if times[name] <= 3 * times[best]}
        close["ours"] = ours
        idle = await median_seconds(close, seconds=0.05, rounds=1, pause=_IDLE_SECONDS)
        with one_busy_core():
            await trio.sleep(0.02)
            crowded = await median_seconds(close, seconds=0.06, rounds=1 if is_large else 2)
        for each in idle, crowded:
            ours_seconds = each.pop("ours")
            ratios.append(min(each.values()) / ours_seconds)
        ratios.append(times[best] / (computing + await _unavoidable(work, arrays)))
    ratios.append(times["numpy"] / times["ours"])
    cells = times["ours"] * 1e6, computing * 1e6, where, best, times[best] * 1e6
    print_row(case.name, *cells, *(f"{ratio:.2f}x" for ratio in ratios))
    return ratios


async def _unavoidable(work: Any, arrays: tuple[np.ndarray, ...]) -> float:
    """What a call takes with no scheduler and no kernel: its body, and one turn of the loop."""

    async def call() -> None:
        work.record(arrays, {})
        await trio.lowlevel.checkpoint()

    return (await median_seconds({"": call}, seconds=0.01, rounds=1))[""]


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
    # A profile's events cost as much as a short kernel, so those are timed where they are called.
    calls: list[list[float]] = []

    def timed(*args: Any, run: Any = NativeStep.run) -> Any:
        start = time.perf_counter()
        rest = run(*args)
        calls[-1].append(time.perf_counter() - start if rest is None else math.inf)
        return rest

    with mock.patch.object(NativeStep, "run", timed):
        for _ in range(50 * (span < 1e-3)):
            calls.append([])
            await call()
    inline = [sum(each) for each in calls if each]
    return where, min(span, statistics.median(inline or [span]))


async def main(options: argparse.Namespace) -> None:
    async with td.open_scheduler() as s:
        print(describe_machine(), s, sep="\n")
        if options.part == "classics":
            sizes = [(CASES[name], n) for name, n in CLASSICS.items()]
            await against_numpy(s, sizes, "pipeline", options.device)
        else:
            await against_peers(
                s, [CASES[name] for name in options.cases], options.sizes, options.gpu
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part",
        nargs="?",
        default="peers",
        choices=["peers", "classics"],
        help="all cases against the peers, or five against NumPy",
    )
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--gpu", action="store_true", help="run the peers on the GPU")
    parser.add_argument("--device", help="where the five run")
    trio.run(main, parser.parse_args())
