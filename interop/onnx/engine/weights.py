"""A model's weights, in a few large constants: a job pays for each tensor that it is given."""

from typing import Any

import numpy as np

from ....memory.info import Array, DType
from ....workloads.ir.dataflow import Constant
from ....workloads.tracing import lift

#: The least that OpenCL promises for one buffer. A larger weight has a pack to itself.
_PACK_BYTES = 128 << 20
_ALIGNMENT = 64


class Weights:
    def __init__(self, arrays: dict[int, Array], named: dict[str, Array]) -> None:
        """Replaces the arrays by views of the packs, in `named` too, so they are in memory once."""
        #: The pack and offset of each view, by its `id`.
        self._places: dict[int, tuple[Constant, int]] = {}
        self._views: list[Array] = []
        self.packs: set[Constant] = set()
        moved: dict[int, Array] = {}
        distinct = {id(array): array for array in arrays.values() if _is_worth_packing(array)}
        for group in _groups(list(distinct.values())):
            pack = Constant(_aligned(sum(map(_padded, group)), group[0].dtype), lasting=True)
            self.packs.add(pack)
            offset = 0
            for array in group:
                view = pack.array[offset : offset + array.size].reshape(array.shape)
                view[...] = array
                moved[id(array)], self._places[id(view)] = view, (pack, offset)
                self._views.append(view)
                offset += _padded(array)
        arrays.update({number: moved.get(id(array), array) for number, array in arrays.items()})
        named.update({name: moved.get(id(array), array) for name, array in named.items()})

    def lift(self, array: Array) -> Any:
        if (place := self._places.get(id(array))) is None:
            return lift_copy(array)
        pack, offset = place
        return lift(pack)[offset : offset + array.size].reshape(array.shape)


def lift_copy(array: Array) -> Any:
    """An array that is no weight, in the recording. What it merely repeats is copied once."""
    if array.ndim == 0:
        return array[()]  # So that operators can see what the number is.
    once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(lift(once), array.shape)


def _is_worth_packing(array: Array) -> bool:
    repeats = any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True))
    return array.ndim > 0 and array.size > 0 and not repeats


def _padded(array: Array) -> int:
    return array.size + -array.size % (_ALIGNMENT // array.itemsize)


def _groups(arrays: list[Array]) -> list[list[Array]]:
    groups: list[list[Array]] = []
    room = 0
    for array in sorted(arrays, key=lambda each: each.dtype.name):
        nbytes = _padded(array) * array.itemsize
        if nbytes > room or array.dtype != groups[-1][0].dtype:
            groups.append([])
            room = _PACK_BYTES
        groups[-1].append(array)
        room -= nbytes
    return groups


def _aligned(size: int, dtype: DType) -> Array:
    memory = np.zeros(size * dtype.itemsize + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size * dtype.itemsize].view(dtype)
