"""The pure instructions that have no operator. Both printers know them, unless one says not."""

from collections.abc import Callable, Sequence

from .values import BOOL, F32, U16, Operand, Type, Value, common_type, unify


def _intrinsic(op: str) -> Callable[..., Value]:
    def call(*operands: Operand) -> Value:
        values = unify(*operands)
        return values[0].function.compute(op, common_type(*values), values)

    return call


fabs, copysign, sqrt = map(_intrinsic, ["fabs", "copysign", "sqrt"])
floor, ceil, trunc, rint = map(_intrinsic, ["floor", "ceil", "trunc", "rint"])
#: `a * b + c`: rounded once; and rounded once or twice, whichever is quicker on the target.
fma, multiply_add = map(_intrinsic, ["fma", "multiply_add"])
popcount, leading_zeros = map(_intrinsic, ["popcount", "leading_zeros"])
#: `c` plus the dot product of `a` and `b`, float32s whose bits are pairs of bfloat16s. It is for
#: one register, where the target `has_bfloat16_dot`.
dot_pairs = _intrinsic("dot_pairs")
#: The upper half of the product of two integers.
multiply_high = _intrinsic("multiply_high")


def select(condition: Value, chosen: Operand, other: Operand) -> Value:
    """Both are computed, and at least one is a value."""
    a, b = unify(chosen, other)
    lanes = max(a.lanes, condition.lanes)
    operands = condition.splat(lanes), a.splat(lanes), b.splat(lanes)
    return condition.function.compute("select", common_type(*operands[1:]), operands)


def lesser(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN."""
    a, b = unify(a, b)
    return select(a < b, a, b)


def greater(a: Operand, b: Operand) -> Value:
    """`b` if either is NaN."""
    a, b = unify(a, b)
    return select(a > b, a, b)


def any_lane(condition: Value) -> Value:
    if condition.lanes == 1:
        return condition
    return condition.function.compute("any_lane", Type(BOOL), (condition,))


def shuffle(positions: Sequence[int], first: Value, second: Value | None = None) -> Value:
    """Picks any number of the lanes of two vectors of one type, counted through both."""
    operands = unify(first, first if second is None else second)
    if len(positions) == 1:
        return operands[positions[0] // first.lanes].lane(positions[0] % first.lanes)
    if first.lanes == 1:
        return vector([operands[position] for position in positions])
    type_ = first.type.with_lanes(len(positions))
    return first.function.compute("shuffle", type_, operands, tuple(positions))


def vector(scalars: Sequence[Value]) -> Value:
    first = scalars[0]
    if len(scalars) == 1:
        return first
    return first.function.compute("vector", first.type.with_lanes(len(scalars)), unify(*scalars))


def widen_half(bits: Value) -> Value:
    """The float32 of a float16's bits."""
    return bits.function.compute("widen_half", Type(F32, bits.lanes), (bits,))


def narrow_half(single: Value) -> Value:
    """The bits of the nearest float16."""
    return single.function.compute("narrow_half", Type(U16, single.lanes), (single,))


def library(name: str, *operands: Operand) -> Value:
    """A function of floats that C and OpenCL both have. On a CPU it is a call for each lane."""
    values = unify(*operands)
    return values[0].function.compute("library", values[0].type, values, name)


def has_exponent_instructions(a: Value) -> bool:
    """Whether the three functions below may be used on `a`. Only LLVM's printer knows them."""
    target = a.function.target
    registers, rest = divmod(a.lanes * a.dtype.itemsize, target.vector_bytes)
    return target.has_exponent_instructions and not rest and registers.bit_count() == 1


def _by_register(op: str) -> Callable[..., Value]:
    def call(*operands: Value) -> Value:
        first, half = operands[0], operands[0].lanes // 2
        if first.lanes * first.dtype.itemsize == first.function.target.vector_bytes:
            return first.function.compute(op, first.type, operands)
        halves = range(half), range(half, 2 * half)
        low, high = (call(*[shuffle(lanes, each) for each in operands]) for lanes in halves)
        return shuffle(range(2 * half), low, high)

    return call


#: `a * 2**k`, for a float `k` that is whole.
scale = _by_register("scale")
#: The floor of `log2(abs(a))`, as a float.
exponent = _by_register("exponent")
#: `a` times the power of two that brings it between 3/4 and 3/2. It is 1 for a zero or infinity,
#: and NaN below zero.
mantissa = _by_register("mantissa")
