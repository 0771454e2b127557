"""The layout of an imported tensor: validating it, and whether a device can use it in place."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
import numpy.typing as npt

from ..errors import MemoryImportError, ValidationError
from .allocation.memory_space import BlockView, Borrowed, DeviceSpace, is_dense
from .info import DType, ShapeLike, Strides, TensorInfo, as_dtype, dense_strides, reach
from .spans import address_of


def lay_out(
    borrowed: Borrowed,
    shape: ShapeLike | None,
    dtype: npt.DTypeLike | None,
    offset: SupportsIndex | None,
    strides: Iterable[SupportsIndex] | None,
) -> BlockView:
    """The view to import: the owner's own tensor, or one that the caller describes in its bytes."""
    view = borrowed.view
    if view is None or not (shape is None and dtype is None and offset is None and strides is None):
        start, nbytes = _raw_bytes(borrowed)
        element = as_dtype(dtype) if dtype is not None else view.info.dtype if view else _BYTE
        offset = 0 if offset is None else _whole_numbers("offset", [offset])[0]
        if shape is None:
            keeps_shape = view and not offset and element.itemsize == view.info.dtype.itemsize
            shape = view.info.shape if view and keeps_shape else _filling(nbytes, offset, element)
        info = TensorInfo(shape, element)
        view = BlockView(borrowed.block, start + offset, info, _strides(info, strides))
        _check_bounds(view, start, nbytes)
    else:
        _check_bounds(view, 0, borrowed.nbytes)
    check_plain(view.info.dtype, MemoryImportError)
    if isinstance(view.block.space, DeviceSpace) and (reason := misfit(view)):
        raise MemoryImportError(f"can't import the OpenCL buffer: {reason}")
    return view


def misfit(view: BlockView) -> str | None:
    """The reason why no device can use this view in place, or `None` if one can."""
    dtype = view.info.dtype
    if not view.info.size:
        return None
    if not dtype.isnative:
        return "its byte order isn't native"
    first = view.offset
    if not isinstance(view.block.space, DeviceSpace):
        first += address_of(view.block.memory)
    if first % dtype.alignment:
        return f"it is misaligned: {dtype} needs an address that is a multiple of {dtype.alignment}"
    if not is_dense(view.info, view.strides) and element_strides(view.info, view.strides) is None:
        return f"it is misaligned: strides {view.strides} are not whole {dtype} elements"
    return None


def element_strides(info: TensorInfo, strides: Strides) -> Strides | None:
    """Byte strides as counts of elements, or `None` if they aren't whole."""
    itemsize = info.dtype.itemsize
    strides = tuple(s if length > 1 else 0 for s, length in zip(strides, info.shape, strict=True))
    return None if any(s % itemsize for s in strides) else tuple(s // itemsize for s in strides)


def overlaps_itself(info: TensorInfo, strides: Strides) -> bool:
    """Whether two elements may share bytes. False only if they certainly don't."""
    if strides == dense_strides(info.shape, info.dtype.itemsize):
        return False
    filled = info.dtype.itemsize
    for stride, length in sorted(zip(map(abs, strides), info.shape, strict=True)):
        if length > 1:
            if stride < filled:
                return bool(info.size)
            filled += stride * (length - 1)
    return False


def check_plain(dtype: DType, error: type[Exception]) -> None:
    if dtype.hasobject or not dtype.itemsize or dtype.subdtype:
        raise error(f"dtype {dtype} isn't plain data of a fixed size, so it can't be a tensor's")


_BYTE: DType = np.dtype(np.uint8)


def _raw_bytes(borrowed: Borrowed) -> tuple[int, int]:
    view = borrowed.view
    if view is None:
        return 0, borrowed.nbytes
    check_plain(view.info.dtype, MemoryImportError)
    if not is_dense(view.info, view.strides):
        raise MemoryImportError(
            "shape, dtype, offset and strides describe raw bytes, but this tensor isn't"
            " C-contiguous: import it as it is, or import the memory that it is a view of"
        )
    return view.offset, view.info.nbytes


def _filling(nbytes: int, offset: int, dtype: DType) -> int:
    check_plain(dtype, MemoryImportError)
    if not 0 <= offset <= nbytes:
        raise MemoryImportError(f"offset {offset:,} is outside the memory's {nbytes:,} bytes")
    if (nbytes - offset) % dtype.itemsize:
        raise MemoryImportError(
            f"{nbytes - offset:,} bytes are no whole number of {dtype} elements: give a shape"
        )
    return (nbytes - offset) // dtype.itemsize


def _strides(info: TensorInfo, strides: Iterable[SupportsIndex] | None) -> Strides:
    if strides is None:
        return dense_strides(info.shape, info.dtype.itemsize)
    steps = _whole_numbers("strides", strides)
    if len(steps) != info.ndim:
        raise ValidationError(f"strides {steps} must have one entry for each axis of {info.shape}")
    return steps


def _whole_numbers(name: str, values: Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ValidationError(f"{name} must be in whole bytes, not {values!r}") from None


def _check_bounds(view: BlockView, start: int, nbytes: int) -> None:
    low, high = reach(view.info.shape, view.strides, view.info.dtype.itemsize)
    offset = view.offset - start
    if offset + low < 0 or offset + high > nbytes:
        side = "before the start" if offset + low < 0 else "past the end"
        raise MemoryImportError(
            f"shape {view.info.shape} of {view.info.dtype} at offset {offset:,} with strides"
            f" {view.strides} reaches {side}: it needs bytes {offset + low:,} to"
            f" {offset + high:,}, and the memory's size is {nbytes:,}"
        )
