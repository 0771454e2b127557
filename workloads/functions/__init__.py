"""What NumPy lacks. Each function is written once, for ordinary arrays and pipelines alike."""

from .activations import (
    elu,
    erf,
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    relu,
    sigmoid,
    silu,
    softplus,
)
from .conv_and_pool import avg_pool2d, conv2d, max_pool2d
from .conversions import cast, dequantize, quantize
from .counted_loop import fori_loop
from .image_resize import resize
from .normalizations import layer_norm, log_softmax, rms_norm, softmax

__all__ = [
    "avg_pool2d",
    "cast",
    "conv2d",
    "dequantize",
    "elu",
    "erf",
    "fori_loop",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool2d",
    "quantize",
    "relu",
    "resize",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
