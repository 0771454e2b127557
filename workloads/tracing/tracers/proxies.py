"""Proxies: what tracers become once the body holds their memory as ordinary arrays too."""

import copy
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ....runtime.pytree import kind_of, map_leaves
from .refusals import read_only_argument, require_no_shuffle
from .stand_in import StandIn, hide_what_scalars_lack

#: The methods of arrays and of scalars that Python looks up on the type, and what calls each.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    "__bool__": bool,
    "__int__": int,
    "__float__": float,
    "__complex__": complex,
    "__index__": operator.index,
    "__bytes__": bytes,
    "__str__": str,
    "__format__": format,
}
SCALAR_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "__hash__": hash,
    "__round__": round,
    "__floor__": math.floor,
    "__ceil__": math.ceil,
    "__trunc__": math.trunc,
}
_ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
    "pow",
    "matmul",
]


class Proxy(StandIn):
    """Passes every operation on to `value`: a NumPy scalar or, in the subclass, an array."""

    __slots__ = ()

    __iter__: Any = None  # or Python would iterate over a scalar by subscripts
    __getattribute__ = hide_what_scalars_lack

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return kind_of(self.value)

    def __getattr__(self, name: str) -> Any:
        if name == "__array_struct__":  # NumPy would prefer it to `__array__`, and lose the dtype
            raise AttributeError(name)
        if name == "__array_interface__" and self.value.dtype.kind == "V":
            raise AttributeError(name)
        return getattr(self.value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.value, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.value[key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.value, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method == "at":
            require_writable(args[0])
        args = tuple([each.value if type(each) in PROXIES else each for each in args])
        return getattr(ufunc, method)(*args, **(kwargs and map_leaves(kwargs, unwrapped)))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), unwrapped)
        return getattr(function, "_implementation", function)(*args, **kwargs)


class ArrayProxy(Proxy):
    __slots__ = ()
    __getattribute__ = object.__getattribute__
    __hash__ = None  # pyright: ignore[reportAssignmentType]

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) is int and kind_of(value) is np.ndarray and value.base is not None:
            require_no_shuffle(sys._getframe(1))  # pyright: ignore[reportPrivateUsage]
        self.value[key] = value.value if type(value) in PROXIES else value


PROXIES = frozenset([Proxy, ArrayProxy])


def unwrapped(value: Any) -> Any:
    return value.value if type(value) in PROXIES else value


def require_writable(target: Any) -> None:
    """For `ufunc.at`, which ignores the read-only flag."""
    if issubclass(kind_of(array := unwrapped(target)), np.ndarray) and not array.flags.writeable:
        raise read_only_argument(f"{array.dtype}{list(array.shape)}")


def buffer_of(value: Any, flags: int) -> memoryview:
    return memoryview(value)


def reduce_copy(value: Any, protocol: int) -> Any:
    """For pickle, which may keep the memory that it is given."""
    return value.copy().__reduce_ex__(protocol)


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any) -> Any:
        return function(self.value, *args)

    return method


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(self.value, unwrapped(other))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self.value)


def _install() -> None:
    shared = CONVERSIONS | SCALAR_CONVERSIONS
    shared |= {f"__{name}__": getattr(operator, name) for name in ("neg", "pos", "abs", "invert")}
    shared |= {"__repr__": repr, "__copy__": copy.copy, "__deepcopy__": copy.deepcopy}
    shared |= {"__buffer__": buffer_of, "__reduce_ex__": reduce_copy}
    table = {name: _forward(function) for name, function in shared.items()}
    for name in (*_ARITHMETIC, "divmod", "eq", "ne", "lt", "le", "gt", "ge"):
        function = getattr(operator, f"__{name}__", divmod)
        table[f"__{name}__"] = _binary(function)
        if name in (*_ARITHMETIC, "divmod"):
            table[f"__r{name}__"] = _reflected(function)
        if name in _ARITHMETIC:
            table[f"__i{name}__"] = _binary(getattr(operator, f"__i{name}__"))
    for name, method in table.items():
        setattr(Proxy, name, method)
    for name, function in ("len", len), ("iter", iter), ("contains", operator.contains):
        setattr(ArrayProxy, f"__{name}__", _forward(function))


_install()
