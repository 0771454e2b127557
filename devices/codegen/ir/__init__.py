"""The loop IR: typed scalars and explicit vectors, in loops and branches.

Python code writes a kernel by running: operators on a `Value` add instructions to its `Function`.
"""

from .function import VOID, Block, Function, Loop, Variable
from .intrinsics import (
    any_lane,
    ceil,
    copysign,
    dot_pairs,
    exponent,
    fabs,
    floor,
    fma,
    greater,
    has_exponent_instructions,
    leading_zeros,
    lesser,
    library,
    mantissa,
    multiply_add,
    multiply_high,
    narrow_half,
    popcount,
    rint,
    scale,
    select,
    shuffle,
    sqrt,
    trunc,
    vector,
    widen_half,
)  # fmt: skip
from .values import (
    BOOL,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Operand,
    Type,
    Value,
    stored,
    unify,
)  # fmt: skip

__all__ = [
    "BOOL", "F32", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64", "VOID", "Block",
    "Function", "Loop", "Operand", "Type", "Value", "Variable", "any_lane", "ceil", "copysign",
    "dot_pairs", "exponent", "fabs", "floor", "fma", "greater", "has_exponent_instructions",
    "leading_zeros", "lesser", "library", "mantissa", "multiply_add", "multiply_high",
    "narrow_half", "popcount", "rint", "scale", "select", "shuffle", "sqrt", "stored", "trunc",
    "unify", "vector", "widen_half",
]  # fmt: skip
