"""The loop IR's types and values, and the operators on them."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ....memory.info import HALF_DTYPES, DType

if TYPE_CHECKING:
    from .function import Function, Scope

BOOL, I8, I16, I32, I64 = (np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8"))
U8, U16, U32, U64, F32, F64 = (np.dtype(code) for code in ("u1", "u2", "u4", "u8", "f4", "f8"))

AddressSpace: TypeAlias = Literal["global", "local", "private"]


def stored(dtype: DType) -> DType:
    """The dtype in which memory holds an element: a bool is a byte, and a 16-bit float its bits."""
    if dtype in HALF_DTYPES or dtype.kind not in "iuf":
        return np.dtype(f"u{dtype.itemsize}")
    return dtype


class Type(NamedTuple):
    #: An integer, float32, float64, or `BOOL` for a condition, which memory can't hold.
    dtype: DType
    lanes: int = 1
    #: For a pointer to elements of that dtype, where they are.
    space: AddressSpace | None = None
    #: Whether it is a count or a position, which never overflows. Other integers wrap.
    is_index: bool = False

    def with_lanes(self, lanes: int) -> "Type":
        return Type(self.dtype, lanes, self.space, self.is_index)


#: A number takes the dtype of the value that it meets, and a scalar is spread over its lanes.
Operand: TypeAlias = "Value | int | float"

#: What folds when both operands are integer constants.
_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "shift_left": 0, "shift_right": 0}


def _binary(op: str, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        return _arithmetic(op, *(unify(other, self) if reflected else unify(self, other)))

    return method


def _comparison(op: str, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        operands = unify(other, self) if reflected else unify(self, other)
        return self.function.compute(op, Type(BOOL, operands[0].lanes), operands)

    return method


class Value:
    """The result of an instruction, which is assigned once. A statement is one with no result.

    The operands of an operator have one dtype. `/`, `//` and `%` are the processor's: integers
    truncate, and must not overflow or divide by zero. A shift's count is below the width.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave operators to us
    __slots__ = ("attribute", "block", "function", "number", "op", "operands", "type")

    def __init__(
        self, block: "Scope", op: str, type_: Type, operands: Sequence["Value"], attribute: Any
    ) -> None:
        self.block = block
        self.function: Function = block.function
        self.number = next(self.function.numbers)
        self.op = op
        self.type = type_
        self.operands = operands
        self.attribute = attribute

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def known(self) -> Any:
        """If it is a constant, its number, or a tuple of one for each lane. Otherwise `None`."""
        return self.attribute if self.op == "constant" else None

    def __repr__(self) -> str:
        return f"<{self.op} {self.number}: {self.lanes} x {self.dtype}>"

    def __bool__(self) -> bool:
        raise TypeError("a value is unknown until the kernel runs: use `select` or `when`")

    def __hash__(self) -> int:
        return self.number

    def __add__(self, other: Operand) -> "Value":
        if self.type.space is None:
            return _arithmetic("add", *unify(self, other))
        elements = self.function.as_index(other)
        if elements.known == 0:
            return self
        return self.function.compute("offset", self.type, (self, elements))

    __radd__ = _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", reflected=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", reflected=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", reflected=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", reflected=True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shift_left"), _binary("shift_left", reflected=True)
    __rshift__, __rrshift__ = _binary("shift_right"), _binary("shift_right", reflected=True)
    __lt__, __gt__ = _comparison("less"), _comparison("less", reflected=True)
    __le__, __ge__ = _comparison("less_equal"), _comparison("less_equal", reflected=True)

    def __eq__(self, other: Operand) -> "Value":  # pyright: ignore[reportIncompatibleMethodOverride]
        return _comparison("equal")(self, other)

    def __ne__(self, other: Operand) -> "Value":  # pyright: ignore[reportIncompatibleMethodOverride]
        """The only comparison that a NaN makes true."""
        return _comparison("not_equal")(self, other)

    def __neg__(self) -> "Value":
        if self.dtype.kind == "f":
            return self.function.compute("negate", self.type, (self,))
        return 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def convert(self, dtype: DType) -> "Value":
        """As C converts. A float must be in an integer's range, or its lane is unspecified."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        return self.function.compute("convert", Type(dtype, self.lanes), (self,))

    def bitcast(self, dtype: DType) -> "Value":
        """The same bits, in as many lanes of `dtype` as they fill. A pointer keeps its address."""
        if dtype == self.dtype:
            return self
        space = self.type.space
        lanes = 1 if space else self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.compute("bitcast", Type(dtype, lanes, space), (self,))

    def splat(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self!r} meets a value of {lanes} lanes")
        if self.op == "constant":
            return self.function.constant(self.attribute, self.type.with_lanes(lanes))
        return self.function.compute("splat", self.type.with_lanes(lanes), (self,))

    def lane(self, position: int) -> "Value":
        if self.lanes == 1:
            return self
        return self.function.compute("lane", self.type.with_lanes(1), (self,), position)


def unify(*operands: Operand) -> tuple[Value, ...]:
    """The operands as values of one type. At least one must be a value already."""
    values = [each for each in operands if isinstance(each, Value)]
    function, type_ = values[0].function, values[0].type
    for each in values:  # Every instruction comes by here, so this is one plain loop.
        dtype, lanes, space, _ = each.type
        if space or (dtype is not type_.dtype and dtype != type_.dtype):
            raise TypeError(f"these have no common type: {values}")
        if lanes > type_.lanes:
            type_ = type_.with_lanes(lanes)
    lanes = type_.lanes
    return tuple(
        [e.splat(lanes) if isinstance(e, Value) else function.constant(e, type_) for e in operands]
    )


def common_type(*values: Value) -> Type:
    """That of a result: an index only if every operand is one."""
    return next((each.type for each in values if not each.type.is_index), values[0].type)


def _arithmetic(op: str, left: Value, right: Value) -> Value:
    type_ = common_type(left, right)
    if type_.dtype.kind in "iu":
        a, b = left.known, right.known
        if type(a) is int and type(b) is int and op in _FOLDED:
            return left.function.constant(_FOLDED[op](a, b), type_)
        if op in _NEUTRAL and b == _NEUTRAL[op]:
            return left
        if op in ("add", "multiply") and a == _NEUTRAL[op]:
            return right
        if op == "multiply" and 0 in (a, b):
            return left.function.constant(0, type_)
    return left.function.compute(op, type_, (left, right))
