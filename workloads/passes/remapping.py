"""Copying a kernel's expression, with its accesses remapped and its values renumbered."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ...memory.info import DType
from ..ir.steps.fused_step import (
    AffineAccess,
    Compute,
    Fused,
    Load,
    Position,
    Reduction,
    Store,
    Value,
    operands_of,
)

#: The buffer number that lets a `Position` be remapped as if it were an access.
NOWHERE = -1

Move: TypeAlias = Callable[[AffineAccess], AffineAccess]


class Expression:
    """A list of values in topological order, without common subexpressions."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        #: Store-to-load forwarding: the value that replaces a load with this access.
        self.forwarded: dict[AffineAccess, int] = {}

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(self._numbers)

    def adopt(
        self, values: Sequence[Value], stores: Iterable[Store], move: Move, move_store: Move
    ) -> tuple[Store, ...]:
        """Adds the values that `stores` depend on, and returns the stores, all remapped.

        `values` may be in any order. They are numbered by a depth-first walk from the stores, so
        equal expressions get equal numbers.
        """
        numbers: dict[int, int] = {}
        adopted: list[Store] = []
        for store in stores:
            stack = [store.value]
            while stack:
                value = values[stack[-1]]
                operands = operands_of(value)
                if missing := [operand for operand in operands if operand not in numbers]:
                    stack.append(missing[0])
                elif (old := stack.pop()) not in numbers:
                    numbers[old] = self._add(value, [numbers[each] for each in operands], move)
            adopted.append(Store(numbers[store.value], move_store(store.access)))
        return tuple(adopted)

    def _add(self, value: Value, operands: list[int], move: Move) -> int:
        if isinstance(value, Compute):
            value = Compute(value.dtype, value.operation, tuple(operands))
        elif isinstance(value, Load):
            access = move(value.access)
            if not operands and access in self.forwarded:
                return self.forwarded[access]
            value = Load(value.dtype, access, *operands)
        elif isinstance(value, Reduction):
            value = Reduction(value.dtype, value.operation, *operands)
        elif isinstance(value, Position):
            access = move(AffineAccess(NOWHERE, value.offset, value.strides))
            value = Position(value.dtype, access.offset, access.strides)
        return self._numbers.setdefault(value, len(self._numbers))


def unmoved(access: AffineAccess) -> AffineAccess:
    return access


def rewrite(
    values: Sequence[Value], stores: Iterable[Store], move: Move, move_store: Move | None = None
) -> tuple[tuple[Value, ...], tuple[Store, ...]]:
    """The live values and the stores of a kernel, with `move` applied to every access."""
    expression = Expression()
    stores = expression.adopt(values, stores, move, move_store or move)
    return expression.values, stores


def accesses_of(fused: Fused) -> list[AffineAccess]:
    """A kernel's accesses: those of its stores, then those of its loads and positions."""
    accesses = [store.access for store in fused.stores]
    for value in fused.values:
        if isinstance(value, Load):
            accesses.append(value.access)
        elif isinstance(value, Position):
            accesses.append(AffineAccess(NOWHERE, value.offset, value.strides))
    return accesses


def dtypes_of(
    values: Sequence[Value], stores: Sequence[Store]
) -> tuple[dict[int, DType], dict[int, DType]]:
    """The dtypes of the buffers that are read, and of those written, in order of first use."""
    read = {value.access.buffer: value.dtype for value in values if isinstance(value, Load)}
    return read, {store.access.buffer: values[store.value].dtype for store in stores}
