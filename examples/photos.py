"""Prepare a folder of photos for a neural network, and compare that with a plain NumPy loop.

The CPU pool decodes photos while one fused OpenCL kernel works on earlier ones.
"""

import argparse
import json
import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import trio
from rich.progress import track

import treadle as td
from treadle.interop.images import IMAGE_SUFFIXES, read_image

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
DEVICE = ["opencl", "cpu"]  # in order of preference

#: Each photo, and the name of its results.
Photos = dict[Path, str]
#: Channels-first planes, and each one's statistics.
Prepared = tuple[np.ndarray, dict[str, np.ndarray]]


@td.pipeline
def prepare(photo: np.ndarray) -> Prepared:
    """Called directly, this is plain NumPy. A scheduler fuses it."""
    planes = ((photo.astype(np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1).copy()
    statistics = {f.__name__: f(planes, axis=(1, 2)) for f in (np.mean, np.min, np.max)}
    return planes.astype(np.float16), statistics


def save(stem: Path, prepared: Prepared) -> None:
    planes, statistics = prepared
    stem.parent.mkdir(parents=True, exist_ok=True)
    np.save(f"{stem}.npy", planes)
    Path(f"{stem}.json").write_text(json.dumps(statistics, default=np.ndarray.tolist))


def check(stem: Path, expected: Prepared) -> None:
    planes, statistics = expected
    np.testing.assert_array_equal(np.load(f"{stem}.npy"), planes, str(stem), strict=True)
    saved = json.loads(Path(f"{stem}.json").read_text())
    for name, values in statistics.items():  # sums may round differently
        np.testing.assert_allclose(saved[name], values, atol=1e-5, err_msg=str(stem))


async def with_treadle(photos: Photos, out: Path) -> tuple[Photos, td.Profile]:
    """Returns the photos that could be read, and the profile of the run."""
    done: Photos = {}
    saves: list[td.Job[None]] = []
    async with td.open_scheduler() as s:
        for device in s.devices:
            print(f"{device.name}: {device.description}")
        start = time.perf_counter()
        for side in (64, 1024):  # small and large photos get different kernels
            await s.run(prepare, np.zeros((side, side, 3), np.uint8), device=DEVICE)
        print(f"Warming up took {time.perf_counter() - start:.2f} s, which is not counted below.")

        with s.profile() as profile:
            async with s.map(
                [read_image, prepare], photos, ordered=False, outcomes=True, ahead=16, device=DEVICE
            ) as stream:
                for _ in track(photos, "Preparing"):
                    outcome = await anext(stream)
                    if outcome.error:
                        print(f"Skipped {outcome.item}: {outcome.error}")
                    else:
                        name = done[outcome.item] = photos[outcome.item]
                        saves.append(await s.submit(save, out / name, outcome.value))
            for job in saves:
                await job.result()
    return done, profile


def with_numpy(photos: Photos, out: Path) -> float:
    """Does the same in a plain loop, checks Treadle's files, and returns the loop's seconds."""
    seconds = 0.0
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        for photo, name in track(photos.items(), "Checking "):
            start = time.perf_counter()
            expected = prepare(read_image(photo))
            save(Path(scratch, name), expected)
            seconds += time.perf_counter() - start
            check(out / name, expected)
    return seconds


def photos_in(folder: Path) -> Photos:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return {path: str(path.relative_to(folder)) for path in paths}


def sample_photos(out: Path) -> Photos:
    """scikit-image's pictures, and half a JPEG to show what becomes of a corrupt file."""
    folder = Path(str(files("skimage") / "data"))
    photos = {p: name for p, name in photos_in(folder).items() if p.suffix in (".jpg", ".png")}
    whole, corrupt = (folder / "rocket.jpg").read_bytes(), out / "truncated-on-purpose.jpg"
    corrupt.write_bytes(whole[: len(whole) // 2])
    print(
        f"Using scikit-image's {len(photos)} pictures, and one more that is truncated on purpose."
    )
    return photos | {corrupt: corrupt.name}


def main(folder: Path | None, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    photos = photos_in(folder) if folder else sample_photos(out)
    if not photos:
        sys.exit(f"There are no photos in {folder}.")
    done, profile = trio.run(with_treadle, photos, out)
    if not done:
        sys.exit("None of the photos could be read.")
    numpy_seconds = with_numpy(done, out)
    profile.save(out / "timeline.svg")

    print(f"\n{profile}\n")
    for name, seconds in (("NumPy loop", numpy_seconds), ("Treadle", profile.duration)):
        print(f"{name:<11}{len(done) / seconds:7.1f} photos/s  {numpy_seconds / seconds:.2f}x")
    print(f"\nAll {len(done)} results match NumPy's. They are in {out}/, with timeline.svg.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's pictures")
    parser.add_argument("-o", "--out", type=Path, default=Path("out"))
    main(**vars(parser.parse_args()))
