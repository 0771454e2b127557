"""ONNX models through the scheduler, beside ONNX Runtime on the CPU or PyTorch on a GPU.

    python benchmarks/models.py [PART ...]  # needs the `peers` extra; downloads MiniLM
    python benchmarks/models.py --gpu       # needs PyTorch and transformers; downloads nothing

Without CUDA, `--gpu` runs the same work on the CPU, and `--small` makes that brief.
"""

import argparse
import functools
import gc
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import networks
import numpy as np
import onnx
import trio
from timing import describe_machine, median_seconds, print_header, print_row

import treadle as td
from treadle.interop.onnx.runtime import onnxruntime  # without its telemetry

CALLERS = 32
#: For so many seconds after a run, ONNX Runtime's threads keep their cores busy by default.
POLLING = 0.06
RANDOM = np.random.default_rng(0)

Rival = Callable[[], Awaitable[Any]]


def awaitable(function: Callable[..., Any], *args: Any) -> Rival:
    async def call() -> Any:
        return function(*args)

    return call


def distance(ours: Any, theirs: Any) -> float:
    return float(np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs))


def check(ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
    error = distance(ours, theirs)
    if not error < tolerance:
        sys.exit(f"the results differ by {error:.2g} of their norm")


async def race(name: str, ours: Rival, theirs: Rival, seconds: float) -> None:
    times = await median_seconds({"ours": ours, "theirs": theirs}, seconds)
    print_row(name, times["ours"] * 1e3, times["theirs"] * 1e3, times["theirs"] / times["ours"])


def minilm(file: str = "model") -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"))


def tokens(length: int, rows: int = 1) -> list[np.ndarray]:
    ids = RANDOM.integers(1000, 30_000, (rows, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def normal(*shape: int) -> list[np.ndarray]:
    return [RANDOM.standard_normal(shape, np.float32)]


MODELS = {
    "MiniLM, 16 tokens": (minilm, tokens(16)),
    "MiniLM, 128 tokens": (minilm, tokens(128)),
    "int8 MiniLM, 128 tokens": (functools.partial(minilm, "model_quantized"), tokens(128)),
    "four convolutions": (networks.convolutions, normal(1, 64, 56, 56)),
    "ResNet-18": (functools.partial(networks.resnet, 18), normal(1, 3, 224, 224)),
    "ResNet-50": (functools.partial(networks.resnet, 50), normal(1, 3, 224, 224)),
    "TopK, 500 of 30,000": (networks.top_k, normal(1, 30_000)),
}


def alone(model: onnx.ModelProto) -> Callable[..., Any]:
    """ONNX Runtime with its default options."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


async def warm_up(call: Rival, seconds: float) -> None:
    deadline = trio.current_time() + seconds
    while trio.current_time() < deadline:
        await call()


async def warm_shapes(s: td.Scheduler, names: Iterable[str], seconds: float) -> None:
    print_header(
        "one warm call, ms", "default", "treadle", "ONNX Runtime", "in a thread", "speed ratio"
    )
    for name in names:
        make, inputs = MODELS[name]
        proto = make()
        default, own = (td.load_onnx(proto, engine) for engine in (None, "treadle"))
        session = alone(proto)
        rivals = {
            "own": functools.partial(s.run, own, *inputs, device="cpu"),
            "default": functools.partial(s.run, default, *inputs),
            "theirs": awaitable(session, *inputs),
            "thread": functools.partial(trio.to_thread.run_sync, session, *inputs),
        }
        await rivals["own"]()
        await warm_up(rivals["default"], 1.5)
        check(await rivals["default"](), await rivals["theirs"](), 0.05 if "int8" in name else 1e-4)
        ms = {
            key: 1e3 * x
            for key, x in (await median_seconds(rivals, seconds, 6, rest=POLLING)).items()
        }
        ratio = ms["theirs"] / ms["default"]
        print_row(name, ms["default"], ms["own"], ms["theirs"], ms["thread"], ratio)


async def rounded(s: td.Scheduler, names: Iterable[str], seconds: float) -> None:
    print_header('precision="bfloat16", ms', "default", "ONNX Runtime", "speed ratio", "error")
    for name in names:
        make, inputs = MODELS[name]
        proto = make()
        ours = functools.partial(s.run, td.load_onnx(proto, precision="bfloat16"), *inputs)
        rivals = {"ours": ours, "theirs": awaitable(alone(proto), *inputs)}
        await warm_up(ours, 3)
        times = await median_seconds(rivals, seconds, 6, rest=POLLING)
        mine, other = 1e3 * times["ours"], 1e3 * times["theirs"]
        print_row(name, mine, other, other / mine, distance(await ours(), await rivals["theirs"]()))


async def timed(work: Rival) -> tuple[float, float]:
    """Its milliseconds, and the event loop's longest lag meanwhile."""
    lags = [0.0]

    async def watch() -> None:
        while True:
            due = time.perf_counter() + 0.005
            await trio.sleep(0.005)
            lags.append(time.perf_counter() - due)

    gc.collect()
    await trio.sleep(POLLING)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        taken = await milliseconds(work)
        nursery.cancel_scope.cancel()
    return taken, 1e3 * max(lags)


async def new_shapes(s: td.Scheduler) -> None:
    async def sentences(run: Callable[..., Awaitable[Any]], turn: int) -> None:
        for length in range(5 + turn, 155, 5):
            await run(*tokens(length))

    async def generate(run: Callable[..., Awaitable[Any]], turn: int) -> None:
        state = normal(1, 1, 768) + normal(1, 12, 1 + 30 * turn, 64) * 12
        for _ in range(30):
            state = await run(*state)

    print_header("30 new shapes, ms", "default", "ONNX Runtime", "speed ratio", "longest loop lag")
    for name, proto, work in [
        ("MiniLM, 5 to 154 tokens", minilm(), sentences),
        ("a decoder with a growing cache", networks.decoder(), generate),
    ]:
        ours, session = functools.partial(s.run, td.load_onnx(proto)), alone(proto)

        async def theirs(*inputs: Any, session: Any = session) -> Any:
            return session(*inputs)

        turns = [
            [await timed(functools.partial(work, run, turn)) for run in (ours, theirs)]
            for turn in range(5)
        ]
        (mine, _), (other, _) = np.median(turns, axis=0).tolist()
        print_row(name, mine, other, other / mine, max(turn[0][1] for turn in turns))


async def first_calls(s: td.Scheduler, named: str) -> None:
    """What a shape costs the first time, once the kernels are built."""

    @td.pipeline
    def ten_operations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        a = x * 2 + y
        b = np.exp(-a * a)
        return np.maximum(b / b.sum(axis=1, keepdims=True) - y, 0).mean(axis=0)

    print_header("a new shape, ms", "first call", "second call")
    for name, work, inputs in [
        ("ten operations", ten_operations, lambda length: normal(length, 64) * 2),
        ("MiniLM", td.load_onnx(networks.minilm()), lambda length: tokens(length)[:2]),
    ]:
        for device in None, named:
            times = []
            for args in map(inputs, range(33, 64, 2) if device else range(32, 64, 2)):
                call = functools.partial(s.run, work, *args, device=device)
                times.append([await milliseconds(call), await milliseconds(call)])
            print_row(f"{name}, device={device!r}", *np.median(times[4:], axis=0).tolist())


async def milliseconds(call: Rival) -> float:
    start = time.perf_counter()
    await call()
    return 1e3 * (time.perf_counter() - start)


async def rate(call: Rival, seconds: float) -> float:
    """The calls a second, of callers who each wait for one answer before they ask for the next."""
    count, start = 0, trio.current_time()

    async def caller() -> None:
        nonlocal count
        while trio.current_time() < start + seconds:
            await call()
            count += 1

    async with trio.open_nursery() as nursery:
        for _ in range(CALLERS):
            nursery.start_soon(caller)
    return count / (trio.current_time() - start)


async def service(s: td.Scheduler) -> None:
    proto, photo = networks.resnet(18), RANDOM.integers(256, size=(224, 224, 3), dtype=np.uint8)

    def classify(model: Callable[..., Any], photos: np.ndarray) -> np.ndarray:
        planes = (photos.transpose(0, 3, 1, 2).astype(np.float32) / 255 - 0.45) / 0.225
        return td.softmax(model(planes)[0])

    batched = s.batched(td.pipeline(functools.partial(classify, td.load_onnx(proto))))
    ours = functools.partial(batched, photo)
    theirs = functools.partial(trio.to_thread.run_sync, classify, alone(proto), photo[None])
    print_header(f"ResNet-18, {CALLERS} callers, photos/s", "batched", "to_thread", "speed ratio")
    for name in "the first 15 s", "warm":
        turns = [[await rate(ours, 5), await rate(theirs, 2)] for _ in range(3)]
        mine, other = np.mean(turns, axis=0).tolist()
        print_row(name, mine, other, mine / other)
    check(await ours(), (await theirs())[0])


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
    state = {name: tensor.cpu().numpy() for name, tensor in bert.state_dict().items()}
    model, random = td.load_onnx(networks.minilm(state)), RANDOM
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
    parser.add_argument("parts", nargs="*", help="any of: warm, shapes, first, service, precision")
    parser.add_argument("--device", default="cpu", help="the one that `first` names")
    parser.add_argument("--only", default="", help="the warm models whose names contain this")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each rival in each row")
    options = parser.parse_args()
    print(describe_machine())
    async with td.open_scheduler() as s:
        if options.gpu:
            await on_gpu(s, options.small, options.seconds)
            return
        parts = options.parts or ["warm", "shapes", "first", "service", "precision"]
        if "warm" in parts:
            await warm_shapes(s, [x for x in MODELS if options.only in x], options.seconds)
        if "shapes" in parts:
            await new_shapes(s)
        if "first" in parts:
            await first_calls(s, options.device)
        if "service" in parts:
            await service(s)
        if "precision" in parts:
            names = [x for x in MODELS if options.only in x and x.startswith(("MiniLM", "ResNet"))]
            await rounded(s, names, options.seconds)


if __name__ == "__main__":
    trio.run(main)
