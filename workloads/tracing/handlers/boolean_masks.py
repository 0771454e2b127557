"""Boolean indexing: `x[mask]`, whose length depends on the data.

The result is represented as all of `x` and the mask. That is enough for arithmetic, for reductions,
and for assignment through the same mask, as in `x[mask] += 1`. Any other use reads `node`, which
refuses, and so is a break.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....memory.info import DType, Shape
from ...ir.dataflow import Node
from ...ir.primitives import Scalar
from ...reference.dtypes import extremes
from ...reference.elementwise import UFUNCS
from ..breaking.breaks import attempt, in_numpy, method_caller
from ..breaking.segments import Segments
from ..tracers import nodes
from ..tracers.refusals import NotRecordable
from ..tracers.tracer import ArrayTracer, Tracer, fresh
from .ufuncs import require, store

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ONE_SIDED = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")
_REDUCTIONS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.max, np.min)
_DEPENDS = "it selects with a mask, so a shape depends on the data"


class Selection(ArrayTracer):
    """The elements of `whole` that `mask` picks along its first axes."""

    __slots__ = ()

    is_selection = True

    def __init__(self, whole: Any, mask: Node) -> None:
        self.recording = recording = whole.recording
        self.parent, self._source = whole, ArrayTracer(recording, mask)
        recording.tracers.append(self)

    @property
    def whole(self) -> Any:
        return self.parent

    @property
    def mask(self) -> Node:
        return self._source.node

    @property
    def node(self) -> Node:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.recording.refuse(_DEPENDS)

    @property
    def shape(self) -> Shape:
        return in_numpy(self.recording, _DEPENDS, np.shape, (self,), {}, lends=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return self.whole.ndim - self.mask.info.ndim + 1

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    def describe(self) -> str:
        return f"<Tracer of {self.dtype}, picked by a mask>"

    def settle(self, segments: Segments, why: NotRecordable) -> None:
        """Picks the elements, and becomes an ordinary tracer."""
        whole, mask = segments.values([self.parent, self._source], why, lends=False)
        del self.parent
        self.become(ArrayTracer)
        self.rebind(segments.add_own(whole[mask]))

    def convert(self, *args: Any, **kwargs: Any) -> "Selection":
        whole = self.whole.astype(*args, **kwargs)
        return self if whole is self.whole else Selection(whole, self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *values: Any, **options: Any) -> Any:
        if options or method != "__call__" or ufunc not in UFUNCS:
            inherited: Any = Tracer
            return inherited.__array_ufunc__(self, ufunc, method, *values, **options)
        return attempt(
            self.recording, lambda *values: self.combine(ufunc, values), ufunc, values, {}
        )

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        def record(*args: Any, **kwargs: Any) -> Any:
            if function in (np.clip, np.round) and "out" not in kwargs and not _has_arrays(kwargs):
                return self.combine(functools.partial(function, **kwargs), args)
            return self.reduce(function, *args[1:], **kwargs)

        return attempt(self.recording, record, function, args, kwargs)

    def combine(self, function: Callable[..., Any], values: Sequence[Any]) -> "Selection":
        """Applies an elementwise function to all elements, selected or not."""
        checks = len(self.recording.checks)
        result = function(*map(self.operand, values))
        if len(self.recording.checks) > checks:  # An unselected element could fail the check.
            self.recording.refuse(_DEPENDS)
        return Selection(result, self.mask)

    def operand(self, value: Any) -> Any:
        """Converts an operand of the selection to the matching operand of `whole`."""
        rank = self.whole.ndim
        if isinstance(value, Selection):
            if value.whole.ndim != rank or not _same(value.mask, self.mask, self.recording.scalars):
                self.recording.refuse(_DEPENDS)
            return value.whole
        if np.ndim(value) > rank - self.mask.info.ndim:
            self.recording.refuse(_DEPENDS)
        return value

    def reduce(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        rank, mask = self.whole.ndim, self.mask.info
        axis = args[0] if args else kwargs.pop("axis", None)
        if function not in _REDUCTIONS or axis not in (None, 0) or args[1:] or kwargs:
            self.recording.refuse(_DEPENDS)
        picked: Any = fresh(nodes.reshape(self.mask, mask.shape + (1,) * (rank - mask.ndim)))
        options: dict[str, Any] = {"where": picked}
        if function in (np.max, np.min):
            if self.whole.size == 0 or self.dtype.kind == "c":
                self.recording.refuse(_DEPENDS)
            require(~picked.any(), ValueError, f"no {function.__name__}: the mask picks nothing")
            options["initial"] = extremes(self.dtype)[function is np.min]
        return function(self.whole, None if axis is None else tuple(range(mask.ndim)), **options)


def _same(first: Node, second: Node, scalars: Sequence[Any]) -> bool:
    """Whether two nodes compute the same. `x > 0` written twice differs in its scalar's index."""
    pairs, seen = [(first, second)], set[tuple[Node, Node]]()
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.info != b.info or len(a.operands) != len(b.operands):
            return False
        if isinstance(a.workload, Scalar) and isinstance(b.workload, Scalar):
            if scalars[a.workload.index].tobytes() != scalars[b.workload.index].tobytes():
                return False
        elif a.workload != b.workload:
            return False
        pairs += zip(a.operands, b.operands, strict=True)
    return True


def _has_arrays(options: dict[str, Any]) -> bool:
    return any(map(np.ndim, options.values()))


def _method(name: str, record: Callable[..., Any]) -> None:
    plain = method_caller(name)

    def method(*args: Any, **kwargs: Any) -> Any:
        return attempt(args[0].recording, record, plain, args, kwargs)

    setattr(Selection, name, method)


def _forward(function: Any, self: Selection, *others: Any) -> Selection:
    return self.combine(function, (self, *others))


def _reflected(function: Any, self: Selection, other: Any) -> Selection:
    return self.combine(function, (other, self))


def _in_place(function: Any, self: Selection, other: Any) -> Selection:
    store(self.whole, _forward(function, self, other).whole)
    return self


def _reduction(function: Any, self: Selection, *args: Any, **kwargs: Any) -> Any:
    return self.reduce(function, *args, **kwargs)


for _name in (*_OPERATORS, *_ONE_SIDED):
    _operator = getattr(operator, f"__{_name}__")
    _method(f"__{_name}__", functools.partial(_forward, _operator))
    if _name in _OPERATORS:
        _method(f"__r{_name}__", functools.partial(_reflected, _operator))
        _method(f"__i{_name}__", functools.partial(_in_place, _operator))
for _function in _REDUCTIONS:
    _method(_function.__name__, functools.partial(_reduction, _function))
_method("astype", Selection.convert)
