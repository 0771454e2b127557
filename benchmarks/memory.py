"""What importing, working memory and ordering cost: `python benchmarks/memory.py [PART...]`."""

import functools
import gc
import os
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import trio
from timing import describe_machine, print_header, print_row

import treadle as td
from treadle.memory.sources.descriptor import create_memfd

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CONFIGURATIONS = {
    "pool": ([td.Cpu()], "cpu"),
    "OpenCL": ([td.OpenCL()], "opencl"),
    "OpenCL, separate memory": ([td.OpenCL(unified=False)], "opencl"),
}


def microseconds(call: Callable[[], object]) -> float:
    return float(np.median(timeit.repeat(call, number=200, repeat=25))) / 200 * 1e6


async def imports() -> None:
    """Each figure includes dropping the handle."""
    print_header("import of", "4 KiB, µs", "1 GiB, µs", "ratio")
    async with td.open_scheduler() as s:
        with tempfile.TemporaryDirectory() as folder:

            def memfd(nbytes: int) -> object:
                file = os.fdopen(create_memfd("benchmark"), "r+b")
                file.truncate(nbytes)
                return file

            makers: dict[str, Callable[[int], object]] = {
                "an array": lambda nbytes: np.empty(nbytes // 4, np.float32),
                "a strided array": lambda nbytes: np.empty((nbytes // 64, 16), np.float32)[:, :8],
                "a buffer": lambda nbytes: np.empty(nbytes, np.uint8).data,
                "an np.memmap": lambda n: np.memmap(Path(folder, str(n)), "u1", "w+", shape=n),
                "a memfd": memfd,
            }
            for name, make in makers.items():
                small, large = (
                    microseconds(functools.partial(s.memory.import_, make(nbytes)))
                    for nbytes in (4 * KIB, GIB)
                )
                print_row(name, small, large, large / small)


async def chain() -> None:
    @td.pipeline
    def fifty_steps(x: np.ndarray) -> np.ndarray:
        for step in range(50):
            x = np.cumsum(x, axis=step % 2, dtype=x.dtype)
        return x

    x = np.random.default_rng(0).integers(0, 100, (1024, 1024), np.int32)
    print_header("50 steps that can't fuse, on 4 MiB", "launches", "peak, in tensors")
    for name, (devices, device) in CONFIGURATIONS.items():
        async with td.open_scheduler(devices) as s:
            assert np.array_equal(await s.run(fifty_steps, x, device=device), fifty_steps(x))
            print_row(name, s.stats().launches, s.stats().peak_bytes / x.nbytes)


async def stream() -> None:
    @td.pipeline
    def scale(x: np.ndarray, by: float) -> np.ndarray:
        return x * by + 1

    shape = (4 * GIB // (4 * MIB), MIB)
    print_header("4 GiB memmap to memmap, limit 256 MiB", "seconds", "peak, MiB")
    with tempfile.TemporaryDirectory() as folder:
        x, y = (np.memmap(Path(folder, name), np.float32, "w+", shape=shape) for name in "xy")
        for index, row in enumerate(x):
            row[...] = np.arange(index, index + MIB)
        for by, (name, (devices, device)) in enumerate(CONFIGURATIONS.items(), 2):
            async with td.open_scheduler(devices, memory_limit=256 * MIB) as s:
                start = time.perf_counter()
                await s.run(scale, x, by, out=y, device=device)
                seconds = time.perf_counter() - start
                assert all(np.array_equal(b, scale(a, by)) for a, b in zip(x, y, strict=True))
                print_row(name, seconds, s.stats().peak_bytes / MIB)


async def submission() -> None:
    def increment(part: np.ndarray) -> None:
        part += 1

    async def microseconds_each(count: int, pick: Callable[[np.ndarray, int], np.ndarray]) -> float:
        x, gate = np.zeros((count, 4), np.int32), threading.Event()
        parts = [pick(x, index) for index in range(count)]
        gc.collect()
        async with td.open_scheduler([td.Cpu()]) as s:
            await s.submit(lambda _: gate.wait(), x, writes=[x])
            start = time.perf_counter()
            for part in parts:
                if part is x:
                    await s.submit(len, x)
                else:
                    await s.submit(increment, part, writes=[part])
            seconds = time.perf_counter() - start
            assert s.stats().jobs_pending == count + 1
            gate.set()
        assert x.sum() == sum(part.size for part in parts if part is not x)
        return seconds / count * 1e6

    patterns: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
        "rows": lambda x, index: x[index],
        "columns": lambda x, index: x.reshape(4, -1)[:, index],
        "rows, and every tenth reads it all": lambda x, index: x[index] if index % 10 else x,
    }
    print_header("pending jobs write", "µs each, of 10,000", "of 100,000", "ratio")
    for name, pick in patterns.items():
        few, many = [await microseconds_each(count, pick) for count in (10_000, 100_000)]
        print_row(name, few, many, many / few)


PARTS = {part.__name__: part for part in (imports, chain, stream, submission)}

if __name__ == "__main__":
    print(describe_machine())
    for chosen in sys.argv[1:] or PARTS:
        trio.run(PARTS[chosen])
