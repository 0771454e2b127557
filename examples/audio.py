"""Listen to eight microphones as they record, and report the tones that stand out from the noise.

    recorder  ->  a ring of shared blocks, filled by another process at the pace of a sound card
    main      ->  a spectrogram of each block, held against a running estimate of the noise

The recorder never waits for the analysis: if that falls behind, the oldest blocks are dropped.
Try `--speed 1000`. The microphones are simulated: each hears noise, and a beep of its own.
"""

import argparse
import functools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import closing
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory

import numpy as np

import treadle as td

RATE, CHANNELS, SAMPLES, FRAME, SLOTS = 48_000, 8, 4096, 512, 8
RING_SHAPE = (SLOTS, CHANNELS, SAMPLES)
WINDOW = np.hanning(FRAME).astype(np.float32)
BLOCKS_A_BEEP = 5


def record(number: int, block: np.ndarray) -> None:
    np.random.default_rng(number).standard_normal(dtype=np.float32, out=block)
    if number % BLOCKS_A_BEEP == BLOCKS_A_BEEP - 1:
        channel = number // BLOCKS_A_BEEP % CHANNELS
        block[channel] += 2 * np.sin(2 * np.pi * 750 * (channel + 1) / RATE * np.arange(SAMPLES))


def recorder(main: Connection, ring_name: str, blocks: int, speed: float) -> None:
    """Is told which slot is free, fills it, and says that it is full."""
    with closing(SharedMemory(ring_name)) as memory:
        ring, start = np.ndarray(RING_SHAPE, np.float32, memory.buf), time.monotonic()
        for number in range(blocks):
            time.sleep(max(start + number * SAMPLES / RATE / speed - time.monotonic(), 0))
            record(number, ring[slot := main.recv()])
            main.send(slot)


def listen(to_recorder: Connection, ring: np.ndarray, blocks: int) -> Iterator[np.ndarray]:
    """A stream that drops items copies each as it reads it, so the slot is free again at once."""
    for slot in range(min(SLOTS, blocks)):
        to_recorder.send(slot)
    for number in range(blocks):
        yield ring[slot := to_recorder.recv()]
        if number + SLOTS < blocks:
            to_recorder.send(slot)


def spectrogram(block: np.ndarray) -> np.ndarray:
    """The power at each channel, frame and frequency."""
    spectrum = np.fft.rfft(block.reshape(CHANNELS, -1, FRAME) * WINDOW)
    return spectrum.real**2 + spectrum.imag**2


@td.pipeline
def over_the_noise(noise: np.ndarray, power: np.ndarray) -> np.ndarray:
    """Each channel's and frequency's decibels above `noise`, which follows the quiet ones."""
    level = power.mean(axis=1)
    noise[...] = np.where(noise > 0, 0.9 * noise + 0.1 * np.minimum(level, 2 * noise), level)
    return 10 * np.log10(level / noise)


def analyse(blocks: Iterator[np.ndarray]) -> None:
    noise, count = np.zeros((CHANNELS, FRAME // 2 + 1), np.float32), 0
    stages = [spectrogram, td.Stage(functools.partial(over_the_noise, noise), writes=[noise])]
    with td.BlockingScheduler() as s, s.map(stages, blocks, overflow="drop-oldest") as results:
        for decibels in results:
            count += 1
            channel, band = np.unravel_index(decibels.argmax(), decibels.shape)
            if decibels[channel, band] > 17:
                print(f"microphone {channel} hears {band * RATE / FRAME:.0f} Hz")
    print(f"\n{results.stats}\n{count} blocks were analysed, and {results.dropped} dropped")


def main(memory: SharedMemory, blocks: int, speed: float) -> None:
    spawn = multiprocessing.get_context("spawn")  # OpenCL does not survive a fork
    ours, theirs = spawn.Pipe()
    child = spawn.Process(target=recorder, args=(theirs, memory.name, blocks, speed), daemon=True)
    with theirs:  # with our copy closed, a recorder that dies is an error here, not a hang
        child.start()
    with ours:
        analyse(listen(ours, np.ndarray(RING_SHAPE, np.float32, memory.buf), blocks))
        child.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find tones in eight channels of live audio.")
    parser.add_argument("--blocks", type=int, default=40)
    parser.add_argument("--speed", type=float, default=1.0, help="as a multiple of real time")
    options = parser.parse_args()
    with closing(SharedMemory(create=True, size=4 * SLOTS * CHANNELS * SAMPLES)) as shared:
        try:
            main(shared, options.blocks, options.speed)
        finally:
            shared.unlink()
