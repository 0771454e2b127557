"""Every row of the elementwise table and every cast, in vectors, for each level of processor."""

import re

import attrs
import numpy as np
import pytest

from support import codegen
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
from treadle import ValidationError
from treadle.devices.codegen import operations
from treadle.devices.codegen.host import _target, host_target, llvm, processor
from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.recipe import KernelFunction
from treadle.memory.info import FLOAT_DTYPES
from treadle.workloads.reference.elementwise import CAST, ERF, SATURATE, UFUNCS

F2, F4, F8 = map(np.dtype, ["f2", "f4", "f8"])
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["", "x86-64-v3", "x86-64"], ids=lambda name: name or "host")
def level(request, monkeypatch):
    monkeypatch.setenv("TREADLE_CPU", request.param)
    request.addfinalizer(processor.cache_clear)
    processor.cache_clear()
    try:
        processor()
    except ValidationError as error:
        pytest.skip(str(error))


def write(target, dtype, uses, lanes, shape, is_shared=False):
    """A kernel for `uses`: each is an operation, the numbers of its inputs, and its result's dtype.

    There are three inputs. With `is_shared`, the second has one element for each row.
    """
    k = KernelFunction(target, 0)
    rows, length = map(k.size, shape)
    with k.loop(0, rows) as row:
        shared = k.load(k.pointer(1, dtype) + row)
        with k.loop(row * length, (row + 1) * length, lanes) as at:
            inputs = [k.load(k.pointer(i, dtype) + at, lanes) for i in (0, 2)]
            inputs.insert(1, shared if is_shared else k.load(k.pointer(1, dtype) + at, lanes))
            for output, (operation, numbers, result) in enumerate(uses, 3):
                values = [operations.loaded(inputs[i], dtype) for i in numbers]
                value = operations.apply(operation, values, dtype, result)
                k.store(k.pointer(output, result) + at, operations.to_store(value, result))
    return k


def run(uses, a, b=None, c=None, lanes=None, target=None, bind=codegen.bind):
    """The results, in one register's lanes unless told. For a 2-D `a`, `b` is a column."""
    target, length = target or host_target(1), a.shape[-1]
    lanes = lanes or target.vector_bytes // max(4, a.itemsize)
    shape = len(a) if a.ndim == 2 else 1, -(-length // lanes) * lanes
    padding = [(0, 0)] * (a.ndim - 1) + [(0, shape[1] - length)]
    inputs = [a if each is None else each for each in (a, b, c)]
    inputs = [np.pad(x, padding, "edge") if x.shape == a.shape else x.copy() for x in inputs]
    outputs = [np.zeros(inputs[0].shape, result) for _, _, result in uses]
    bind(write(target, a.dtype, uses, lanes, shape, a.ndim == 2), inputs + outputs)(0, 1)
    return [output[..., :length] for output in outputs]


def rows(dtype):
    """The third input is an exponent, since NumPy refuses negative ones for integers."""
    like, uses = F2 if dtype == BFLOAT16 else dtype, [(ERF, (0,), dtype)] * (dtype in FLOAT_DTYPES)
    for ufunc, operation in UFUNCS.items():
        loop = next((t for t in ufunc.types if t.startswith(like.char * ufunc.nin + "-")), None)
        if loop:
            result = dtype if loop[-1] == like.char else np.dtype(loop[-1])
            uses.append((operation, (0, 2 if ufunc is np.power else 1)[: ufunc.nin], result))
    return uses


def casts():
    return [(operation, (0,), result) for result in DTYPES for operation in (CAST, SATURATE)]


def plain(x):
    return x.view(np.uint8) != 0 if x.dtype == bool else x


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_row_of_the_table(level, dtype):
    a, b = operands(dtype)
    inputs, wrong = [a, b, b & np.iinfo(dtype).max if dtype.kind == "i" else b], {}
    uses = rows(dtype)
    for (operation, numbers, _), found in zip(uses, run(uses, *inputs), strict=True):
        arguments = [plain(inputs[i]) for i in numbers]
        if operation.name in APPROXIMATE and dtype in FLOAT_DTYPES:
            bad = ~(errors_in_ulp(operation, arguments, found) <= (1 if dtype.itemsize == 2 else 6))
        else:
            wanted = operation.function(*arguments).astype(found.dtype)
            bad = differences(found, wanted, operation.name not in SIGN_OF_ZERO_IS_FREE)
            if operation.name == "reciprocal" and dtype.kind in "iu":
                bad &= a != 0  # NumPy casts an infinity, which is undefined.
        if bad.any():
            wrong[operation.name] = [x[bad][:3] for x in (*arguments, found)]
    assert not wrong


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_cast(level, dtype):
    x = operands(dtype)[0]
    if dtype.itemsize == 2:
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    elif dtype in FLOAT_DTYPES:  # Halfway between float16s, and to either side.
        halves = np.arange(0, 0x7C00, 3, np.uint16)
        ties = (halves.view(F2).astype(dtype) + (halves + 1).view(F2)) / 2
        x = np.concatenate([x, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    for (operation, _, result), found in zip(casts(), run(casts(), x), strict=True):
        wanted = operation.function(plain(x), out=np.empty_like(found))
        bad = differences(found, wanted)
        assert not bad.any(), (operation, result, x[bad][:3], found[bad][:3], wanted[bad][:3])


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_no_result_depends_on_the_lanes(level, dtype):
    a, b = operands(dtype)
    uses = [use for use in rows(dtype) if use[0].name in ("exp", "log", "sin", "power", "fmod")]
    for scalar, wide in zip(*(run(uses, a, b, b, lanes) for lanes in (1, 32)), strict=True):
        assert not differences(scalar, wide).any()


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_arguments_that_lose_digits(level, dtype):
    """Angles next to multiples of pi / 2, powers near overflow, and a term far below another."""
    rng, count = np.random.default_rng(0), 20_000
    angles = np.rint(2 ** rng.uniform(0, 1.2 * np.finfo(dtype).nmant, count)) * (np.pi / 2)
    bases = rng.uniform(0.5, 2, count).astype(dtype)
    exponents = np.log(np.finfo(dtype).max) * rng.uniform(-0.99, 0.99, count) / np.log(bases)
    inputs = [each.astype(dtype) for each in (angles, bases, exponents)]
    uses = {np.sin: (0,), np.cos: (0,), np.tan: (0,), np.power: (1, 2)}
    uses = [(UFUNCS[ufunc], numbers, dtype) for ufunc, numbers in uses.items()]
    for (operation, numbers, _), found in zip(uses, run(uses, *inputs), strict=True):
        assert errors_in_ulp(operation, [inputs[i] for i in numbers], found).max() <= 6, operation
    low = rng.uniform(-40, -2, count).astype(dtype)
    terms, operation = (np.exp(low) * bases / 4, low), UFUNCS[np.logaddexp]
    assert errors_in_ulp(operation, terms, *run([(operation, (0, 1), dtype)], *terms)).max() <= 6


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_whole_powers_roots_and_logarithms_are_exact(level, dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    triples = [(a, b, a**b) for a in range(1, 300) for b in range(54) if a**b <= limit]
    bases, exponents, powers = np.array(triples, dtype).T
    uses = {np.power: (0, 1), np.cbrt: (2,), np.log2: (2,), np.log10: (2,), np.exp2: (1,)}
    uses = [(UFUNCS[ufunc], numbers, dtype) for ufunc, numbers in uses.items()]
    power, cbrt, log2, log10, exp2 = run(uses, bases, exponents, powers)
    np.testing.assert_array_equal(power, powers)
    np.testing.assert_array_equal(cbrt[exponents == 3], bases[exponents == 3])
    np.testing.assert_array_equal(log2[bases == 2], exponents[bases == 2])
    np.testing.assert_array_equal(exp2[bases == 2], powers[bases == 2])
    np.testing.assert_array_equal(log10[bases == 10], exponents[bases == 10])


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_bounded_functions_reach_their_bounds_and_stay_within_them(level, dtype):
    x = np.concatenate([np.linspace(-30, 30, 100_001), np.arange(-99, 99) * np.pi / 2])
    uses = [(each, (0,), dtype) for each in (ERF, *map(UFUNCS.get, [np.tanh, np.sin, np.cos]))]
    for found in run(uses, x.astype(dtype)):
        assert (found.min(), found.max()) == (-1, 1)


@pytest.mark.parametrize("is_shared", [False, True], ids=["each", "shared"])
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_quotients_next_to_whole_ones(level, dtype, is_shared):
    rng, special = np.random.default_rng(0), edges(dtype)
    a = np.frombuffer(rng.bytes(300 * 128 * dtype.itemsize), dtype).reshape(300, 128)
    b = a[:, :1] >> rng.integers(0, 8 * dtype.itemsize, (300, 1), dtype)
    b[: len(special), 0] = special
    a = a // b * b - rng.integers(0, 2, a.shape, dtype)
    a[:, : len(special)] = special
    inputs = (a, b) if is_shared else (a.ravel(), b.repeat(128))
    uses = [(UFUNCS[ufunc], (0, 1), dtype) for ufunc in (np.floor_divide, np.remainder, np.fmod)]
    for (operation, _, _), found in zip(uses, run(uses, *inputs), strict=True):
        np.testing.assert_array_equal(found, operation.function(*inputs))


def test_floats_with_a_shared_operand_are_exact(level):
    x = operands(F4)[0]
    b = np.concatenate([edges(F4), x[-40:], x[-4040:-4000], [np.nextafter(F4.type(2), 0)]])[:, None]
    ufuncs = np.divide, np.maximum, np.minimum
    uses = [(UFUNCS[ufunc], (0, 1), F4) for ufunc in ufuncs]
    target = attrs.evolve(host_target(1), divides_slowly=host_target(1).has_fma)
    results = run(uses, np.tile(x, b.shape), b, target=target)
    for ufunc, found in zip(ufuncs, results, strict=True):
        assert not differences(found, ufunc(x, b), ufunc is np.divide).any(), ufunc


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_a_shared_exponent_gives_the_same_powers(level, dtype):
    x, b = operands(dtype)[0], np.array([[-1], [0], [0.5], [2], [3], [4], [5], [np.nan]], dtype)
    uses, bases = [(UFUNCS[np.power], (0, 1), dtype)], np.tile(x, b.shape)
    (shared,), (each,) = run(uses, bases, b), run(uses, bases.ravel(), b.repeat(len(x)))
    assert not differences(shared.ravel(), each).any()


@pytest.mark.parametrize("dtype", [F4, np.dtype("u4"), np.dtype("i8")], ids=str)
def test_a_target_without_float64_meets_none(dtype):
    target = attrs.evolve(host_target(1), has_float64=False)
    uses = rows(dtype) + [use for use in casts() if use[2] != F8]
    assert "double" not in print_llvm(write(target, dtype, uses, 16, (1, 16)))


@pytest.mark.parametrize("dtype", [F2, F8, np.dtype("i8")], ids=str)
def test_code_for_arm_calls_only_the_c_library(dtype):
    """Any other symbol, such as a helper from a compiler's runtime, would crash the JIT."""
    triple = "aarch64-unknown-linux-gnu"
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    source = print_llvm(
        write(_target(triple, frozenset()), dtype, rows(dtype) + casts(), 4, (1, 4))
    )
    machine = llvm.Target.from_triple(triple).create_target_machine()
    called = set(re.findall(r"\bbl\s+(\w+)", machine.emit_assembly(llvm.parse_assembly(source))))
    assert {name.removesuffix("f") for name in called} == (
        {"sin", "cos", "tan", "fmod"} if dtype.kind == "f" else set()
    )


def test_rare_lanes_reach_the_library_of_a_cpu_opencl_driver():
    from support import opencl_kernels  # Under QEMU the other tests run without pyopencl.

    a, b = operands(F8)
    uses, target = [(UFUNCS[np.fmod], (0, 1), F8)], opencl_kernels.CPU_TARGET
    (found,) = run(uses, a, b, target=target, bind=opencl_kernels.bind)
    assert not differences(found, np.fmod(a, b)).any()
