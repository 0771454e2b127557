"""Gives tracers the operators, methods and dispatch protocols of an array, from tables."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..reference.elementwise import UFUNCS
from .handlers.binning import require_writable
from .handlers.ufuncs import binary_operator, call, call_with_options, store
from .registry import HANDLERS, dispatch
from .tracer import Tracer

_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "pow": np.ndarray.__pow__,
    "matmul": np.matmul,
    "divmod": np.divmod,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}

#: Methods that are the NumPy function of the same name.
_FUNCTION_METHODS = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("cumprod", "cumsum", "diagonal", "trace"),
    *("clip", "copy", "dot", "ravel", "repeat", "round", "squeeze", "swapaxes", "take"),
)
#: Methods with handlers of their own.
_OWN_METHODS = (
    "astype",
    "fill",
    "flatten",
    "reshape",
    "transpose",
    "__getitem__",
    "__setitem__",
    "conj",
    "conjugate",
)

#: The methods that need an array's data, under the reason that their refusal gives.
_NEEDS_DATA = {
    "it branches on an array's values": ("__bool__", "__contains__"),
    "it turns an array into a Python number": (
        *("__int__", "__float__", "__complex__", "__round__"),
        *("__floor__", "__ceil__", "__trunc__"),
    ),
    "it needs an ordinary array, as np.asarray and other libraries do": (
        *("__array__", "__dlpack__", "__dlpack_device__", "__buffer__", "__reduce_ex__"),
        "__array_namespace__",
    ),
    "it formats an array's values": ("__str__", "__format__"),
}


def _forward(function: Any) -> Callable[[Tracer, Any], Any]:
    if function in HANDLERS:
        return lambda self, other: dispatch(self, function, (self, other), {})
    return binary_operator(function)


def _reflected(function: Any) -> Callable[[Tracer, Any], Any]:
    if function in HANDLERS:
        return lambda self, other: dispatch(self, function, (other, self), {})
    return binary_operator(function, reflected=True)


def _in_place(function: Any) -> Callable[[Tracer, Any], Any]:
    forward = _forward(function)

    def update(self: Tracer, other: Any) -> Any:
        result = forward(self, other)
        return result if self.is_scalar else store(self, result)

    return update


def _unary(ufunc: np.ufunc) -> Callable[[Tracer], Any]:
    return lambda self: call(self.recording, ufunc, (self,))


def _method(function: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(args[0], function, args, kwargs)

    return method


def _part(function: Any) -> property:
    def assign(self: Tracer, value: Any) -> None:
        function(self)[...] = value

    return property(_method(function), assign)


def _refusing(reason: str) -> Callable[..., Any]:
    def refuse(self: Tracer, *args: Any, **kwargs: Any) -> Any:
        self.recording.refuse(reason)

    return refuse


def _refuse_as_index(self: Tracer) -> Any:
    """`__index__` for tracers. NumPy has no protocol that would let `array[tracer]` be recorded."""
    self.recording.refuse(
        "it indexes an ordinary array or list with one of its arrays, or needs one as an int "
        "(pass a table as an argument of the pipeline, or index np.array(table, like=x))"
    )


def _array_ufunc(
    self: Tracer, ufunc: np.ufunc, method: str, /, *values: Any, **options: Any
) -> Any:
    if method != "__call__":
        if method == "at":
            require_writable(values[0])
        return dispatch(self, (ufunc, method), values, options)
    if options or ufunc in HANDLERS or ufunc not in UFUNCS:
        return call_with_options(self, ufunc, values, **options)
    return call(self.recording, ufunc, values)


def _array_function(self: Tracer, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return dispatch(self, function, args, kwargs)


def _length(self: Tracer) -> int:
    if not self.shape:
        raise TypeError("len() of unsized object")
    return self.shape[0]


def _rows(self: Any) -> Iterator[Any]:
    return map(self.__getitem__, range(len(self)))


def _copy(self: Any, *_: Any) -> Any:
    return self.copy()


def members() -> dict[str, Any]:
    table: dict[str, Any] = {
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__hash__": None,
        "__len__": _length,
        "__iter__": _rows,
        "__copy__": _copy,
        "__deepcopy__": _copy,
        "T": property(_method(np.transpose)),
        "mT": property(_method(np.matrix_transpose)),
        "real": _part(np.real),
        "imag": _part(np.imag),
        "itemsize": property(operator.attrgetter("dtype.itemsize")),
        "nbytes": property(operator.attrgetter("node.info.nbytes")),
    }
    for name, function in _ARITHMETIC.items():
        table[f"__{name}__"] = _forward(function)
        table[f"__r{name}__"] = _reflected(function)
        if function is not np.divmod:
            table[f"__i{name}__"] = _in_place(function)
    table |= {f"__{name}__": _forward(ufunc) for name, ufunc in _COMPARISONS.items()}
    table |= {f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()}
    table |= {name: _method(getattr(np, name)) for name in _FUNCTION_METHODS}
    table |= {name: _method(getattr(np.ndarray, name)) for name in _OWN_METHODS}
    return table


def install() -> None:
    """Adds the methods to `Tracer`. Call it once all handlers are registered."""
    table = members()
    for reason, names in _NEEDS_DATA.items():
        table |= dict.fromkeys(names, _refusing(reason))
    table["__index__"] = _refuse_as_index
    for name in {*dir(np.ndarray), *dir(np.float64), *dir(np.int64)} - {*table, *dir(Tracer)}:
        if not name.startswith("_"):
            table[name] = property(_refusing(f"it uses .{name}, which is not recorded"))
    for name, member in table.items():
        setattr(Tracer, name, member)
