"""Symbolic sizes: numbers that note what is computed from them, and what was decided by them.

A schedule that runs on these leaves a `Tape`. Other sizes that pass the tape's guards would have
led it through the same decisions, and so to the same text: only its arguments need computing again.
A comparison guards on its outcome. Any use that isn't arithmetic, such as hashing, on the value.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


class Tape:
    """Only the thread that runs the schedule writes it. Any may replay it once it is closed."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.inputs = [Symbol(self, place, size) for place, size in enumerate(sizes)]
        #: By place, the value that a symbol must have.
        self.guards: dict[int, Any] = {}
        self._steps: list[tuple[Callable[..., Any], list[Any]]] = []
        self._symbols: dict[tuple[Any, ...], Symbol] = {}

    def record(self, function: Callable[..., Any], operands: list[Any]) -> Any:
        key = function, *[(x.place,) if type(x) is Symbol else repr(x) for x in operands]
        if (symbol := self._symbols.get(key)) is None:
            value = function(*[x.value if type(x) is Symbol else x for x in operands])
            symbol = self._symbols[key] = Symbol(self, len(self.inputs) + len(self._steps), value)
            self._steps.append((function, operands))
        return settled(symbol)

    def close(self) -> None:
        """Makes constants of its symbols, in case a cache has kept one."""
        for each in (*self.inputs, *self._symbols.values()):
            each.tape = None
        self._symbols.clear()

    def replay(self, sizes: Sequence[int]) -> list[Any] | None:
        """Each symbol's value for other sizes, by its place. `None` if they fail a guard."""
        values, guards = list(sizes), self.guards
        if any(guards.get(place, size) != size for place, size in enumerate(sizes)):
            return None
        for function, operands in self._steps:
            value = function(*[values[x.place] if type(x) is Symbol else x for x in operands])
            if guards.get(len(values), value) != value:
                return None
            values.append(value)
        return values


class Symbol:
    __slots__ = ("place", "tape", "value")

    #: NumPy's scalars then leave their operators to ours.
    __array_ufunc__ = None

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        #: `None` once its value can't vary.
        self.tape: Tape | None = tape
        self.place, self.value = place, value

    def __bool__(self) -> bool:
        return fixed(apply(bool, self))

    def __divmod__(self, other: Any) -> Any:
        number: Any = self
        return number // other, number % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __int__(self) -> int:
        return int(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __repr__(self) -> str:
        return repr(fixed(self))


def settled(number: Any) -> Any:
    """A symbol if it may still vary, and otherwise a plain number."""
    return number.value if type(number) is Symbol and number.tape is None else number


def fixed(number: Any) -> Any:
    """A plain number, which the tape requires from now on."""
    if type(number) is Symbol and number.tape is not None:
        number.tape.guards[number.place], number.tape = number.value, None
    return settled(number)


def apply(function: Callable[..., Any], *numbers: Any) -> Any:
    """Calls a pure function of numbers as one step, so that its own decisions need no guards."""
    operands = list(map(settled, numbers))
    for each in operands:
        if type(each) is Symbol and each.tape is not None:
            return each.tape.record(function, operands)
    return function(*operands)


def one_step(function: Callable[P, R]) -> Callable[P, R]:
    """Has a pure function of positional numbers always called through `apply`."""
    return cast("Callable[P, R]", functools.partial(apply, function))


#: `min` and `max` of several numbers, for sizes that only become arguments.
least: Callable[..., Any] = one_step(min)
most: Callable[..., Any] = one_step(max)


def _define(
    name: str, function: Callable[..., Any], order: int = 1, finish: Callable[..., Any] = settled
) -> None:
    def method(*operands: Any) -> Any:
        if not hasattr(operands[-1], "__float__"):
            return NotImplemented
        return finish(apply(function, *operands[::order]))

    setattr(Symbol, name, method)


for _name in "add sub mul floordiv truediv mod lshift rshift and or xor".split():  # noqa: SIM905
    _define(f"__{_name}__", getattr(operator, f"__{_name}__"))
    _define(f"__r{_name}__", getattr(operator, f"__{_name}__"), order=-1)
for _function in operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge:
    _define(f"__{_function.__name__}__", _function, finish=fixed)
for _function in (
    operator.neg,
    operator.pos,
    operator.invert,
    pow,
    abs,
    round,
    math.ceil,
    math.floor,
):
    _define(f"__{_function.__name__}__", _function)
_define("__rpow__", pow, order=-1)
_define("bit_length", int.bit_length)
