"""Treadle's `map_blocks` against Dask's own, on a local cluster with one process a core.

Blocks start and end in the workers' memory. Each time is the median of alternating runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, get_task_stream, wait

import treadle as td
from treadle.interop.dask import SchedulerPlugin, map_blocks
from treadle.runtime.limits import usable_cores

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def normalise(photos: np.ndarray) -> np.ndarray:
    return ((photos.astype(np.float32) / 255 - MEAN) / DEVIATION).astype(np.float16)


def silu(x: np.ndarray) -> np.ndarray:
    y = x * 1.5 + 0.5
    return (y / (1 + np.exp(-y))).astype(np.float16)


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


#: Each function, and the shape and dtype of one row of its input.
CASES = {
    normalise: ((224, 224, 3), np.uint8),
    silu: ((1024,), np.float32),
    softmax: ((1024,), np.float32),
}


def seconds_for(client: Client, array: Callable[[], da.Array]) -> float:
    with get_task_stream(client) as stream:
        start = time.perf_counter()
        result = array().persist()
        wait(result)
        seconds = time.perf_counter() - start
    assert len(stream.data) >= result.npartitions, "Dask reused blocks instead of computing them"
    client.cancel(result)
    while any(key[0] == result.name for key in client.who_has()):  # or the next run would reuse it
        time.sleep(0.01)
    return seconds


def compare(client: Client, function: Callable, blocks: int, mebibytes: int, runs: int) -> float:
    row, dtype = CASES[function]
    rows = (mebibytes << 20) // np.empty(row, dtype).nbytes
    x = da.random.default_rng(0).random((blocks * rows, *row), np.float32, chunks=(rows, *row))
    x = (x * 255 if dtype is np.uint8 else x).astype(dtype).persist()
    wait(x)
    ways = [lambda: da.map_blocks(function, x), lambda: map_blocks(td.pipeline(function), x)]
    # The first run of each is left out: it builds kernels, and finds the quickest device.
    times = [[seconds_for(client, way) for way in ways] for _ in range(runs + 1)][1:]
    plain, ours = map(statistics.median, zip(*times, strict=True))
    np.testing.assert_allclose(*(way().blocks[0].compute() for way in ways), rtol=2e-3)
    print(f"{function.__name__:<12}{plain * 1e3:10.0f}{ours * 1e3:12.0f}{plain / ours:8.1f}x")
    return plain / ours


def main() -> None:
    names = {function.__name__: function for function in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--mebibytes", type=int, default=64, help="the size of an input block")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", choices=names)
    options = parser.parse_args()
    cores = usable_cores()
    with (
        LocalCluster(
            n_workers=cores, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(SchedulerPlugin())
        print(f"{cores} workers, {options.blocks} blocks of {options.mebibytes} MiB")
        print(f"{'':<12}{'Dask, ms':>10}{'Treadle, ms':>12}{'ratio':>9}")
        ratios = [
            compare(client, function, options.blocks, options.mebibytes, options.runs)
            for name, function in names.items()
            if options.only in (None, name)
        ]
    print(f"geometric mean {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
