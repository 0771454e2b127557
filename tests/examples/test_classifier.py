"""The classifying service, with a model whose classes are the colours."""

import importlib
import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
from PIL import Image
from starlette.testclient import TestClient

COLOURS = ["red", "lime", "blue"]
MODEL = """<ir_version: 9, opset_import: ["": 18]>
colours (float[batch, 3, 224, 224] x) => (float[batch, 3] y) {
    means = GlobalAveragePool(x)
    y = Flatten(means)
}"""


def test_each_caller_gets_the_class_of_its_own_photo(monkeypatch, tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    (tmp_path / "labels").write_text("\n".join(COLOURS))
    monkeypatch.setenv("MODEL", str(tmp_path / "model.onnx"))
    monkeypatch.setenv("LABELS", str(tmp_path / "labels"))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")

    def likeliest(number):
        Image.new("RGB", (1 + 40 * number, 90), COLOURS[number % 3]).save(
            png := io.BytesIO(), "PNG"
        )
        return client.post("/classify", content=png.getvalue()).json()[0]["class"]

    with TestClient(importlib.import_module("classifier").app) as client:
        with ThreadPoolExecutor(6) as callers:
            assert list(callers.map(likeliest, range(12))) == COLOURS * 4
        assert client.post("/classify", content=b"no photo").status_code == 400
