"""ONNX models as pipelines.

`reading` checks the file, `translation` turns it into a `network` of `operators` and `bodies`, and
`model` runs that under the recorder, once for each shape. `backend` is ONNX's own interface.
"""

import os
from typing import TYPE_CHECKING

from ..extras import require

if TYPE_CHECKING:
    from onnx import ModelProto

    from .model import OnnxModel


def load_onnx(path: "str | os.PathLike[str] | ModelProto") -> "OnnxModel":
    """A model as a pipeline: inputs in the model's order or by name, outputs as a tuple.

    It reads the whole file, so on an event loop use `await scheduler.run(td.load_onnx, path)`.
    Raises `UnsupportedError`, naming all that is missing, or `ValidationError` for a bad file.
    """
    require("onnx", "onnx")
    from . import bodies  # noqa: F401  # pyright: ignore[reportUnusedImport]
    from .model import OnnxModel
    from .reading import read_model
    from .translation import translate_model

    name, model = read_model(path)
    return OnnxModel(name, *translate_model(name, model))
