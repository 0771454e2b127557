"""Both schedules on every kind of iteration space, against the dataflow's NumPy evaluation."""

import random

import attrs
import numpy as np
import pytest

from support.dataflows import cast, check_case, elementwise, random_case
from support.kernels import (
    F2,
    F4,
    F8,
    I4,
    I8,
    U1,
    below_maximum,
    holding_rows,
    photo,
    reduction,
    softmax,
    stencil,
    streaming_stores,
    transpose,
    whole_numbers,
)
from support.oracle import BFLOAT16
from support.recipes import Runner, case_of, launches_of, workloads_of
from treadle.devices.codegen.generate import refusal
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import apply
from treadle.workloads.ir.update import Update
from treadle.workloads.passes.chunking import split_into_chunks
from treadle.workloads.passes.fusion.thresholds import MAX_COLUMN_LENGTH

pytestmark = pytest.mark.parametrize("is_cpu", [True, False], ids=["cpu", "gpu"])


def check(is_cpu, build, *arrays, scalars=()):
    """Aligned, and then misaligned with the stores that only large outputs would get."""
    case = case_of(build, *arrays, scalars=scalars)
    check_case(case, run=Runner(is_cpu))
    with streaming_stores():
        check_case(case, run=Runner(is_cpu, skew=1))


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


@pytest.mark.parametrize("dtype", [U1, F8], ids=str)
def test_many_short_rows_with_broadcasts(is_cpu, dtype):
    def build(x, row, column):
        return [elementwise(np.multiply, elementwise(np.add, x, row), column)]

    for batch, rows, columns in [(5, 130, 5), (6, 1001, 17), (5, 200, 63)]:
        shapes = [(batch, rows, columns), (batch, 1, columns), (rows, 1)]
        x, *others = [whole_numbers(shape, dtype) for shape in shapes]
        check(is_cpu, build, x, *others)
        check(is_cpu, build, x[:, ::-1, ::-1], *others)


@pytest.mark.parametrize("dtype", [F2, F8], ids=str)
def test_costly_values_of_a_column(is_cpu, dtype):
    def build(x, spreads):
        roots = elementwise(np.sqrt, spreads)
        return [elementwise(np.divide, x, roots), elementwise(np.add, x, spreads)]

    for shape in [(5, 7, 9), (5, 131, 10), (6, 20, 100), (5, 6, 4099)]:
        spreads = whole_numbers((shape[0], 1, shape[2]), dtype) + 1
        check(is_cpu, build, whole_numbers(shape, dtype), spreads)


@pytest.mark.parametrize("dtype", [U1, F4, I8], ids=str)
def test_every_kind_of_step_and_tail(is_cpu, dtype):
    def build(x):
        return [*below_maximum(x), reduction(np.minimum, x, 1), reduction(np.add, x, 1)]

    for length in [64, 65, 79, 80, 127, 256, 319, 321, 512, 513, 1100]:
        check(is_cpu, build, whole_numbers((37, length), dtype) + 1)


@pytest.mark.parametrize("dtype", [U1, F4, F8], ids=str)
def test_loads_that_skip_elements(is_cpu, dtype):
    def build(x):
        return [elementwise(np.add, x, x), reduction(np.maximum, x, 1)]

    for length, step in [(64, 2), (257, 2), (321, 3), (256, 4)]:
        x = whole_numbers((9, length, step), dtype)
        check(is_cpu, build, x[..., 0])
        check(is_cpu, lambda x: [elementwise(np.add, x, x)], x[..., 1:])


def test_stores_in_short_runs_leave_their_gaps(is_cpu):
    def build(x):
        return [apply(p.Concatenate(1), x, elementwise(np.add, x, x))]

    for length in 64, 131:
        check(is_cpu, build, whole_numbers((40, length)))
    check(is_cpu, build, whole_numbers((40, 515), U1))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_store_at_a_computed_position(is_cpu, axis):
    def build(x, part, position):
        return [apply(Update((0, 0), (1, 1), axis=axis), x, part, position)]

    x = whole_numbers((70, 131))
    check(is_cpu, build, x, x.take([0], axis) + 8, np.array(33))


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
    for shape in [(20, 66), (35, 131), (11, 530)]:
        check(is_cpu, stencil, whole_numbers(shape))


def test_pooling(is_cpu):
    for width in (64, 37):
        check(
            is_cpu, lambda x: [reduction(np.maximum, x, 1, 3)], whole_numbers((20, 2, width, 2), F2)
        )


def test_reversed_and_gathered_inputs(is_cpu):
    def build(table, indices, x):
        return [elementwise(np.add, apply(p.Take(0), table, indices), x)]

    for width in (64, 45):
        table, x = whole_numbers((8, width)), whole_numbers((50, width))
        check(is_cpu, build, table, whole_numbers(50, I8), x[::-1, ::-1])


@pytest.mark.parametrize("axes", [(2,), (0,), (1,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions(is_cpu, axes):
    def build(x):
        return [reduction(np.add, x, *axes), reduction(np.minimum, x, *axes)]

    for shape in [(20, 24, 32), (21, 19, 70), (5, 6, 40_001), (10_000, 5, 24)]:
        check(is_cpu, build, whole_numbers(shape) - 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_extremes_of_special_values(is_cpu, axis):
    x = np.random.default_rng(0).normal(size=(70, 90)) - 3
    x[3, 5], x[20, 89], x[69, 30], x[40, 41] = np.nan, -np.nan, np.inf, -np.inf
    x[50], x[:, 60] = -np.inf, -np.inf

    def build(x):
        casts = [cast(x, dtype) for dtype in (F2, BFLOAT16, F8, np.dtype("i1"), np.dtype("?"))]
        return [reduction(ufunc, y, axis) for y in casts for ufunc in (np.maximum, np.minimum)]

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
    (found,) = Runner(is_cpu).compute(lambda x: [reduction(np.add, x, axis)], x)
    np.testing.assert_allclose(found, x.sum(axis, F8, keepdims=True), rtol=3e-7)
    x.flat[5] = np.inf
    (found,) = Runner(is_cpu).compute(lambda x: [reduction(np.add, x, axis)], x)
    assert found.max() == np.inf


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_in_place(is_cpu, axis):
    for shape in [(40, 64), (33, 1001), (300, 10), (5, 9000)]:
        x = np.random.default_rng(0).normal(size=shape).astype(F4)
        wanted = np.exp(x.astype(F8)) / np.exp(x.astype(F8)).sum(axis, keepdims=True)
        (found,) = Runner(is_cpu).compute(lambda x: softmax(x, axis), x)
        np.testing.assert_allclose(found, wanted, rtol=2e-6)
        if axis == 1 or shape[0] <= MAX_COLUMN_LENGTH:
            (workload,) = workloads_of(lambda x: softmax(x, axis), x)
            assert workload.may_share(0, 0)
            with streaming_stores():
                Runner(is_cpu, skew=3)(workload, [x], [x], ())
            np.testing.assert_array_equal(x, found)


@pytest.mark.parametrize("dtype", [U1, F8], ids=str)
def test_short_rows(is_cpu, dtype):
    def build(x, weights):
        return [*below_maximum(x), reduction(np.add, elementwise(np.multiply, x, weights), 1)]

    for rows, length in [(33, 5), (99, 8), (1000, 10), (147, 16), (131, 21), (80, 63), (70, 120)]:
        x = np.random.default_rng(0).integers(0, 200, (rows, length + 3)).astype(dtype)
        for each in x[:, :length], x[::-1, :length], x[:, :length].copy():
            check(is_cpu, build, each, whole_numbers(length, dtype))


def test_held_rows(is_cpu):
    def build(x, weights):
        (below,) = below_maximum(x)
        return [
            elementwise(
                np.subtract, elementwise(np.add, below, weights), reduction(np.add, below, 1)
            )
        ]

    with holding_rows():
        for shape in [(131, 10), (9, 700), (3, 2049)]:
            check(is_cpu, build, whole_numbers(shape) - 9, whole_numbers(shape[1]))


def test_extreme_quotients_within_a_sweep(is_cpu):
    def build(x, divisors):
        quotients = elementwise(np.divide, x, divisors)
        return [quotients, reduction(np.maximum, quotients, 1)]

    for length in 2048, 2051:
        x = whole_numbers((5, length)) + 1
        x[:, 700], x[:, 1500] = 3e38, 1e-42
        with np.errstate(over="ignore"):
            check(is_cpu, build, x, np.array([[3], [0.3], [-7], [1e-30], [1e30]], F4))


@pytest.mark.parametrize("dtype", [F4, I8], ids=str)
def test_matrix_products(is_cpu, dtype):
    def build(a, b, bias):
        return [elementwise(np.subtract, apply(p.MatMul(), a, b), bias)]

    for rows, depth, columns in [(5, 7, 9), (250, 133, 255)]:
        a, b = whole_numbers((2, rows, depth), dtype), whole_numbers((1, depth, columns), dtype)
        check(is_cpu, build, a, b, whole_numbers(columns, dtype))
    a, b = (np.asfortranarray(x[0])[None] for x in (a[:, :60], b[..., :61]))
    check(is_cpu, build, a, b, whole_numbers(61, dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 700, 90), (90, 21, 1), (150, 3, 3), (9, 130, 4), (1, 99, 1)]
)
def test_thin_matrix_products(is_cpu, rows, depth, columns):
    def build(a, b, bias):
        return [elementwise(np.subtract, apply(p.MatMul(), a, b), bias)]

    for batch in 1, 5:
        a, b = whole_numbers((batch, rows, depth)), whole_numbers((batch, depth, columns))
        check(is_cpu, build, a, b, whole_numbers(columns))


@pytest.mark.parametrize("dtype", [F4, F2], ids=str)
def test_running_sums(is_cpu, dtype):
    for shape in [(7, 5, 1), (3, 1001, 1), (1, 600_001, 1), (2, 3000, 3), (2, 600, 1030)]:
        x = whole_numbers(shape, dtype) - 3.5
        check(is_cpu, lambda x: [apply(p.CumSum(1), x)], x.astype(dtype))


def channel_means(pixels):
    planes, sums = photo(pixels)
    return [planes, elementwise(np.divide, sums, apply(p.Scalar(1, F4)))]


def channel_ranges(pixels):
    return [
        elementwise(np.subtract, *[reduction(f, pixels, 0, 1) for f in (np.maximum, np.minimum)])
    ]


def column_means(pixels):
    return [elementwise(np.divide, reduction(np.add, cast(pixels, F4), 0), apply(p.Scalar(0, F4)))]


@pytest.mark.parametrize("build", [channel_means, channel_ranges, column_means])
def test_photos_of_any_size_share_their_sources_whole_or_streamed(is_cpu, build):
    target = attrs.evolve(Runner(is_cpu).target, compute_units=16 if is_cpu else 132)
    rng, workloads = random.Random(0), set()
    for side in np.geomspace(40, 4900, 50):
        shape = [int(side * rng.uniform(0.8, 1.25)) for _ in range(2)]
        (whole,) = workloads_of(build, np.empty((*shape, 3), U1))
        workloads.add(whole)
        if whole.traffic > 4 << 20:
            found = split_into_chunks(whole, 4 << 20, frozenset(range(3)))
            workloads |= {piece.workload for piece in (*found.chunks, found.finish) if piece}
    launches = [launch for workload in workloads for launch in launches_of(workload, target)]
    assert len({launch.source for launch in launches}) <= 4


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
