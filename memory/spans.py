"""NumPy arrays over memory that NumPy doesn't own."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .info import Array, Shape, Strides, reach


class Origin(NamedTuple):
    """The underlying identity of some host memory, such as the file that a mapping shows."""

    identity: Hashable
    #: The address at which that identity's byte 0 lies, or would lie.
    address: int


class Span:
    """An object to be the base of a byte array: it keeps the bytes' owner alive.

    NumPy collapses a chain of arrays' bases, but stops at one that is no array. So a span lives
    exactly as long as any view of its bytes does.
    """

    __slots__ = ("__array_interface__", "descriptor", "origin", "owner")

    def __init__(self, address: int, nbytes: int, owner: object, writable: bool = True) -> None:
        self.owner = owner
        self.origin: Origin | None = None
        #: The open file that `origin` names, if another process may map it.
        self.descriptor: Any = None
        self.__array_interface__: dict[str, Any] = {
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def address_of(array: Array) -> int:
    return array.ctypes.data


def bytes_under(array: Array) -> tuple[Array, int]:
    """A byte array over an array's whole address range, and its first element's offset there."""
    low, high = reach(array.shape, array.strides, array.itemsize)
    return np.asarray(Span(address_of(array) + low, high - low, array, array.flags.writeable)), -low


class _Layout:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


#: The made-up address of an unbacked array's byte 0, as NumPy takes null to mean "allocate".
UNBACKED_BASE = 4096


def unbacked_array(first: int, shape: Shape, strides: Strides, itemsize: int) -> Array:
    """An array with no memory, for NumPy's arithmetic on layouts. Reading it would crash."""
    data = (UNBACKED_BASE + first, True)
    interface = {"data": data, "shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(_Layout(interface | {"version": 3}))
