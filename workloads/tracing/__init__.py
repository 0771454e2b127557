"""Tracing: runs a NumPy function on tracers in place of its arrays, and records a dataflow.

`protocols` routes each operation on a `Tracer` through `registry` to a function in `handlers`. To
record another NumPy function, write a handler with `@implements`, if possible in terms of functions
that are recorded already. What a handler records must depend only on its arguments, since `memo`
replays it without calling the handler.
"""

from typing import Any

from ..ir.dataflow import Constant
from . import protocols
from .body import record
from .handlers import complex_parts, host_steps, indexing, joining, pointwise, reshaping, ufuncs
from .handlers.composite import (
    aggregates,
    binning,
    einsum,
    formulas,
    matmul,
    nan_and_where,
    searching,
)
from .tracers.recording import active
from .tracers.refusals import NotRecordable
from .tracers.tracer import Tracer, as_tracer

__all__ = ["NotRecordable", "Tracer", "lift", "record"]

#: Importing these registers their handlers.
HANDLER_MODULES = (
    aggregates,
    binning,
    complex_parts,
    einsum,
    formulas,
    host_steps,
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
