"""Pipelines with host steps, bins, breaks and a loop over rows, against NumPy and a floor.

The floor is the part that nothing can avoid: one pass over the data, or NumPy's FFTs, on all cores.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import treadle as td

RANDOM = np.random.default_rng(0)
CORES = len(os.sched_getaffinity(0))
WARM_UP_SECONDS, CALLS = 1.5, 15


def k_means_step(points, centres):
    labels = ((centres * centres).sum(1) - 2 * points @ centres.T).argmin(1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    return sums / np.maximum(np.bincount(labels, minlength=len(centres)), 1)[:, None]


def log_mel(samples, window, filters):
    spectrum = np.fft.rfft(sliding_window_view(samples, len(window))[::160] * window)
    return np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ filters, 1e-10))


def top_ten(vectors, query):
    scores = vectors @ query / (np.linalg.norm(vectors, axis=1) * np.linalg.norm(query))
    best = np.argpartition(-scores, 10)[:10]
    return best[np.argsort(-scores[best])]


def smoothed(x):
    y = x.copy()
    for i in range(1, len(x)):
        y[i] = 0.9 * y[i - 1] + 0.1 * x[i]
    return y


def normalised(x):
    y = np.tanh(x * 0.5 + 1)
    if y.max() > 0.5:
        y = (y - 0.5) * 2
    return y * y + x


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def cases():
    """Each function, its arguments, and for its floor a function and the rows to apply it to."""
    centres = normal(16, 32) * 9
    points = centres[RANDOM.integers(16, size=200_000)] + normal(200_000, 32)
    yield k_means_step, (points, centres), (np.max, points)
    audio = normal(160_000), np.hanning(400).astype("f4"), abs(normal(201, 80))
    yield log_mel, audio, (np.fft.rfft, normal(998, 400))
    yield top_ten, (vectors := normal(200_000, 384), normal(384)), (np.max, vectors)
    yield smoothed, (normal(1000, 1000),), None
    yield normalised, (x := normal(4_000_000),), (np.max, x)


def least_ms(function, *args):
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def main():
    print(f"{'ms':14}{'NumPy':>9}{'first':>9}{'warm':>9}{'floor':>9}{'speed':>8}")
    with td.BlockingScheduler() as s, ThreadPoolExecutor(CORES) as threads:

        def on_all_cores(function, rows):
            return list(threads.map(function, np.array_split(rows, CORES)))

        for function, args, floor in cases():
            pipeline, start = td.pipeline(function), time.perf_counter()
            s.run(pipeline, *args)
            first = (time.perf_counter() - start) * 1e3
            while time.perf_counter() < start + WARM_UP_SECONDS:
                s.run(pipeline, *args)
            # NumPy goes last, as its BLAS threads keep polling for a while.
            warm = least_ms(s.run, pipeline, *args)
            least = floor and least_ms(on_all_cores, *floor)
            plain = least_ms(function, *args)
            np.testing.assert_allclose(s.run(pipeline, *args), function(*args), 1e-3, 1e-3)
            times = "".join(f"{each:9.2f}" for each in (plain, first, warm, least or plain))
            print(f"{function.__name__:14}{times}{plain / warm:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
