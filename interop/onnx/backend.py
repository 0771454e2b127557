"""Treadle behind `onnx.backend`'s interface, which ONNX's conformance tests speak."""

from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.backend import base

from ...errors import UnsupportedError
from ...memory.info import Array
from ...scheduler.blocking import BlockingScheduler
from . import load_onnx
from .model import Engine, OnnxModel


class PreparedModel(base.BackendRep):
    def __init__(
        self, model: OnnxModel, scheduler: BlockingScheduler | None, options: dict[str, Any]
    ) -> None:
        self._model, self._scheduler, self._options = model, scheduler, options

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """`inputs` is a list in the model's order, a dict by name, or the only array."""
        args: Any = [inputs] if isinstance(inputs, dict | np.ndarray) else inputs
        if self._scheduler is None:
            return self._model(*args)
        return self._scheduler.run(self._model, *args, **self._options | kwargs)


class Backend(base.Backend):
    @classmethod
    def prepare(
        cls,
        model: ModelProto,
        device: str = "CPU",
        scheduler: BlockingScheduler | None = None,
        engine: Engine = None,
        **kwargs: Any,
    ) -> PreparedModel:
        """The model runs on `scheduler` with the job options in `kwargs`, or else directly.

        `device` is "CPU" for the pool, or "OPENCL".
        """
        if not cls.supports_device(device):
            raise UnsupportedError(f"device must be 'CPU' or 'OPENCL', not {device!r}")
        if scheduler is None and device != "CPU":
            raise UnsupportedError(f"device {device!r} needs scheduler=, a td.BlockingScheduler")
        return PreparedModel(
            load_onnx(model, engine), scheduler, {"device": device.lower(), **kwargs}
        )

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load_onnx(model, kwargs.get("engine"))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] in ("CPU", "OPENCL")
