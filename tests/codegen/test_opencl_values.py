"""Every row of the elementwise table and every cast, as a kernel, against NumPy."""

import numpy as np
import pytest

from support.elementwise import (
    APPROXIMATE,
    DTYPES,
    SIGN_OF_ZERO_IS_FREE,
    differences,
    edges,
    errors_in_ulp,
    operands,
)
from support.oracle import BFLOAT16
from support.recipes import Runner
from treadle.memory.info import FLOAT_DTYPES
from treadle.workloads.ir.steps.fused_step import AffineAccess, Compute, Fused, Load, Store
from treadle.workloads.reference.elementwise import CAST, ERF, SATURATE, UFUNCS, WHERE

pytestmark = [
    pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "gpu"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def run_all(is_cpu, inputs, computes):
    """The result of each `Compute`, whose operands number the inputs, from one kernel."""
    count, length = len(inputs), len(inputs[0])
    loads = [Load(array.dtype, AffineAccess(i, 0, (1,))) for i, array in enumerate(inputs)]
    stores = [Store(count + i, AffineAccess(i, 0, (1,))) for i in range(len(computes))]
    dtypes = [tuple(value.dtype for value in side) for side in (loads, computes)]
    fused = Fused((length,), 0, (*loads, *computes), tuple(stores), *dtypes)
    outputs = [np.zeros(length, compute.dtype) for compute in computes]
    Runner(is_cpu)(fused, inputs, outputs, ())
    return outputs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_row_of_the_table(is_cpu, dtype):
    a, b = operands(dtype)
    # NumPy refuses negative integer exponents.
    exponent = b & np.iinfo(dtype).max if dtype.kind == "i" else b.copy()
    inputs = [a, b, exponent, np.arange(len(a)).astype(np.uint8).view(bool)]
    computes = [Compute(dtype, WHERE, (3, 0, 1))]
    if dtype in FLOAT_DTYPES:
        computes.append(Compute(dtype, ERF, (0,)))
    for ufunc, operation in UFUNCS.items():
        like = np.dtype("f2") if dtype == BFLOAT16 else dtype
        loop = next((t for t in ufunc.types if t.startswith(like.char * ufunc.nin + "-")), None)
        if loop:
            result = dtype if loop[-1] == like.char else np.dtype(loop[-1])
            second = 2 if ufunc is np.power else 1
            computes.append(Compute(result, operation, (0, second)[: ufunc.nin]))

    wrong = {}
    for compute, found in zip(computes, run_all(is_cpu, inputs, computes), strict=True):
        operation, arguments = compute.operation, [inputs[i] for i in compute.operands]
        arguments = [x.view(np.uint8) != 0 if x.dtype == bool else x for x in arguments]
        if operation.name in APPROXIMATE and dtype in FLOAT_DTYPES:
            bound = 1 if dtype.itemsize == 2 else 6 if is_cpu else 16
            bad = ~(errors_in_ulp(operation, arguments, found) <= bound)
        else:
            wanted = operation.function(*arguments).astype(found.dtype)
            bad = differences(found, wanted, operation.name not in SIGN_OF_ZERO_IS_FREE)
            if operation.name == "reciprocal" and dtype.kind in "iu":
                bad &= a != 0  # NumPy casts an infinity, which is undefined.
        if bad.any():
            wrong[operation.name] = [x[bad][:3] for x in (*arguments, found)]
    assert not wrong


@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)
def test_arguments_that_lose_digits(is_cpu, dtype):
    """Angles next to multiples of pi / 2, powers near overflow, and powers of ten."""
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    angles = np.rint(2 ** rng.uniform(0, 60, count)) * (np.pi / 2)
    angles[0] = 6381956970095103 * 2.0**797 if dtype == "f8" else 16367173 * 2.0**72
    bases = rng.uniform(0.5, 2, count).astype(dtype)
    exponents = np.log(info.max) * rng.uniform(-0.99, 0.99, count) / np.log(bases)
    tens = np.arange(count) % 11
    inputs = [each.astype(dtype) for each in (angles, bases, exponents, 10**tens)]
    uses = {np.sin: (0,), np.cos: (0,), np.tan: (0,), np.power: (1, 2), np.log10: (3,)}
    computes = [Compute(dtype, UFUNCS[ufunc], operands) for ufunc, operands in uses.items()]
    results = run_all(is_cpu, inputs, computes)
    for compute, found in zip(computes, results, strict=True):
        errors = errors_in_ulp(compute.operation, [inputs[i] for i in compute.operands], found)
        assert errors.max() <= (6 if is_cpu else 16), compute.operation
    if is_cpu:
        np.testing.assert_array_equal(results[-1], tens)


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each.kind in "iu"], ids=str)
def test_integer_quotients_next_to_whole_ones(is_cpu, dtype):
    rng, count = np.random.default_rng(0), 50_000
    a, b = np.frombuffer(rng.bytes(2 * count * dtype.itemsize), dtype).reshape(2, -1)
    b = b >> rng.integers(0, 8 * dtype.itemsize, count, dtype)
    a = a // b * b - rng.integers(0, 2, count, dtype)
    (found,) = run_all(is_cpu, [a, b], [Compute(dtype, UFUNCS[np.floor_divide], (0, 1))])
    np.testing.assert_array_equal(found, a // b)


def test_division_by_a_shared_divisor_is_exact(is_cpu):
    x, f4 = operands(np.dtype("f4"))[0], np.dtype("f4")
    divisors = np.concatenate([edges(f4), x[-40:], x[-4040:-4000], [np.nextafter(f4.type(2), 0)]])
    values = (Load(f4, AffineAccess(0, 0, (0, 1))), Load(f4, AffineAccess(1, 0, (1, 0))))
    store, found = Store(2, AffineAccess(0, 0, (len(x), 1))), np.zeros((len(divisors), len(x)), f4)
    divide = Compute(f4, UFUNCS[np.divide], (0, 1))
    Runner(is_cpu)(
        Fused(found.shape, 0, (*values, divide), (store,), (f4, f4), (f4,)),
        [x, divisors],
        [found],
        (),
    )
    assert not differences(found, x / divisors[:, None]).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_cast(is_cpu, dtype):
    x = operands(dtype)[0]
    computes = [Compute(to, operation, (0,)) for to in DTYPES for operation in (CAST, SATURATE)]
    plain = x.view(np.uint8) != 0 if dtype.kind == "b" else x
    for compute, found in zip(computes, run_all(is_cpu, [x], computes), strict=True):
        wanted = compute.operation.function(plain, out=np.empty_like(found))
        bad = differences(found, wanted)
        assert not bad.any(), (compute, x[bad][:3], found[bad][:3], wanted[bad][:3])
