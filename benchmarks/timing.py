"""What the benchmarks share: timing rivals in turn, and printing a table."""

import gc
import math
import platform
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from treadle.runtime.limits import usable_cores


async def median_seconds(
    rivals: Mapping[str, Callable[[], Awaitable[object]]],
    seconds: float = 0.3,
    rounds: int = 3,
    pause: float = 0.0,
    rest: float = 0.01,
) -> dict[str, float]:
    """Each rival's median time. They take turns, so that the machine's noise falls on all alike.

    The process sleeps for `pause` seconds before each call, and for `rest` before each turn.
    """
    times: dict[str, list[float]] = {name: [] for name in rivals}
    gc.collect(1)
    for _ in range(rounds):
        for name, call in rivals.items():
            time.sleep(rest)  # the last rival's threads may still be polling
            await call()
            deadline = time.perf_counter() + seconds / rounds
            while True:
                if pause:
                    time.sleep(pause)
                start = time.perf_counter()
                await call()
                times[name].append((end := time.perf_counter()) - start)
                if end > deadline:
                    break
    return {name: statistics.median(each) for name, each in times.items()}


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) and cell < 1000 else cell for cell in cells]
    texts = [f"{text:,.0f}" if isinstance(text, float) else str(text) for text in texts]
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def describe_machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in lines if "model name" in line), "")
    return f"{usable_cores()} cores of {model}, Python {platform.python_version()}"
