"""Boolean indexing: `x[mask]`, whose length depends on the data.

The result is represented as all of `x` and the mask. That is enough for arithmetic, for reductions,
and for assignment through the same mask, as in `x[mask] += 1`. Any other use reads `node`, which
raises `NotRecordable`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....memory.info import DType
from ...ir.dataflow import Node
from ...ir.primitives import Scalar
from ...reference.dtypes import extremes
from ...reference.elementwise import UFUNCS
from .. import nodes
from ..tracer import Tracer, fresh
from .ufuncs import require, store

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ONE_SIDED = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")
_REDUCTIONS = (np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.max, np.min)


class Selection(Tracer):
    """The elements of `whole` that `mask` picks along its first axes."""

    __slots__ = ("_refusal", "mask", "whole")

    def __init__(self, whole: Any, mask: Node) -> None:
        self.recording, self.whole, self.mask = whole.recording, whole, mask
        self._refusal = self.recording.locate(
            "it selects with a mask, so a shape depends on the data"
        )

    @property
    def node(self) -> Node:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.recording.refuse(self._refusal)

    @property
    def dtype(self) -> DType:
        return self.whole.dtype

    def astype(self, *args: Any, **kwargs: Any) -> "Selection":
        whole = self.whole.astype(*args, **kwargs)
        return self if whole is self.whole else Selection(whole, self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *values: Any, **options: Any) -> Any:
        if options or method != "__call__" or ufunc not in UFUNCS:
            self.recording.refuse(self._refusal)
        return self.combine(ufunc, values)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.clip, np.round) and "out" not in kwargs and not _has_arrays(kwargs):
            return self.combine(functools.partial(function, **kwargs), args)
        return self.reduce(function, *args[1:], **kwargs)

    def combine(self, function: Callable[..., Any], values: Sequence[Any]) -> "Selection":
        """Applies an elementwise function to all elements, selected or not."""
        checks = len(self.recording.checks)
        result = function(*map(self.operand, values))
        if len(self.recording.checks) > checks:  # An unselected element could fail the check.
            self.recording.refuse(self._refusal)
        return Selection(result, self.mask)

    def operand(self, value: Any) -> Any:
        """Converts an operand of the selection to the matching operand of `whole`."""
        rank = self.whole.ndim
        if isinstance(value, Selection):
            if value.whole.ndim != rank or not _same(value.mask, self.mask, self.recording.scalars):
                self.recording.refuse(self._refusal)
            return value.whole
        if np.ndim(value) > rank - self.mask.info.ndim:
            self.recording.refuse(self._refusal)
        return value

    def reduce(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        rank, mask = self.whole.ndim, self.mask.info
        axis = args[0] if args else kwargs.pop("axis", None)
        if function not in _REDUCTIONS or axis not in (None, 0) or args[1:] or kwargs:
            self.recording.refuse(self._refusal)
        picked: Any = fresh(nodes.reshape(self.mask, mask.shape + (1,) * (rank - mask.ndim)))
        options: dict[str, Any] = {"where": picked}
        if function in (np.max, np.min):
            if self.whole.size == 0 or self.dtype.kind == "c":
                self.recording.refuse(self._refusal)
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


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Selection]:
    function = getattr(operator, f"__{name}__")

    def method(self: Selection, *others: Any) -> Selection:
        return self.combine(function, (*others, self) if reflected else (self, *others))

    return method


def _in_place(name: str) -> Callable[..., Selection]:
    forward = _operator(name)

    def update(self: Selection, other: Any) -> Selection:
        store(self.whole, forward(self, other).whole)
        return self

    return update


for _name in (*_OPERATORS, *_ONE_SIDED):
    setattr(Selection, f"__{_name}__", _operator(_name))
for _name in _OPERATORS:
    setattr(Selection, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Selection, f"__i{_name}__", _in_place(_name))
for _function in _REDUCTIONS:
    setattr(Selection, _function.__name__, functools.partialmethod(Selection.reduce, _function))
