"""The NumPy functions that run as host steps. A new one is an entry in `_TABLE`.

Each call is brought to one form: a first axis of independent rows, and then the axes that the
function works on. NumPy itself says what such a call returns, when it is tried on no rows.
"""

import functools
import inspect
import math
import os
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ....memory.info import Shape, TensorInfo
from ....runtime.pytree import leaves_of
from ...ir.dataflow import apply
from ...ir.extern import Definition, Result, TensorArgument
from ...ir.hints import Hints
from ...ir.host_step import HostStep
from ..registry import HANDLERS, TAKES_COMPLEX, implements
from ..tracers import nodes
from ..tracers.recording import current
from ..tracers.tracer import Tracer, as_tracer, fresh

_signature = functools.cache(inspect.signature)


@functools.lru_cache(maxsize=1024)
def _definition(name: str, filename: str, lineno: int) -> Definition:
    label = f"{name} ({os.path.basename(filename)}:{lineno})"
    return Definition(label, has_cpu=True, opencl=None, has_sizes=False, hints=Hints(0))


@functools.lru_cache(maxsize=1024)
def _trial(function: Any, options: bytes, *infos: TensorInfo) -> Any:
    """What the function returns for these arrays, or the error that it raises."""
    return function(*(np.ones(info.shape, info.dtype) for info in infos), **pickle.loads(options))


def by_rows(
    function: Any, arrays: Sequence[Any], batch: Shape, options: dict[str, Any], *, reduces: bool
) -> Any:
    """Records `function` on arrays whose shapes all begin with `batch`, as its results' will.

    One that `reduces` is tried on one element, and may put axes of its own in front.
    """
    recording, rows, pickled = current(), math.prod(batch), pickle.dumps(options)
    if not all(array.size for array in arrays):
        recording.refuse(f"{function.__name__} is given an empty array")
    operands = [nodes.reshape(x.node, (rows, *x.shape[len(batch) :])) for x in arrays]
    inputs = tuple([operand.info for operand in operands])
    tried = (TensorInfo((1, 1) if reduces else (0, *x.shape[1:]), x.dtype) for x in inputs)
    answer: Any = _trial(function, pickled, *tried)
    samples: Any = answer if issubclass(type(answer), tuple) else (answer,)
    outputs: list[TensorInfo] = []
    for sample in samples:
        recording.require_dtype(sample.dtype)
        rest = sample.shape[:-1] if reduces else sample.shape[1:]
        outputs.append(TensorInfo((rows, *rest), sample.dtype))
    line = recording.locate("")
    definition = _definition(function.__name__, line.filename, line.lineno)
    arguments = tuple(map(TensorArgument, range(len(inputs))))
    leading = outputs[0].ndim - 1 if reduces else 0
    step = HostStep(definition, -1, arguments, inputs, tuple(outputs), function, pickled, leading)
    node = apply(step, *operands)
    recording.host_steps += 1
    results = [
        fresh(nodes.reshape(apply(Result(index, info), node), (*batch, *info.shape[1:])))
        for index, info in enumerate(outputs)
    ]
    return getattr(answer, "_make", tuple)(results) if samples is answer else results[0]


def _moved(x: Any, source: Sequence[int], destination: Sequence[int]) -> Any:
    return (
        x if source == destination else fresh(as_tracer(np.moveaxis(x, source, destination)).node)
    )


def _last(ndim: int, count: int) -> tuple[int, ...]:
    return tuple(range(ndim - count, ndim))


def _along_axes(function: Any, x: Any, axes: tuple[int, ...], **options: Any) -> Any:
    last = _last(x.ndim, len(axes))
    x = _moved(x, axes, last)
    return _moved(by_rows(function, [x], x.shape[: last[0]], options, reduces=False), last, axes)


def _one_axis(function: Any, a: Any, axis: Any = -1, **options: Any) -> Any:
    return _along_axes(function, a, (normalize_axis_index(axis, a.ndim),), **options)


def _sorting(function: Any, a: Any, axis: Any = -1, **options: Any) -> Any:
    if axis is None or (a.ndim == 0 and function in (np.argsort, np.argpartition)):
        a, axis = a.ravel(), -1
    if "kth" in options:  # NumPy checks this only where there are rows
        kth, length = np.asarray(options["kth"]), a.shape[normalize_axis_index(axis, a.ndim)]
        if ((kth < -length) | (kth >= length)).any():
            raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return _one_axis(function, a, axis, **options)


def _several_axes(function: Any, a: Any, s: Any = None, axes: Any = None, **options: Any) -> Any:
    if axes is None and s is None:
        axes = _signature(function).parameters["axes"].default or range(a.ndim)
    if axes is None or not len(axes) or len({axis % max(a.ndim, 1) for axis in axes}) < len(axes):
        current().refuse(f"{function.__name__} is recorded only for distinct axes that it names")
    axes = normalize_axis_tuple(axes, a.ndim)
    result = by_rows(
        function,
        [a := _moved(a, axes, last := _last(a.ndim, len(axes)))],
        a.shape[: last[0]],
        options | {"s": s, "axes": _last(0, len(axes))},
        reduces=False,
    )
    return _moved(result, last, axes)


def _reducing(
    function: Any, a: Any, axis: Any = None, keepdims: bool = False, **options: Any
) -> Any:
    if options.get("weights") is not None or options.get("overwrite_input"):
        current().refuse(f"this form of {function.__name__} is not recorded")
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    batch = tuple(length for each, length in enumerate(a.shape) if each not in axes)
    kept = tuple(1 if each in axes else length for each, length in enumerate(a.shape))
    length = math.prod(a.shape[each] for each in axes)
    rows = _moved(a, axes, _last(a.ndim, len(axes))).reshape(*batch, length)
    result = by_rows(function, [rows], batch, options | {"axis": -1}, reduces=True)
    own = result.shape[len(batch) :]
    result = _moved(result, _last(result.ndim, len(own)), tuple(range(len(own))))
    return fresh(nodes.reshape(result.node, (*own, *kept))) if keepdims else result


def _matrices(function: Any, a: Any, b: Any = None, **options: Any) -> Any:
    arrays: list[Any] = [a] if b is None else [a, as_tracer(b)]
    if a.ndim < 2 or arrays[-1].ndim == 0 or options.get("mode") == "raw":
        current().refuse(f"this form of {function.__name__} is not recorded")
    current().note_fallible()
    if is_vector := arrays[-1].ndim == 1:
        arrays[-1] = arrays[-1][:, None]
    batch = np.broadcast_shapes(*(each.shape[:-2] for each in arrays))
    arrays = [np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in arrays]
    result = by_rows(function, arrays, batch, options, reduces=False)
    return fresh(result[..., 0].node) if is_vector else result


#: For each way of naming the axes that they work on: a module, and functions of it.
_TABLE: list[tuple[Callable[..., Any], Any, str]] = [
    (_sorting, np, "sort argsort partition argpartition"),
    (_reducing, np, "median percentile quantile nanmedian nanpercentile nanquantile"),
    (_one_axis, np.fft, "fft ifft rfft irfft hfft ihfft"),
    (_several_axes, np.fft, "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"),
    (_matrices, np.linalg, "cholesky det eigh eigvalsh inv qr slogdet solve svd"),
]


def _handle(form: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = _signature(function).bind(*args, **kwargs).arguments
    a = as_tracer(options.pop("a"))
    others = leaves_of([value for name, value in options.items() if name != "b"])
    if options.pop("out", None) is not None or any(isinstance(x, Tracer) for x in others):
        current().refuse(f"{function.__name__} is given out=, or an option that is computed")
    return form(function, a, **options)


for _form, _module, _names in _TABLE:
    for _function in (getattr(_module, name) for name in _names.split()):
        HANDLERS[_function] = functools.partial(_handle, _form, _function)
        TAKES_COMPLEX.add(_function)


@implements(np.linalg.svdvals)
def singular_values(x: Any, /) -> Any:
    return np.linalg.svd(x, compute_uv=False)


@implements(np.ndarray.sort)
def sort_in_place(x: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
    x[...] = np.sort(x, normalize_axis_index(axis, x.ndim), *args, **kwargs)
