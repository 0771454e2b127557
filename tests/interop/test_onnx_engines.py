"""ONNX Runtime as an engine on the pool, and Treadle's own beside it."""

import os
import pickle
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
import trio
from onnx.parser import parse_model

import treadle as td
from treadle.interop.onnx import callees
from treadle.interop.onnx import model as model_module
from treadle.interop.onnx.engine import compiled
from treadle.interop.onnx.runtime import onnxruntime
from treadle.runtime.limits import usable_cores

X = np.random.default_rng(0).standard_normal((3, 4), np.float32)
DETECTOR = """g (float[1, N, 4] raw, float[1, 1, N] logits) => (float[K, 4] kept)
    <int64 most = {10}, float overlap = {0.5}, int64 last = {2}, int64[1] first = {0}> {
    boxes = Abs(raw)
    scores = Sigmoid(logits)
    chosen = NonMaxSuppression(boxes, scores, most, overlap)
    numbers = Gather <axis = 1> (chosen, last)
    flat = Squeeze(boxes, first)
    kept = Gather(flat, numbers)
}"""
BOXES = np.float32([[[0, 0, 1, 1], [0, 0, 1, -1.1], [5, 5, 6, 6]]]), np.float32([[[1, 2, 0]]])
COUNTER = """g (int64 turns, float[1] x) => (float[1] y) {
    y = Loop (turns, "", x) <body = b (int64 i, bool go, float[1] a) => (bool on, float[1] c) {
        on = Identity(go)
        c = Cos(a)
    }>
}"""
SOFTMAX = "g (float[N, 4] x) => (float[N, 4] y) { y = Softmax(x) }"
#: Models that only ONNX Runtime can run, with their inputs.
FOREIGN = {
    "a detector": (DETECTOR, *BOXES),
    "a loop": (COUNTER, np.array(3), X[0, :1]),
    "recurrent": (
        """g (float[T, N, 4] x, float[1, 3, 4] w, float[1, 3, 1] r) => (float[T, 1, N, 1] y) {
            y = GRU <hidden_size = 1> (x, w, r) }""",
        *(X[None], X[None], X[None, :, :1]),
    ),
    "another domain": (
        "g (float[N, 4] x) => (float[N, 4] y) { a = Neg(x) y = com.microsoft.FastGelu(a) }",
        X,
    ),
    "labels and maps": (
        """g (float[N, 4] x) => (string[N] label, seq(map(string, float)) shares) {
            label, scores = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b"],
                coefficients = [1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0],
                intercepts = [0.0, 0.0]> (x)
            shares = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (scores) }""",
        X,
    ),
    "text": (
        """g (string[N] x) => (int64[N] y) {
            y = ai.onnx.ml.LabelEncoder <keys_strings = ["a", "b"],
                values_int64s = [4, 5]> (x) }""",
        np.array(["b", "a"], object),
    ),
}


def parse(text):
    domains = '"": 18, "com.microsoft": 1, "ai.onnx.ml": 3'
    return parse_model(f"<ir_version: 9, opset_import: [{domains}]> {text}")


def by_onnx_runtime(proto, *inputs):
    feed = {port.name: each for port, each in zip(proto.graph.input, inputs, strict=True)}
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)


@pytest.mark.parametrize("case", FOREIGN)
async def test_what_onnx_runtime_runs_loads(case):
    text, *inputs = FOREIGN[case]
    with pytest.raises(td.UnsupportedError, match="what Treadle doesn't have"):
        td.load_onnx(parse(text), engine="treadle")
    model, expected = td.load_onnx(parse(text)), by_onnx_runtime(parse(text), *inputs)
    async with td.open_scheduler([td.Cpu()]) as s:
        for outputs in (
            model(*inputs),
            await s.run(model, *inputs),
            await (await s.submit(pickle.loads(pickle.dumps(model)), *inputs)).result(),
        ):
            np.testing.assert_equal(list(outputs), expected)


async def test_outputs_whose_shapes_depend_on_the_data_are_a_break():
    model = td.load_onnx(parse(DETECTOR))
    areas = td.pipeline(lambda raw, logits: model(raw * 2, logits)[0].sum(axis=1))
    async with td.open_scheduler([td.Cpu()]) as s:
        np.testing.assert_allclose(await s.run(areas, *BOXES), [4.2, 44])
        assert "known only once it has run" in str(await s.explain(areas, *BOXES))
        doubled = await s.submit(
            td.pipeline(lambda kept: kept[0] * 2), await s.submit(model, *BOXES)
        )
        assert (await doubled.result()).shape == (2, 4)


async def test_the_parts_that_compile_run_on_the_device():
    model = td.load_onnx(parse(DETECTOR))
    async with td.open_scheduler() as s:
        np.testing.assert_equal(await s.run(model, *BOXES, device="opencl"), model(*BOXES))
        plan = str(await s.explain(model, *BOXES, device="opencl"))
    assert "kernel absolute" in plan and "on opencl" in plan
    assert "host step ONNX Runtime on cpu" in plan


@pytest.mark.parametrize("device", [None, "cpu"])
async def test_a_new_shape_is_a_step_of_its_pipeline_and_is_not_traced(monkeypatch, device):
    model = td.load_onnx(parse(SOFTMAX))
    monkeypatch.delattr(compiled, "trace")
    best = td.pipeline(lambda x: model(x * 2)[0].max(axis=1))
    async with td.open_scheduler([td.Cpu()]) as s:
        for x in X, X[:2], X[:0], X[::-1].astype(">f4"):
            expected = td.softmax(x * 2).max(axis=1)
            np.testing.assert_allclose(await s.run(best, x, device=device), expected, 1e-6)
        lines = str(await s.explain(best, X)).splitlines()
    assert lines[1].startswith("  on cpu with ONNX Runtime")
    assert [line.split()[0] for line in lines[2:-1]] == ["kernel", "host", "kernel"]


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_shape_that_recurs_gets_a_plan_of_our_own_as_a_rival(is_nested):
    model = td.load_onnx(
        parse("""g (int64[N] x) => (float[N] y) <float[3] table = {5, 6, 7}> {
            picked = Gather(table, x)  y = Neg(picked) }""")
    )
    model._engines.threshold = 0
    work = td.pipeline(lambda x: (model(x)[0] * 1,)) if is_nested else model
    async with td.open_scheduler([td.Cpu()]) as s:
        with s.profile() as profile:
            while not any("negative" in event.name for event in profile.events):
                assert (await s.run(work, np.array([2, 0])))[0].tolist() == [-7, -5]
                await trio.sleep(0.001)
        assert sum(e.name == "ONNX Runtime" for e in profile.events) >= callees._LEAST_RUNS
        plan = str(await s.explain(work, np.array([2, 0])))
        assert "on cpu with ONNX Runtime:" in plan and "on cpu:" in plan
        with pytest.raises(IndexError):
            await s.run(work, np.array([3, 0]))


async def test_a_memory_limit_keeps_to_the_engine_whose_memory_is_counted():
    async with td.open_scheduler([td.Cpu()], memory_limit=1 << 20) as s:
        for engine, is_foreign in (None, False), ("onnxruntime", True):
            model = td.load_onnx(parse(SOFTMAX), engine)
            assert ("ONNX Runtime" in str(await s.explain(model, X))) == is_foreign
            np.testing.assert_allclose((await s.run(model, X))[0], td.softmax(X), 1e-6)


async def test_cancelling_stops_a_run():
    model = td.load_onnx(parse(COUNTER))
    async with td.open_scheduler([td.Cpu(threads=1)]) as s:
        await s.run(model, 1, [0])
        with trio.move_on_after(0.05) as scope:
            await s.run(model, 1 << 60, [0])
        assert scope.cancelled_caught
        assert (await s.run(model, 1, [0]))[0].tolist() == [1]


@pytest.mark.parametrize("threads", [1, 5])
def test_it_has_as_many_threads_as_the_pool(threads):
    def native_threads():
        return set(map(int, os.listdir("/proc/self/task"))) - {
            each.native_id for each in threading.enumerate()
        }

    model = td.load_onnx(parse(SOFTMAX))
    with td.BlockingScheduler([td.Cpu(threads=threads)]) as s:
        before = native_threads()
        s.run(model, X)
        assert len(native_threads() - before) == (threads - 1) * (threads != usable_cores())


async def test_a_declared_shape_that_is_wrong_is_not_believed():
    model = td.load_onnx(
        parse("g (float[N, M] x) => (float[N, M] y) { y = Concat <axis = 1> (x, x) }")
    )
    async with td.open_scheduler([td.Cpu()]) as s:
        for work in model, td.pipeline(lambda x: model(x)):
            np.testing.assert_array_equal((await s.run(work, X))[0], np.hstack([X, X]))
        await s.run(model, X[:2], out=(out := np.zeros((2, 8), "f4"),))
    np.testing.assert_array_equal(out, np.hstack([X[:2], X[:2]]))


@pytest.mark.parametrize("engine", [None, "treadle", "onnxruntime"])
@pytest.mark.parametrize("declared, end", [("2", 2), ("M", 40)])
async def test_a_declared_length_that_holds_only_up_to_a_point(engine, declared, end):
    text = f"""g (float[N, M] x, float[K, M] b) => (float[N, {declared}] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] end = {{{end}}}> {{
        total = Add(x, b)  y = Slice(total, zero, end, one) }}"""
    model = td.load_onnx(parse(text), engine)
    async with td.open_scheduler([td.Cpu()]) as s:
        for x in X[:1, :1], np.tile(X[:1], 20):
            b = np.zeros((2, x.size), "f4")
            for rows in 1, 2:
                (y,) = await s.run(td.pipeline(lambda *args: model(*args)), x, b[:rows])
                np.testing.assert_array_equal(y, (x + b[:rows])[:, :end])


@pytest.mark.parametrize("engine", [None, "onnxruntime"])
async def test_results_alias_neither_arguments_nor_weights(engine):
    text = "g (float[N, 4] x) => (float[N, 4] x, float[2] w, float[N, 4] y) <float[2] w = {1, 2}>"
    model, x = td.load_onnx(parse(text + "{ y = Identity(x) }"), engine), X.copy()
    async with td.open_scheduler([td.Cpu()]) as s:
        for _ in range(2):
            outputs = await s.run(model, x)
            np.testing.assert_equal(outputs, (X, np.float32([1, 2]), X))
            for each in outputs:
                each[...] = 0


@pytest.mark.parametrize("engine", [None, "treadle", "onnxruntime"])
def test_a_float16_norm_with_its_nodes_out_of_order(engine):
    proto = parse("""g (float16[N, 384] x) => (float16[N, 384] y) <int64[1] last = {-1}> {
        y = Div(x, norm)
        norm = Sqrt(total)
        squares = Pow(x, two)
        total = ReduceSum(squares, last)
    }""")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(2), "two"))
    (y,) = td.load_onnx(proto, engine)(np.full((2, 384), 15, np.float16))
    np.testing.assert_array_equal(y, np.full((2, 384), 384**-0.5, np.float16), strict=True)


async def test_in_a_loop_and_in_a_graph():
    for model in td.load_onnx(parse(SOFTMAX)), td.load_onnx(parse(SOFTMAX), "onnxruntime"):
        twice = td.pipeline(lambda x, m=model: td.fori_loop(0, 2, lambda _, z: m(z)[0], x))
        graph = pickle.loads(pickle.dumps(td.trace(lambda x, m=model: m(m(x)[0])[0], X)))
        async with td.open_scheduler([td.Cpu()]) as s:
            for y in await s.run(twice, X), await s.run(graph, X), graph(X):
                np.testing.assert_allclose(y, td.softmax(td.softmax(X)), 1e-6)


def test_a_forked_child_runs_the_model_and_exits(tmp_path):
    onnx.save(parse(SOFTMAX), tmp_path / "model.onnx")
    script = """if True:
        import os, signal, treadle as td
        model = td.load_onnx("model.onnx")
        if os.fork():
            print(os.wait()[1])
        else:
            signal.alarm(60)
            print(model([[0, 0, 0, 0]])[0].sum(), flush=True)"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["1.0", "0"]


def as_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize(
    "node, shape, weight",
    [
        ("MatMul", (2, 9, 34), (34, 70)),
        ("MatMul", (1, 16), (16, 1)),
        ("Gemm <transB = 1, alpha = 2.0>", (3, 32), (5, 32)),
        ("Conv <pads = [1, 1, 1, 1], strides = [2, 1]>", (2, 18, 9, 9), (7, 18, 3, 3)),
        ('Conv <dilations = [2], auto_pad = "SAME_LOWER">', (1, 16, 7), (3, 16, 2)),
        ("Conv", (0, 16, 3, 3), (2, 16, 1, 1)),
    ],
)
async def test_precision_rounds_the_operands_of_products_on_the_pool(
    monkeypatch, node, shape, weight
):
    x, w = (np.random.default_rng(1).standard_normal(each, np.float32) for each in (shape, weight))

    def load(w, **options):
        proto = parse(f"g (float{list(shape)} x) => (float[] y) {{ y = {node} (x, w) }}")
        proto.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
        return td.load_onnx(proto, "treadle", **options)

    exact, rounded = load(w)(x), load(as_bfloat16(w))(as_bfloat16(x))
    assert not (x.size and np.allclose(exact, rounded, atol=1e-4))
    async with td.open_scheduler([td.Cpu()]) as s:
        for has_dot, expected in (True, rounded), (False, exact):
            monkeypatch.setattr(model_module, "_has_bfloat16_dot", lambda answer=has_dot: answer)
            model = load(w, precision="bfloat16")
            for device in None, "cpu":
                np.testing.assert_allclose(
                    await s.run(model, x, device=device), expected, atol=1e-4
                )


async def test_rounded_convolutions_with_a_shortcut_between_them(monkeypatch):
    monkeypatch.setattr(model_module, "_has_bfloat16_dot", lambda: True)
    proto = parse("""g (float[N, 16, 5, 4] x) => (float[] a, float[] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w, bias)
        b = Relu(a)
        c = Conv <pads = [0, 2, 2, 0]> (b, w)
        d = Add(c, x)
        y = Mul(d, scale)
    }""")
    # Small whole numbers, which rounding leaves as they are.
    random = np.random.default_rng(0)
    x, *weights = (
        random.integers(-1, 2, shape).astype("f4")
        for shape in [(2, 16, 5, 4), (16, 16, 3, 3), 16, 4]
    )
    proto.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, weights, ["w", "bias", "scale"])
    )
    model = td.load_onnx(proto, "treadle", "bfloat16")
    async with td.open_scheduler([td.Cpu()]) as s:
        np.testing.assert_equal(await s.run(model, x, device="cpu"), by_onnx_runtime(proto, x))
        assert "pair" in str(await s.explain(model, x))


async def test_precision_changes_nothing_on_opencl(monkeypatch):
    monkeypatch.setattr(model_module, "_has_bfloat16_dot", lambda: True)
    proto = parse("g (float[N, 16] x) => (float[N, 16] y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype="f4"), "w"))
    model, x = td.load_onnx(proto, precision="bfloat16"), np.tile(X, 4)
    async with td.open_scheduler() as s:
        np.testing.assert_array_equal((await s.run(model, x, device="opencl"))[0], x)


async def test_a_long_batch_is_cut_into_tiles_of_rows():
    model, x = td.load_onnx(parse(SOFTMAX), "onnxruntime"), np.tile(X, (5, 1))
    work = td.pipeline(lambda x: model(x)[0])
    async with td.open_scheduler([td.Cpu(threads=2)]) as s:
        usage = model._variant([x]).usage
        await s.explain(work, x)
        with s.profile() as profile:
            while not any(each.parameters.get("tile") == "6 of 6" for each in profile.events):
                usage.runs, usage.seconds = 1, 0.07
                np.testing.assert_allclose(await s.run(work, x), td.softmax(x), 1e-6)


def test_bad_options_and_a_cycle():
    with pytest.raises(td.ValidationError, match="precision must be"):
        td.load_onnx(parse(SOFTMAX), precision="int8")
    with pytest.raises(td.ValidationError, match="engine must be"):
        td.load_onnx(parse(SOFTMAX), engine="ort")
    with pytest.raises(td.ValidationError, match="form a cycle"):
        td.load_onnx(parse("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Neg(a) }"))
