"""Tracers of Python numbers, such as a loop's index, which adapt to the dtypes of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....runtime.pytree import kind_of
from . import nodes
from .operators import BINARY_UFUNCS, UNARY_UFUNCS
from .tracer import ScalarTracer, Tracer, fresh


class NumberTracer(ScalarTracer):
    """The stand-in for an `int` or a `float`. Its node is an int64 or a float64."""

    __slots__ = ()


def adapted(ufunc: np.ufunc, values: Sequence[Any]) -> list[Any]:
    """A ufunc's operands, with each `NumberTracer` converted as NumPy would convert its number."""
    loop = ufunc.resolve_dtypes((*map(_promotes_as, values), *[None] * ufunc.nout))
    # A comparison is exact even if the number doesn't fit the array's dtype.
    is_exact = loop[-1] == nodes.BOOL and loop[0].kind in "iu"
    return [
        fresh(value.node if is_exact else nodes.cast(value.node, dtype))
        if kind_of(value) is NumberTracer
        else value
        for value, dtype in zip(values, loop, strict=False)
    ]


def _promotes_as(value: Any) -> Any:
    if kind_of(value) is NumberTracer:
        return float if value.dtype.kind == "f" else int
    if kind_of(value) in (int, float, complex):
        return kind_of(value)
    return value.dtype if isinstance(value, Tracer) else np.asarray(value).dtype


def _operator(ufunc: np.ufunc, order: int = 1) -> Callable[..., Any]:
    """Between Python numbers, an operator gives another."""

    def operate(*values: Any) -> Any:
        result = ufunc(*adapted(ufunc, values[::order]))
        is_number = all(kind_of(each) in (NumberTracer, bool, int, float) for each in values)
        return NumberTracer(result.recording, result.node) if is_number else result

    return operate


for _name, _ufunc in (BINARY_UFUNCS | UNARY_UFUNCS).items():
    setattr(NumberTracer, f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in BINARY_UFUNCS.items():
    setattr(NumberTracer, f"__r{_name}__", _operator(_ufunc, order=-1))
    setattr(NumberTracer, f"__i{_name}__", _operator(_ufunc))
