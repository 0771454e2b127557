"""A loaded model as a pipeline."""

import functools
import pickle
import threading

import numpy as np
import onnx
import pytest
from onnx.parser import parse_model

import treadle as td
from treadle.interop.onnx.engine import compiled
from treadle.interop.onnx.runtime import onnxruntime

WEIGHT = np.arange(12, dtype=np.float16).reshape(4, 3)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def parse(text, opset=18):
    return parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')


@pytest.fixture(params=[None, "treadle", "onnxruntime"])
def engine(request):
    return request.param


def load_affine(engine):
    proto = parse("""affine (float[N, 3] x, float[4] b) => (float[N, 4] y, int64[2] size) {
        wide = Cast <to = 1> (w)
        turned = Transpose(wide)
        product = MatMul(x, turned)
        y = Add(product, b)
        size = Shape(y)
    }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return td.load_onnx(proto, engine)


@pytest.fixture
def affine(engine):
    return load_affine(engine)


@pytest.fixture
def reshaper(engine):
    return td.load_onnx(
        parse("""reshaper (float[N, M] x, int64[1] rows) => (float[A, B] y) {
            rest = Constant <value_ints = [-1]> ()
            shape = Concat <axis = 0> (rows, rest)
            y = Reshape(x, shape)
        }"""),
        engine,
    )


async def test_by_position_by_name_pickled_and_inside_a_pipeline(configuration, affine):
    b = np.ones(4, np.float32)
    nested = td.pipeline(lambda x, b: affine(x * 2 - x, b=b))
    async with configuration.open() as s:
        run = functools.partial(s.run, device=configuration.device)
        for x in X, X[:1], X[:0], X:
            for y, size in (
                affine(x, b),
                affine(b=b, x=x),
                await run(affine, x, b),
                await run(affine, {"b": b, "x": x}),
                await run(functools.partial(affine, b=b), await s.submit(np.copy, x)),
                await run(pickle.loads(pickle.dumps(affine)), x, b),
                await run(nested, x, b),
            ):
                assert np.array_equal(y, x @ WEIGHT.T + 1)
                assert size.tolist() == [len(x), 4]
                size[:] = -1  # It is the receiver's own.


def test_a_shape_is_recorded_once_and_all_share_the_folded_weights(monkeypatch):
    traced = []
    monkeypatch.setattr(compiled, "_KEPT_GRAPHS", 2)
    affine = load_affine("treadle")
    monkeypatch.setattr(compiled, "trace", lambda *a: traced.append(a) or td.trace(*a))
    calls = [affine.record((np.zeros((n, 3), "f4"), [0] * 4), {}) for n in (1, 2, 1, 2, 3, 1)]
    assert [examples[0].shape[0] for _, *examples in traced] == [1, 2, 3, 1]
    (weights,) = {call.tensors[2] for call in calls}
    assert weights.lasting
    assert np.array_equal(weights.array[:12], WEIGHT.T.ravel())


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((X,), {}, r"affine\(x: float32\[N, 3\], b: float32\[4\]\) can't be called with 1 by"),
        ((X,), {"bias": X}, "bias"),
        ((X, X, X), {}, "3 by position"),
        ((X.astype("f8"), [0] * 4), {}, r"takes x: float32\[N, 3\], but got float64"),
        ((X.T, [0] * 4), {}, r"but got float32\[3, 2\]"),
        ((X, "words"), {}, "takes b: .* not this str"),
    ],
)
def test_bad_arguments(affine, args, kwargs, message):
    with pytest.raises(td.ValidationError, match=message):
        affine(*args, **kwargs)


async def test_a_value_that_decides_a_shape_is_read_afresh(configuration, reshaper):
    rows = np.array([0])
    async with configuration.open() as s:
        for rows[0] in 3, 6, 3:
            (y,) = await s.run(reshaper, X, rows, device=configuration.device)
            assert np.array_equal(y, X.reshape(rows[0], -1))
        assert "plain function" not in str(await s.explain(reshaper, X, rows))
        with pytest.raises(td.ValidationError, match="Reshape node"):
            await s.run(reshaper, X, [4])


async def test_such_a_value_waits_for_the_job_that_writes_it(reshaper):
    rows, may_write = np.array([3]), threading.Event()

    def write(rows):
        may_write.wait()
        rows[0] = 6

    async with td.open_scheduler() as s:
        await s.submit(write, rows, writes=[rows])
        try:
            written = await s.submit(reshaper, X, rows)
            computed = await s.submit(
                reshaper, X, await s.submit(td.pipeline(lambda n: n - 5), rows)
            )
        finally:
            may_write.set()
        assert (await written.result())[0].shape == (6, 1)
        assert (await computed.result())[0].shape == (1, 6)


async def test_such_a_value_computed_in_the_same_pipeline_is_a_break(reshaper):
    async with td.open_scheduler() as s:
        (y,) = await s.run(td.pipeline(lambda x, n: reshaper(x, n + 1)), X, np.array([2]))
    assert y.shape == (3, 2)


def test_a_branch_on_a_shape_leaves_the_data_to_the_device():
    model = td.load_onnx(
        parse("""g (float[N] x) => (float[N] y) {
            one = Constant <value_int = 1> ()
            size = Size(x)
            alone = Equal(size, one)
            y = If (alone) <
                then_branch = yes () => (float[N] p) { p = Neg(x) },
                else_branch = no () => (float[N] q) { q = Add(x, x) }>
        }"""),
        "treadle",
    )
    assert not model.reads_values
    assert [model(x)[0].tolist() for x in ([3], [3, 4])] == [[-3], [6, 8]]


async def test_linear_layers_on_one_input_are_one_product():
    model = td.load_onnx(
        parse("""g (float[N, 3] x) => (float[N, 2] y)
            <float[3, 1] u = {1, 2, 3}, float[1] a = {4},
             float[3, 2] v = {1, 0, 0, 1, 1, 0}, float[2] b = {5, 6}> {
            xu = MatMul(x, u)
            xv = MatMul(x, v)
            second = Add(b, xv)
            first = Add(xu, a)
            y = Sub(first, second)
        }"""),
        "treadle",
    )
    async with td.open_scheduler([td.Cpu()]) as s:
        (y,) = await s.run(model, X, device="cpu")
        plan = str(await s.explain(model, X))
    assert y.tolist() == [[5, 5], [17, 20]]
    assert plan.count("kernel matmul") == 1 and "(x2)" not in plan


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("length, k", [(9, 9), (9, 4), (600, 1), (600, 70), (600, 0)])
async def test_top_k_takes_the_first_of_equals(length, k, largest):
    proto = parse(f"""g (float[L, 3] x) => (float[K, 3] y, int64[K, 3] i) <int64[1] k = {{{k}}}> {{
        y, i = TopK <axis = 0, largest = {largest}> (x, k) }}""")
    x = np.random.default_rng(0).integers(length // 4, size=(length, 3)).astype("f4")
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    async with td.open_scheduler([td.Cpu()]) as s:
        np.testing.assert_equal(await s.run(td.load_onnx(proto, "treadle"), x), expected)


@pytest.mark.parametrize(
    "opset, body",
    [
        (9, "y = Softmax(x)"),
        (9, "y = LogSoftmax <axis = 2> (x)"),
        (9, "y = Clip <min = -0.5> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 3.0> (x)"),
        (9, "y = Slice <starts = [1], ends = [-1], axes = [3]> (x)"),
        (9, "y, i = TopK <k = 2> (x)"),
        (9, 's = Constant <value = float[4] {1, 1, 2, 1.5}> () '
            'y = Upsample <mode = "linear"> (x, s)'),
        (10, "s = Constant <value = float[4] {1, 1, 0.6, 2.5}> () y = Resize(x, s)"),
        (11, "a, y = Split <axis = 1, split = [1, 3]> (x)"),
        (11, "y = ReduceSum <axes = [0, -1], keepdims = 0> (x)"),
        (11, 'y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)'),
        (19, "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], "
             "ceil_mode = 1, count_include_pad = 1> (x)"),
        (11, "y = Conv <strides = [2, 1], dilations = [1, 2], pads = [2, 3, 1, 4]> (x, x)"),
        (11, "w = Transpose <perm = [1, 0, 2, 3]> (x) "
             "y = ConvTranspose <group = 2, strides = [2, 3], pads = [1, 0, 2, 1]> (x, w)"),
    ],
)  # fmt: skip
def test_forms_that_the_node_tests_leave_out(opset, body):
    proto = parse(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {body} }}", opset)
    x = np.random.default_rng(0).standard_normal((2, 4, 5, 6), np.float32)
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(
        td.load_onnx(proto, "treadle")(x)[0], expected, atol=2e-5, strict=True
    )
