"""Arrays in a kernel, whose shapes it finds as it runs: views, expressions, and loops over them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ....memory.info import DType
from ....workloads.reference.dtypes import extremes
from .. import ir, operations
from ..ir import F64, Type, Value
from ..maths.casts import cast
from . import numbers
from .nest import Untranslatable, active, is_tuple, product
from .numbers import Number

Shape: TypeAlias = tuple[Value, ...]


@attrs.frozen(eq=False)
class LaneRange:
    """Some neighbours along one axis: a vector, of which only `count` lanes may exist."""

    index: dict[int, Value]
    along: int | None = None
    lanes: int = 1
    count: Value | None = None


@attrs.frozen(eq=False)
class ArrayView:
    dtype: DType
    shape: Shape
    #: In elements.
    strides: Shape
    address: Value
    #: The address of the buffer that it is part of, or -1 for an argument.
    buffer: Value
    #: Views of different owners share no memory. With `None`, it could be anyone's.
    owner: Hashable
    is_writable: bool = True

    def at(self, index: dict[int, Value]) -> Value:
        """The address of an element. The index is zero on the axes that it leaves out."""
        steps = [
            position * (self.strides[x] * self.dtype.itemsize) for x, position in index.items()
        ]
        return sum(steps, self.address)

    def picking(self, axes: Sequence[int | None]) -> "ArrayView":
        """With these axes, in this order. `None` is a new one."""
        one, zero = map(active.get().as_index, (1, 0))
        shape = tuple(one if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(zero if axis is None else self.strides[axis] for axis in axes)
        return attrs.evolve(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> "ArrayView":
        nest, rank = active.get(), len(self.shape)
        for length in self.shape[: max(rank - len(shape), 0)]:
            nest.require(length == 1)
        view = self.picking([x if x >= 0 else None for x in range(rank - len(shape), rank)])
        strides = list(view.strides)
        for axis, (length, wanted) in enumerate(zip(view.shape, shape, strict=True)):
            if length.known == 1:
                strides[axis] = nest.as_index(0)
            else:
                nest.require_equal(length, wanted)
        return attrs.evolve(view, shape=shape, strides=tuple(strides))

    def load(self, at: LaneRange) -> Value:
        is_shared = at.along is None or self.strides[at.along].known == 0
        extent = (1, None) if is_shared else (at.lanes, at.count)
        return operations.loaded(active.get().load(self._pointer(at), *extent), self.dtype)

    def store(self, at: LaneRange, value: Value) -> None:
        value = operations.to_store(value, self.dtype).splat(at.lanes)
        active.get().store(self._pointer(at), value, at.count)

    def _pointer(self, at: LaneRange) -> Value:
        return active.get().pointer(self.at(at.index), ir.stored(self.dtype))


@attrs.frozen(eq=False)
class LazyArray:
    """An array that is computed where it is used, from views that all have its shape."""

    dtype: DType
    shape: Shape
    views: tuple[ArrayView, ...]
    #: Takes an element of each view in turn.
    compute: Callable[[Iterator[Value]], Value]
    writes: int = attrs.field(factory=lambda: active.get().writes)

    def load(self, at: LaneRange) -> Value:
        return self.compute(view.load(at) for view in self.views)


Array: TypeAlias = ArrayView | LazyArray


def expression(x: Any, shape: Shape | None = None, dtype: DType | None = None) -> LazyArray:
    """A number or an array, broadcast and converted."""
    if isinstance(x, Number) and shape and dtype:
        value = numbers.converted(x, dtype)
        return LazyArray(dtype, shape, (), lambda _: value)
    if isinstance(x, ArrayView):
        x = LazyArray(x.dtype, x.shape, (x,), next)
    if not isinstance(x, LazyArray):
        raise Untranslatable("it needs an array, and has something else")
    if x.writes != active.get().writes:
        raise Untranslatable("it writes into an array in the middle of an expression")
    given, wanted, compute = x.dtype, dtype or x.dtype, x.compute
    views = x.views if shape is None else tuple(view.broadcast(shape) for view in x.views)
    return LazyArray(
        wanted, shape or x.shape, views, lambda v: cast(compute(v), given, wanted, False)
    )


def mapped(
    function: Callable[..., Value], operands: Sequence[Any], given: Sequence[DType], result: DType
) -> LazyArray:
    """A function of each element of operands that broadcast together, one of which is an array."""
    shapes = [reversed(each.shape) for each in operands if isinstance(each, Array)]
    shape: Shape = ()
    for lengths in itertools.zip_longest(*shapes, fillvalue=active.get().as_index(1)):
        shape = (next((each for each in lengths if each.known != 1), lengths[0]), *shape)
    parts = [expression(x, shape, dtype) for x, dtype in zip(operands, given, strict=True)]
    views = tuple(view for part in parts for view in part.views)
    return LazyArray(result, shape, views, lambda v: function(*[x.compute(v) for x in parts]))


def elementwise(ufunc: np.ufunc, *operands: Any, is_operator: bool = False) -> Number | LazyArray:
    if not all(isinstance(each, Number | Array) for each in operands):
        raise Untranslatable(f"it gives {ufunc.__name__} something other than numbers and arrays")
    if all(isinstance(each, Number) for each in operands):
        return numbers.calculate(ufunc, operands, is_operator)
    kinds = [x.kinds if isinstance(x, Number) else frozenset([x.dtype.type]) for x in operands]
    (given, kind), *others = set(numbers.loops(ufunc, kinds).values())
    if others:
        return elementwise(ufunc, *map(settled_type, operands))
    if ufunc is np.power and isinstance(operands[1], Number) and operands[0].dtype.kind == "b":
        raise Untranslatable("it raises bools to a power")
    function = numbers.formula(ufunc, given, np.dtype(kind), operands[-1])
    return mapped(function, operands, [given] * len(operands), np.dtype(kind))


def settled_type(x: Any) -> Any:
    return numbers.narrowed(x) if isinstance(x, Number) else x


def dense(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def empty(shape: Shape, dtype: DType, *, is_kept: bool = True) -> ArrayView:
    """Unless it `is_kept`, no variable will hold it."""
    if not shape or dtype not in numbers.DTYPES:
        raise Untranslatable(f"it makes an array of {dtype} with {len(shape)} axes")
    address = active.get().allocate(shape, dtype.itemsize, is_kept=is_kept)
    return ArrayView(dtype, shape, dense(shape), address, address, address.number)


def copied(x: Any, *, is_kept: bool = True) -> ArrayView:
    x = expression(x)
    return fill(empty(x.shape, x.dtype, is_kept=is_kept), x)


def stored(x: Any) -> Any:
    """Any value, in a form that a variable can hold."""
    if is_tuple(x):
        return tuple(map(stored, x))
    return copied(x) if isinstance(x, LazyArray) else x


def view_of(x: Any) -> ArrayView:
    return x if isinstance(x, ArrayView) else copied(x)


def fill(target: ArrayView, x: Any) -> ArrayView:
    """Stores a number or an array that shares no memory with the target."""
    x = expression(x, target.shape, target.dtype)
    axes = [axis for axis, stride in enumerate(target.strides) if stride.known == 1]
    with sweep(x.shape, range(len(x.shape)), _start(x.shape, x.views, x.dtype, axes)) as at:
        target.store(at, x.load(at))
    return target


def note_write(target: ArrayView) -> None:
    if not target.is_writable:
        raise Untranslatable("it writes into an array that is read-only")
    active.get().writes += 1


def assign(target: ArrayView, x: Any) -> None:
    """As in NumPy, the result is as if all of `x` were read first."""
    if not target.shape and isinstance(x, Number):
        note_write(target)
        target.store(LaneRange({}), numbers.converted(x, target.dtype))
        return
    if not target.shape:
        raise Untranslatable("it assigns an array to one element")
    x = expression(x, target.shape, target.dtype)
    if any(_may_clash(target.broadcast(target.shape), view) for view in x.views):
        x = copied(x, is_kept=False)
    fill(target, x)
    note_write(target)


def _may_clash(target: ArrayView, view: ArrayView) -> bool:
    if None not in (target.owner, view.owner) and target.owner != view.owner:
        return False
    pairs = zip((target.address, *target.strides), (view.address, *view.strides), strict=True)
    return any(ours is not theirs for ours, theirs in pairs)


def _start(
    shape: Shape, views: Sequence[ArrayView], dtype: DType, axes: Sequence[int]
) -> LaneRange:
    """Vectors lie along one of these axes that needs no gather, which scalars would outrun."""
    itemsize = max(4, dtype.itemsize, *(view.dtype.itemsize for view in views))
    for axis in reversed(axes):
        if shape[axis].known != 1 and all(x.strides[axis].known in (0, 1) for x in views):
            return LaneRange({}, axis, active.get().target.vector_bytes // itemsize)
    return LaneRange({})


@contextlib.contextmanager
def sweep(shape: Shape, axes: Sequence[int], start: LaneRange) -> Generator[LaneRange]:
    """Loops over those axes, from a position on the others."""
    nest, at = active.get(), start
    with contextlib.ExitStack() as loops:
        for axis in sorted(axes, key=lambda axis: axis == start.along):
            is_along = axis == start.along
            counter = loops.enter_context(nest.loop(0, shape[axis], at.lanes if is_along else 1))
            count = shape[axis] - counter if is_along else at.count
            at = LaneRange(at.index | {axis: counter}, at.along, at.lanes, count)
        yield at


def reduced(
    ufunc: np.ufunc, x: LazyArray, axes: Sequence[int], *, is_tight: bool = False
) -> ArrayView | Number:
    """A float sum that `is_tight` has an error that doesn't grow with its length."""
    nest, rank = active.get(), len(x.shape)
    is_tight &= ufunc is np.add and x.dtype.kind == "f"
    dtype, kept = F64 if is_tight else x.dtype, [axis for axis in range(rank) if axis not in axes]
    identity = ufunc.identity
    if identity is None:
        identity = extremes(dtype)[ufunc is np.minimum]
        nest.require(product([x.shape[axis] for axis in axes]) > 0)
    combine = numbers.formula(ufunc, dtype, dtype, None)
    result = empty(tuple(x.shape[axis] for axis in kept), x.dtype) if kept else None
    start = _start(x.shape, x.views, dtype, sorted([*axes, *kept[-1:]]))
    with sweep(x.shape, kept, start) as outer:
        first = nest.constant(identity, Type(dtype, outer.lanes))
        total, error = nest.variable(first), nest.variable(first)
        with sweep(x.shape, axes, outer) as at:
            term, before = x.load(at).convert(dtype).splat(at.lanes), total.get()
            if at.along in axes and at.count is not None:
                term = ir.select(nest.lane_numbers(Type(ir.I64, at.lanes)) < at.count, term, first)
            total.set(after := combine(before, term))
            if is_tight and x.dtype == F64:  # Knuth's two-sum gives what the addition lost.
                added = after - before
                error.set(error.get() + ((before - (after - added)) + (term - added)))
        value = total.get()
        if is_tight and x.dtype == F64:
            value = ir.select(ir.fabs(value) < np.inf, value + error.get(), value)
        if outer.along in axes:
            value, outer = _across_lanes(combine, value), LaneRange(outer.index)
        if result is None:
            return numbers.number(value.convert(x.dtype))
        spread = result.picking(
            [kept.index(axis) if axis in kept else None for axis in range(rank)]
        )
        spread.store(outer, value.convert(x.dtype))
    return result


def _across_lanes(combine: Callable[..., Value], value: Value) -> Value:
    def halved(value: Value, _: int) -> Value:
        half = value.lanes // 2
        return combine(ir.shuffle(range(half), value), ir.shuffle(range(half, 2 * half), value))

    return functools.reduce(halved, range(value.lanes.bit_length() - 1), value)
