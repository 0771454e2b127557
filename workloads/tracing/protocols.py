"""Gives tracers the operators, methods and dispatch protocols of an array, from tables."""

import copy
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from ..reference.elementwise import UFUNCS
from .breaking.breaks import attempt, in_numpy, method_caller, segments_of
from .breaking.segments import root_of
from .handlers.composite.binning import sized_bincount
from .handlers.ufuncs import binary_operator, call, call_with_options, store
from .registry import HANDLERS, dispatch
from .tracers.operators import BINARY_UFUNCS, UNARY_UFUNCS
from .tracers.proxies import (
    CONVERSIONS,
    SCALAR_CONVERSIONS,
    buffer_of,
    reduce_copy,
    require_writable,
)
from .tracers.recording import current
from .tracers.refusals import read_only_argument, require_no_shuffle
from .tracers.tracer import ArrayTracer, ReadOnlyTracer, ScalarTracer, Tracer, ViewTracer

_ARITHMETIC: dict[str, Any] = {
    **BINARY_UFUNCS,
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
_UNARY = {**UNARY_UFUNCS, "invert": np.invert}

#: Methods that are the NumPy function of the same name.
_FUNCTION_METHODS = (
    *("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"),
    *("cumprod", "cumsum", "diagonal", "trace", "argsort", "argpartition"),
    *("clip", "dot", "ravel", "repeat", "round", "squeeze", "swapaxes", "take"),
)
#: Methods with handlers of their own.
_OWN_METHODS = (
    *("astype", "conj", "conjugate", "copy", "fill", "flatten", "reshape", "sort", "transpose"),
    "__getitem__",
)
#: What only arrays have, or else `hasattr` and `collections.abc` would take a scalar for one.
_ARRAYS_ONLY = ("__len__", "__iter__", "__contains__", "__setitem__", "__dlpack__")
#: Methods that aren't recorded, and that neither change the array nor return its memory.
_READING = ("item", "tobytes", "tofile", "tolist", "dump", "dumps", "strides", "__dlpack_device__")

_BRANCHES = "it branches on an array's values"
_NUMBER = "it turns an array into a Python number"
_ORDINARY = "it needs an ordinary array, as np.asarray and other libraries do"
_FORMATS = "it formats an array's values"
_REASONS = {
    "__bool__": _BRANCHES,
    "__str__": _FORMATS,
    "__format__": _FORMATS,
    "__bytes__": _ORDINARY,
    "__index__": "it indexes an ordinary array or list with one of its arrays, or needs one as an"
    " int (pass a table as an argument of the pipeline, or index np.array(table, like=x))",
}


def _binary(name: str, function: Any, *, reflected: bool = False) -> Callable[[Tracer, Any], Any]:
    plain = getattr(operator, f"__{name}__", divmod)
    if function not in HANDLERS:
        return binary_operator(function, plain, reflected=reflected)
    if reflected:
        return lambda self, other: dispatch(self.recording, function, (other, self), {}, plain)
    return lambda self, other: dispatch(self.recording, function, (self, other), {}, plain)


def _in_place(name: str, function: Any) -> Callable[[Tracer, Any], Any]:
    forward, plain = _binary(name, function), getattr(operator, f"__i{name}__")

    def record(self: Tracer, other: Any) -> Any:
        return store(self, forward(self, other))

    return lambda self, other: attempt(self.recording, record, plain, (self, other), {})


def _unary(ufunc: np.ufunc) -> Callable[[Tracer], Any]:
    return lambda self: _array_ufunc(self, ufunc, "__call__", self)


def _method(function: Any, plain: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(args[0].recording, function, args, kwargs, plain)

    return method


def _part(function: Any) -> property:
    def assign(self: Tracer, value: Any) -> None:
        function(self)[...] = value

    return property(_method(function), assign)


def _breaking(reason: str, plain: Callable[..., Any], **options: bool) -> Callable[..., Any]:
    """A method that needs the values. See `in_numpy` for the options."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return in_numpy(args[0].recording, reason, plain, args, kwargs, **options)

    return method


def _unrecorded(name: str, example: type) -> Any:
    """An attribute of that class, for which there is no handler."""
    reason, lends = f"it uses .{name}, which is not recorded", name not in _READING
    if callable(getattr(example, name)):
        return _breaking(reason, method_caller(name), lends=lends)
    return property(_breaking(reason, operator.attrgetter(name), lends=lends), _setter(name))


def _setter(name: str) -> Callable[[Tracer, Any], None]:
    def assign(self: Tracer, value: Any) -> None:
        _release(self, f"it assigns to .{name}")
        setattr(self, name, value)

    return assign


def _release(self: Tracer, reason: str) -> None:
    """Turns a tracer into a proxy."""
    recording = self.recording
    in_numpy(recording, reason, id, (self,), {})
    if isinstance(self, Tracer):  # pyright: ignore[reportUnnecessaryIsInstance]
        segments_of(recording).release([root_of(self)])


def _scalars_own(name: str) -> property:
    """An attribute that only some kinds of scalar have."""

    def get(self: Tracer) -> Any:
        getattr(self.__class__, name)
        return _breaking(_NUMBER, operator.attrgetter(name), lends=False)(self)

    return property(get)


def _as_array(self: Tracer, dtype: Any = None, copy: bool | None = None) -> Any:
    options = {"dtype": dtype, "copy": None if self.is_scalar else copy}
    return in_numpy(
        self.recording, _ORDINARY, np.array, (self,), options, lends=not copy, adopts=False
    )


def _array_interface(self: Tracer) -> Any:
    """Only for Python code that asks. NumPy would prefer it to `__array__`, which can copy."""
    code = sys._getframe(1).f_code  # pyright: ignore[reportPrivateUsage]
    if {"__array_interface__", "hasattr", "getattr"}.isdisjoint(code.co_names):
        raise AttributeError("__array_interface__")
    _release(self, _ORDINARY)
    return self.value.__array_interface__


def _namespace(self: Tracer, **_: Any) -> Any:
    return np


def _represent(self: Tracer) -> str:
    recording = self.recording
    if recording.job is None or recording.is_nested:
        return self.describe()
    return in_numpy(recording, _FORMATS, repr, (self,), {}, lends=False)


def _call_ufunc(ufunc: np.ufunc, /, *values: Any, **options: Any) -> Any:
    if options or ufunc in HANDLERS or ufunc not in UFUNCS:
        return call_with_options(ufunc, values, **options)
    return call(current(), ufunc, values)


def _array_ufunc(
    self: Tracer, ufunc: np.ufunc, method: str, /, *values: Any, **options: Any
) -> Any:
    if method == "__call__":
        return attempt(self.recording, _call_ufunc, operator.call, (ufunc, *values), options)
    if method == "at":  # which ignores NumPy's read-only flag
        if not isinstance(target := values[0], Tracer):
            require_writable(target)
        elif type(root_of(target)) is ReadOnlyTracer:
            raise read_only_argument(target.node.info)
    result = dispatch(self.recording, (ufunc, method), values, options, getattr(ufunc, method))
    if method != "at":
        return result
    if result is not None:  # an ordinary array's new value
        np.copyto(cast("Any", values[0]), np.asarray(result))
    return None


def _array_function(self: Tracer, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if function is np.bincount:  # which may break on its way, as no handler can
        return sized_bincount(self.recording, *args, **kwargs)
    return dispatch(self.recording, function, args, kwargs)


def _set_item(self: Tracer, key: Any, value: Any) -> None:
    if type(key) is int and type(value) is ViewTracer and value.parent is self:
        require_no_shuffle(sys._getframe(1))  # pyright: ignore[reportPrivateUsage]
    dispatch(self.recording, np.ndarray.__setitem__, (self, key, value), {}, operator.setitem)


def _length(self: Tracer) -> int:
    if not (shape := self.shape):
        raise TypeError("len() of unsized object")
    return shape[0]


def _rows(self: Any) -> Iterator[Any]:
    return (self[index] for index in range(len(self)))


def _copy(self: Any, *_: Any) -> Any:
    return dispatch(self.recording, np.copy, (self,), {}, copy.copy)


def members() -> dict[str, Any]:
    """What is recorded, by name."""
    table: dict[str, Any] = {
        "__array_ufunc__": _array_ufunc,
        "__array_function__": _array_function,
        "__setitem__": _set_item,
        "__len__": _length,
        "__iter__": _rows,
        "__copy__": _copy,
        "__deepcopy__": _copy,
        "T": property(_method(np.transpose)),
        "mT": property(_method(np.matrix_transpose)),
        "real": _part(np.real),
        "imag": _part(np.imag),
        "itemsize": property(operator.attrgetter("dtype.itemsize")),
        "nbytes": property(lambda self: self.size * self.dtype.itemsize),
    }
    for name, function in _ARITHMETIC.items():
        table[f"__{name}__"] = _binary(name, function)
        table[f"__r{name}__"] = _binary(name, function, reflected=True)
        if function is not np.divmod:
            table[f"__i{name}__"] = _in_place(name, function)
    table |= {f"__{name}__": _binary(name, ufunc) for name, ufunc in _COMPARISONS.items()}
    table |= {f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()}
    for owner, names in (np, _FUNCTION_METHODS), (np.ndarray, _OWN_METHODS):
        table |= {name: _method(getattr(owner, name), method_caller(name)) for name in names}
    return table


def install() -> None:
    """Adds the methods to the tracers' classes. Call it once all handlers are registered."""
    table = members() | {
        "__array__": _as_array,
        "__array_interface__": property(_array_interface),
        "__array_namespace__": _namespace,
        "__buffer__": _breaking(_ORDINARY, buffer_of),
        "__contains__": _breaking(_BRANCHES, operator.contains, lends=False),
        "__reduce_ex__": _breaking(_ORDINARY, reduce_copy, lends=False),
        "__repr__": _represent,
        "__hash__": None,
    }
    for name, function in CONVERSIONS.items():
        table[name] = _breaking(_REASONS.get(name, _NUMBER), function, lends=False)
    public = {name for name in dir(np.ndarray) if not name.startswith("_")}
    for name in {*public, "__dlpack__", "__dlpack_device__"} - {*table, *dir(Tracer)}:
        table[name] = _unrecorded(name, np.ndarray)
    in_place = {f"__i{name}__" for name in _ARITHMETIC}
    for name, member in table.items():
        is_arrays = name in (*_ARRAYS_ONLY, *in_place) or (name in public - {*dir(np.float32)})
        setattr(ArrayTracer if is_arrays else Tracer, name, member)
    for name in "shape", "dtype":
        setattr(Tracer, name, getattr(Tracer, name).setter(_setter(name)))
    for name, function in SCALAR_CONVERSIONS.items():
        setattr(ScalarTracer, name, _breaking(_NUMBER, function, lends=False))
    for name in {*dir(np.float64), *dir(np.int64)} - {*dir(ScalarTracer)}:
        if not name.startswith("_"):
            setattr(ScalarTracer, name, _scalars_own(name))
