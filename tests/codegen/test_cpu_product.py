"""The CPU's matrix products against NumPy's, on whole numbers, whose sums are exact."""

import attrs
import numpy as np
import pytest

from support.dataflows import Case, check_case, elementwise, layout_of, seeded
from support.guarded import TARGETS, run_twice
from treadle.devices.codegen.generate import generate
from treadle.devices.codegen.printers.llvm import print_llvm
from treadle.devices.codegen.schedules.cpu.products.block_sizes import (
    PANEL_BYTES,
    SUMS_BYTES,
    choose_tiling,
)
from treadle.devices.codegen.schedules.cpu.products.product import schedule
from treadle.memory.info import TensorInfo
from treadle.workloads.ir import primitives as p
from treadle.workloads.ir.dataflow import Dataflow, apply
from treadle.workloads.passes.fusion import fuse
from treadle.workloads.reference.elementwise import CAST

HOST = TARGETS["host"]
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.copy().mT,
    "backwards with gaps": lambda x: x[..., ::-1, ::-1].repeat(2, -1)[..., ::-1, ::-2],
}


def numbers(*shape, dtype="f4"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def case_of(*arrays, epilogue=lambda product: product):
    infos = tuple(TensorInfo(array.shape, array.dtype) for array in arrays)
    a, b, *others = [apply(p.Input(index, info)) for index, info in enumerate(infos)]
    return Case(Dataflow(infos, (epilogue(apply(p.MatMul(), a, b), *others),)), list(arrays), [])


def check(target, *arrays, **options):
    """Returns the number of launches."""
    recipes = []

    def run(product, inputs, outputs, scalars):
        recipes.append(generate(product, target))
        run_twice(recipes[-1], inputs, outputs, scalars)

    check_case(case_of(*arrays, **options), run=run)
    (recipe,) = recipes
    return len(recipe.launches)


def biased_relu(product, bias):
    return elementwise(np.maximum, elementwise(np.add, product, bias), bias)


@every_target
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_edge_of_a_tile(target, layout):
    for rows, depth, columns in (47, 1, 191), (47, 37, 191), (23, 1100, 95), (16, 70, 1150):
        check(target, layout(numbers(rows, depth)), layout(numbers(depth, columns)))


@pytest.mark.parametrize("dtype", ["f8", "i4", "u4", "i8"])
def test_other_dtypes_and_integers_wrap(dtype):
    a, b = numbers(23, 70, dtype=dtype) * 40_001, numbers(95, 70, dtype=dtype) * 70_001
    check(HOST, a, b.T)


@every_target
def test_batches_broadcast_and_the_epilogue_sees_its_own_elements(target):
    a, b = numbers(2, 1, 15, 20), numbers(1, 3, 20, 29)
    check(target, a, b, numbers(2, 1, 1, 29), epilogue=biased_relu)
    check(target, a, b, numbers(1, 3, 29, 15).mT, epilogue=biased_relu)


def test_the_epilogue_may_narrow():
    def narrowed(product):
        return apply(p.Elementwise(CAST, np.dtype("f2")), product)

    check(HOST, numbers(23, 9), numbers(9, 95), epilogue=narrowed)


@every_target
def test_a_small_result_is_cut_along_a_long_inner_axis(target):
    a, b = numbers(2, 9001, 7).mT, numbers(2, 9001, 7)
    cores = attrs.evolve(target, compute_units=16)
    assert check(cores, a, b, numbers(1, 1, 7), epilogue=biased_relu) == 2


@every_target
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_many_tiles_share_their_panels(target, layout):
    a, b = numbers(2, 3, 143, 541), LAYOUTS[layout](numbers(1, 3, 541, 47))
    assert check(attrs.evolve(target, compute_units=256), a, b) == 2


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 300, 70), (1, 3, 1000, 530), (1, 70, 300, 1), (1, 1, 999, 1), (1, 70, 20, 3),
     (50, 3, 3, 3), (50, 4, 4, 4)],
)  # fmt: skip
def test_thin_products(shape):
    batch, rows, depth, columns = shape
    a, b = numbers(batch, rows, depth), numbers(batch, depth, columns)
    for right in b, LAYOUTS["columns"](b):
        check(HOST, a, right, numbers(1, 1, columns), epilogue=biased_relu)


@pytest.mark.filterwarnings("ignore:invalid value")  # from the padding in NumPy's BLAS
def test_an_infinity_stays_in_its_own_row_and_column():
    a, b = np.ones((23, 70), "f4"), np.ones((70, 95), "f4")
    a[-1, -1] = b[-1, -1] = np.inf
    for layout in LAYOUTS.values():
        check(HOST, layout(a), layout(b))


@seeded(15)
def test_any_shape_on_any_number_of_cores(rng):
    rows, depth, columns = (rng.randint(5, rng.choice([20, 200, 700])) for _ in range(3))
    target = attrs.evolve(HOST, compute_units=rng.choice([1, 2, 16]))
    check(target, numbers(rows, depth), numbers(depth, columns))


@seeded(300)
def test_blocks_fit_their_private_arrays(rng):
    """No guard page would notice if they did not."""
    rows, depth, columns = (int(2 ** rng.uniform(low, 14)) for low in (0, 0, 1))
    dtype, order = rng.choice(["f4", "f8"]), rng.choice("CF")
    a, b = np.empty((rows, depth), dtype), np.empty((depth, columns), dtype, order)
    (step,) = fuse(case_of(a, b).dataflow, (None, layout_of(b), None)).steps
    target = attrs.evolve(rng.choice(list(TARGETS.values())), compute_units=rng.choice([1, 2, 64]))
    tiling = choose_tiling(step.workload, target)
    rows_held = tiling.height if tiling.span < tiling.depth else tiling.micro.rows
    assert 0 < tiling.span * tiling.width * a.itemsize <= PANEL_BYTES
    assert 0 < rows_held * tiling.width * a.itemsize <= SUMS_BYTES


def test_sequences_of_any_length_share_a_few_builds():
    sources = set()
    for rows in range(5, 512, 23):
        dataflow = case_of(np.empty((rows, 384), "f4"), np.empty((384, 1536), "f4")).dataflow
        (step,) = fuse(dataflow, (None,) * 3).steps
        sources |= {print_llvm(each.kernel) for each in schedule(step.workload, HOST).launches}
    assert len(sources) <= 4
