"""The pipelines that the benchmarks time, each written once for NumPy, PyTorch and JAX.

`xp` is the library's `Dialect`. A case's `inputs` make arguments whose largest has `n` elements.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import treadle as td

_random = np.random.default_rng(0)


class Dialect:
    """NumPy's spelling, which JAX shares. Each peer overrides what it has a better call for."""

    def __init__(self, module: Any = np) -> None:
        self.module = module
        self.exp, self.sqrt, self.tanh = module.exp, module.sqrt, module.tanh
        self.where, self.clip, self.tile = module.where, module.clip, module.tile

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def permute(self, x: Any, *axes: int) -> Any:
        return x.transpose(axes)

    def max(self, x: Any, axis: int | tuple[int, ...]) -> Any:
        return x.max(axis)

    def softmax(self, x: Any) -> Any:
        return td.softmax(x)

    def silu(self, x: Any) -> Any:
        return x / (1 + self.exp(-x))

    def layer_norm(self, x: Any, scale: Any, shift: Any) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        return centred / self.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale + shift


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Callable[[int], tuple[np.ndarray, ...]]
    itemsize: int

    def arguments(self, nbytes: int) -> tuple[np.ndarray, ...]:
        return self.inputs(nbytes // self.itemsize)


CASES: dict[str, Case] = {}


def case(inputs: Callable[[int], tuple[np.ndarray, ...]], itemsize: int = 4) -> Callable[..., None]:
    def register(function: Callable[..., Any]) -> None:
        name = function.__name__.replace("_", "-")
        CASES[name] = Case(name, function, inputs, itemsize)

    return register


def floats(*shape: int, dtype: str = "f4") -> np.ndarray:
    return _random.random(shape, dtype) * 4 - 2


def pixels(*shape: int) -> np.ndarray:
    return _random.integers(0, 256, shape, np.uint8)


def rows(n: int, width: int) -> np.ndarray:
    return floats(n // width, width)


def odd_square(n: int) -> np.ndarray:
    side = math.isqrt(n) | 1
    return floats(side, side + 2)


def photos(n: int) -> tuple[np.ndarray, ...]:
    side = min(224, math.isqrt(n // 3))
    mean, deviation = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    return pixels(n // (side * side * 3), side, side, 3), mean, deviation


@case(lambda n: (floats(n),))
def convert(xp, x):
    return xp.cast(x, "float16")


@case(photos, itemsize=1)
def preprocess(xp, frames, mean, deviation):
    x = (xp.cast(frames, "float32") / 255 - mean) / deviation
    return xp.cast(xp.permute(x, 0, 3, 1, 2), "float16")


@case(lambda n: (pixels(n // 16384, 1024), rows(n, 1024)))
def tile_reduce(xp, pattern, weights):
    return (xp.cast(xp.tile(pattern, (16, 1)), "float32") * weights).sum(1)


@case(lambda n: (rows(n, 1024),))
def softmax(xp, x):
    return xp.softmax(x)


@case(lambda n: (floats(n), floats(n)))
def silu(xp, a, b):
    return xp.cast(xp.silu(a * b + 0.5), "float16")


@case(lambda n: (odd_square(n),))
def column_sums(xp, x):
    return x.sum(0)


@case(lambda n: (rows(n, 777),))
def row_maxima(xp, x):
    return xp.max(x, 1)


@case(lambda n: (floats(n - 3), floats(n - 3)))
def squared_error(xp, a, b):
    return ((a - b) ** 2).mean()


@case(lambda n: (rows(n, 768), floats(768), floats(768)))
def layer_norm(xp, x, scale, shift):
    return xp.layer_norm(x, scale, shift)


@case(lambda n: (odd_square(n),))
def transposition(xp, x):
    return xp.permute(x, 1, 0) * 2


@case(lambda n: (odd_square(n),))
def stencil(xp, x):
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


@case(lambda n: (_random.integers(0, 1 << 31, n + 1, np.int32),))
def integer_hash(xp, x):
    x = (x ^ (x >> 15)) * 73244475
    return ((x ^ (x >> 13)) & 0xFFFFFF) % 1009


@case(lambda n: (rows(2 * n, 1030)[::2, 3:-3], floats(1024)))
def strided_rows(xp, x, gain):
    return xp.clip(x * gain + 0.25, 0, 1)


@case(lambda n: (floats(n + 7),))
def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


@case(lambda n: (rows(n, 100),))
def standardise(xp, x):
    centred = x - x.mean(0)
    return centred / xp.sqrt((centred * centred).mean(0))


@case(lambda n: (pixels(n // 1923, 641, 3),), itemsize=1)
def grey_mask(xp, rgb):
    x = xp.cast(rgb, "int32")
    grey = (x[..., 0] * 77 + x[..., 1] * 150 + x[..., 2] * 29) >> 8
    return xp.cast(xp.where(grey > 100, grey, 0), "uint8")


@case(lambda n: (floats(n // 3, 3, dtype="f8"), floats(3, dtype="f8")), itemsize=8)
def distances(xp, points, centre):
    return xp.sqrt(((points - centre) ** 2).sum(1))


@case(lambda n: (rows(n, 10),))
def class_scores(xp, logits):
    return xp.softmax(logits)


@case(lambda n: (rows(n, 1000),))
def best_class(xp, scores):
    return scores.argmax(1)


@case(lambda n: (floats(n // 3136, 56, 56),))
def pooling(xp, maps):
    return xp.max(maps.reshape(-1, 28, 2, 28, 2), (2, 4))


@case(lambda n: (pixels(n // 1443, 481, 3),), itemsize=1)
def portrait(xp, photo):
    return 255 - xp.permute(photo, 1, 0, 2)


@case(lambda n: (floats(200, 64), _random.integers(0, 200, n // 64)))
def embedding(xp, table, tokens):
    return table[tokens] * 8


@case(lambda n: (floats(n // 384, 384, dtype="f8"), floats(384, dtype="f8")), itemsize=8)
def cosines(xp, vectors, query):
    return (vectors * query).sum(1) / xp.sqrt((vectors * vectors).sum(1))


@case(lambda n: (rows(n, 64), floats(32), floats(32)))
def rotary(xp, x, cos, sin):
    a, b = x[:, :32], x[:, 32:]
    return xp.module.concatenate([a * cos - b * sin, a * sin + b * cos], 1)


@case(lambda n: (_random.integers(-30000, 30000, (n // 2, 2), np.int16),), itemsize=2)
def emphasis(xp, stereo):
    mono = xp.cast(stereo, "float32").mean(1) / 32768
    return mono[1:] - 0.97 * mono[:-1]


@case(lambda n: (floats(n // 12544, 16, 28, 28),))
def channel_power(xp, maps):
    return (maps * maps).mean((0, 2, 3))


@case(lambda n: (floats(n + 5),))
def rescale(xp, x):
    return (x - x.min()) / (x.max() - x.min())


#: Five everyday pipelines, at the size in bytes at which they are compared with NumPy alone.
CLASSICS = {
    "convert": 64 << 20,
    "preprocess": 64 * 224 * 224 * 3,
    "tile-reduce": 64 << 20,
    "softmax": 64 << 20,
    "silu": 64 << 20,
}


def pipeline_of(case: Case) -> td.Pipeline[..., Any]:
    dialect = Dialect()
    return td.pipeline(lambda *arrays: case.function(dialect, *arrays))


def check(name: str, result: Any, expected: np.ndarray) -> None:
    """Loose enough for NumPy's own column sums, which drift; the tests hold the tight bounds."""
    result = np.asarray(result)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"{name} gave {result.dtype}{result.shape}")
    sample = slice(None, None, 1 + expected.size // 1_000_003)
    got, wanted = (each.reshape(-1)[sample].astype("f8") for each in (result, expected))
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error <= (2e-3 if expected.dtype.kind == "f" else 0):
        raise AssertionError(f"{name} is wrong: relative error {error:.2g}")
