"""ONNX models for `models.py`, written out by hand, as exporters differ between versions."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """An input is a name, or else a weight's value."""
        names = [each if isinstance(each, str) else self._weight(each) for each in inputs]
        results = [f"v{len(self._nodes)}.{number}" for number in range(outputs)]
        self._nodes.append(helper.make_node(operator, names, results, **attributes))
        return results if outputs > 1 else results[0]

    def random(self, *shape: int, fan_in: int) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.random(inputs, outputs, fan_in=inputs))
        return self.node("Add", product, self.random(outputs, fan_in=inputs))

    def convolution(self, x: str, inputs: int, outputs: int, side: int, stride: int = 1) -> str:
        fan_in = inputs * side * side
        weight = self.random(outputs, inputs, side, side, fan_in=fan_in)
        bias = self.random(outputs, fan_in=fan_in)
        return self.node("Conv", x, weight, bias, pads=[side // 2] * 4, strides=[stride] * 2)

    def model(self, inputs: dict[str, Any], outputs: dict[str, Any]) -> onnx.ModelProto:
        """Each input has a dtype and a shape, and each output a shape."""

        def declare(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, code, shape)

        given = [declare(name, *each) for name, each in inputs.items()]
        results = [declare(name, np.float32, shape) for name, shape in outputs.items()]
        graph = helper.make_graph(self._nodes, "network", given, results, self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)

    def _weight(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self._weights.append(numpy_helper.from_array(array, f"w{len(self._weights)}"))
        return self._weights[-1].name


def convolutions() -> onnx.ModelProto:
    builder, x = Builder(), "x"
    for _ in range(4):
        x = builder.node("Relu", builder.convolution(x, 64, 64, 3))
    shape = ["batch", 64, 56, 56]
    return builder.model({"x": (np.float32, shape)}, {x: shape})


def resnet(layers: int) -> onnx.ModelProto:
    """ResNet-18 or ResNet-50, with random weights."""
    builder, channels = Builder(), 64
    node, convolution = builder.node, builder.convolution
    x = node("Relu", convolution("x", 3, channels, 7, 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate([2, 2, 2, 2] if layers == 18 else [3, 4, 6, 3]):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if layers == 18:
                y = node("Relu", convolution(x, channels, width, 3, stride))
                y = convolution(y, width, width, 3)
            else:
                y = node("Relu", convolution(x, channels, width, 1))
                y = node("Relu", convolution(y, width, width, 3, stride))
                y = convolution(y, width, width := 4 * width, 1)
            shortcut = x if channels == width else convolution(x, channels, width, 1, stride)
            x, channels = node("Relu", node("Add", y, shortcut)), width
    x = builder.linear(node("Flatten", node("GlobalAveragePool", x)), channels, 1000)
    return builder.model({"x": (np.float32, ["batch", 3, 224, 224])}, {x: ["batch", 1000]})


def top_k() -> onnx.ModelProto:
    builder = Builder()
    values, _ = builder.node("TopK", "x", [500], outputs=2)
    return builder.model({"x": (np.float32, ["batch", 30_000])}, {values: ["batch", 500]})


def decoder(layers: int = 6, heads: int = 12) -> onnx.ModelProto:
    """One step of DistilGPT-2's blocks, with random weights and a cache of keys and values."""
    builder, width, x = Builder(), 64 * heads, "x"
    node, linear = builder.node, builder.linear
    inputs, caches = {x: (np.float32, [1, 1, width])}, {}

    def project(x: str, cache: str | None = None) -> str:
        new = node("Reshape", linear(x, width, width), [1, heads, 1, 64])
        if cache is None:
            return new
        inputs[cache] = np.float32, [1, heads, "past", 64]
        caches[joined := node("Concat", cache, new, axis=2)] = [1, heads, "total", 64]
        return joined

    for layer in range(layers):
        y = node("LayerNormalization", x, np.ones(width, np.float32))
        query, keys, values = project(y), project(y, f"keys{layer}"), project(y, f"values{layer}")
        scores = node("MatMul", query, node("Transpose", keys, perm=[0, 1, 3, 2]))
        mixed = node("MatMul", node("Softmax", node("Mul", scores, 0.125)), values)
        x = node("Add", x, linear(node("Reshape", mixed, [1, 1, width]), width, width))
        y = linear(node("LayerNormalization", x, np.ones(width, np.float32)), width, 4 * width)
        x = node("Add", x, linear(node("Gelu", y), 4 * width, width))
    return builder.model(inputs, {x: [1, 1, width], **caches})


def minilm(state: dict[str, np.ndarray] | None = None) -> onnx.ModelProto:
    """MiniLM's architecture, with the weights of a transformers `BertModel` or random ones."""
    builder, width = Builder(), 384
    node = builder.node

    def weight(name: str, *shape: int) -> np.ndarray:
        return state[name] if state else builder.random(*shape, fan_in=shape[-1])

    def linear(x: str, name: str, inputs: int = width, outputs: int = width) -> str:
        product = node("MatMul", x, weight(f"{name}.weight", outputs, inputs).T)
        return node("Add", product, weight(f"{name}.bias", outputs))

    def norm(x: str, name: str) -> str:
        scale, bias = (weight(f"{name}.LayerNorm.{part}", width) for part in ("weight", "bias"))
        return node("LayerNormalization", x, scale, bias, epsilon=1e-12)

    def residual(x: str, change: str, name: str, inputs: int = width) -> str:
        return norm(node("Add", linear(change, f"{name}.dense", inputs), x), name)

    def heads(x: str, name: str, order: list[int]) -> str:
        split = node("Reshape", linear(x, name), [0, 0, 12, -1])
        return node("Transpose", split, perm=order)

    def embedding(kind: str, rows: int) -> np.ndarray:
        return weight(f"embeddings.{kind}_embeddings.weight", rows, width)

    places = node("Slice", embedding("position", 512), [0], node("Shape", "ids", start=1))
    x = node("Add", node("Gather", embedding("word", 30_522), "ids"), embedding("token_type", 2)[0])
    x = norm(node("Add", x, places), "embeddings")
    is_padding = node("Equal", node("Unsqueeze", "mask", [1, 2]), 0)
    scale = 32**-0.5
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        query = heads(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        key = heads(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        value = heads(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        scores = node("Mul", node("MatMul", query, key), scale)
        shares = node("Softmax", node("Add", scores, node("Where", is_padding, -1e30, 0.0)))
        mixed = node("Transpose", node("MatMul", shares, value), perm=[0, 2, 1, 3])
        x = residual(x, node("Reshape", mixed, [0, 0, -1]), f"{layer}.attention.output")
        wide = node("Gelu", linear(x, f"{layer}.intermediate.dense", width, 4 * width))
        x = residual(x, wide, f"{layer}.output", 4 * width)

    tokens = np.int64, ["batch", "tokens"]
    return builder.model({"ids": tokens, "mask": tokens}, {x: ["batch", "tokens", width]})
