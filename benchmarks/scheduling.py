"""What scheduling costs, beside its peers: `python benchmarks/scheduling.py [PART ...]`."""

import asyncio
import functools
import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import numpy as np
import trio
from timing import describe_machine, median_seconds, print_header, print_row

import treadle as td


def nothing() -> None:
    pass


def ten_operations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    z = np.maximum(x * 2 + y, 0) - 1
    return np.sqrt(np.abs(z * y + 3)) / 7


@td.pipeline
def gate(x: np.ndarray) -> np.ndarray:
    return (x / (1 + np.exp(-x * 1.5))).astype(np.float16)


def _to_thread() -> tuple[str, Callable[..., Awaitable[Any]]]:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return "trio", trio.to_thread.run_sync
    return "asyncio", asyncio.to_thread


async def calls() -> None:
    loop, to_thread = _to_thread()

    async def many(call: Callable[..., Awaitable[Any]], callers: int, each: int) -> None:
        async def caller() -> None:
            for _ in range(each):
                await call(nothing)

        async with anyio.create_task_group() as tasks:
            for _ in range(callers):
                tasks.start_soon(caller)

    async with td.open_scheduler() as s:
        for callers, each in (50, 40), (1, 500):
            times = await median_seconds(
                {
                    "ours": functools.partial(many, s.run, callers, each),
                    "peer": functools.partial(many, to_thread, callers, each),
                },
                seconds=1,
                rounds=5,
            )
            _report(f"trivial functions, {callers} at once, {loop}", times, callers * each)

        x, y = np.random.default_rng(0).random((2, 1000), np.float32)
        work = td.pipeline(ten_operations)
        for name, ours in ("pipeline", work), ("traced", td.trace(work, x, y)):
            times = await median_seconds(
                {
                    "ours": functools.partial(s.run, ours, x, y),
                    "peer": functools.partial(to_thread, ten_operations, x, y),
                },
                rounds=5,
            )
            _report(f"ten operations on 1,000 elements, {name}, {loop}", times, 1)


def _report(name: str, times: dict[str, float], count: int) -> None:
    ours, peer = times["ours"] / count * 1e6, times["peer"] / count * 1e6
    print_row(name, ours, peer, f"{peer / ours:.2f}x")


def _graph(shape: str, size: int) -> list[tuple[Any, ...]]:
    """For each job, its function and the numbers of the jobs that it takes."""
    if shape == "chain":
        return [(int,), *((abs, index) for index in range(size - 1))]
    if shape == "fan-out":
        return [(int,), *[(abs, 0)] * (size - 1)]
    leaves = (size + 1) // 2
    return [*[(int,)] * leaves, *((operator.add, 2 * i, 2 * i + 1) for i in range(leaves - 1))]


async def interfaces() -> None:
    """`x * 2 + 1` on 16 KiB."""
    work, x = td.pipeline(lambda x: x * 2 + 1), np.ones(4096, np.float32)

    async def submitted() -> None:
        await (await s.submit(work, x)).result()

    async def mapped() -> None:
        async with s.map(work, [x] * 100) as results:
            async for _ in results:
                pass

    async def blocking() -> None:
        other.run(work, x)

    async def unavoidable() -> None:
        work.record((x,), {})
        await (asyncio.sleep(0) if loop == "asyncio" else trio.lowlevel.checkpoint())

    loop, _ = _to_thread()
    async with td.open_scheduler() as s:
        with td.BlockingScheduler() as other:
            rivals = {
                "`run`": functools.partial(s.run, work, x),
                "a graph": functools.partial(s.run, td.trace(work, x), x),
                "`submit` and `result`": submitted,
                "`out=`": functools.partial(s.run, work, x, out=x.copy()),
                "an allocated handle": functools.partial(
                    s.run, work, s.memory.allocate(4096, "f4")
                ),
                "an imported handle": functools.partial(s.run, work, s.memory.import_(x)),
                "`map`, an item": mapped,
                "`BlockingScheduler`": blocking,
                "the body and a turn of the loop, alone": unavoidable,
            }
            await median_seconds(rivals, seconds=0.1)  # meanwhile, the kernels are built
            times = await median_seconds(rivals, seconds=0.25, rounds=5)
    times["`map`, an item"] /= 100
    print_header(f"a small pipeline, {loop}", "µs", "over `run`")
    for name, seconds in times.items():
        print_row(name, seconds * 1e6, f"{seconds / times['`run`']:.2f}x")


async def graphs() -> None:
    import dask.threaded

    async def ours(graph: list[tuple[Any, ...]]) -> None:
        jobs: list[td.Job[Any]] = []
        for function, *needs in graph:
            jobs.append(await s.submit(function, *[jobs[need] for need in needs]))
        for job in reversed(jobs):
            if not job.done:
                await job.wait()

    async def peer(graph: list[tuple[Any, ...]], wanted: list[str]) -> None:
        tasks = {
            f"t{i}": (f, *[f"t{need}" for need in needs]) for i, (f, *needs) in enumerate(graph)
        }
        dask.threaded.get(tasks, wanted)

    async with td.open_scheduler() as s:
        for shape in "chain", "fan-out", "tree":
            graph = _graph(shape, 10_000)
            wanted = range(1 if shape == "fan-out" else len(graph) - 1, len(graph))
            rivals = {
                "ours": functools.partial(ours, graph),
                "peer": functools.partial(peer, graph, [f"t{index}" for index in wanted]),
            }
            times = await median_seconds(rivals, seconds=0, rounds=2)
            _report(f"10,000 jobs, {shape}, against Dask", times, len(graph))
            rivals = {"ours": functools.partial(ours, _graph(shape, 100_000))}
            large = await median_seconds(rivals, seconds=0, rounds=1)
            print_row(f"100,000 jobs, {shape}", large["ours"] * 10, "", "")


async def overlap() -> None:
    """One single-threaded kernel beside one single-threaded function, so they share no core."""
    source = """kernel void spin(global const uint *x, long rounds, global uint *y) {
        uint value = *x;
        for (long i = 0; i < rounds; i++) value = value * value + (uint)i;
        *y = value;
    }"""
    spin = td.workload(infer=lambda x, _: x, opencl=td.Kernel(source, "spin"))
    seed, angles = np.ones(1, np.uint32), np.linspace(0, 1, 10_000)

    def compute(rounds: int) -> None:
        np.sin(np.broadcast_to(angles, (rounds, angles.size)), out=scratch[:rounds])

    async def both() -> None:
        for job in await s.submit(spin, seed, spins), await s.submit(compute, sines):
            await job.result()

    scratch = np.lib.stride_tricks.as_strided(angles.copy(), (1 << 20, angles.size), (0, 8))
    async with td.open_scheduler() as s:
        spins, sines = 2_000_000, 200
        rivals = {"kernel": lambda: s.run(spin, seed, spins), "pool": lambda: s.run(compute, sines)}
        times = await median_seconds(rivals)
        spins, sines = int(spins * 0.1 / times["kernel"]), int(sines * 0.1 / times["pool"])
        times = await median_seconds(rivals | {"both": both}, seconds=0.6)
    longer = max(times["kernel"], times["pool"])
    print_header("two devices, ms", "the kernel", "the function", "both", "over the longer")
    print_row("", *(each * 1e3 for each in times.values()), f"{times['both'] / longer:.2f}x")


async def placement() -> None:
    async with td.open_scheduler() as s:
        names = [device.name for device in s.devices]
        print_header("placement, µs", "default", *names, "over the best")
        for nbytes in (1 << power for power in (10, 13, 16, 18, 20, 22, 25, 28)):
            x = np.random.default_rng(0).random(nbytes // 4, np.float32)
            rivals = {
                name: functools.partial(s.run, gate, x, device=name) for name in [None, *names]
            }
            for _ in range(3):
                for call in rivals.values():
                    await call()
            times = await median_seconds(rivals, seconds=0.25, rounds=5)
            ratio = times[None] / min(times[name] for name in names)
            print_row(f"{nbytes >> 10:,} KiB", *(t * 1e6 for t in times.values()), f"{ratio:.2f}x")


async def first_call() -> None:
    print_header("first call with cold caches, ms", "Treadle", "NumPy", "1.5 x NumPy + 5")
    for nbytes in 1 << 12, 1 << 20, 1 << 26:
        with tempfile.TemporaryDirectory() as cache:
            names = "XDG_CACHE_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"
            command = [sys.executable, __file__, "--first-call", str(nbytes)]
            subprocess.run(command, env=os.environ | dict.fromkeys(names, cache), check=True)


async def _one_first_call(nbytes: int) -> None:
    x = np.random.default_rng(0).random(nbytes // 4, np.float32)
    async with td.open_scheduler() as s:
        start = time.perf_counter()
        gate(x)
        middle = time.perf_counter()
        await s.run(gate, x)
        ours, peer = (time.perf_counter() - middle) * 1e3, (middle - start) * 1e3
    print_row(f"{nbytes >> 10:,} KiB", ours, peer, 1.5 * peer + 5)


async def latency() -> None:
    await _latency(["cpu"])
    await _latency(["cpu", "opencl"])


async def _latency(names: list[str]) -> None:
    large, small = np.ones(1 << 24, np.float32), np.ones(1 << 16, np.float32)
    lags: list[float] = []

    async def saturate(device: str) -> None:
        while True:
            await s.run(gate, large, device=device, priority=td.Priority.LOW)

    async def tick() -> None:
        while True:
            start = time.perf_counter()
            await trio.sleep(0.001)
            lags.append(time.perf_counter() - start - 0.001)

    print_header(f"while LOW pipelines saturate {' and '.join(names)}, ms", "median", "p99")
    async with td.open_scheduler() as s, trio.open_nursery() as nursery:
        for name in names:
            await s.run(gate, small, device=name)
            await s.run(gate, large, device=name)
        for name in names * 4:
            nursery.start_soon(saturate, name)
        nursery.start_soon(tick)
        for device in None, *names[1:]:
            waits: list[float] = []
            for _ in range(1000):
                await trio.sleep(0.002)
                start = time.perf_counter()
                await s.run(gate, small, device=device, priority=td.Priority.HIGH)
                waits.append(time.perf_counter() - start)
            print_row(
                f"a HIGH job of 256 KiB, device={device}", *np.percentile(waits, [50, 99]) * 1e3
            )
        nursery.cancel_scope.cancel()
    print_row("loop lag", *np.percentile(lags, [50, 99]) * 1e3)


PARTS = {
    part.__name__: part
    for part in (calls, interfaces, graphs, overlap, placement, first_call, latency)
}


def main(names: list[str]) -> None:
    if names[:1] == ["--first-call"]:
        trio.run(_one_first_call, int(names[1]))
        return
    print(describe_machine())
    for name in names or PARTS:
        if name in ("calls", "graphs"):
            print_header("µs a job", "Treadle", "peer", "speed-up")
        trio.run(PARTS[name])
        if name in ("calls", "interfaces"):
            asyncio.run(PARTS[name]())


if __name__ == "__main__":
    main(sys.argv[1:])
