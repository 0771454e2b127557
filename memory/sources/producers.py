"""Tensors that aren't arrays: buffers, and DLPack producers such as PyTorch's."""

import copy
from typing import Any

import numpy as np

from ...runtime.pytree import kind_of
from ..info import Array
from ..ordering.region import Region, regions_of
from . import dlpack

_CPU = 1
_REFUSALS = (BufferError, RuntimeError, TypeError, ValueError)


def is_producer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | bytes):
        return False
    if hasattr(kind_of(value), "__dlpack__"):
        return True
    try:
        memoryview(value).release()
    except _REFUSALS:
        return False
    return True


def memory_of(producer: Any) -> Array | None:
    """An array over a producer's raw bytes, or `None` if the host can't address them."""
    try:
        if not hasattr(producer, "__dlpack__"):
            return np.asarray(memoryview(producer))
        if producer.__dlpack_device__()[0] != _CPU:
            return None
        # PyTorch exports no tensor that requires a gradient, or is lazily conjugated.
        if getattr(producer, "requires_grad", False):
            producer = producer.detach()
        if hasattr(producer, "is_conj") and producer.is_conj():
            producer = producer.conj()
        return dlpack.bytes_of(producer)
    except Exception:  # this may run while another job is submitted, which must not fail for it
        return None


def regions_of_producer(producer: Any) -> list[Region]:
    """A producer's regions. Memory that the host can't address is identified by the object."""
    memory = memory_of(producer)
    return [Region(("object", id(producer)), 0, 1)] if memory is None else regions_of(memory)


def copy_of(producer: Any) -> Any:
    """A copy of a producer, of the same type, or the producer itself if it can't be copied."""
    if kind_of(producer) is memoryview:
        return np.array(producer).data
    try:
        return producer.clone() if hasattr(producer, "clone") else copy.deepcopy(producer)
    except _REFUSALS:
        return producer
