"""Building one kernel out of another, with its accesses moved and its values renumbered."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ...memory.info import DType
from ..ir.fused_step import (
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

#: The buffer of the access that stands for a `Position`, which moves like any other.
NOWHERE = -1

Move: TypeAlias = Callable[[AffineAccess], AffineAccess]


class Expression:
    """Values in an order that works, each of them once."""

    def __init__(self) -> None:
        self._numbers: dict[Value, int] = {}
        #: Values that are at hand, by the access that would load them.
        self.forwarded: dict[AffineAccess, int] = {}

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(self._numbers)

    def adopt(
        self, values: Sequence[Value], stores: Iterable[Store], move: Move, move_store: Move
    ) -> tuple[Store, ...]:
        """Adds what `stores` need of `values`, which may be in any order, and returns the stores.

        Numbers follow a walk from the stores, so that equal expressions get equal ones.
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
    """The values that `stores` need, and the stores, with every access moved."""
    expression = Expression()
    stores = expression.adopt(values, stores, move, move_store or move)
    return expression.values, stores


def accesses_of(fused: Fused) -> list[AffineAccess]:
    """Those of the stores, then of the loads and positions."""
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
