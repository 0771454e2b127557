import numpy as np
import pytest

from support.dataflows import Case, check_case, layout_of, random_case, run_case, run_step, seeded
from treadle.memory.info import TensorInfo, dense_strides
from treadle.workloads import functions
from treadle.workloads.custom import workload
from treadle.workloads.ir.dataflow import Constant
from treadle.workloads.ir.steps.fused_step import Fused, Parameter
from treadle.workloads.ir.steps.geometry import coalesce
from treadle.workloads.ir.steps.product_step import Product
from treadle.workloads.passes.fusion import fuse, thresholds
from treadle.workloads.passes.remapping import accesses_of
from treadle.workloads.tracing import record

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.random(shape, np.float32)


def photos(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def case_of(function, *arrays):
    call = record(function, arrays, {})
    tensors = [each.array if isinstance(each, Constant) else each for each in call.tensors]
    return Case(call.dataflow, tensors, call.scalars)


def fused(function, *arrays):
    """The function's program, once its results have been compared with NumPy's."""
    program, results = run_case(case_of(function, *arrays))
    expected = function(*arrays)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for result, wanted in zip(results, expected, strict=False):
        np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-5, strict=True)
    return program


def workloads_of(function, *arrays):
    return [step.workload for step in fused(function, *arrays).steps]


def assert_well_formed(program):
    first_intermediate = program.input_count + program.output_count
    read = set(range(program.input_count))
    for step in program.steps:
        read.update(step.inputs)
        assert program.overwrites or read.isdisjoint(step.outputs)
        kernel = step.workload
        if isinstance(kernel, Product):
            kernel = kernel.epilogue
            assert (kernel.shape, kernel.reduced) == (step.workload.shape, 0)
            (product,) = [x for x in kernel.loads if x.access.buffer == len(step.inputs)]
            assert product.access.strides == dense_strides(kernel.shape)
        elif isinstance(kernel, Fused):
            layouts, leading = [each.strides for each in accesses_of(kernel)], len(kernel.rows)
            for dimensions in range(leading), range(leading, len(kernel.shape)):
                assert coalesce(kernel.shape, dimensions, layouts)[1] == list(dimensions)
        else:
            continue
        assert len(kernel.values) <= thresholds.MAX_VALUES
        assert len(step.inputs + step.outputs) <= thresholds.MAX_BUFFERS
        assert (
            sum(isinstance(each, Parameter) for each in kernel.values) <= thresholds.MAX_PARAMETERS
        )
    assert read >= set(range(first_intermediate, len(program.buffers)))


@seeded(700)
def test_programs_compute_what_their_dataflows_do(rng):
    assert_well_formed(check_case(random_case(rng, most=20), rng))


@seeded(300)
def test_an_output_can_be_an_input_where_the_step_says_so(rng):
    def in_place(kernel, inputs, outputs, scalars):
        for position, array in enumerate(inputs):
            alike = (array.shape, layout_of(array)) == (outputs[0].shape, layout_of(outputs[0]))
            whole = isinstance(kernel, Fused) and np.prod(kernel.shape) == array.size
            is_updated = any(each is outputs[0] for each in inputs)
            if alike and whole and not is_updated and kernel.may_share(position, 0):
                outputs[0][...] = array
                inputs[position] = outputs[0]
                break
        run_step(kernel, inputs, outputs, scalars)

    check_case(random_case(rng, most=5), run=in_place)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x * 2 + x, True),
        (functions.softmax, True),
        (lambda x: x.T + 1, False),
        (lambda x: x + x[::-1], False),
        (lambda x: x + x[0], False),
        (lambda x: (x + 1, x * 2), False),
        (lambda x: x @ x, False),
    ],
)
def test_what_may_run_in_place(function, expected):
    (step,) = workloads_of(function, floats(8, 8))
    assert step.may_share(0, 0) is expected


def preprocess(frames, mean, deviation):
    x = (frames.astype(np.float32) / 255 - mean) / deviation
    return x.transpose(0, 3, 1, 2).astype(np.float16)


def prepare(frames, mean):
    x = frames.astype(np.float32) / 255 - mean
    return x.transpose(0, 3, 1, 2).astype(np.float16), x.mean(axis=(1, 2))


def tile_reduce(tile, weights):
    return (np.tile(tile, (4, 4)).astype(np.float32) * weights).sum(axis=1)


def silu(a, b):
    y = a * b + 0.5
    return (y / (1 + np.exp(-y))).astype(np.float16)


def layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def stencil(photo):
    x = photo.astype(np.float32)
    return sum(x[i : i + 30, j : j + 40] for i in range(3) for j in range(3)) / 9


ONE_KERNEL = {
    "convert": (lambda x: x.astype(np.float16), floats(30, 40)),
    "preprocess": (preprocess, photos(2, 9, 11, 3), floats(3), floats(3)),
    "prepare": (prepare, photos(2, 9, 11, 3), floats(3)),
    "tile-reduce": (tile_reduce, photos(5, 6), floats(20, 24)),
    "softmax": (functions.softmax, floats(3, 5, 40)),
    "log-softmax": (functions.log_softmax, floats(5, 40)),
    "softmax of a transposed input": (lambda x: functions.softmax(x, 0), floats(5, 40).T),
    "silu": (silu, floats(100), floats(100)),
    "layer norm": (layer_norm, floats(7, 40), floats(40), floats(40)),
    "stencil": (stencil, photos(32, 42)),
    "statistics": (lambda x: (x.mean(0), x.max(0) - x.min(0)), floats(9, 7)),
    "pooling": (lambda x: x.reshape(4, 2, 5, 2).max((1, 3)), floats(8, 10)),
    "flat slice": (lambda x, y: (x + y).reshape(-1)[3:17], floats(4, 6), floats(4, 6)),
    "pixel shuffle": (lambda x: x.transpose(2, 0, 3, 1).reshape(6, 10) + 1, floats(2, 2, 3, 5)),
    "one value twice": (lambda x: (x, x, x + 1), floats(5)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_pipelines_that_are_one_kernel(name):
    program = fused(*ONE_KERNEL[name])
    assert [type(step.workload) for step in program.steps] == [Fused]
    assert len(program.buffers) == program.input_count + program.output_count


def test_short_strided_rows_are_one_kernel():
    assert len(fused(lambda x: functions.softmax(x, 0), floats(50, 60)).steps) == 1


@pytest.mark.parametrize(("shape", "axis"), [((2, 40_000), 1), ((500, 60), 0)])
def test_long_or_strided_rows_split_at_the_fold_and_store_nothing_large(shape, axis):
    program = fused(lambda x: functions.softmax(x, axis), floats(*shape))
    assert len(program.steps) == 3
    assert not any(step.workload.is_multipass for step in program.steps)
    assert all(buffer.info.size == shape[1 - axis] for buffer in program.buffers[2:])


def test_a_dear_value_is_stored_before_it_is_broadcast():
    small, large = workloads_of(lambda x, y: x * np.tanh(y), floats(50, 8), floats(8))
    assert (small.shape, small.name, large.name) == ((8,), "tanh", "multiply")


def test_a_reshape_that_no_affine_map_follows_is_stored():
    assert len(workloads_of(lambda x: x.T.reshape(-1)[1:], floats(4, 6))) == 2


def test_branches_that_share_nothing_stay_apart():
    program = fused(lambda x, y: (x + 1, y + 1), floats(9), floats(9))
    assert sorted(step.inputs for step in program.steps) == [(0,), (1,)]


def test_nested_concatenations_write_straight_to_the_result():
    def function(a, b, c):
        return np.concatenate([np.concatenate([a, b * 2], 1), c])

    program = fused(function, floats(2, 3), floats(2, 4), floats(5, 7))
    assert [step.outputs for step in program.steps] == [(3,)] * 3


def test_a_product_folds_its_batch_and_takes_its_epilogue():
    def function(x, weights, bias):
        return np.maximum(x @ weights.T + bias, 0)

    (product,) = workloads_of(function, floats(4, 5, 6), floats(7, 6), floats(7))
    assert (product.shape, product.right.strides) == ((20, 7), (1, 6))
    assert product.name == "matmul·add·maximum"


@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_product_with_a_vector_is_one_pass_over_the_matrix(batch):
    for function in (
        lambda a, v: 2 * a @ v,
        lambda a, v: v @ np.exp(a),
        lambda a, v: a @ v / np.linalg.norm(a, axis=-1),
    ):
        assert len(workloads_of(function, floats(*batch, 40, 40), floats(40))) == 1


def test_attention_moves_no_data():
    def attention(q, k, v, projection):
        q, k, v = (each.reshape(2, 5, 3, 4).transpose(0, 2, 1, 3) for each in (q, k, v))
        mixed = functions.softmax(q @ k.swapaxes(2, 3) * 0.5) @ v
        return mixed.transpose(0, 2, 1, 3).reshape(2, 5, 12) @ projection

    steps = workloads_of(attention, *[floats(2, 5, 12) for _ in "qkv"], floats(12, 12))
    assert [type(step) for step in steps] == [Product, Fused, Product, Product]


def test_a_users_workload_gets_dense_arrays_of_the_right_shape():
    def double(x, out, unused):
        assert x.shape == out.shape == (6, 4)
        out += 2 * x

    doubled = workload(infer=lambda x: (x, TensorInfo((2,), "i4")), cpu=double)
    assert len(workloads_of(lambda x: doubled(x)[0], floats(6, 4))) == 1
    program = fused(lambda x: doubled(x)[0].T, floats(4, 6).T)
    assert [step.workload.name for step in program.steps] == ["copy", "double", "copy"]
    fused(lambda x: doubled(x.reshape(6, 4))[0].reshape(-1), floats(24))


def test_empty_tensors_give_no_step():
    assert workloads_of(lambda x, y: (x + np.exp(y)).T, floats(0, 3), floats(3)) == []


def test_equal_work_gives_equal_kernels_whatever_the_shapes_and_arguments():
    (first,) = workloads_of(lambda x, y: np.exp(x) - y, floats(6, 4), floats(6, 4))
    (second,) = workloads_of(lambda y, x: np.exp(x) - y, floats(2, 1, 12), floats(2, 1, 12))
    (longer,) = workloads_of(lambda y, x: np.exp(x) - y, floats(50), floats(50))
    assert first == second != longer
    assert first.structure == longer.structure
    assert (longer.traffic, longer.arithmetic) == (600, 50 * 13)


@pytest.mark.parametrize(
    ("step", "levels", "most_steps"),
    [
        (lambda x, _: x * 0.5 + x * 0.5, 3000, 150),
        (lambda x, _: (x[::-1] + x.T) / 2, 50, 50),
        (lambda x, _: x - x.mean(1, keepdims=True), 100, 10),
        (lambda x, level: x + np.full((4, 4), level, np.float32), 100, 10),
    ],
)
def test_deep_graphs_give_few_and_bounded_kernels(step, levels, most_steps):
    def function(x):
        for level in range(levels):
            x = step(x, level)
        return x

    program = fused(function, floats(4, 4))
    assert_well_formed(program)
    assert len(program.steps) <= most_steps


def test_many_outputs_of_one_input_are_bounded():
    case = case_of(lambda x: tuple(x * each for each in range(100)), floats(4))
    program = fuse(case.dataflow, (None,) * 101)
    assert_well_formed(program)
    assert len(program.steps) == 5
