"""The functions, methods and attributes that a translated function may use. Each is one entry."""

import functools
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ....memory.info import DType
from ....runtime.pytree import kind_of
from ....workloads.reference.elementwise import UFUNCS
from .. import ir
from ..ir import BOOL, F64
from . import arrays, numbers, subscripts
from .arrays import Array, ArrayView, LazyArray, Shape, elementwise, expression, view_of
from .nest import Untranslatable, active, is_tuple, product
from .numbers import Number, as_int, constant, number
from .subscripts import known_index

#: NumPy's library is much quicker for a product of so many multiplications,
_LARGE_PRODUCT = 2.0**19
#: so a kernel gives up once such products have had so many in all.
_MOST_IN_PRODUCTS = 2.0**27


@attrs.frozen
class Method:
    """A handler with its first argument."""

    call: Callable[..., Any]


def _dtype(given: Any, default: DType = F64) -> DType:
    if given is not None and not issubclass(kind_of(given), type | str | np.dtype):
        raise Untranslatable("it has an unusual dtype")
    if (dtype := default if given is None else np.dtype(given)) not in numbers.DTYPES:
        raise Untranslatable(f"it uses the dtype {dtype}")
    return dtype


def _dtype_of(x: Any) -> DType:
    return numbers.narrowed(x).value.dtype if isinstance(x, Number) else expression(x).dtype


def _items(value: Any) -> tuple[Any, ...]:
    return value if is_tuple(value) else (value,)


def _lengths(shape: Any) -> Shape:
    lengths = tuple(map(as_int, _items(shape)))
    for length in lengths:
        active.get().require(length >= 0)
    return lengths


def _axes(axis: Any, rank: int) -> tuple[int, ...]:
    given = range(rank) if axis is None else map(known_index, _items(axis))
    return normalize_axis_tuple(tuple(given), rank)


def _shape(x: Any) -> tuple[Number, ...]:
    return tuple(number(length, int) for length in expression(x).shape)


def _new(value: int | None, shape: Any, dtype: Any = None) -> ArrayView:
    x = arrays.empty(_lengths(shape), _dtype(dtype))
    return x if value is None else arrays.fill(x, constant(value))


def _like(value: int | None, x: Any, dtype: Any = None) -> ArrayView:
    return _new(value, _shape(x), _dtype(dtype, _dtype_of(x)))


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> ArrayView:
    return arrays.fill(_new(None, shape, _dtype(dtype, _dtype_of(fill_value))), fill_value)


def _reduce(ufunc: np.ufunc, x: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    dtype = ufunc.reduce(np.ones(1, _dtype_of(x))).dtype
    rank = len((x := expression(x, None, dtype)).shape)
    result = arrays.reduced(ufunc, x, axes := _axes(axis, rank), is_tight=True)
    if (keeps := numbers.truth(keepdims).known) is None:
        raise Untranslatable("it computes keepdims")
    if not keeps:
        return result
    if isinstance(result, Number):
        return _full((constant(1),) * rank, result)
    kept = iter(range(rank))
    return result.picking([None if each in axes else next(kept) for each in range(rank)])


def _mean(x: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    x = expression(x, None, x.dtype if _dtype_of(x).kind == "f" else F64)
    count = number(product([x.shape[each] for each in _axes(axis, len(x.shape))]), int)
    return elementwise(np.divide, _reduce(np.add, x, axis, keepdims=keepdims), count)


def _variance(x: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    deviations = elementwise(np.subtract, x, _mean(x, axis, keepdims=constant(True)))
    return _mean(elementwise(np.square, deviations), axis, keepdims=keepdims)


def _deviation(x: Any, axis: Any = None, *, keepdims: Any = None) -> Any:
    return elementwise(np.sqrt, _variance(x, axis, keepdims=keepdims))


def _rearranged(x: Any, axes: list[int | None]) -> LazyArray:
    """With these axes, and nothing computed yet."""
    x = expression(x)
    views = tuple(view.picking(axes) for view in x.views)
    shape = tuple(active.get().as_index(1 if axis is None else x.shape[axis]) for axis in axes)
    return attrs.evolve(x, shape=shape, views=views)


def matmul(a: Any, b: Any, /) -> Any:
    """Of vectors and matrices."""
    left, right, nest = expression(a).shape, expression(b).shape, active.get()
    if max(len(left), len(right)) > 2:
        raise Untranslatable("it multiplies stacks of matrices")
    nest.require_equal(left[-1], right[0])
    if len(left) + len(right) > 2:
        size = product([each.convert(F64) for each in (*left, *right[1:])])
        nest.products.set(total := nest.products.get() + ir.select(size > _LARGE_PRODUCT, size, 0))
        nest.require(total < _MOST_IN_PRODUCTS)
    a = _rearranged(a, [*range(len(left)), *[None] * (len(right) - 1)])
    terms = expression(elementwise(np.multiply, a, b))
    return arrays.reduced(np.add, terms, [len(left) - 1], is_tight=terms.dtype == ir.F32)


def _outer(ufunc: np.ufunc, a: Any, b: Any, /) -> Any:
    axes = [*range(len(_shape(a))), *[None] * len(_shape(b))]
    return elementwise(ufunc, _rearranged(a, axes), b)


def _outer_product(a: Any, b: Any) -> Any:
    if len(_shape(a)) + len(_shape(b)) > 2:
        raise Untranslatable("it takes the outer product of matrices")
    return _outer(np.multiply, a, b)


def _transpose(x: Any, axes: Any = None) -> ArrayView:
    rank, active.get().reorders = len(_shape(x)), True
    if len(order := _axes(axes, rank)) != rank:
        raise Untranslatable("it transposes with too few axes")
    return view_of(x).picking(order[::-1] if axes is None else order)


def _flip(x: Any, axis: Any = None) -> ArrayView:
    axes, backwards = _axes(axis, rank := len(_shape(x))), slice(None, None, constant(-1))
    key = tuple(backwards if each in axes else slice(None) for each in range(rank))
    return subscripts.sliced(view_of(x), key)


def _reshape(x: Any, shape: Any, *more: Any) -> ArrayView:
    """Of an array in C order."""
    nest, x, lengths = active.get(), view_of(x), [*map(as_int, (*_items(shape), *more))]
    nest.reshapes, size = True, product(x.shape)
    for length, stride, wanted in zip(x.shape, x.strides, arrays.dense(x.shape), strict=True):
        nest.require((stride == wanted) | (length == 1))
    if -1 in (known := [each.known for each in lengths]):
        others = product([each for each in lengths if each.known != -1])
        nest.require(others > 0)
        lengths[known.index(-1)] = size // ir.greater(others, 1)
    new = _lengths(tuple(number(each, int) for each in lengths))
    nest.require_equal(product([each.convert(F64) for each in new]), size.convert(F64))
    return attrs.evolve(x, shape=new, strides=arrays.dense(new))


def _concatenate(parts: Any, /, axis: Any = 0) -> ArrayView:
    if not is_tuple(parts) or axis is None:
        raise Untranslatable("it uses this form of concatenate")
    views: list[ArrayView] = list(map(view_of, parts))
    (along,) = _axes(constant(0) if axis == 0 else axis, len(first := views[0].shape))
    total = sum((view.shape[along] for view in views[1:]), first[along])
    dtype = np.result_type(*(view.dtype for view in views))
    result = place = arrays.empty((*first[:along], total, *first[along + 1 :]), dtype)
    for view in views:
        for each, lengths in enumerate(zip(view.shape, first, strict=True)):
            if each != along:
                active.get().require_equal(*lengths)
        arrays.fill(attrs.evolve(place, shape=view.shape), view)
        place = attrs.evolve(place, address=place.at({along: view.shape[along]}))
    return result


def _hstack(parts: Any) -> ArrayView:
    return _concatenate(parts, constant(min(len(_shape(parts[0])) - 1, 1)))


def _where(condition: Any, a: Any, b: Any, /) -> LazyArray:
    operands = [arrays.settled_type(each) for each in (a, b)]
    examples = [next(iter(x.kinds))() if isinstance(x, Number) else _dtype_of(x) for x in operands]
    dtype = np.result_type(*examples)
    return arrays.mapped(ir.select, [condition, *operands], [BOOL, dtype, dtype], dtype)


def _triangle(is_upper: bool, x: Any, k: Any = None) -> ArrayView:
    nest, result = active.get(), arrays.copied(x)
    (height, _), offset = result.shape, 0 if k is None else as_int(k)
    with nest.loop(0, height) as row:
        edge = number(ir.greater(row + offset + (not is_upper), 0), int)
        outside = slice(None, edge) if is_upper else slice(edge, None)
        arrays.fill(subscripts.sliced(result, (number(row, int), outside)), constant(0))
    return result


def _cast(dtype: Any, x: Any, /) -> Any:
    dtype = _dtype(dtype)
    if isinstance(x, Number):
        return number(numbers.converted(x, dtype))
    if _dtype_of(x) == dtype:
        raise Untranslatable("it converts an array to its own dtype")
    return expression(x, None, dtype)


def _astype(x: Any, dtype: Any) -> Any:
    return _cast(dtype, x) if isinstance(x, Number) else expression(x, None, _dtype(dtype))


def _int(x: Any, /) -> Number:
    return number(as_int(x, truncates=True), int)


def _float(x: Any, /) -> Number:
    if not isinstance(x, Number):
        raise Untranslatable("it needs a number, and has something else")
    return number(x.value.convert(F64), float)


def _math(name: str, x: Any, /) -> Number:
    """The C library's function, as Python calls it. That raises in place of an infinity or NaN."""
    value = _float(x).value
    result = ir.sqrt(value) if name == "sqrt" else ir.library(name, value)
    active.get().require(ir.fabs(result) < math.inf)
    return number(result, float)


def _extreme(beats: np.ufunc, first: Any, second: Any, /, *others: Any) -> Number:
    """Python's `min` or `max`."""
    wins = numbers.truth(elementwise(beats, second, first, is_operator=True))
    a, b = (numbers.widened(x, first.kinds | second.kinds) for x in (second, first))
    best = Number(ir.select(wins, a.value, b.value), a.kinds, ir.select(wins, a.tag, b.tag))
    return _extreme(beats, best, *others) if others else best


def _length(x: Any, /) -> Number:
    return constant(len(x)) if is_tuple(x) else _shape(x)[0]


_partial = functools.partial
_REDUCTIONS = {
    **dict.fromkeys([np.max, np.amax], np.maximum),
    **dict.fromkeys([np.min, np.amin], np.minimum),
    np.sum: np.add,
    np.prod: np.multiply,
    np.any: np.logical_or,
    np.all: np.logical_and,
}
_MATH = ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "atan", "fabs")

HANDLERS: dict[Any, Callable[..., Any]] = {
    **{ufunc: _partial(elementwise, ufunc) for ufunc in UFUNCS},
    **{function: _partial(_reduce, ufunc) for function, ufunc in _REDUCTIONS.items()},
    **{dtype.type: _partial(_cast, dtype) for dtype in numbers.DTYPES},
    **{getattr(math, name): _partial(_math, name) for name in _MATH},
    **dict.fromkeys([np.empty, np.ndarray], _partial(_new, None)),
    **dict.fromkeys([np.matmul, np.dot], matmul),
    np.zeros: _partial(_new, 0),
    np.ones: _partial(_new, 1),
    np.empty_like: _partial(_like, None),
    np.zeros_like: _partial(_like, 0),
    np.ones_like: _partial(_like, 1),
    np.full: _full,
    np.copy: arrays.copied,
    np.mean: _mean,
    np.var: _variance,
    np.std: _deviation,
    np.outer: _outer_product,
    np.transpose: _transpose,
    np.flip: _flip,
    np.reshape: _reshape,
    np.concatenate: _concatenate,
    np.hstack: _hstack,
    np.where: _where,
    np.triu: _partial(_triangle, True),
    np.tril: _partial(_triangle, False),
    np.astype: _astype,
    np.shape: _shape,
    abs: _partial(elementwise, np.absolute, is_operator=True),
    min: _partial(_extreme, np.less),
    max: _partial(_extreme, np.greater),
    int: _int,
    float: _float,
    len: _length,
}
#: Methods that are the NumPy function of the same name.
_METHODS = frozenset(
    ["sum", "prod", "max", "min", "any", "all", "mean", "var", "std", "dot", "copy", "reshape",
     "transpose", "astype"]
)  # fmt: skip
_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "shape": _shape,
    "dtype": _dtype_of,
    "T": _transpose,
    "ndim": lambda x: constant(len(x.shape)),
    "size": lambda x: number(product(x.shape), int),
}


def attribute(x: Any, name: str) -> Any:
    if isinstance(x, Array) and name in _PROPERTIES:
        return _PROPERTIES[name](x)
    if isinstance(x, Array) and name in _METHODS:
        return Method(_partial(HANDLERS[getattr(np, name)], x))
    if isinstance(x, np.ufunc) and name == "outer":
        return Method(_partial(_outer, x))
    raise Untranslatable(f"it uses .{name}")
