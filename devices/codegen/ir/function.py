"""A function being written: its blocks, control flow and memory accesses."""

import contextlib
import itertools
import struct
from collections.abc import Generator, Hashable, Sequence
from typing import Any, NamedTuple, cast

from ....memory.info import DType
from ..target import Target
from .values import BOOL, F32, U32, U64, AddressSpace, Operand, Type, Value, unify

VOID = Type(BOOL, lanes=0)


class Scope:
    """Instructions in order. It joins its parent when closed, after what was hoisted out of it."""

    def __init__(self, function: "Function", parent: "Scope | None", is_branch: bool) -> None:
        self.function = function
        self.depth: int = parent.depth + 1 if parent else 0
        #: The outermost block that its values may be hoisted to: none leaves a branch.
        self.ceiling: Scope = parent.ceiling if parent and not is_branch else self
        self.instructions: list[Value] = []
        self.is_open = True
        #: A hint that this branch should cost the other path neither registers nor jumps.
        self.is_rare = False


class LoopHeader(NamedTuple):
    """The attribute of a `loop`, whose operands are its start, stop and step."""

    counter: Value
    body: Scope
    #: How many copies of the body to ask the compiler for. With none, it decides.
    unroll: int | None


class Variable(NamedTuple):
    """The one thing that can be assigned again."""

    declaration: Value

    def get(self) -> Value:
        place = self.declaration
        return place.function.emit("get", place.type, (place,))

    def set(self, value: Operand) -> None:
        place = self.declaration
        place.function.emit("set", VOID, unify(place, value))


class Function:
    """Statements go to the innermost open block. Only the thread that writes it touches it.

    A pure value is computed once, as far out of loops as its operands allow.
    """

    def __init__(self, target: Target, index: DType) -> None:
        self.target = target
        #: The type of counts and positions.
        self.index = Type(index, is_index=True)
        self.numbers = itertools.count()
        self.parameters: list[Value] = []
        self.arrays: list[Value] = []
        self.body = self.block = Scope(self, None, is_branch=True)
        self._computed: dict[Hashable, Value] = {}

    # Values

    def parameter(self, type_: Type) -> Value:
        self.parameters.append(Value(self.body, "parameter", type_, (), len(self.parameters)))
        return self.parameters[-1]

    def constant(self, number: Any, type_: Type) -> Value:
        """One number for all lanes, or a tuple of one for each. Integers wrap to fit."""
        if isinstance(number, tuple):
            number = tuple(_fit(each, type_.dtype) for each in cast("tuple[Any, ...]", number))
        else:
            number = _fit(number, type_.dtype)
        key = repr(number), type_  # which tells the zeros apart, and finds a NaN
        if key not in self._computed:
            self._computed[key] = Value(self.body, "constant", type_, (), number)
        return self._computed[key]

    def as_index(self, number: Operand) -> Value:
        if not isinstance(number, Value):
            return self.constant(number, self.index)
        if number.dtype == self.index.dtype:
            return number
        return self.compute("convert", self.index.with_lanes(number.lanes), (number,))

    def lane_numbers(self, type_: Type) -> Value:
        return self.constant(tuple(range(type_.lanes)) if type_.lanes > 1 else 0, type_)

    def tile_range(self) -> tuple[Value, Value]:
        """On a CPU, the first tile to do, and the one to stop at."""
        return self.compute("first_tile", self.index, ()), self.compute("last_tile", self.index, ())

    def group_id(self) -> Value:
        return self.compute("group_id", self.index, ())

    def local_id(self) -> Value:
        return self.compute("local_id", self.index, ())

    def compute(
        self, op: str, type_: Type, operands: Sequence[Value], attribute: Hashable = None
    ) -> Value:
        """An instruction that has no effect, and gives the same result for the same operands."""
        key = op, type_, attribute, *[each.number for each in operands]
        value = self._computed.get(key)
        if value is None or not value.block.is_open:
            block = self.block.ceiling
            for operand in operands:
                block = operand.block if operand.block.depth > block.depth else block
            value = self._computed[key] = _append(block, op, type_, operands, attribute)
        return value

    def emit(self, op: str, type_: Type, operands: Sequence[Value], attribute: Any = None) -> Value:
        """An instruction that stays where it is written."""
        return _append(self.block, op, type_, operands, attribute)

    # Memory. With a `count`, only so many of the first lanes are touched, and the rest read as
    # zero. It may be negative, or beyond the lanes. Where the target's `masked_bytes` allow, a
    # load or a store may have a condition for each lane instead.

    def variable(self, initial: Value) -> Variable:
        return Variable(self.emit("variable", initial.type, (initial,)))

    def array(self, dtype: DType, length: int, space: AddressSpace = "private") -> Value:
        """A pointer to unset elements, aligned to 64 bytes, that last as long as the function."""
        self.arrays.append(Value(self.body, "array", Type(dtype, space=space), (), length))
        return self.arrays[-1]

    def load(
        self,
        pointer: Value,
        lanes: int = 1,
        count: Value | int | None = None,
        *,
        is_aligned: bool = False,
        is_pure: bool = False,
    ) -> Value:
        """Consecutive elements. `is_aligned` promises an address that is a multiple of them all.

        With `is_pure` it is hoisted like arithmetic, even out of a loop that never runs.
        """
        operands = (pointer, *self._count(count, lanes))
        add = self.compute if is_pure else self.emit
        return add("load", Type(pointer.dtype, lanes), operands, is_aligned)

    def store(
        self,
        pointer: Value,
        value: Value,
        count: Value | int | None = None,
        *,
        is_aligned: bool = False,
        is_streaming: bool = False,
    ) -> None:
        """A streaming store bypasses the caches. It is whole and aligned, and needs a `fence`."""
        if value.dtype != pointer.dtype:
            raise TypeError(f"{value!r} is stored among elements of {pointer.dtype}")
        operands = (pointer, value, *self._count(count, value.lanes))
        self.emit("store", VOID, operands, (is_aligned or is_streaming, is_streaming))

    def gather(self, pointer: Value, offsets: Value, count: Value | int | None = None) -> Value:
        """An element for each lane of `offsets`, which are signed."""
        if offsets.lanes == 1:
            return self.load(pointer + offsets, 1, count)
        operands = (pointer, offsets, *self._count(count, offsets.lanes))
        return self.emit("gather", Type(pointer.dtype, offsets.lanes), operands)

    def scatter(
        self, pointer: Value, offsets: Value, value: Value, count: Value | int | None = None
    ) -> None:
        if offsets.lanes == 1:
            self.store(pointer + offsets, value, count)
        else:
            operands = pointer, offsets, value.splat(offsets.lanes)
            self.emit("scatter", VOID, (*operands, *self._count(count, offsets.lanes)))

    def address(self, pointer: Value) -> Value:
        return self.compute("address", Type(U64), (pointer,))

    def prefetch(self, pointer: Value) -> None:
        """A hint, so any address will do."""
        self.emit("prefetch", VOID, (pointer,))

    def fence(self) -> None:
        """Makes this thread's streaming stores visible before any of its later stores."""
        self.emit("fence", VOID, ())

    def barrier(self) -> None:
        """Waits for the whole work-group, and for its stores to local memory."""
        self.emit("barrier", VOID, ())

    def exchange(self, value: Value, gap: Value, mailboxes: Value) -> Value:
        """A scalar, as the work-item whose number differs by the bit `gap` has it.

        The whole group takes part. `mailboxes` is a local array with a uint64 for each work-item.
        """
        if value.dtype == BOOL:
            return self.exchange(value.convert(U32), gap, mailboxes) != 0
        return self.emit("exchange", value.type, (value, gap, mailboxes))

    # Control flow

    @contextlib.contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, unroll: int | None = None
    ) -> Generator[Value]:
        """Counts upwards while the counter is below `stop`."""
        bounds = tuple(map(self.as_index, (start, stop, step)))
        with self._nested(is_branch=False) as body:
            counter = Value(body, "counter", self.index, (), None)
            yield counter
        self.emit("loop", VOID, bounds, LoopHeader(counter, body, unroll))

    @contextlib.contextmanager
    def forever(self) -> Generator[None]:
        with self._nested(is_branch=False) as body:
            yield
        self.emit("forever", VOID, (), body)

    @contextlib.contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Generator[None]:
        with self._nested(is_branch=True) as block:
            block.is_rare = is_rare
            yield
        self.emit("when", VOID, (condition,), [block])

    @contextlib.contextmanager
    def otherwise(self) -> Generator[None]:
        """The other branch of the `when` that has just ended."""
        choice = self.block.instructions[-1]
        assert choice.op == "when" and len(choice.attribute) == 1
        with self._nested(is_branch=True) as block:
            yield
        choice.attribute.append(block)

    def break_if(self, condition: Value) -> None:
        with self.when(condition):
            self.break_()

    def break_(self) -> None:
        """Leaves the innermost loop."""
        self.emit("break", VOID, ())

    def return_(self) -> None:
        self.emit("return", VOID, ())

    @contextlib.contextmanager
    def _nested(self, is_branch: bool) -> Generator[Scope]:
        parent = self.block
        self.block = block = Scope(self, parent, is_branch)
        yield block
        self.block, block.is_open = parent, False

    def _count(self, count: Value | int | None, lanes: int) -> tuple[Value, ...]:
        if count is None or (isinstance(count, int) and count >= lanes):
            return ()
        if isinstance(count, Value) and count.dtype == BOOL:
            return (count,)
        return (self.as_index(count),)


def _append(block: Scope, op: str, type_: Type, operands: Sequence[Value], attribute: Any) -> Value:
    for operand in operands:
        if not operand.block.is_open:
            raise TypeError(f"{operand!r} is used after the end of its block")
    block.instructions.append(value := Value(block, op, type_, operands, attribute))
    return value


def _fit(number: Any, dtype: DType) -> Any:
    if dtype.kind == "b":
        return bool(number)
    if dtype.kind == "f":
        return struct.unpack("f", struct.pack("f", number))[0] if dtype == F32 else float(number)
    if number != int(number):
        raise TypeError(f"{number} is no {dtype}")
    span = 1 << 8 * dtype.itemsize
    lowest = -span // 2 if dtype.kind == "i" else 0
    return (int(number) - lowest) % span + lowest
