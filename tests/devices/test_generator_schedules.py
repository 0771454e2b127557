"""Both schedules on every kind of iteration space, against the dataflow's NumPy evaluation."""

import random
from unittest import mock

import attrs
import numpy as np
import pytest

from support.dataflows import cast, check_case, elementwise, random_case
from support.oracle import BFLOAT16
from support.recipes import Runner, case_of
from treadle.devices.opencl.generator import generate, refusal, vectors
from treadle.workloads import primitives as p
from treadle.workloads.dataflow import apply
from treadle.workloads.elementwise import UFUNCS
from treadle.workloads.fusion import fuse

F2, F4, F8, U1, I4, I8 = map(np.dtype, ["f2", "f4", "f8", "u1", "i4", "i8"])

pytestmark = pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "gpu"])


def whole_numbers(shape, dtype=F4):
    """Sums of these are exact in any order."""
    return np.random.default_rng(0).integers(0, 8, shape).astype(dtype)


def fold(ufunc, x, *axes):
    return apply(p.Reduce(UFUNCS[ufunc], axes), x)


def transpose(x, *axes):
    shape = tuple(x.info.shape[axis] for axis in axes)
    return apply(p.View(shape, (0,) * len(axes), axes, (1,) * len(axes)), x)


def check(is_cpu, build, *arrays, scalars=()):
    """Aligned, and then misaligned with the stores that only large outputs would get."""
    case = case_of(build, *arrays, scalars=scalars)
    check_case(case, run=Runner(is_cpu))
    with mock.patch.object(vectors, "_BYPASS_BYTES", 0):
        check_case(case, run=Runner(is_cpu, skew=1))


def workloads_of(build, *arrays):
    dataflow = case_of(build, *arrays).dataflow
    layouts = (None,) * (len(arrays) + len(dataflow.roots))
    return [step.workload for step in fuse(dataflow, layouts).steps]


def photo(pixels):
    x = elementwise(np.multiply, cast(pixels, F4), apply(p.Scalar(0, F4)))
    return [cast(transpose(x, 2, 0, 1), F2), fold(np.add, x, 0, 1)]


def softmax(x, axis=1):
    grown = elementwise(np.exp, elementwise(np.subtract, x, fold(np.maximum, x, axis)))
    return [elementwise(np.divide, grown, fold(np.add, grown, axis))]


@pytest.mark.parametrize("seed", range(12))
def test_random_dataflows(is_cpu, seed):
    rng = random.Random(2 * seed + is_cpu)
    check_case(random_case(rng), rng, Runner(is_cpu, seed % 2))


def test_products_and_sums_round_apart_at_every_length(is_cpu):
    def build(a, b):
        return [elementwise(np.add, elementwise(np.multiply, a, b), a)]

    for shape in [(), (5,), (64,), (1027,), (300_001,)]:
        a, b = np.random.default_rng(0).random((2, *shape), F4)
        check(is_cpu, build, np.array(a), np.array(b))


def test_broadcast_rows_and_columns(is_cpu):
    def build(x, row, column):
        return [elementwise(np.multiply, elementwise(np.add, x, row), column)]

    for rows, columns in [(40, 64), (33, 1001), (700, 7)]:
        shapes = [(rows, columns), (columns,), (rows, 1)]
        check(is_cpu, build, *[whole_numbers(shape, F2) / 7 for shape in shapes])


def test_channels_first_with_statistics(is_cpu):
    for size in [(16, 24), (37, 53), (640, 480), (601, 703)]:
        check(is_cpu, photo, whole_numbers((*size, 3), U1), scalars=[F4.type(0.5)])


def test_channels_last(is_cpu):
    for size in [(16, 24), (37, 53), (1, 2)]:
        check(is_cpu, lambda x: [cast(transpose(x, 1, 2, 0), U1)], whole_numbers((3, *size)))


@pytest.mark.parametrize("dtype", [U1, F8], ids=str)
def test_transposition(is_cpu, dtype):
    def build(x, y):
        return [elementwise(np.subtract, transpose(x, 0, 2, 1), y)]

    for rows, columns in [(128, 256), (131, 277), (9, 70)]:
        x = np.arange(5 * rows * columns).reshape(5, rows, columns).astype(dtype)
        check(is_cpu, build, x, whole_numbers((5, columns, rows), dtype))


def test_stencil(is_cpu):
    def build(x):
        shape = tuple(length - 2 for length in x.info.shape)
        starts = [(0, 1), (1, 0), (1, 2), (2, 1)]
        total, *others = [apply(p.View(shape, start, (0, 1), (1, 1)), x) for start in starts]
        for other in others:
            total = elementwise(np.add, total, other)
        return [total]

    for shape in [(20, 66), (35, 131)]:
        check(is_cpu, build, whole_numbers(shape))


def test_pooling(is_cpu):
    for width in (64, 37):
        check(is_cpu, lambda x: [fold(np.maximum, x, 1, 3)], whole_numbers((20, 2, width, 2), F2))


def test_reversed_and_gathered_inputs(is_cpu):
    def build(table, indices, x):
        return [elementwise(np.add, apply(p.Take(0), table, indices), x)]

    for width in (64, 45):
        table, x = whole_numbers((8, width)), whole_numbers((50, width))
        check(is_cpu, build, table, whole_numbers(50, I8), x[::-1, ::-1])


@pytest.mark.parametrize("axes", [(2,), (0,), (1,), (0, 2), (0, 1, 2)], ids=str)
def test_folds(is_cpu, axes):
    def build(x):
        return [fold(np.add, x, *axes), fold(np.minimum, x, *axes)]

    for shape in [(20, 24, 32), (21, 19, 70), (5, 6, 40_001), (10_000, 5, 24)]:
        check(is_cpu, build, whole_numbers(shape) - 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_of_special_values(is_cpu, axis):
    x = np.random.default_rng(0).normal(size=(70, 90)) - 3
    x[3, 5], x[20, 89], x[69, 30], x[40, 41] = np.nan, -np.nan, np.inf, -np.inf
    x[50], x[:, 60] = -np.inf, -np.inf

    def build(x):
        casts = [cast(x, dtype) for dtype in (F2, BFLOAT16, F8, np.dtype("i1"), np.dtype("?"))]
        return [fold(ufunc, y, axis) for y in casts for ufunc in (np.maximum, np.minimum)]

    case = case_of(build, x.astype(F4))
    with np.errstate(invalid="ignore"):
        wanted = case.dataflow.evaluate(case.inputs, [])
    for found, each in zip(Runner(is_cpu).compute(build, *case.inputs), wanted, strict=True):
        np.testing.assert_array_equal(found.astype(F8), each.astype(F8))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 22,), 0), ((1 << 17, 32), 0), ((32, 1 << 17), 1)]
)
def test_sums_are_as_tight_as_pairwise(is_cpu, shape, axis):
    x = np.full(shape, 0.1, F4)
    (found,) = Runner(is_cpu).compute(lambda x: [fold(np.add, x, axis)], x)
    np.testing.assert_allclose(found, x.sum(axis, F8, keepdims=True), rtol=3e-7)
    x.flat[5] = np.inf
    (found,) = Runner(is_cpu).compute(lambda x: [fold(np.add, x, axis)], x)
    assert found.max() == np.inf


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_in_place(is_cpu, axis):
    for shape in [(40, 64), (33, 1001), (300, 10), (5, 9000)]:
        x = np.random.default_rng(0).normal(size=shape).astype(F4)
        wanted = np.exp(x.astype(F8)) / np.exp(x.astype(F8)).sum(axis, keepdims=True)
        (found,) = Runner(is_cpu).compute(lambda x: softmax(x, axis), x)
        np.testing.assert_allclose(found, wanted, rtol=2e-6)
        if axis == 1:
            (workload,) = workloads_of(softmax, x)
            assert workload.may_share(0, 0)
            with mock.patch.object(vectors, "_BYPASS_BYTES", 0):
                Runner(is_cpu, skew=3)(workload, [x], [x], ())
            np.testing.assert_array_equal(x, found)


@pytest.mark.parametrize("dtype", [F4, I8], ids=str)
def test_matrix_products(is_cpu, dtype):
    def build(a, b, bias):
        return [elementwise(np.subtract, apply(p.MatMul(), a, b), bias)]

    for rows, depth, columns in [(5, 7, 9), (250, 133, 255)]:
        a, b = whole_numbers((2, rows, depth), dtype), whole_numbers((1, depth, columns), dtype)
        check(is_cpu, build, a, b, whole_numbers(columns, dtype))
    a, b = (np.asfortranarray(x[0])[None] for x in (a[:, :60], b[..., :61]))
    check(is_cpu, build, a, b, whole_numbers(61, dtype))


@pytest.mark.parametrize("dtype", [F4, F2], ids=str)
def test_running_sums(is_cpu, dtype):
    for shape in [(7, 5, 1), (3, 1001, 1), (1, 600_001, 1), (2, 3000, 3), (2, 600, 1030)]:
        x = whole_numbers(shape, dtype) - 3.5
        check(is_cpu, lambda x: [apply(p.CumSum(1), x)], x.astype(dtype))


def test_photos_of_any_size_share_their_sources(is_cpu):
    target, rng, sources = (
        attrs.evolve(Runner(is_cpu).target, compute_units=16),
        random.Random(0),
        set(),
    )
    for _ in range(200):
        pixels = np.broadcast_to(U1.type(0), (rng.randint(32, 4000), rng.randint(32, 4000), 3))
        for workload in workloads_of(photo, pixels):
            stages = generate(workload, target).stages
            sources |= {launch.source for stage in stages for launch in stage}
    assert len(sources) <= 4


def test_positions_beyond_32_bits(is_cpu):
    def build(x):
        return [elementwise(np.add, x, apply(p.Iota(100)))]

    (workload,) = workloads_of(build, whole_numbers(100, I8))
    values = [
        attrs.evolve(value, offset=1 << 40, strides=(1 << 31,))
        if hasattr(value, "offset")
        else value
        for value in workload.values
    ]
    x, found = whole_numbers(100, I8), np.zeros(100, I8)
    Runner(is_cpu)(attrs.evolve(workload, values=tuple(values)), [x], [found], ())
    np.testing.assert_array_equal(found, x + (1 << 40) + (np.arange(100) << 31))


@pytest.mark.parametrize(
    ("lack", "dtype", "reason"),
    [
        ("has_float64", F8, "float64"),
        ("rounds_correctly", F2, "correctly rounded"),
        ("has_subnormals", F4, "subnormals"),
    ],
)
def test_a_device_is_refused_only_what_it_would_get_wrong(is_cpu, lack, dtype, reason):
    target = attrs.evolve(Runner(is_cpu).target, **{lack: False})
    (divides,) = workloads_of(lambda x: [elementwise(np.divide, x, x)], np.ones(9, dtype))
    (adds,) = workloads_of(lambda x: [elementwise(np.add, x, x)], np.ones(9, I4))
    assert reason in refusal(divides, target)
    assert refusal(adds, target) is None
