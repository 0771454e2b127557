"""The CPU schedule on every kind of fused kernel and of vector unit, between guard pages."""

import functools
import math
import random
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import treadle as td
from support.dataflows import Case, check_case, laid_out, random_case, run_case, run_step
from support.guarded import TARGETS, run_recipe
from treadle.devices.codegen.host import host_target
from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.schedules.cpu.fused import schedule
from treadle.devices.codegen.schedules.cpu.simd import caches
from treadle.devices.codegen.schedules.space import Operands
from treadle.workloads.ir.dataflow import Constant
from treadle.workloads.ir.steps.fused_step import Fused
from treadle.workloads.passes.chunking import split_into_chunks
from treadle.workloads.passes.fusion import fuse


def recipe_of(fused, target):
    return schedule(fused, Operands.in_order(len(fused.inputs), len(fused.outputs)), target)


def run(target, workload, inputs, outputs, scalars):
    """Against each guard page in turn, the second time as if the work were too large to cache."""
    if not isinstance(workload, Fused) or not workload.shape:
        run_step(workload, inputs, outputs, scalars)
        return
    copies = {id(array): array.copy() for array in outputs}
    first = [[copies.get(id(array), array) for array in side] for side in (inputs, outputs)]
    dense = all(array.flags.c_contiguous for array in outputs)
    operands = first if dense else (inputs, outputs)
    run_recipe(recipe_of(workload, target), *operands, scalars, False)
    with mock.patch.object(caches, "_BYPASS_BYTES", 0):
        run_recipe(recipe_of(workload, target), inputs, outputs, scalars, True)
    for array in outputs if dense else ():
        assert array.tobytes() == copies[id(array)].tobytes(), "a result depends on addresses"


def case_of(function, *arrays):
    call = td.pipeline(function).record(arrays, {})
    inputs = [each.array if isinstance(each, Constant) else each for each in call.tensors]
    return Case(call.dataflow, inputs, call.scalars)


def compute(target, function, *arrays):
    return run_case(case_of(function, *arrays), run=functools.partial(run, TARGETS[target]))[1]


def workloads_of(function, *arrays):
    dataflow = case_of(function, *arrays).dataflow
    layouts = (None,) * (len(arrays) + len(dataflow.roots))
    return [step.workload for step in fuse(dataflow, layouts).steps]


def numbers(shape, dtype="f4"):
    """Whole and small, so that sums are exact in any order."""
    return np.random.default_rng(0).integers(1, 9, shape).astype(dtype)


def below_maximum(x, axis=-1):
    return x - x.max(axis, keepdims=True)


def costly(x, axis):
    """Several passes, with a value that is worth keeping between them."""
    shared = np.gcd(below_maximum(x, axis), 12)
    return shared - shared.sum(axis, keepdims=True, dtype=x.dtype), x.min(axis)


def sums_and_minima(*axes):
    return lambda x: (x.sum(axes), x.min(axes))


#: A function, its dtypes, and the shapes of its arguments in each of some calls.
KINDS = {
    "flat": (lambda a, b: a * b + a, "f4", [[5, 5], [1027, 1027], [100_001, 100_001]]),
    "mixed widths": (lambda x: (x / np.float32(7)).astype("f2"), "u1", [[77], [5000]]),
    "broadcasts": (
        lambda x, row, column: (x + row) * column,
        "f2",
        [[(n, m), m, (n, 1)] for n, m in [(33, 1001), (700, 7), (9, 40)]],
    ),
    "joined lines": (
        lambda x, row: x + row,
        "u1 f8",
        [[(5, n, m), (5, 1, m)] for n, m in [(1300, 5), (201, 17), (70, 127)]],
    ),
    "costly columns": (
        lambda x, spreads: x / np.sqrt(spreads),
        "f4",
        [[(5, n, m), (5, 1, m)] for n, m in [(7, 9), (131, 10), (6, 4099)]],
    ),
    "steps": (lambda x: x[:, ::2] + x[:, 1::2][:, ::-1], "u1 f8", [[(9, 642)], [(9, 26)]]),
    "long steps": (lambda x: x[:, 0] * x[:, -1], "i2", [[(301, 6)], [(301, 11)]]),
    "mirror": (lambda x: x[:, ::-1, ::-1] + 1, "u1", [[(7, 301, 3)], [(7, 21, 4)]]),
    "planes": (lambda x: x.transpose(2, 0, 1) * np.float32(2), "u1", [[(37, 53, 3)]]),
    "pixels": (lambda x: x.transpose(1, 2, 0).astype("u1"), "f4", [[(3, 37, 53)], [(4, 1, 5)]]),
    "gaps": (lambda x: np.concatenate([x, x[:, :1] + 1], 1), "u1 f4", [[(333, 3)], [(40, 131)]]),
    "stencil": (lambda x: x[:-2, 1:-1] + x[1:-1, :-2] - x[2:, 2:], "f4", [[(11, 530)]]),
    "transposition": (
        lambda x, y: x.mT - y,
        "u1 f2 f4 f8",
        [[(2, n, m), (2, m, n)] for n, m in [(131, 277), (70, 9), (7, 6)]],
    ),
    "transposition with costly columns": (lambda x, y: x.T / np.sqrt(y), "f4", [[(5000, 9), 5000]]),
    "rotation": (
        lambda x: np.rot90(x)[..., ::-1] + 1,
        "u1 f4",
        [[(77, 131, 3)], [(131, 70, 2)], [(40, 9, 1)]],
    ),
    "positions": (np.tril, "f4", [[(45, 131)]]),
    "gathers": (lambda x, at: x[(at := at.astype(int))] + x[:, at][:20], "u1 f4", [[(45, 20), 20]]),
    "pooling": (lambda x: td.max_pool2d(x, 3, 2, 1), "f2", [[(2, 20, 75)]]),
    "windows": (lambda x: sliding_window_view(x, (5, 7)).sum((2, 3)), "f4", [[(20, 150)]]),
    "along rows": (sums_and_minima(1), "u1 f4", [[(131, n)] for n in (5, 17, 64, 79, 1100)]),
    "across rows": (sums_and_minima(0), "f4", [[(9001, 3)], [(9001, 10)], [(37, 5000)]]),
    "all axes": (sums_and_minima(0), "f8", [[7], [100_003]]),
    "outer and inner axes": (sums_and_minima(0, 2), "i4", [[(21, 19, 70)], [(900, 5, 24)]]),
    "many reductions": (
        lambda x: sum((x + n).max(0) for n in range(9)),
        "i2",
        [[(301, 3)]],
    ),
    "gathered reduction": (lambda x, y: (x * y.T).sum(), "f4", [[(70, 131), (131, 70)]]),
    "conditions": (lambda x: ((x > 7).any(1), (x > 1).all(0)), "f4", [[(9, 9)], [(20, 150)]]),
    "first maxima": (lambda x: (x.argmax(1), x.argmax(0)), "f4", [[(21, 10)], [(21, 333)]]),
    "passes along": (functools.partial(costly, axis=1), "i4", [[(131, 10)], [(9, 701)]]),
    "passes across": (functools.partial(costly, axis=0), "i4", [[(3, 301)], [(21, 3001)]]),
}


@pytest.mark.parametrize(
    ("kind", "target"),
    # The host, and another in turn: a kernel takes longer to build than to check.
    [(kind, t) for n, kind in enumerate(KINDS) for t in ("host", list(TARGETS)[1 + n % 3])],
)
def test_each_kind_of_kernel(kind, target):
    function, dtypes, calls = KINDS[kind]
    for dtype in dtypes.split():
        for shapes in calls:
            arrays = [numbers(shape, dtype) for shape in shapes]
            check_case(case_of(function, *arrays), run=functools.partial(run, TARGETS[target]))


@pytest.mark.parametrize("seed", range(16))
def test_random_dataflows(seed):
    rng, target = random.Random(seed), list(TARGETS.values())[seed % len(TARGETS)]
    check_case(random_case(rng), rng, functools.partial(run, target))


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts(seed):
    rng, target = random.Random(seed), list(TARGETS.values())[seed % len(TARGETS)]
    shape = [rng.choice([2, 3, 4, 5, 8, 17, 33, 70, 300]) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > 200_000:
        shape.pop()
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    function = rng.choice(
        [
            lambda x, y: x + y,
            lambda x, y: (x * y).sum(axes, dtype=x.dtype),
            lambda x, y: (x + y, (x - y).max(axes)),
            lambda x, y: below_maximum(x, axes) * y,
        ]
    )
    dtype, others = rng.choice(["u1", "i2", "f4", "f8"]), [rng.choice([1, n]) for n in shape]
    arrays = [laid_out(rng, numbers(each, dtype)) for each in (shape, others)]
    check_case(case_of(function, *arrays), rng, functools.partial(run, target))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_extremes_of_special_values(axis, dtype):
    x = np.random.default_rng(0).normal(size=(70, 90)).astype(dtype) - 3
    x[3, 5], x[20, 89], x[69, 30], x[40, 41] = np.nan, -np.nan, np.inf, -np.inf
    x[50], x[:, 60] = -np.inf, -np.inf
    found = compute("host", lambda x: (x.max(axis), x.min(axis)), x)
    np.testing.assert_array_equal(found, [x.max(axis), x.min(axis)])


@pytest.mark.parametrize(("shape", "axis"), [(1 << 22, 0), ((1 << 17, 32), 0), ((32, 1 << 17), 1)])
def test_sums_are_as_tight_as_pairwise(shape, axis):
    x = np.full(shape, 0.1, "f4")
    (found,) = compute("host", lambda x: x.sum(axis), x)
    np.testing.assert_allclose(found, x.sum(axis, "f8"), rtol=3e-7)
    x.flat[5] = np.inf
    assert compute("host", lambda x: x.sum(axis), x)[0].max() == np.inf


@pytest.mark.parametrize("target", ["host", "neon"])
@pytest.mark.parametrize(("shape", "axis"), [((33, 1001), 1), ((300, 10), 1), ((5, 9000), 0)])
def test_softmax_in_place(target, shape, axis):
    x = np.random.default_rng(0).normal(size=shape).astype("f4")
    wanted = np.exp(x.astype("f8")) / np.exp(x.astype("f8")).sum(axis, keepdims=True)
    case = case_of(lambda x: td.softmax(x, axis), x)
    (workload,) = workloads_of(lambda x: td.softmax(x, axis), x)
    assert workload.may_share(0, 0)
    run(TARGETS[target], workload, [x], [x], case.scalars)
    np.testing.assert_allclose(x, wanted, rtol=2e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (y := x.astype("f4").transpose(2, 0, 1) / 255, y.mean((1, 2))),
        lambda x: x.max((0, 1)) - x.min((0, 1)),
        lambda x: x.astype("f4").mean(0),
    ],
    ids=["channel means", "channel ranges", "column means"],
)
def test_photos_of_any_size_share_their_builds_whole_or_streamed(function):
    rng, workloads = random.Random(0), set()
    for side in np.geomspace(40, 4900, 20):
        shape = [int(side * rng.uniform(0.8, 1.25)) for _ in range(2)]
        (whole,) = workloads_of(function, np.empty((*shape, 3), "u1"))
        workloads.add(whole)
        if whole.traffic > 4 << 20:
            found = split_into_chunks(whole, 4 << 20, frozenset(range(3)))
            ends = found.chunks[0], found.chunks[-1], found.finish
            workloads |= {chunk.workload for chunk in ends if chunk}
    launches = [each for w in workloads for each in recipe_of(w, host_target(16)).launches]
    assert len({print_llvm(launch.kernel) for launch in launches}) <= 4
