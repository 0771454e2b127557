"""Type promotion: finds the loop that NumPy would choose for a ufunc, and builds its nodes."""

import functools
from typing import Any, TypeAlias

import numpy as np

from ....memory.info import COMPLEX_DTYPES, COMPUTE_DTYPES, DType
from ...ir.dataflow import Node
from ...reference.complex_operations import LOWERED
from ...reference.dtypes import part_of
from . import nodes
from .recording import scalar_node

COMPARISONS: frozenset[np.ufunc] = frozenset(
    [np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal]
)
#: The types whose values become `Scalar` nodes.
SCALAR_TYPES: frozenset[type] = frozenset(
    [bool, int, float, *(d.type for d in COMPUTE_DTYPES.built_in)]
)

#: A node, or the type of a scalar.
Operand: TypeAlias = Node | type

_UINT64: DType = np.dtype(np.uint64)


def promotes_as(operand: Operand) -> Any:
    """An operand's type for promotion: a dtype, or the type of one of Python's weak scalars."""
    if isinstance(operand, Node):
        return operand.info.dtype
    return operand if operand in (int, float, complex) else np.dtype(operand)


@functools.lru_cache(maxsize=32_768)
def resolve(
    ufunc: np.ufunc, dtype: DType | None, first_scalar: int, *operands: Operand
) -> tuple[Node, tuple[type, ...]] | None:
    """The node for a ufunc call, and the type that each scalar is converted to.

    Returns `None` if no device has the loop. The scalars are numbered from `first_scalar`.
    """
    options: dict[str, Any] = {} if dtype is None else {"signature": (*[None] * ufunc.nin, dtype)}
    *loop, result = ufunc.resolve_dtypes((*map(promotes_as, operands), None), **options)
    is_lowered = ufunc in LOWERED and loop[0] in COMPLEX_DTYPES
    if not (is_lowered or all(dtype in COMPUTE_DTYPES for dtype in (*loop, result))):
        return None
    conversions: list[type] = []
    converted: list[Node] = []
    for operand, wanted in zip(operands, loop, strict=True):
        if isinstance(operand, Node):
            converted.append(nodes.cast(operand, wanted))
        else:
            scalar = scalar_node(first_scalar + len(conversions), part_of(wanted))
            converted.append(nodes.cast(scalar, wanted))
            conversions.append(scalar.info.dtype.type)
    if len(set(loop)) == 1:
        return nodes.compute(ufunc, result, *converted), tuple(conversions)
    if ufunc in COMPARISONS:
        return _compare_signed_with_unsigned(ufunc, *converted), tuple(conversions)
    return None


def _compare_signed_with_unsigned(ufunc: np.ufunc, a: Node, b: Node) -> Node:
    """Compares int64 with uint64, in either order, though no dtype holds the values of both."""
    signed = a if a.info.dtype == nodes.INT64 else b
    zero = nodes.compute(np.bitwise_xor, nodes.INT64, signed, signed)
    as_unsigned = nodes.compute(ufunc, nodes.BOOL, nodes.cast(a, _UINT64), nodes.cast(b, _UINT64))
    # A negative number compares with every unsigned one as it does with zero.
    as_negative = nodes.compute(ufunc, nodes.BOOL, *((a, zero) if signed is a else (zero, b)))
    return nodes.select(nodes.compute(np.less, nodes.BOOL, signed, zero), as_negative, as_unsigned)
