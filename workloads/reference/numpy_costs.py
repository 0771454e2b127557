"""Roughly how many nanoseconds NumPy takes, on one core and for data in its cache."""

import functools

import numpy as np

from ...memory.info import FLOAT_DTYPES, HALF_DTYPES, DType
from .elementwise import CAST, ERF, SATURATE, WHERE, Operation

CALL_COST = 700.0
#: The cost of a byte of plain elementwise work.
BYTE_COST = 0.028
#: The cost of entering an inner loop.
ROW_COST = 6.0
#: The cost of an element that a vector loop can't take: one that is strided, or gathered.
SINGLY_COST = 0.5
#: The cost of a 16-bit float element, which NumPy computes with in software.
HALF_COST = 3.5

#: The cost of an element, for the operations that NumPy doesn't vectorise.
_ON_FLOATS: dict[object, float] = {
    **dict.fromkeys([np.floor_divide, np.fmod, np.logaddexp, np.logaddexp2], 13.0),
    **dict.fromkeys([np.remainder, np.float_power, np.hypot], 7.0),
    **dict.fromkeys([np.fabs, np.deg2rad, np.radians, np.rad2deg, np.degrees], 1.3),
    **dict.fromkeys([np.logical_and, np.logical_or, np.logical_xor, np.heaviside], 0.8),
    **dict.fromkeys([np.copysign, np.logical_not, np.sign], 0.5),
}
_ON_DOUBLES = _ON_FLOATS | dict.fromkeys([np.sin, np.cos], 7.0)
_ON_INTEGERS: dict[object, float] = {
    **dict.fromkeys([np.power, np.gcd, np.lcm], 12.0),
    **dict.fromkeys([np.floor_divide, np.remainder, np.fmod], 1.4),
}


@functools.cache
def element_cost(operation: Operation, operand: DType, result: DType) -> float:
    """The cost of one element of the result. `operand` is the dtype of the last operand."""
    one_pass = BYTE_COST * max(operand.itemsize, result.itemsize)
    is_half = operand in HALF_DTYPES or result in HALF_DTYPES
    if operation in (CAST, SATURATE):
        checks_range = result.kind in "iu" and (operand in FLOAT_DTYPES or operation is SATURATE)
        return one_pass * (2 if checks_range else 1) + is_half * HALF_COST / 2
    if operation is WHERE:  # Its branch may be hard to predict.
        return one_pass + 1.5
    if operation is ERF:
        return one_pass * 5 * operand.itemsize
    if operand.kind == "c":
        serial = operation.cost * 1.5 if operation.cost > 1 else None
    elif operand in FLOAT_DTYPES:
        serial = (_ON_DOUBLES if operand.itemsize == 8 else _ON_FLOATS).get(operation.function)
    else:
        serial = _ON_INTEGERS.get(operation.function)
    return (serial or one_pass * (1 + operation.cost // 6)) + is_half * HALF_COST


def reduction_cost(dtype: DType) -> float:
    """The cost of one input element of a reduction."""
    return HALF_COST if dtype in HALF_DTYPES else BYTE_COST * dtype.itemsize / 2
