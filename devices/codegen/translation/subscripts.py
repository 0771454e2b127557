"""Subscripts of arrays in a kernel: integers and slices, or one mask or array of positions."""

import contextlib
from collections.abc import Generator
from typing import Any

import attrs

from ....runtime.pytree import kind_of
from ..ir import BOOL, U64, Value, greater, lesser, select
from . import arrays, numbers
from .arrays import Array, ArrayView, LaneRange
from .nest import Untranslatable, active, is_tuple, product
from .numbers import Number, as_int


def get_item(x: Any, key: Any) -> Any:
    if is_tuple(x):
        return x[known_index(key)]
    x = arrays.view_of(x)
    if isinstance(key, Array):
        return _gathered(x, arrays.view_of(key))
    view = sliced(x, key)
    return view if view.shape else numbers.number(view.load(LaneRange({})))


def set_item(x: Any, key: Any, value: Any) -> None:
    x = arrays.view_of(x)
    if not isinstance(key, Array):
        arrays.assign(sliced(x, key), value)
        return
    key = arrays.copied(key, is_kept=False)
    rest = x.shape[_axes_taken(key) :]
    if isinstance(value, Number):
        with _picks(x, key) as (_, picked):
            arrays.assign(picked, value)
        return
    count = _count(key)
    rows = arrays.copied(arrays.expression(value, (count, *rest), x.dtype), is_kept=False)
    with _picks(x, key) as (turn, picked):
        arrays.assign(picked, get_item(rows, turn))


def known_index(key: Any) -> Any:
    """An index that doesn't depend on the arguments, as Python's own."""
    if kind_of(key) is slice:
        return slice(*(end and known_index(end) for end in (key.start, key.stop, key.step)))
    if (known := as_int(key).known) is None:
        raise Untranslatable("it needs a constant, and computes a number")
    return known


def sliced(x: ArrayView, key: Any) -> ArrayView:
    items: list[Any] = list(key) if is_tuple(key) else [key]
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise Untranslatable("it has too many indices")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * spare
    nest, axes = active.get(), iter(range(len(x.shape)))
    starts: dict[int, Value] = {}
    moves: list[tuple[Value, Value]] = []
    for item in items:
        if item is None:
            moves.append((nest.as_index(1), nest.as_index(0)))
            continue
        length = x.shape[axis := next(axes)]
        if isinstance(item, slice):
            starts[axis], count, step = _span(item, length)
            moves.append((count, x.strides[axis] * step))
        else:
            starts[axis] = _wrapped(as_int(item), length)
            nest.require(starts[axis].bitcast(U64) < length.bitcast(U64))
    if not moves and at < len(key if is_tuple(key) else [key]):
        raise Untranslatable("it makes an array with no axes")
    shape, strides = zip(*moves, strict=True) if moves else ((), ())
    return attrs.evolve(x, shape=shape, strides=strides, address=x.at(starts))


def _wrapped(index: Value, length: Value) -> Value:
    if index.known is not None:
        return index + length if index.known < 0 else index
    return index if index.op == "counter" else select(index < 0, index + length, index)


def _span(item: Any, length: Value) -> tuple[Value, Value, Value]:
    """A slice's start, length and step."""
    nest = active.get()
    step = nest.as_index(1) if item.step is None else as_int(item.step)
    is_backwards = (step.known or 0) < 0
    if not step.known:
        nest.require(step > 0)
    low, high = (nest.as_index(-1), length - 1) if is_backwards else (nest.as_index(0), length)

    def end(given: Any, default: Value) -> Value:
        if given is None:
            return default
        position = _wrapped(index := as_int(given), length)
        if index.known is None or is_backwards:
            return lesser(greater(position, low), high)
        nest.require(length >= abs(index.known))  # so that the length of `x[0:1]` is a constant
        return position

    first, last = (high, low) if is_backwards else (low, high)
    start = end(item.start, first)
    return start, turns(start, end(item.stop, last), step), step


def turns(start: Value, stop: Value, step: Value) -> Value:
    """The length of a range, whose step isn't zero."""
    nest = active.get()
    if None not in (known := (start.known, stop.known, step.known)):
        return nest.as_index(len(range(*known)))
    if step.known in (1, -1):
        return greater((stop - start) * step, 0)
    sign = select(step < 0, nest.as_index(-1), 1)
    return greater((stop - start + step - sign) // (step + (step == 0).convert(step.dtype)), 0)


def _axes_taken(key: ArrayView) -> int:
    if key.dtype.kind == "f" or (key.dtype != BOOL and len(key.shape) > 1):
        raise Untranslatable("it indexes with an array that is neither a mask nor a list")
    return len(key.shape)


def _count(key: ArrayView) -> Value:
    if key.dtype != BOOL:
        return key.shape[0]
    count = (nest := active.get()).variable(nest.as_index(0))
    with arrays.sweep(key.shape, range(len(key.shape)), LaneRange({})) as at:
        count.set(count.get() + nest.as_index(key.load(at)))
    return count.get()


def _gathered(x: ArrayView, key: ArrayView) -> ArrayView:
    nest, rest = active.get(), x.shape[_axes_taken(key) :]
    nest.reorders |= bool(rest)
    result, writes = arrays.empty((product(key.shape), *rest), x.dtype), nest.writes
    count = nest.variable(nest.as_index(0))
    with _picks(x, key) as (turn, picked):
        arrays.assign(sliced(result, turn), get_item(picked, ()))
        count.set(turn.value + 1)
    nest.writes = writes  # Nobody else has the result yet.
    return attrs.evolve(result, shape=(count.get(), *rest))


@contextlib.contextmanager
def _picks(x: ArrayView, key: ArrayView) -> Generator[tuple[Number, ArrayView]]:
    """Loops over what the key picks: its place among those, and its view."""
    nest, taken = active.get(), len(key.shape)
    if key.dtype != BOOL:
        with nest.loop(0, key.shape[0]) as turn:
            index = numbers.number(key.load(LaneRange({0: turn})))
            yield numbers.number(turn, int), sliced(x, index)
        return
    for ours, theirs in zip(key.shape, x.shape[:taken], strict=True):
        nest.require_equal(ours, theirs)
    count = nest.variable(nest.as_index(0))
    with arrays.sweep(key.shape, range(taken), LaneRange({})) as at, nest.when(key.load(at)):
        count.set((turn := count.get()) + 1)
        picked = attrs.evolve(x, address=x.at(at.index)).picking(range(taken, len(x.shape)))
        yield numbers.number(turn, int), picked
