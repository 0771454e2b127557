"""The recorder: runs a NumPy function on stand-ins for its arrays, and notes what it computes.

`tracer` is the stand-in, and `protocols` routes what is done to it through `dispatch` to a handler
in one of the modules below. To record another NumPy function, write a handler with `@implements`,
if possible in terms of functions that are recorded already. What it records must depend on nothing
but its arguments, since `memo` repeats that without calling it.
"""

from typing import Any

from ..ir.dataflow import Constant
from . import protocols
from .body import record
from .handlers import (
    aggregates,
    einsum,
    formulas,
    indexing,
    joining,
    matmul,
    nan_and_where,
    pointwise,
    reshaping,
    searching,
    ufuncs,
)
from .recording import active
from .refusals import NotRecordable
from .tracer import Tracer, as_tracer

__all__ = ["NotRecordable", "Tracer", "lift", "record"]

#: Importing these registers their handlers.
HANDLER_MODULES = (
    aggregates,
    einsum,
    formulas,
    indexing,
    joining,
    matmul,
    nan_and_where,
    pointwise,
    reshaping,
    searching,
    ufuncs,
)

protocols.install()


def lift(value: Any) -> Any:
    """An array or `Constant` as a tracer while a body is being recorded, and as an array otherwise.

    A `Constant` is not copied, and neither are the views that are then taken of it.
    """
    if active.get() is not None:
        return as_tracer(value)
    return value.array if isinstance(value, Constant) else value
