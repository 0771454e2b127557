"""The kernel being written for a Python function: how it gives up, and where its arrays live."""

import functools
import operator
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, TypeGuard

from ....memory.info import DType
from ..ir import F64, I64, VOID, Function, Operand, Scope, Type, Value, Variable, greater
from ..ir.threads import call_address
from ..target import Target

#: How a kernel ended. It writes that in its first word, and its result after it.
GAVE_UP, NEEDS_ROOM, DONE = range(3)
#: Python's integers are kept below this, where a float64 holds them exactly.
LARGEST_INT = 2**53
#: How many turns of `while` loops a kernel takes before it first asks whether to go on.
FIRST_TURNS = 1 << 12


class Untranslatable(Exception):
    """What the function does that no kernel can."""


class Nest(Function):
    """Its first parameters are the addresses of its words, its arena's two ends, and a poll."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, I64)
        self.index = Type(I64)  # A function's integers may be any, so none is promised to be small.
        self.words = self.pointer(self.parameter(self.index), I64)
        self._unused = self.variable(self.parameter(self.index))
        self._end = self.parameter(self.index)
        self._poll = self.parameter(self.index)
        self._turns = self.variable(self.as_index(FIRST_TURNS))
        #: The multiplications in large matrix products so far.
        self.products = self.lasting(F64)
        self._required: dict[int, Scope] = {}
        #: The buffers that the open loops carry from one turn to the next.
        self.carried: list[Value] = []
        #: How many of the function's own loops and calls are open.
        self.depth = 0
        #: Counts writes into arrays, which outdate the expressions that are yet to be computed.
        self.writes = 0
        #: Whether a variable's form has widened since it was used, which takes another pass.
        self.is_stale = False
        #: Whether NumPy might have an array in an order other than C's, and whether that matters.
        self.reorders = self.reshapes = False

    def pointer(self, address: Value, dtype: DType) -> Value:
        return self.compute("pointer", Type(dtype, space="global"), (address,))

    def lasting(self, dtype: DType) -> Variable:
        """A variable of the whole function, which starts as zero."""
        block, self.block = self.block, self.body
        variable = self.variable(self.constant(0, Type(dtype)))
        self.block = block
        return variable

    def require(self, condition: Value) -> None:
        """Gives up unless it holds."""
        if (block := self._required.get(condition.number)) is None or not block.is_open:
            self._required[condition.number] = self.block
            with self.when(~condition, is_rare=True):
                self.return_()

    def require_equal(self, first: Value, second: Value) -> None:
        if first is not second:
            self.require(first == second)

    def count_turn(self) -> None:
        """In a loop that may never end. The poll gives the turns until the next, or 0 to stop."""
        self._turns.set(left := self._turns.get() - 1)
        with self.when(left == 0, is_rare=True):
            self._turns.set(granted := call_address(self._poll, result=I64))
            self.require(granted > 0)

    def leave(self, depth: int) -> None:
        """Breaks out of loops and calls, until that many are open."""
        self.emit("break", VOID, (), self.depth - depth)

    def finish(self, status: int) -> None:
        self.store(self.words, self.as_index(status))
        self.return_()

    def allocate(self, shape: Sequence[Value], itemsize: int, *, is_kept: bool) -> Value:
        """An address. Each place in the code reuses its own buffer, and grows that as needed."""
        self.require(product([each.convert(F64) for each in shape], 1.0) < float(LARGEST_INT))
        nbytes = product(shape, itemsize)
        carried = self.carried if is_kept else []
        ring = [(self.lasting(I64), self.lasting(I64)) for _ in range(len(carried) + 1)]
        address, capacity = ring[0]
        if carried:
            with self.forever():  # One of the ring's buffers is free.
                self.break_if(all_of([address.get() != each for each in carried]))
                for variables in zip(*ring, strict=True):
                    values = [each.get() for each in variables]
                    for variable, value in zip(variables, [*values[1:], values[0]], strict=True):
                        variable.set(value)
        with self.when(capacity.get() <= nbytes, is_rare=True):
            capacity.set(size := greater(nbytes, 2 * capacity.get()) + 64 & -64)
            address.set(start := self._unused.get())
            self._unused.set(start + size)
            with self.when(start + size > self._end):
                self.store(self.words + 1, start + size)
                self.finish(NEEDS_ROOM)
        return address.get()


active = ContextVar[Nest]("treadle_nest")


def product(values: Sequence[Value], first: Operand = 1) -> Value:
    result = functools.reduce(operator.mul, values, first)
    return result if isinstance(result, Value) else active.get().as_index(result)


def all_of(conditions: Sequence[Value]) -> Value:
    return functools.reduce(Value.__and__, conditions)


def is_tuple(value: object) -> TypeGuard[tuple[Any, ...]]:
    return type(value) is tuple
