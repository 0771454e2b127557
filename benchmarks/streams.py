"""Streams, beside SPDL and PyTorch's `DataLoader` (the `peers` extra).

    python benchmarks/streams.py [overhead] [jpg] [png]

The rivals take turns, and each figure is the median of its rounds.
"""

import asyncio
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import trio
from PIL import Image
from spdl.pipeline import PipelineBuilder
from timing import describe_machine, print_header, print_row

import treadle as td
from treadle.interop.images import read_image
from treadle.runtime.limits import usable_cores

ROUNDS, BATCH, SIDE = 5, 32, 224
CORES = usable_cores()
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)


def medians(rivals: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    rounds = [{name: rival() for name, rival in rivals.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in rivals}


def seconds_each(results: Iterable[Any], count: int) -> float:
    start = time.perf_counter()
    for _ in results:
        pass
    return (time.perf_counter() - start) / count


def through_spdl(builder: Any, count: int) -> float:
    pipeline = builder.add_sink(2 * CORES).build(num_threads=CORES)
    with pipeline.auto_stop():
        return seconds_each(pipeline, count)


def same(item: Any) -> Any:
    return item


def overhead() -> None:
    """Each rival keeps the items' order. SPDL's figure is that of its better concurrency."""

    async def on_a_loop(stages: list[Any], count: int = 10_000) -> float:
        async with td.open_scheduler([td.Cpu()]) as s, s.map(stages, range(count)) as results:
            start = time.perf_counter()
            async for _ in results:
                pass
            return (time.perf_counter() - start) / count

    def on_a_thread(stages: list[Any], count: int = 10_000) -> float:
        with td.BlockingScheduler([td.Cpu()]) as s, s.map(stages, range(count)) as results:
            return seconds_each(results, count)

    def spdl(concurrency: int, count: int = 1000) -> float:
        builder: Any = PipelineBuilder().add_source(range(count))
        for _ in range(2):
            builder = builder.pipe(same, concurrency=concurrency, output_order="input")
        return through_spdl(builder, count)

    limited = td.Stage(same, concurrency=CORES, retries=2, timeout=10)
    kinds = {"plain": [same, same], "with options": [limited, td.Stage(same, ordered=True)]}
    rivals: dict[str, Callable[[], float]] = {}
    for kind, stages in kinds.items():
        rivals[f"{kind}, trio"] = functools.partial(trio.run, on_a_loop, stages)
        rivals[f"{kind}, asyncio"] = lambda stages=stages: asyncio.run(on_a_loop(stages))
        rivals[f"{kind}, threads"] = functools.partial(on_a_thread, stages)
    peers = {f"SPDL {each}": functools.partial(spdl, each) for each in (1, CORES)}
    times = medians(rivals | peers)
    peer = min(times[name] for name in peers)
    print_header("an item through two trivial stages", "µs", "SPDL, µs", "speed-up")
    for name in rivals:
        print_row(name, times[name] * 1e6, peer * 1e6, f"{peer / times[name]:.1f}x")


@td.pipeline
def resize(photo: np.ndarray) -> np.ndarray:
    return td.resize(photo, (SIDE, SIDE), axes=(0, 1), antialias=True)


@td.pipeline
def normalise(photos: np.ndarray) -> np.ndarray:
    """Called directly, this is plain NumPy."""
    return (np.moveaxis(photos, -1, -3).astype(np.float32, order="C") / 255 - MEAN) / DEVIATION


def prepare_with_pillow(path: Path) -> np.ndarray:
    photo = Image.fromarray(read_image(path))
    return normalise(np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


class Photos:
    """A data set for `DataLoader`."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return prepare_with_pillow(self._paths[index])


def photos(suffix: str) -> None:
    """scikit-image's pictures of one format.

    All decode with `read_image` and resize with antialiasing, the peers by Pillow. They normalise
    each photo, on their workers. Treadle normalises the batch, on every core.
    """
    from torch.utils.data import DataLoader

    folder = Path(str(files("skimage") / "data"))
    pictures = sorted(folder.glob(f"*.{suffix}"))
    count = 3 * BATCH * CORES
    paths = [pictures[index % len(pictures)] for index in range(count)]
    loader = DataLoader(Photos(paths), BATCH, num_workers=CORES, persistent_workers=True)
    seconds_each(loader, count)  # its workers are forked before there are any threads

    def decoder() -> float:
        with ThreadPoolExecutor(CORES) as threads:
            return seconds_each(threads.map(lambda path: read_image(path).size, paths), count)

    def spdl() -> float:
        builder: Any = PipelineBuilder().add_source(paths)
        builder = builder.pipe(prepare_with_pillow, concurrency=CORES, output_order="input")
        return through_spdl(builder.aggregate(BATCH).pipe(np.stack), count)

    def batches(stages: Any = (read_image, resize), items: Any = paths) -> Iterable[np.ndarray]:
        with s.map(stages, items, device="cpu") as results:
            for _ in range(count // BATCH):
                yield s.run(normalise, np.stack(list(islice(results, BATCH))), device="cpu")

    decoded = list(map(functools.cache(read_image), paths))
    with td.BlockingScheduler([td.Cpu()]) as s:
        ours, theirs = np.concatenate(list(batches())), np.concatenate(list(loader))
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        times = medians(
            {
                "Treadle": lambda: seconds_each(batches(), count),
                "SPDL": spdl,
                "`DataLoader`": lambda: seconds_each(loader, count),
                "the floor: decoding alone, on every core": decoder,
                "Treadle without decoding": lambda: seconds_each(batches(resize, decoded), count),
            }
        )
    print_header(
        f"{suffix}: decode, resize, normalise, batch", "photos/s", "Treadle's speed over it"
    )
    for name, seconds in times.items():
        print_row(name, 1 / seconds, f"{seconds / times['Treadle']:.2f}x")


PARTS = {"overhead": overhead} | {each: functools.partial(photos, each) for each in ("jpg", "png")}

if __name__ == "__main__":
    print(describe_machine())
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
