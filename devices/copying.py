"""Copies, cut into chunks that several threads can make at once."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..memory.allocation.memory_space import View
from ..memory.info import TensorInfo
from ..runtime.metrics import Metrics, now
from .commands import Copy
from .phase import Phase

CHUNK_BYTES = 4 << 20


def chunks(copy: Copy, max_bytes: int = CHUNK_BYTES) -> Sequence[Copy]:
    """Cuts along the leading axes, so that a chunk of a dense view is dense."""
    shape = copy.source.info.shape
    axis, row_bytes = len(shape), copy.source.info.dtype.itemsize
    while axis and row_bytes * shape[axis - 1] <= max_bytes:
        axis -= 1
        row_bytes *= shape[axis]
    if not axis:
        return [copy]
    length, step = shape[axis - 1], max(max_bytes // row_bytes, 1)

    def part(view: View, index: tuple[int, ...]) -> View:
        offset = view.offset + sum(i * s for i, s in zip(index, view.strides, strict=False))
        info = TensorInfo((min(step, length - index[-1]), *shape[axis:]), view.info.dtype)
        return View(view.block, offset, info, view.strides[axis - 1 :])

    starts = itertools.product(*map(range, shape[: axis - 1]), range(0, length, step))
    return [Copy(part(copy.source, at), part(copy.target, at), copy.reason) for at in starts]


def describe(copy: Copy) -> dict[str, str]:
    return {"tensor": str(copy.source.info), "reason": copy.reason}


def copy_on_host(copy: Copy, device: str, metrics: Metrics) -> Phase:
    metrics.count_copy(copy.source.info.nbytes)
    parts = chunks(copy)

    def run(tile: int) -> None:
        start, part = now(), parts[tile]
        np.copyto(part.target.array(), part.source.array())
        if metrics.listeners:
            metrics.report_since(start, "copy", device, "copy", describe(part))

    return Phase(len(parts), run)
