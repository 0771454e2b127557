"""What threads need to cooperate: atomic words, and calls by address. Only LLVM prints these.

Every atomic access is sequentially consistent, unless its name says otherwise.
"""

from typing import Literal

from ....memory.info import DType
from .function import VOID, Function
from .values import BOOL, I64, Operand, Type, Value


def arguments_of(function: Function) -> Value:
    """The words that the function's caller passed, which hold its parameters if it has any."""
    return function.compute("arguments", Type(I64, space="global"), ())


def pointer_to(address: Value, dtype: DType) -> Value:
    return address.function.compute("pointer", Type(dtype, space="global"), (address,))


def atomic_load(pointer: Value) -> Value:
    return pointer.function.emit("atomic_load", Type(pointer.dtype), (pointer,))


def store_release(pointer: Value, value: Operand) -> None:
    """Whoever loads this value sees the thread's earlier stores too."""
    function = pointer.function
    function.emit("store_release", VOID, (pointer, function.as_index(value)))


def atomic_update(
    op: Literal["add", "sub", "and", "or", "xchg"], pointer: Value, operand: Operand
) -> Value:
    """Returns the word as it was."""
    function = pointer.function
    operands = pointer, function.as_index(operand)
    return function.emit("atomic_update", Type(pointer.dtype), operands, op)


def compare_exchange(pointer: Value, expected: Value, wanted: Value) -> Value:
    """Whether the word held `expected`, and so holds `wanted` now."""
    return pointer.function.emit("compare_exchange", Type(BOOL), (pointer, expected, wanted))


def call_address(address: Value, *arguments: Value, result: DType | None = None) -> Value:
    type_ = VOID if result is None else Type(result)
    return address.function.emit("call_address", type_, (address, *arguments))


def spin_hint(function: Function) -> None:
    """Tells the processor that this is a polling loop."""
    function.emit("spin_hint", VOID, ())
