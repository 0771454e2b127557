"""Time steps of a heat stencil by `td.fori_loop`, beside NumPy and hand-written Numba."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from timing import describe_machine, median_seconds, print_header, print_row

import treadle as td

#: The side of the grid, and the number of steps.
CASES = [(128, 500), (1024, 100)]


def step(_: int, u: Any) -> Any:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


@td.pipeline
def heat(u: Any, steps: int) -> Any:
    return td.fori_loop(0, steps, step, u)


def by_hand(u: Any, steps: int) -> Any:
    old, new, quarter = u.copy(), u.copy(), u.dtype.type(0.25)
    for _ in range(steps):
        for i in numba.prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                new[i, j] = quarter * (
                    old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
                )
        old, new = new, old
    return old


async def call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


async def main() -> None:
    print(describe_machine())
    peers = {
        "NumPy": heat.function,
        "Numba": numba.njit(by_hand),
        "Numba, parallel": numba.njit(by_hand, parallel=True),
    }
    print_header("grid", "steps", *(f"{name}, ms" for name in ["Treadle", *peers]), "against Numba")
    async with td.open_scheduler() as s:
        for side, steps in CASES:
            for dtype in np.float64, np.float32:
                u = np.random.default_rng(0).random((side, side), dtype)
                rivals = {"Treadle": functools.partial(s.run, heat, u, steps)}
                rivals |= {name: functools.partial(call, f, u, steps) for name, f in peers.items()}
                first, *others = [await each() for each in rivals.values()]
                assert all(np.array_equal(first, each) for each in others)
                ours, numpy, *numbas = (await median_seconds(rivals)).values()
                times = [seconds * 1e3 for seconds in (ours, numpy, *numbas)]
                print_row(f"{side}², {u.dtype}", steps, *times, f"{min(numbas) / ours:.2f}x")


if __name__ == "__main__":
    asyncio.run(main())
