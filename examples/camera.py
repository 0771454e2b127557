"""Three processes share video frames, and none of them copies one.

    camera  ->  a ring of shared frames with padded rows
    main    ->  imports the ring, and updates a model of the background in place
    viewer  ->  maps the model, which main exported as a file descriptor

The camera is simulated: it films a bright square that crosses a still scene.
"""

import argparse
import mmap
import multiprocessing
import os
from collections.abc import Callable, Generator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np

import treadle as td

SLOTS, HEIGHT, WIDTH = 4, 480, 600
PITCH = 640  # bytes from one row to the next: cameras pad their rows
RING_SHAPE, RING_STRIDES = (SLOTS, HEIGHT, WIDTH), (HEIGHT * PITCH, PITCH, 1)
SCENE = np.add.outer(np.arange(HEIGHT) // 8, np.arange(WIDTH) // 6).astype(np.uint8)
FRAMES_A_VIEW = 20


@td.pipeline
def learn(background: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """A running average, in which pixels that differ a lot count for less."""
    difference = frame - background
    return background + np.where(np.abs(difference) < 30, difference * 0.2, difference * 0.04)


def film(number: int, frame: np.ndarray) -> None:
    left = number * 16 % WIDTH
    frame[:] = SCENE
    frame[200:264, left : left + 64] = 255


def camera(main: Connection, ring_name: str, frames: int) -> None:
    """Is told which slot is free, fills it, and says that it is full."""
    with closing(SharedMemory(ring_name)) as memory:
        ring = np.ndarray(RING_SHAPE, np.uint8, memory.buf, strides=RING_STRIDES)
        for number in range(frames):
            slot = main.recv()
            film(number, ring[slot])
            main.send(slot)


def viewer(main: Connection, out: Path) -> None:
    """Looks at the live model whenever main holds it still, and saves it at the end."""
    descriptor, (info, offset, strides) = recv_handle(main), main.recv()
    memory = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    os.close(descriptor)
    background = np.ndarray(info.shape, info.dtype, memory, offset, strides)
    while (number := main.recv()) is not None:
        error = np.abs(background - SCENE).mean()
        print(f"after frame {number:3}, the model is {error:5.2f} grey levels off", flush=True)
        main.send("seen")
    out.mkdir(parents=True, exist_ok=True)
    np.save(out / "background.npy", background)


@contextmanager
def process(function: Callable[..., None], *args: object) -> Generator[Connection]:
    spawn = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=function, args=(theirs, *args), daemon=True)
    with theirs:  # with our copy closed, a child that dies is an error here, not a hang
        child.start()
    with ours:
        yield ours
        child.join()
    if child.exitcode:
        raise ChildProcessError(f"the {function.__name__} failed")


def main(memory: SharedMemory, frames: int, out: Path) -> None:
    with (
        process(camera, memory.name, frames) as to_camera,
        process(viewer, out) as to_viewer,
        td.BlockingScheduler() as s,
        s.memory.import_(memory, shape=RING_SHAPE, dtype=np.uint8, strides=RING_STRIDES) as ring,
        s.memory.allocate((HEIGHT, WIDTH), np.float32, td.MemorySource.SHARED) as background,
    ):
        with background.export(td.MemorySource.SHARED) as exported:
            send_handle(to_viewer, exported.fd, None)
            to_viewer.send((exported.info, exported.offset, exported.strides))
        for slot in range(min(SLOTS, frames)):
            to_camera.send(slot)

        for number in range(1, frames + 1):
            slot = to_camera.recv()
            s.run(learn, background, ring[slot], out=background)
            if number + SLOTS <= frames:
                to_camera.send(slot)
            if number % FRAMES_A_VIEW == 0:
                with background.map("r"):  # no job writes it during this block
                    to_viewer.send(number)
                    to_viewer.recv()
        to_viewer.send(None)
        print(f"{frames} frames, and {s.stats().bytes_copied:,} bytes copied")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Three processes share video frames.")
    parser.add_argument("--frames", type=int, default=120)
    parser.add_argument("-o", "--out", type=Path, default=Path("out"))
    options = parser.parse_args()
    with closing(SharedMemory(create=True, size=SLOTS * HEIGHT * PITCH)) as shared:
        try:
            main(shared, options.frames, options.out)
        finally:
            shared.unlink()
