"""Importing DLPack producers through NumPy, with bfloat16, which it refuses, passed as uint16."""

import ctypes
from typing import Any

import numpy as np

from ..info import Array

_UNSIGNED, _BFLOAT = 1, 4
_IS_COPIED = 2


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`, as in <dlpack/dlpack.h>."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Wraps a producer, and relabels bfloat16 as uint16 in the capsule, which only we hold."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if tensor is not None and (tensor.code, tensor.bits) == (_BFLOAT, 16):
            tensor.code, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def _tensor_in(capsule: object) -> _Tensor | None:
    address = _contents_of(capsule, name := _name_of(capsule))
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        if versioned.major != 1:
            return None
        if versioned.flags & _IS_COPIED:  # later writes, by either side, would go unseen
            raise BufferError("it gives only a copy of its memory: import np.from_dlpack() of it")
        return versioned.tensor
    return _Tensor.from_address(address) if name == b"dltensor" else None


def as_array(producer: Any) -> Array:
    if getattr(producer, "is_neg", bool)():  # PyTorch exports the bytes without their sign
        raise BufferError("it is negated lazily, which DLPack can't say: import its resolve_neg()")
    return bytes_of(producer)


def bytes_of(producer: Any) -> Array:
    """An array over the producer's raw memory, ignoring any lazy negation."""
    array = np.from_dlpack(relabelled := _Relabelled(producer))
    if not relabelled.is_bfloat16:
        return array
    import ml_dtypes  # slow to load, and needed nowhere else

    return array.view(ml_dtypes.bfloat16)
