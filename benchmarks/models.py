"""MiniLM through the scheduler, beside ONNX Runtime on the CPU or PyTorch on a GPU.

    python benchmarks/models.py          # needs the `peers` extra; downloads the model
    python benchmarks/models.py --gpu    # needs PyTorch and transformers; downloads nothing

Without CUDA, `--gpu` runs the same work on the CPU, and `--small` makes that brief.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import trio
from timing import describe_machine, median_seconds, print_header, print_row

import treadle as td

CALLERS, CALLS_EACH = 64, 4
SUBJECTS = ["Rain", "My neighbour", "The new engineer", "A flock of geese from the north"]
VERBS = ["ruined", "was delayed by", "never saw", "came back to"]
OBJECTS = ["dinner.", "the old bridge.", "our trip to the coast.", "what was left of the harvest."]
SENTENCES = [" ".join(words) for words in itertools.product(SUBJECTS, VERBS, OBJECTS)]

Rival = Callable[[], Awaitable[Any]]


def awaitable(function: Callable[..., Any], *args: Any) -> Rival:
    async def call() -> Any:
        return function(*args)

    return call


def check(ours: Any, theirs: Any) -> None:
    error = np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs)
    if not error < 1e-4:
        sys.exit(f"the results differ by {error:.2g} of their norm")


async def race(name: str, ours: Rival, theirs: Rival, seconds: float) -> None:
    times = await median_seconds({"ours": ours, "theirs": theirs}, seconds)
    print_row(name, times["ours"] * 1e3, times["theirs"] * 1e3, times["theirs"] / times["ours"])


async def warm_up(s: td.Scheduler, call: Callable[..., Awaitable[Any]]) -> None:
    """Waits for the kernels, which otherwise build meanwhile, and lets placement time its plans."""
    if any(device.name.startswith("opencl") for device in s.devices):
        await call(device="opencl")
    deadline = trio.current_time() + 1
    while trio.current_time() < deadline:
        await call()


async def crowd(embed: Callable[..., Awaitable[Any]], requests: list[Any]) -> list[Any]:
    """Each of the callers asks for several sentences, one after another."""
    results: list[Any] = [None] * (CALLERS * CALLS_EACH)

    async def caller(number: int) -> None:
        for turn in range(CALLS_EACH):
            request = requests[(number + 17 * turn) % len(requests)]
            results[number * CALLS_EACH + turn] = await embed(*request)

    async with trio.open_nursery() as nursery:
        for number in range(CALLERS):
            nursery.start_soon(caller, number)
    return results


async def on_cpu(s: td.Scheduler, parts: list[str], seconds: float) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import embeddings
    import onnxruntime

    path, tokenizer_path = embeddings.find_files()
    model, session = td.load_onnx(path), onnxruntime.InferenceSession(path)
    tokenizer = embeddings.load_tokenizer(tokenizer_path)
    requests = [embeddings.tokenize(tokenizer, sentence) for sentence in SENTENCES]

    def feed(ids: np.ndarray) -> dict[str, np.ndarray]:
        ones = np.ones_like(ids)
        return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}

    print_header("MiniLM", "Treadle, ms", "ONNX Runtime, ms", "speed ratio")
    text, _ = embeddings.tokenize(tokenizer, " ".join(SENTENCES))
    for length in (16, 128) if "single" in parts else ():
        inputs = feed(text[None, :length].copy())
        ours = functools.partial(s.run, model, *inputs.values())
        theirs = awaitable(session.run, None, inputs)
        await warm_up(s, ours)
        check(await ours(), await theirs())
        await race(f"one call, {length} tokens", ours, theirs, seconds)
    if "crowd" not in parts:
        return

    def embed_alone(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        inputs = feed(ids[None, : mask.sum()])  # Alone, it needs no padding.
        return embeddings.pool(session.run(None, inputs)[0], inputs["attention_mask"])[0]

    embed = embeddings.embedding_pipeline(model)

    def ours(**options: Any) -> Awaitable[list[Any]]:
        return crowd(s.batched(embed, **options), requests)

    theirs = functools.partial(
        crowd, functools.partial(trio.to_thread.run_sync, embed_alone), requests
    )
    await warm_up(s, ours)
    check(await ours(), await theirs())
    await race(f"{CALLERS} callers, {CALLS_EACH} short sentences each", ours, theirs, 2 * seconds)


def bert_as_onnx(bert: Any) -> onnx.ModelProto:
    """A transformers `BertModel`, written out by hand, as exporters differ between versions."""
    config, make_node = bert.config, onnx.helper.make_node
    weights = {name: tensor.cpu().numpy() for name, tensor in bert.state_dict().items()}
    nodes: list[onnx.NodeProto] = []

    def node(operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else constant(each) for each in inputs]
        nodes.append(make_node(operator, names, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return node("Constant", value=onnx.numpy_helper.from_array(array))

    def linear(x: str, name: str) -> str:
        return node("Add", node("MatMul", x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])

    def norm(x: str, name: str) -> str:
        scale, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return node("LayerNormalization", x, scale, bias, epsilon=config.layer_norm_eps)

    def residual(x: str, change: str, name: str) -> str:
        return norm(node("Add", linear(change, f"{name}.dense"), x), name)

    def heads(x: str, name: str, order: list[int]) -> str:
        split = node("Reshape", linear(x, name), [0, 0, config.num_attention_heads, -1])
        return node("Transpose", split, perm=order)

    def embedding(kind: str) -> np.ndarray:
        return weights[f"embeddings.{kind}_embeddings.weight"]

    places = node("Slice", embedding("position"), [0], node("Shape", "ids", start=1))
    x = node("Add", node("Gather", embedding("word"), "ids"), embedding("token_type")[0])
    x = norm(node("Add", x, places), "embeddings")
    is_padding = node("Equal", node("Unsqueeze", "mask", [1, 2]), 0)
    scale = (config.hidden_size // config.num_attention_heads) ** -0.5
    for layer in (f"encoder.layer.{number}" for number in range(config.num_hidden_layers)):
        query = heads(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        key = heads(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        value = heads(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        scores = node("Mul", node("MatMul", query, key), scale)
        shares = node("Softmax", node("Add", scores, node("Where", is_padding, -1e30, 0.0)))
        mixed = node("Transpose", node("MatMul", shares, value), perm=[0, 2, 1, 3])
        x = residual(x, node("Reshape", mixed, [0, 0, -1]), f"{layer}.attention.output")
        x = residual(x, node("Gelu", linear(x, f"{layer}.intermediate.dense")), f"{layer}.output")

    declare = onnx.helper.make_tensor_value_info
    inputs = [
        declare(name, onnx.TensorProto.INT64, ["batch", "tokens"]) for name in ("ids", "mask")
    ]
    graph = onnx.helper.make_graph(
        nodes, "bert", inputs, [declare(x, onnx.TensorProto.FLOAT, None)]
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])


async def on_gpu(s: td.Scheduler, is_small: bool, seconds: float) -> None:
    import torch
    from transformers import BertConfig, BertModel

    place = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # No TF32.
    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    bert = BertModel(config, add_pooling_layer=False).eval().to(place)
    model, random = td.load_onnx(bert_as_onnx(bert)), np.random.default_rng(0)
    device = next(each for each in s.devices if each.name.startswith("opencl"))
    run = functools.partial(s.run, device=device.name)

    @torch.inference_mode()
    def eager(ids: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray]:
        ids, mask = (torch.from_numpy(each).to(place) for each in (ids, mask))
        return (bert(input_ids=ids, attention_mask=mask).last_hidden_state.cpu().numpy(),)

    print(f"Treadle on {device.description}; PyTorch {torch.__version__} on {place}")
    print_header("float32", "Treadle, ms", "PyTorch, ms", "speed ratio")
    for shape in (1, 16), (1, 128), (2 if is_small else 32, 128):
        ids = random.integers(config.vocab_size, size=shape)
        mask = np.ones_like(ids)
        mask[1::2, shape[1] * 3 // 4 :] = 0
        ours, theirs = functools.partial(run, model, ids, mask), awaitable(eager, ids, mask)
        check(await ours(), await theirs())
        await race(f"MiniLM, {shape[0]} x {shape[1]} tokens", ours, theirs, seconds)

    side = 512 if is_small else 4096
    factors = random.standard_normal((2, side, side), np.float32)
    a, b = (s.memory.import_(each, copy=True) for each in factors)
    product = s.memory.allocate((side, side), np.float32)
    left, right = torch.from_numpy(factors).to(place)
    expected = torch.empty_like(left)

    def multiply() -> None:
        torch.matmul(left, right, out=expected)
        if place == "cuda":
            torch.cuda.synchronize()

    ours = functools.partial(run, td.pipeline(np.matmul), a, b, out=product)
    await race(f"{side}² product, resident", ours, awaitable(multiply), seconds)
    async with product.map("r") as result:
        check(result, expected.cpu().numpy())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", choices=["single", "crowd"], help="one part of the CPU's")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each rival in each row")
    options = parser.parse_args()
    print(describe_machine())
    async with td.open_scheduler() as s:
        if options.gpu:
            await on_gpu(s, options.small, options.seconds)
        else:
            await on_cpu(
                s, [options.only] if options.only else ["single", "crowd"], options.seconds
            )


if __name__ == "__main__":
    trio.run(main)
