"""Copies, cut into chunks that several threads can make at once."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ..memory.info import TensorInfo
from ..runtime.metrics import Metrics, now
from .commands import Copy, Transfer
from .phase import Phase

C = TypeVar("C", Copy, Transfer)

CHUNK_BYTES = 4 << 20


def chunks(copy: C, max_bytes: int = CHUNK_BYTES) -> Sequence[C]:
    """Cuts along the leading axes, so that a chunk of a dense view is dense."""
    shape = copy.source.info.shape
    axis, row_bytes = len(shape), copy.source.info.dtype.itemsize
    while axis and row_bytes * shape[axis - 1] <= max_bytes:
        axis -= 1
        row_bytes *= shape[axis]
    if not axis:
        return [copy]
    length, step = shape[axis - 1], max(max_bytes // row_bytes, 1)

    def part(view: Any, index: tuple[int, ...]) -> Any:
        offset = view.offset + sum(i * s for i, s in zip(index, view.strides, strict=False))
        info = TensorInfo((min(step, length - index[-1]), *shape[axis:]), view.info.dtype)
        return view._replace(offset=offset, info=info, strides=view.strides[axis - 1 :])

    starts = itertools.product(*map(range, shape[: axis - 1]), range(0, length, step))
    return [
        copy._replace(source=part(copy.source, at), target=part(copy.target, at)) for at in starts
    ]


def describe(copy: Copy) -> dict[str, str]:
    return {"tensor": str(copy.source.info), "reason": copy.reason}


def copy_chunk(copy: Copy, device: str, metrics: Metrics) -> None:
    """Copies within the host's memory, on the calling thread."""
    start = now()
    np.copyto(copy.target.array(), copy.source.array())
    if metrics.listeners:
        metrics.report_since(start, "copy", device, "copy", describe(copy))


def copy_on_host(copy: Copy, device: str, metrics: Metrics) -> Phase:
    metrics.count_copy(copy.source.info.nbytes)
    parts = chunks(copy)

    def run(tile: int) -> None:
        copy_chunk(parts[tile], device, metrics)

    return Phase(len(parts), run)
