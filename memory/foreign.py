"""NumPy arrays over memory that NumPy doesn't own."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .info import Array, Shape, Strides, reach


class Origin(NamedTuple):
    """Another name for some host memory, by which it is known wherever else it appears."""

    identity: Hashable
    #: The address at which that identity's byte 0 lies, or would lie.
    address: int


class Span:
    """The base of an array of bytes. It keeps their owner alive, and isn't an array itself.

    NumPy collapses a chain of arrays' bases, but stops here. So a span lives exactly as long as
    any view of its bytes does.
    """

    __slots__ = ("__array_interface__", "origin", "owner")

    def __init__(self, address: int, nbytes: int, owner: object, writable: bool = True) -> None:
        self.owner = owner
        self.origin: Origin | None = None
        self.__array_interface__: dict[str, Any] = {
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def address_of(array: Array) -> int:
    return array.ctypes.data


def bytes_under(array: Array) -> tuple[Array, int]:
    """Every byte from an array's lowest to its highest, and where its first element is in them."""
    low, high = reach(array.shape, array.strides, array.itemsize)
    return np.asarray(Span(address_of(array) + low, high - low, array, array.flags.writeable)), -low


class _Layout:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


#: Where phantoms pretend that byte 0 is, as NumPy takes a null address for "allocate".
UNBACKED_BASE = 4096


def unbacked_array(first: int, shape: Shape, strides: Strides, itemsize: int) -> Array:
    """An array with no memory, for NumPy's arithmetic on layouts. Reading it would crash."""
    data = (UNBACKED_BASE + first, True)
    interface = {"data": data, "shape": shape, "strides": strides, "typestr": f"|V{itemsize}"}
    return np.asarray(_Layout(interface | {"version": 3}))
