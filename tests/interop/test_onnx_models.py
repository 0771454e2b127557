"""Whole models against ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import treadle as td
from treadle.interop.onnx.runtime import onnxruntime

LIGHT_MODELS = Path(onnx.__file__).parent / "backend/test/data/light"
SENTENCES = [
    "The cat sat on the mat.",
    "A kitten was resting on the rug, purring quietly in the sun.",
    "Interest rates rose again.",
]


def run_onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options).run(None, inputs)


def assert_agree(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.fixture(scope="module")
def minilm_files():
    try:
        names = "onnx/model.onnx", "tokenizer.json"
        return [hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in names]
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"MiniLM can't be downloaded: {error}")


@pytest.fixture(scope="module")
def minilm(minilm_files):
    path, tokenizer_path = minilm_files
    tokenizer = Tokenizer.from_file(tokenizer_path).compile()
    tokens = [tokenizer.encode(sentence, padding=None).ids for sentence in SENTENCES]
    ids = np.array([np.pad(each, (0, max(map(len, tokens)) - len(each))) for each in tokens], "i8")
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
    return td.load_onnx(path, "treadle"), inputs, run_onnx_runtime(path, inputs)


async def test_minilm(configuration, minilm):
    model, inputs, expected = minilm
    async with configuration.open() as s:
        assert_agree(await s.run(model, inputs, device=configuration.device), expected)
        assert s.stats().builds < 20, "the six layers share their kernels"
        copied = s.stats().bytes_copied
        assert_agree(await s.run(model, inputs, device=configuration.device), expected)
        assert s.stats().bytes_copied - copied < 1 << 20, "the weights stay on the device"
        with pytest.raises(IndexError):
            unknown_words = inputs | {"input_ids": inputs["input_ids"] + 40_000}
            await s.run(model, unknown_words, device=configuration.device)


def test_the_example_finds_the_passage_that_answers(minilm_files):
    example = Path(__file__).parents[2] / "examples/embeddings.py"
    command = [sys.executable, example, "How do I make bread?"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "Knead the dough" in lines[1]


def with_random_weights(model):
    """The packaged graphs fill each weight with one number, which would hide most mistakes."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], shapes[node.input[0]]
        weight = random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
        weight = 1 + abs(weight) if name in variances else weight
        graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(np.float32), name))
        graph.node.remove(node)
    # Before the softmax too, which flattens differences or leaves only the winner.
    logits = next(node.input[0] for node in graph.node if node.op_type == "Softmax")
    graph.output.append(onnx.helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, None))
    model.ir_version = 4
    return model


@pytest.fixture(scope="module", params=["resnet50", "squeezenet", "shufflenet"])
def classifier(request):
    proto = with_random_weights(onnx.load(LIGHT_MODELS / f"light_{request.param}.onnx"))
    model = td.load_onnx(proto, "treadle")
    (port,) = model.inputs
    image = np.random.default_rng(1).standard_normal(port.shape, np.float32)
    return model, image, run_onnx_runtime(proto.SerializeToString(), {port.name: image})


@pytest.mark.parametrize("device", ["cpu", "opencl"])
async def test_classifier(classifier, device):
    model, image, expected = classifier
    async with td.open_scheduler() as s:
        assert_agree(await s.run(model, image, device=device), expected)
