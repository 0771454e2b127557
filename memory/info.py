"""What a tensor is, apart from its bytes: shape, dtype and layout."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias, TypeGuard

import attrs
import numpy as np
import numpy.typing as npt

from ..errors import ValidationError
from ..runtime.pytree import Leaf

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def is_bfloat16(dtype: DType) -> bool:
    """Whether a dtype is bfloat16. It goes by name, as ml_dtypes is slow to import."""
    return dtype.type.__name__ == "bfloat16" and dtype.isnative


class _WithBfloat16:
    def __init__(self, codes: str) -> None:
        #: The set's dtypes other than bfloat16.
        self.built_in: frozenset[DType] = frozenset(map(np.dtype, codes.split()))

    def __contains__(self, dtype: DType) -> bool:
        return dtype in self.built_in or is_bfloat16(dtype)


HALF_DTYPES = _WithBfloat16("f2")
FLOAT_DTYPES = _WithBfloat16("f2 f4 f8")
#: The dtypes that built-in workloads compute with.
COMPUTE_DTYPES = _WithBfloat16("? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8")
#: Recorded too, and computed as pairs of floats.
COMPLEX_DTYPES: frozenset[DType] = frozenset(map(np.dtype, ["c8", "c16"]))


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray)


def as_shape(shape: ShapeLike) -> Shape:
    try:
        lengths = tuple(
            map(operator.index, shape if isinstance(shape, (tuple, Iterable)) else [shape])
        )
    except TypeError:
        raise ValidationError(f"shape must be whole numbers, like (2, 3), not {shape!r}") from None
    if lengths and min(lengths) < 0:
        raise ValidationError(f"shape can't have a negative length: {lengths}")
    return lengths


def as_dtype(dtype: npt.DTypeLike) -> DType:
    try:
        return np.dtype(dtype)
    except (TypeError, ValueError):
        raise ValidationError(f"dtype must be a NumPy dtype, not {dtype!r}") from None


@attrs.frozen(cache_hash=True, repr=False)
class TensorInfo(Leaf):
    """A tensor's shape and dtype."""

    shape: Shape = attrs.field(converter=as_shape)
    dtype: DType = attrs.field(converter=as_dtype)
    size: int = attrs.field(init=False, eq=False)
    nbytes: int = attrs.field(init=False, eq=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "size", math.prod(self.shape))
        object.__setattr__(self, "nbytes", self.size * self.dtype.itemsize)

    def __repr__(self) -> str:
        return f"TensorInfo({self.shape}, {self.dtype})"

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@functools.lru_cache(4096)
def known_info(shape: Shape, dtype: DType) -> TensorInfo:
    """A cached `TensorInfo`, which saves validating an array's shape and dtype again."""
    return TensorInfo(shape, dtype)


class Tensor(Leaf):
    """The base of what can be passed in place of an array: handles, and jobs' future results."""

    __slots__ = ()
    info: TensorInfo


@functools.lru_cache(4096)
def dense_strides(shape: Shape, itemsize: int = 1) -> Strides:
    """The strides of C order: in elements, or in bytes if given an `itemsize`."""
    strides: list[int] = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(length, 1)
    return tuple(reversed(strides))


@functools.lru_cache(4096)
def reach(shape: Shape, strides: Strides, itemsize: int = 1) -> tuple[int, int]:
    """The half-open range that a layout touches, counted from its first element."""
    if 0 in shape:
        return 0, 0
    low, high = 0, itemsize
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high
