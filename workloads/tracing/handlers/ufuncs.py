"""Calls of ufuncs, with `out=` and the cases that depend on a scalar's value."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....memory.info import FLOAT_DTYPES, DType, Shape, as_dtype
from ....runtime.pytree import kind_of
from ...ir.dataflow import Check, Node
from ...reference.elementwise import UFUNCS
from ..breaking.breaks import attempt
from ..registry import HANDLERS, dispatch, implements, is_complex
from ..tracers import nodes
from ..tracers.number_tracer import NumberTracer, adapted
from ..tracers.promotion import COMPARISONS, SCALAR_TYPES, Operand, promotes_as, resolve
from ..tracers.recording import Recording, current, error_state
from ..tracers.refusals import MISTAKES, BadType, NotRecordable, as_validation_error
from ..tracers.tracer import (
    ORDINARY_TRACERS,
    ArrayTracer,
    ScalarTracer,
    Tracer,
    as_tracer,
    fresh,
    node_of,
)

_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."
_MISTAKES_AND_REFUSALS = (*MISTAKES, NotRecordable)
#: For callers who unpack what it returns, and so take `None` as one more `TypeError`.
_resolve: Callable[..., Any] = resolve


def call(
    recording: Recording, ufunc: np.ufunc, values: Sequence[Any], dtype: DType | None = None
) -> Tracer:
    """Records a call of a ufunc that is in the elementwise table."""
    operands: list[Operand] = []
    numbers: list[Any] = []
    for value in values:
        kind = kind_of(value)
        if kind in ORDINARY_TRACERS and value.recording is recording:
            operands.append(value.node)
        elif kind in SCALAR_TYPES:
            operands.append(kind)
            numbers.append(value)
        elif kind is NumberTracer:
            return call(recording, ufunc, adapted(ufunc, values), dtype)
        elif kind is complex:
            operands.append(node_of(promoted(value, values)))
        else:
            operands.append(node_of(value))
    scalars = recording.scalars
    try:
        resolved = resolve(ufunc, dtype, len(scalars), *operands)
        if resolved is None:
            recording.refuse(f"{ufunc.__name__} computes in a dtype that only plain NumPy has")
        node, conversions = resolved
        if numbers:
            scalars += [convert(numbers[at]) for at, convert in enumerate(conversions)]
    except MISTAKES as error:
        if isinstance(error, OverflowError) and ufunc in COMPARISONS and _all_integers(operands):
            return _compare_out_of_range(ufunc, values)
        raise as_validation_error(ufunc.__name__, error) from None
    return (ArrayTracer if node.info.shape else ScalarTracer)(recording, node)


def promoted(number: complex, others: Sequence[Any]) -> np.generic:
    """A Python complex number in the dtype that it takes beside other operands."""
    arrays = [each for each in others if kind_of(each) not in (int, float, complex)]
    dtypes = [each.dtype if hasattr(each, "dtype") else np.asarray(each).dtype for each in arrays]
    return np.result_type(*dtypes, number).type(number)


def binary_operator(
    ufunc: np.ufunc, plain: Callable[[Any, Any], Any], *, reflected: bool = False
) -> Callable[[Tracer, Any], Tracer]:
    """`call` as an operator method, with a fast path for scalar and tracer operands."""

    def operate(x: Tracer, other: Any) -> Tracer:
        recording, kind = x.recording, kind_of(other)
        if len(recording.tracers) < recording.limit and error_state() is recording.error_state:
            try:
                if kind in SCALAR_TYPES:
                    scalars = recording.scalars
                    if reflected:
                        node, (convert,) = _resolve(ufunc, None, len(scalars), kind, x.node)
                    else:
                        node, (convert,) = _resolve(ufunc, None, len(scalars), x.node, kind)
                    scalars.append(convert(other))
                    return (ArrayTracer if node.info.shape else ScalarTracer)(recording, node)
                if kind in ORDINARY_TRACERS and other.recording is recording and not reflected:
                    node, _ = _resolve(ufunc, None, 0, x.node, other.node)
                    return (ArrayTracer if node.info.shape else ScalarTracer)(recording, node)
            except _MISTAKES_AND_REFUSALS:
                pass  # `call` handles the error.
        return attempt(recording, record, plain, (other, x) if reflected else (x, other), {})

    def record(*values: Any) -> Tracer:
        return call(current(), ufunc, values)

    return operate


def call_with_options(ufunc: np.ufunc, values: Sequence[Any], **options: Any) -> Any:
    """Records a ufunc call that has options, such as `out=`, or a handler of its own."""
    recording = current()
    targets = options.pop("out", None)
    mask = options.pop("where", True)
    casting = options.pop("casting", "same_kind")
    if options.get("order") == "K":
        del options["order"]
    if targets and not all(isinstance(target, Tracer) for target in targets):
        recording.refuse("it writes into an ordinary array")
    if ufunc.nout > 1 if targets else mask is not True:
        recording.refuse(f"this form of {ufunc.__name__} is not recorded")
    if casting not in ("same_kind", "unsafe"):
        recording.refuse(f"casting={casting!r} is not recorded")

    if options.get("dtype") is not None and any(map(is_complex, values)):
        recording.refuse(f"{ufunc.__name__} is not recorded with dtype= for complex operands")
    if options.get("dtype") is not None and (casting == "unsafe" or ufunc in HANDLERS):
        values = _in_loop_dtypes(ufunc, values, as_dtype(options.pop("dtype")), casting)
    if ufunc in HANDLERS or ufunc not in UFUNCS:
        result = dispatch(recording, ufunc, values, options)
    elif options.keys() <= {"dtype"}:
        dtype = options.get("dtype")
        result = call(recording, ufunc, values, None if dtype is None else as_dtype(dtype))
    else:
        recording.refuse(f"{ufunc.__name__} is not recorded with {', '.join(options)}")
    return store(targets[0], result, casting, mask) if targets else result


def _in_loop_dtypes(
    ufunc: np.ufunc, values: Sequence[Any], dtype: DType, casting: Any
) -> list[Any]:
    """The operands, converted for the ufunc's loop that gives `dtype`."""
    arrays: list[Any] = [as_tracer(value) for value in values]
    kinds = [
        kind_of(v) if type(v) in (int, float) else a.dtype
        for v, a in zip(values, arrays, strict=True)
    ]
    signature = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    try:
        loop = ufunc.resolve_dtypes(
            (*kinds, *[None] * ufunc.nout), signature=signature, casting=casting
        )
        return [
            wanted.type(value) if type(value) in (int, float) else array.astype(wanted)
            for value, array, wanted in zip(values, arrays, loop, strict=False)
        ]
    except MISTAKES as error:
        raise as_validation_error(ufunc.__name__, error) from None


def store(target: Tracer, result: Tracer, casting: Any = "same_kind", mask: Any = True) -> Tracer:
    """Puts a ufunc's result in its `out`."""
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise BadType(f"can't store a {result.dtype} result in {target.dtype} without astype")
    node = nodes.broadcast(nodes.cast(result.node, target.dtype), target.shape)
    if mask is not True:
        node = nodes.select(where_mask(mask, target.shape), node, target.node)
    as_tracer(target).write(node)
    return target


def where_mask(where: Any, shape: Shape) -> Node:
    """The option `where=`, broadcast to `shape`."""
    mask = node_of(where)
    if mask.info.dtype != nodes.BOOL:
        raise BadType(f"where must be bool, not {mask.info.dtype}")
    return nodes.broadcast(mask, shape)


def _all_integers(operands: Sequence[Operand]) -> bool:
    return all(kind is int or np.dtype(kind).kind in "iu" for kind in map(promotes_as, operands))


def _compare_out_of_range(ufunc: np.ufunc, values: Sequence[Any]) -> Tracer:
    """Compares an integer array with a Python int outside its dtype: the result is a constant."""
    (array,) = (value for value in values if type(value) is not int)
    signs = [0 if value is array else 1 if value > 0 else -1 for value in values]
    return fresh(nodes.broadcast(node_of(ufunc(*signs)), np.shape(array)))


def require(failed: Any, error: type[Exception], message: str) -> None:
    """Adds a run-time check: the job fails if any element of the tracer `failed` is true."""
    if failed.size:
        current().note_fallible()
        current().checks.append(Check(node_of(failed.any()), error, message))


#: The ufuncs that NumPy substitutes for `power` with these scalar exponents.
_SHORT_CUTS: dict[float, np.ufunc] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal, 1: np.positive}


@implements(np.power)
def power(base: Any, exponent: Any) -> Tracer:
    recording = current()
    if is_complex(base) and type(exponent) in SCALAR_TYPES and abs(exponent) < 100:
        return _complex_power(as_tracer(base), exponent)
    if type(exponent) not in SCALAR_TYPES:
        exponent = as_tracer(exponent)
    if type(base) not in SCALAR_TYPES:
        base = as_tracer(base)
    kinds = [kind_of(v) if type(v) in SCALAR_TYPES else v.node for v in (base, exponent)]
    dtype = np.power.resolve_dtypes((*map(promotes_as, kinds), None))[-1]
    if not isinstance(exponent, Tracer):
        if dtype.kind == "i" and exponent < 0 and np.size(base):
            raise ValueError(_NEGATIVE_POWER)
        if dtype.kind == "f" and dtype.itemsize > 2 and exponent in _SHORT_CUTS:
            return call(recording, _SHORT_CUTS[exponent], [fresh(nodes.cast(node_of(base), dtype))])
    elif dtype.kind == "i" and exponent.dtype.kind == "i" and np.size(base):
        require(call(recording, np.less, [exponent, 0]), ValueError, _NEGATIVE_POWER)
        exponent = call(recording, np.maximum, [exponent, 0])
    return call(recording, np.power, [base, exponent])


def _complex_power(base: Any, exponent: Any) -> Any:
    """A small whole power, by NumPy's own sequence of multiplications."""
    if exponent != int(exponent):
        current().refuse("a complex power is recorded only for a whole exponent")
    base, count = base.astype(np.result_type(base.dtype, exponent)), int(exponent)
    result: Any = np.ones_like(base)
    if count in (1, 2, 3):
        result = base if count == 1 else base * base if count == 2 else base * (base * base)
    else:
        factor = base
        for bit in reversed(f"{abs(count):b}"):
            result, factor = result * factor if bit == "1" else result, factor * factor
        result = 1 / result if count < 0 else result
    of_zero = complex(np.nan, np.nan) if count < 0 else count == 0
    return fresh(node_of(np.where(base == 0, of_zero, result)))


@implements(np.ndarray.__pow__)
def power_operator(base: Any, exponent: Any) -> Tracer:
    """Records `**`, for which NumPy's arrays make substitutions that `np.power` doesn't."""
    if isinstance(base, Tracer) and not base.is_scalar:
        exact = (kind_of(exponent), exponent) if type(exponent) in (int, float) else None
        is_inexact = base.dtype in FLOAT_DTYPES or base.dtype.kind == "c"
        if exact == (int, 2) or (exact in ((int, -1), (float, 0.5)) and is_inexact):
            return call(base.recording, _SHORT_CUTS[exponent], [base])
    return power(base, exponent)


@implements(np.divmod)
def divide_with_remainder(a: Any, b: Any) -> tuple[Tracer, Tracer]:
    return call(current(), np.floor_divide, [a, b]), call(current(), np.remainder, [a, b])


@implements(np.ldexp)
def scale_by_power_of_two(x: Any, exponent: Any) -> Any:
    # NumPy takes its first loop for a Python int.
    x, exponent = as_tracer(np.float16(x) if type(x) is int else x), as_tracer(exponent)
    dtype = np.ldexp.resolve_dtypes((x.dtype, exponent.dtype, None))[-1]
    x, rest = x.astype(np.result_type(dtype, np.float32)), exponent.astype(np.int64)
    limits = np.finfo(x.dtype)
    low, high = limits.minexp, limits.maxexp - 1
    powers: Any = as_tracer(np.ldexp(x.dtype.type(1), np.arange(low, high + 1)))
    # Scaling down stops short of the subnormals, so that only the last product rounds.
    for _ in range(2):
        step = np.where(rest > high, high, np.where(rest < low, low + limits.nmant + 1, 0))
        x, rest = x * powers.take(step - low, mode="clip"), rest - step
    return (x * powers.take(rest.clip(low, high) - low, mode="clip")).astype(dtype)


@implements(np.modf)
def fraction_and_whole(x: Any) -> tuple[Any, Any]:
    x = x.astype(np.modf.resolve_dtypes((x.dtype, None, None))[0])
    whole = np.trunc(x)
    return np.copysign(np.where(np.isinf(x), 0, x - whole), x), whole
