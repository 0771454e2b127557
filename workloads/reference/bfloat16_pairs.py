"""Two bfloat16s in the bits of one float32, as a processor's dot products take them.

A matrix of such pairs is moved, padded and tiled like any other of float32, at half the depth.
"""

import numpy as np

from ...memory.info import Array


def pair(low: Array, high: Array, *, out: Array | None = None) -> Array:
    """Rounds two float32s to the nearest bfloat16s."""
    result = np.asarray(_rounded(low) >> 16 | _rounded(high) & 0xFFFF0000).view(np.float32)
    if out is None:
        return result
    np.copyto(out, result)
    return out


def unpair(pairs: Array) -> tuple[Array, Array]:
    bits = pairs.view(np.uint32)
    return (bits << 16).view(np.float32), (bits & 0xFFFF0000).view(np.float32)


def _rounded(x: Array) -> Array:
    bits = np.asarray(x).view(np.uint32)
    return np.where(np.isnan(x), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
