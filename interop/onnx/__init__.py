"""ONNX models as pipelines, with two engines.

`reading` checks the file. ONNX Runtime (`runtime`) serves any shape at once. For Treadle's own
engine, `translation` makes a `network` of `operators` and `bodies`, which `compiled` runs under the
recorder. `model` records a call, with the shapes that `forecast` expects, and `callees` says when a
shape is worth compiling. `stages` cuts up a model that only partly compiles, and `rounding`
rewrites products for `precision=`. `backend` is ONNX's own interface.
"""

import os
from typing import TYPE_CHECKING, Literal

from ...errors import ValidationError
from ..extras import require

if TYPE_CHECKING:
    from onnx import ModelProto

    from .model import OnnxModel


def load_onnx(
    path: "str | os.PathLike[str] | ModelProto",
    engine: Literal["treadle", "onnxruntime"] | None = None,
    precision: Literal["bfloat16", "float16"] | None = None,
) -> "OnnxModel":
    """A model as a pipeline: inputs in the model's order or by name, outputs as a tuple.

    Without an `engine`, ONNX Runtime serves each new shape, and Treadle's own kernels take over
    where they are measured quicker. `precision` lets those kernels round the operands of products,
    where the hardware gains by it.

    It reads the whole file, so on an event loop use `await scheduler.run(td.load_onnx, path)`.
    Raises `UnsupportedError`, naming all that is missing, or `ValidationError` for a bad file.
    """
    if engine not in (None, "treadle", "onnxruntime"):
        raise ValidationError(f"engine must be 'treadle', 'onnxruntime' or None, not {engine!r}")
    if precision not in (None, "bfloat16", "float16"):
        raise ValidationError(f"precision must be 'bfloat16', 'float16' or None, not {precision!r}")
    require("onnx", "onnx")
    from .model import OnnxModel
    from .reading import read_model

    return OnnxModel(read_model(path), engine, precision)
