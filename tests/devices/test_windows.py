import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from support.dataflows import (
    Case,
    cast,
    check_case,
    elementwise,
    laid_out,
    random_case,
    run_case,
    run_step,
    seeded,
)
from support.oracle import BFLOAT16
from treadle.devices.cpu import instructions, products, scans, shortcuts, tiling
from treadle.devices.cpu.windows import prepare
from treadle.errors import UnsupportedError
from treadle.memory.info import TensorInfo
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import Dataflow, apply
from treadle.workloads.ir.extern import (
    Custom,
    Definition,
    Functions,
    ScalarArgument,
    TensorArgument,
)
from treadle.workloads.ir.hints import Hints, Strategy
from treadle.workloads.reference.elementwise import UFUNCS, WHERE

HALF, SINGLE = np.dtype("f2"), np.dtype("f4")
EVERY_HALF = np.arange(1 << 16, dtype="u2").view(HALF)


def case_of(function, *arrays):
    infos = tuple(TensorInfo(array.shape, array.dtype) for array in arrays)
    root = function(*[apply(p.Input(index, info)) for index, info in enumerate(infos)])
    return Case(Dataflow(infos, (root,)), list(arrays), [])


def computed(function, *arrays):
    return run_case(case_of(function, *arrays))[1][0]


def summing(*axes):
    return lambda x: apply(p.Reduce(UFUNCS[np.add], axes), x)


def assert_same_bits(result, expected):
    numbers = ~np.isnan(expected)
    assert (np.isnan(result) != numbers).all()
    assert result[numbers].tobytes() == expected[numbers].tobytes()


@seeded(500)
def test_tiny_windows_compute_what_numpy_does(rng):
    room = rng.choice([16, 200, 2000])
    with (
        mock.patch.multiple(tiling, WINDOW_BYTES=room),
        mock.patch.multiple(products, WINDOW_BYTES=room, LEAST_SIDE=2),
        mock.patch.multiple(scans, WINDOW_POINTS=room // 8, WIDE=rng.choice([2, 256])),
        mock.patch.multiple(shortcuts, LEAST_POINTS=1),
    ):
        check_case(random_case(rng, most=8), rng)


@seeded(300)
def test_copies_between_any_layouts(rng):
    shape = rng.choices([1, 2, 3, 7, 25, 70], k=rng.randint(2, 3))
    lengths = [rng.choice([1, length, length, length]) for length in shape]
    source = laid_out(rng, np.arange(np.prod(lengths)).reshape(lengths))
    out = laid_out(rng, np.full(shape, -1))
    with mock.patch.multiple(instructions, STRIP=16):
        instructions.copy(source, out=out)
    assert (out == source).all()


def test_narrowing_rounds_every_tie_and_its_neighbours_as_numpy_does():
    finite = EVERY_HALF[:0x7C00].astype(SINGLE)
    ties = (finite[1:] + finite[:-1]) / 2
    near = [np.nextafter(ties, SINGLE.type(way)) for way in (0, np.inf)]
    values = np.concatenate([finite, ties, *near, SINGLE.type([1e-45, 1e-8, 65519.996])])
    for extra in [], [65520], [np.inf, 3e38], [np.nan]:
        x = np.concatenate([values, -values, SINGLE.type(extra)])
        with np.errstate(over="ignore"):
            assert_same_bits(computed(lambda x: cast(x, HALF), x), x.astype(HALF))


def test_widening_and_small_integers_are_exact():
    assert_same_bits(computed(lambda x: cast(x, SINGLE), EVERY_HALF), EVERY_HALF.astype(SINGLE))
    integers = EVERY_HALF.view("i2")
    assert_same_bits(computed(lambda x: cast(x, HALF), integers), integers.astype(HALF))


@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.divide, np.remainder, np.sqrt])
@pytest.mark.parametrize("largest", [100, np.inf])
def test_half_arithmetic_is_numpys(ufunc, largest):
    with np.errstate(all="ignore"):
        x = EVERY_HALF[~(abs(EVERY_HALF) > largest) & (abs(EVERY_HALF) > 1 / largest)]
        operands = [abs(x)] if ufunc.nin == 1 else [x, np.random.default_rng(0).permutation(x)]
        assert_same_bits(computed(lambda *x: elementwise(ufunc, *x), *operands), ufunc(*operands))


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", BFLOAT16, "f4", "i8"])
def test_where_keeps_bits(dtype):
    rng = np.random.default_rng(0)
    mask, a = rng.random((200, 100)) < 0.5, (rng.random((200, 100)) * 9).astype(dtype)
    select = p.Elementwise(WHERE, np.dtype(dtype))
    check_case(case_of(lambda *x: apply(select, *x), mask, a[::-1], a[0]))


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_sums_are_as_tight_as_pairwise_ones(axes):
    x = np.full((1 << 20, 3) if 0 in axes else (3, 1 << 20), 0.1, SINGLE)
    exact = x.sum(axes, np.float64, keepdims=True)
    np.testing.assert_allclose(computed(summing(*axes), x), exact, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1 << 26,), (1 << 13, 1 << 13), (100, 1 << 20), (1 << 24, 3)])
def test_partial_sums_take_little_scratch_memory(shape):
    x = np.empty(shape, SINGLE)
    (step,) = run_case(case_of(summing(0), x), run=lambda *_: None)[0].steps
    routine = prepare(step.workload, 2)
    assert 0 < routine.scratch_bytes <= x.nbytes // 32


def test_results_do_not_depend_on_the_threads_that_ran_them():
    def in_threads(workload, inputs, outputs, scalars):
        routine = prepare(workload, 2)
        scratch = np.empty(routine.scratch_bytes, np.uint8)
        with ThreadPoolExecutor(4) as pool:
            for stage in routine.stages(inputs, outputs, scalars, scratch):
                list(pool.map(stage.run, range(stage.windows)))

    x = np.random.default_rng(0).random((3000, 1001), SINGLE)
    case = case_of(lambda x: summing(0)(elementwise(np.exp, elementwise(np.sqrt, x))), x)
    assert run_case(case, run=in_threads)[1][0].tobytes() == run_case(case)[1][0].tobytes()


@pytest.mark.parametrize("shape", [(1_200_000,), (3000, 300), (300_000, 3)])
def test_running_sums_carry_over_windows_exactly(shape):
    x = np.random.default_rng(0).random(shape, SINGLE)
    check_case(case_of(lambda x: apply(p.CumSum(0), x), x))


def test_work_is_shared_between_only_as_many_threads_as_pay():
    def windows(size):
        x = np.empty(size, SINGLE)
        (step,) = run_case(case_of(lambda x: elementwise(np.exp, x), x), run=lambda *_: 0)[0].steps
        return prepare(step.workload, 16).stages([x], [x], [], None)[0].windows

    assert windows(1 << 16) == 1 < windows(1 << 20) <= 4 < 16 <= windows(1 << 26)


@pytest.mark.parametrize("beyond", [0, 7, 10**6])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("of_extremes", [False, True])
def test_the_least_chosen_position_need_not_be_the_first(of_extremes, axis, beyond):
    def least(x, beyond):
        peak = apply(p.Reduce(UFUNCS[np.maximum], (axis,)), x) if of_extremes else beyond
        found = apply(p.Elementwise(UFUNCS[np.equal], np.dtype(bool)), x, peak)
        shape = (x.info.shape[0], 1) if axis == 0 else (1, x.info.shape[1])
        positions = apply(p.Reshape(shape), apply(p.Iota(x.info.shape[axis])))
        chosen = apply(p.Elementwise(WHERE, np.dtype("i8")), found, positions, beyond)
        return apply(p.Reduce(UFUNCS[np.minimum], (axis,)), chosen)

    x = np.random.default_rng(0).integers(0, 50, (200, 100))
    check_case(case_of(least, x, np.array(beyond)))


def test_a_small_product_is_shared_between_threads():
    a, b = np.ones((16, 384), SINGLE), np.ones((384, 1536), SINGLE)
    (step,) = check_case(case_of(lambda a, b: apply(p.MatMul(), a, b), a, b)).steps
    for threads in 1, 2, 4:
        stages = prepare(step.workload, threads).stages([a, b], [a @ b], [], None)
        assert [stage.windows for stage in stages] == [threads]


def custom(function, hints, inputs, outputs):
    arguments = (*map(TensorArgument, range(len(inputs))), ScalarArgument(0))
    infos = [tuple(TensorInfo(x.shape, x.dtype) for x in side) for side in (inputs, outputs)]
    functions = Functions(print, function, None)
    return Custom(Definition.of("mine", functions, hints), 1, arguments, *infos), functions


@pytest.mark.parametrize(
    ("hints", "threads", "expected"),
    [
        (None, 4, [(10, 6)]),
        (Hints(0), 4, [(3, 6), (3, 6), (2, 6), (2, 6)]),
        (Hints(-1), 4, [(10, 2), (10, 2), (10, 1), (10, 1)]),
        (Hints(0, min_size=4), 4, [(5, 6), (5, 6)]),
        (Hints(0, min_size=11), 4, [(10, 6)]),
        (Hints(0, Strategy.DYNAMIC), 1, [(2, 6)] * 2 + [(1, 6)] * 6),
        (Hints((0, 1)), 4, [(5, 3)] * 4),
    ],
)
def test_hints_split_a_users_workload(hints, threads, expected):
    shapes = []

    def add(x, whole, offset, out):
        assert whole.shape == (7,)
        shapes.insert(0, out.shape)
        out += x + offset

    inputs, outputs = [np.arange(60).reshape(10, 6), np.ones(7)], [np.full((10, 6), 99)]
    workload, functions = custom(add, hints, inputs, outputs)
    run_step(workload, inputs, outputs, [5, functions], threads)
    assert shapes == expected
    np.testing.assert_array_equal(outputs[0], inputs[0] + 5)


def test_an_output_that_windows_share_is_zeroed_once():
    lock = threading.Lock()

    def count(x, _, out, calls):
        with lock:
            calls += 1

    inputs, outputs = [np.ones(8)], [np.full(8, 99), np.full((), 99)]
    workload, functions = custom(count, Hints(0), inputs, outputs)
    run_step(workload, inputs, outputs, [None, functions], threads=4)
    assert not outputs[0].any()
    assert outputs[1] == 4


def test_a_workload_without_a_cpu_function_is_refused():
    with pytest.raises(UnsupportedError, match="mine"):
        prepare(custom(None, None, [], [np.ones(1)])[0], 2)
