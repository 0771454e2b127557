"""Each feature through each front end, on a small and a large input, beside the bare NumPy call."""

import asyncio
import contextlib
import functools
import inspect
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import trio
from timing import describe_machine, median_seconds, print_header, print_row

import treadle as td

SHAPES = {"3 KB": (25, 30), "30 MB": (2500, 3000)}


@td.pipeline
def smooth(x: np.ndarray) -> np.ndarray:
    steps = np.abs(np.diff(x, axis=1, append=0 * x[:, :1]))
    return np.where(steps > 0.5, np.log1p(steps), x).astype(np.float32)


negate = td.workload(
    infer=lambda x: x,
    cpu=lambda x, out: np.negative(x, out=out),
    opencl=td.Kernel(
        "kernel void negate(global const float *x, global float *y) {"
        " y[get_global_id(0)] = -x[get_global_id(0)]; }",
        "negate",
    ),
    hints=td.Hints(split_axis=0, min_size=256),
)


async def result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


@contextlib.asynccontextmanager
async def entered(manager: Any) -> AsyncIterator[Any]:
    async with contextlib.AsyncExitStack() as stack:
        is_async = hasattr(manager, "__aenter__")
        yield await result(
            (stack.enter_async_context if is_async else stack.enter_context)(manager)
        )


def features(s: Any, x: np.ndarray) -> dict[str, Callable[[], Any]]:
    graph, out, handle = td.trace(smooth, x), np.empty_like(x), s.memory.import_(x)
    batched = s.batched(td.pipeline(lambda rows: smooth(rows[0])[None]), max_size=1)

    async def two_jobs() -> None:
        await result(s.run(smooth, await result(s.submit(smooth, x))))

    async def stream() -> None:
        async with entered(s.map(smooth, [x] * 8)) as results:
            with contextlib.suppress(StopIteration, StopAsyncIteration):
                while True:
                    await result(anext(results) if hasattr(results, "__anext__") else next(results))

    async def visit() -> None:
        async with entered(handle.map("r")):
            pass

    return {
        "the function, called directly": lambda: smooth(x),
        "as a plain function": lambda: s.run(smooth.function, x),
        "as a pipeline": lambda: s.run(smooth, x),
        "traced": lambda: s.run(graph, x),
        "with `out=`": lambda: s.run(smooth, x, out=out),
        "on an imported handle": lambda: s.run(smooth, handle),
        "batched, alone": lambda: batched(x),
        "two dependent jobs": two_jobs,
        "`map` over 8": stream,
        "`handle.map`": visit,
        "a `td.workload` that negates": lambda: s.run(negate, x),
    }


async def measure(opener: Callable[[], Any]) -> dict[tuple[str, str], float]:
    times: dict[tuple[str, str], float] = {}
    async with entered(opener()) as s:
        for size, shape in SHAPES.items():
            x = np.random.default_rng(0).random(shape, np.float32)
            for work in smooth, negate:
                await result(s.run(work, x, device="opencl"))
            for name, feature in features(s, x).items():
                call: Callable[[], Awaitable[Any]] = functools.partial(_call, feature)
                times[name, size] = (await median_seconds({"": call}, seconds=0.25))[""]
    return times


async def _call(feature: Callable[[], Any]) -> None:
    await result(feature())


def command_line() -> None:
    print_header("`treadle run` on 20 files", "s", "the same in a NumPy script")
    script = (
        "import sys, pathlib, numpy as np; from width import smooth\n"
        "for each in pathlib.Path(sys.argv[1]).glob('*.npy'):"
        " np.save(pathlib.Path(sys.argv[2], each.name), smooth(np.load(each)))"
    )
    for size, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
            for index in range(20):
                np.save(Path(inputs, str(index)), np.random.default_rng(index).random(shape, "f4"))
            ours = ["-m", "treadle", "run", f"{__file__}:smooth", inputs, "-o", f"{outputs}/ours"]
            print_row(size, _seconds(ours), _seconds(["-c", script, inputs, outputs]))


def _seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, check=True, capture_output=True, cwd=Path(__file__).parent)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(describe_machine())
    columns = {
        "trio": trio.run(measure, td.open_scheduler),
        "asyncio": asyncio.run(measure(td.open_scheduler)),
        "blocking": asyncio.run(measure(td.BlockingScheduler)),
    }
    print_header("µs", *(f"{size}, {name}" for size in SHAPES for name in columns))
    for feature in dict.fromkeys(name for name, _ in columns["trio"]):
        print_row(feature, *(t[feature, size] * 1e6 for size in SHAPES for t in columns.values()))
    command_line()
