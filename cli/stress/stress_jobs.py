"""What stress jobs compute. It is exact on every device, and makes no NaN from any bits."""

import signal

import numpy as np

from ...memory.info import Array
from ...workloads.pipeline import pipeline


@pipeline
def copy(a: Array) -> Array:
    return a.copy()


@pipeline
def mix(a: Array, b: Array, fallback: np.generic) -> Array:
    return np.where(a > b, a - b, fallback)


@pipeline
def count_wins(a: Array, b: Array) -> Array:
    """Several kernels, with working memory between them."""
    return np.cumsum(a > b, axis=1, dtype=np.uint8).astype(a.dtype)


def mix_plainly(a: Array, b: Array, fallback: np.generic) -> Array:
    with np.errstate(all="ignore"):
        return mix(a, b, fallback)


def mix_in_place(target: Array, other: Array, fallback: np.generic) -> None:
    target[...] = mix_plainly(other, target, fallback)


def die_while_writing(target: Array) -> None:
    """For a worker process, which it kills as the kernel does when memory runs out."""
    target[::2] = 0
    signal.raise_signal(signal.SIGKILL)
