"""Loading: files, external data, and what is refused."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.parser import parse_model

import treadle as td
from treadle.interop.onnx.engine import function_bodies  # noqa: F401
from treadle.interop.onnx.operators.table import OPERATORS

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
PAGE = Path(__file__).parents[2] / "docs/onnx.md"


def parse(text, opset=18):
    return parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "acme": 1]> {text}')


def linear():
    model = parse("g (float[N, 3] x) => (float[N, 4] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


@pytest.fixture
def split_model(tmp_path):
    """A model with its weight in a file beside it."""
    (path := tmp_path / "folder/linear.onnx").parent.mkdir()
    onnx.save(linear(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def test_importing_treadle_leaves_onnx_alone_and_names_the_extra(tmp_path):
    script = """if True:
        import sys, treadle as td
        assert "onnx" not in sys.modules
        sys.modules["onnx"] = None
        try:
            td.load_onnx("model.onnx")
        except td.TreadleError as error:
            print(error)"""
    assert "[onnx]" in subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    )


def test_external_data(split_model):
    assert WEIGHT.tobytes() not in split_model.read_bytes()
    (y,) = td.load_onnx(split_model)(np.eye(3, dtype=np.float32))
    assert np.array_equal(y, WEIGHT)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(split_model, way):
    inside = split_model.with_name("weights")
    outside = inside.rename(split_model.parents[1] / "weights")
    inside.symlink_to(outside)
    model = onnx.load(split_model, load_external_data=False)
    entry = next(e for e in model.graph.initializer[0].external_data if e.key == "location")
    entry.value = {"relative": "../weights", "absolute": str(outside), "link": "weights"}[way]
    split_model.write_bytes(model.SerializeToString())
    with pytest.raises(td.ValidationError, match="outside the model's folder"):
        td.load_onnx(split_model)


def test_external_data_that_is_short_or_missing(split_model):
    weights = split_model.with_name("weights")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(td.ValidationError, match="truncated"):
        td.load_onnx(split_model)
    weights.unlink()
    with pytest.raises(td.ValidationError, match="is not a file"):
        td.load_onnx(split_model)
    with pytest.raises(td.ValidationError, match="by its path"):
        td.load_onnx(onnx.load(split_model, load_external_data=False))


def test_a_file_cut_anywhere_is_refused(tmp_path):
    model = linear()
    del model.opset_import[1:]
    whole, path = model.SerializeToString(), tmp_path / "cut.onnx"
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(td.ValidationError, match=r"cut\.onnx is truncated"):
            td.load_onnx(path)


def test_all_that_is_missing_is_named_at_once():
    model = parse("""g (float[2, 2] x, string[1] text, bool flag) => (float[2, 2] y) {
        a = Det(x)
        b = acme.Magic(a)
        c = Cast <to = 17> (b)
        d = ScatterND <reduction = "add"> (x, c, c)
        e = Relu <colour = 1> (d)
        y = If (flag) <
            then_branch = yes () => (float[2, 2] p) { p = RandomUniformLike(e) },
            else_branch = no () => (float[2, 2] q) { q = Identity(x) }>
    }""")
    with pytest.raises(td.UnsupportedError) as caught:
        td.load_onnx(model, "treadle")
    assert str(caught.value).partition(": ")[2].split(", ") == [
        *("Det", "RandomUniformLike", "Relu with colour", "ScatterND with reduction=add"),
        *("acme.Magic", "dtype float8e4m3fn", "dtype string"),
    ]


def test_an_old_opset_is_refused_where_it_differs():
    text = "g (float[2] x) => (float[2] y) { a = Neg(x) y = Add(a, x) }"
    with pytest.raises(td.UnsupportedError, match=r": Add of opset 6; and ONNX Runtime can't"):
        td.load_onnx(parse(text, opset=6))


@pytest.mark.parametrize(
    "body, message",
    [("y = Add(x, z)", "uses 'z' before"), ("y = Add(x)", "malformed Add node 'y'")],
)
def test_a_malformed_graph(body, message):
    with pytest.raises(td.ValidationError, match=message):
        td.load_onnx(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_a_models_own_functions():
    model = parse("""g (float[2] x) => (float[2] y) { y = acme.Twice(x) }
        <domain: "acme", opset_import: ["": 18]> Twice (a) => (b) { b = Add(a, a) }""")
    assert td.load_onnx(model)([1, 2])[0].tolist() == [2, 4]


def test_the_page_lists_the_operators():
    table = PAGE.read_text().partition("## Operators")[2].partition("\n## ")[0]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("|")][2:]
    assert sorted(re.findall(r"\w+", " ".join(rows))) == sorted([*OPERATORS, "If"])


def test_the_pages_examples_run(tmp_path):
    script = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    assert "td.load_onnx" in script
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
