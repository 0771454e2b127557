"""`td.workload`: a user's own operation, run alone or called in a pipeline."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import ValidationError
from ..memory.info import Tensor, TensorInfo
from ..runtime.pytree import copy_tree
from .ir.dataflow import Constant, Node, apply
from .ir.extern import Custom, Definition, Functions, Kernel, Result, ScalarArgument, TensorArgument
from .ir.hints import Hints
from .pipeline import OWN_CALL, Pipeline
from .reference.dtypes import native
from .tracing import Tracer
from .tracing.breaking.breaks import attempt
from .tracing.tracers.recording import Recording, active
from .tracing.tracers.tracer import fresh_array, node_of


class UserWorkload(Pipeline[..., Any]):
    """An operation defined with `td.workload`. Called on ordinary arrays, it runs `cpu`."""

    def __init__(self, definition: Definition, functions: Functions) -> None:
        self.name = definition.name
        self._definition, self._functions = definition, functions

    function = OWN_CALL

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            raise ValidationError(f"{self.name} takes arguments by position, not {list(kwargs)}")
        if (recording := active.get()) is None:
            return self._call(None, *args)
        record, plain = (functools.partial(self._call, each) for each in (recording, None))
        return attempt(recording, record, plain, args, {})

    def _call(self, recording: Recording | None, *args: Any) -> Any:
        scalars: list[Any] = [] if recording is None else recording.scalars
        tensors: list[Any] = []
        arguments: list[TensorArgument | ScalarArgument] = []
        for value in args:
            if isinstance(value, Tracer | np.ndarray | Constant | Tensor):
                arguments.append(TensorArgument(len(tensors)))
                tensors.append(self._as_array(value) if recording is None else node_of(value))
            else:
                arguments.append(ScalarArgument(len(scalars)))
                scalars.append(value if recording is None else copy_tree(value, self._check_leaf))
        infos = tuple(
            t.info if isinstance(t, Node) else TensorInfo(t.shape, t.dtype) for t in tensors
        )
        known = self._definition, len(scalars), tuple(arguments), infos
        scalars.append(self._functions)
        outputs, alone = self._infer(Custom(*known, ()), scalars)
        use = Custom(*known, outputs)
        if recording is None:
            results = use.evaluate(scalars, *tensors)
        else:
            for info in outputs:
                recording.require_dtype(info.dtype)
            node = apply(use, *tensors)
            results = [fresh_array(apply(Result(*each), node)) for each in enumerate(outputs)]
        return results[0] if alone else tuple(results)

    def __reduce__(self) -> tuple[Any, ...]:
        return UserWorkload, (self._definition, self._functions)

    def __repr__(self) -> str:
        return f"<workload {self.name}>"

    def _as_array(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            raise ValidationError(f"only a scheduler can run {self.name} on handles or jobs")
        array = value.array if isinstance(value, Constant) else np.asarray(value)
        return array.astype(native(array.dtype), copy=False)

    def _check_leaf(self, value: Any) -> Any:
        if isinstance(value, Tracer):
            value.recording.refuse(f"it passes arrays to {self.name} inside a container")
        return value

    def _infer(self, use: Custom, scalars: Sequence[Any]) -> tuple[tuple[TensorInfo, ...], bool]:
        """Calls the user's `infer`: the outputs' types, and whether it gave one without a tuple."""
        answer: Any = self._functions.infer(*use.arrange(use.input_infos, scalars))
        outputs: tuple[Any, ...] = tuple(answer) if type(answer) in (tuple, list) else (answer,)
        if not outputs or not all(isinstance(info, TensorInfo) for info in outputs):
            raise ValidationError(
                f"{self.name}: infer must return a td.TensorInfo or a tuple of them, not {answer!r}"
            )
        if self._definition.hints is not None:
            self._definition.hints.axes(outputs[0].ndim)
        if self._functions.opencl is not None:
            self._functions.opencl.sizes(use.arrange(use.input_infos, scalars), outputs[0])
        return outputs, isinstance(answer, TensorInfo)


def workload(
    *,
    infer: Callable[..., TensorInfo | Sequence[TensorInfo]],
    cpu: Callable[..., object] | None = None,
    opencl: Kernel | None = None,
    hints: Hints | None = None,
    name: str | None = None,
) -> UserWorkload:
    """Defines an operation of your own. One of `cpu` and `opencl` is enough.

    `infer` maps the arguments, with a `TensorInfo` for each array, to the outputs' `TensorInfo`.
    `cpu(*arguments, *outputs)` fills the outputs, and `opencl` takes the same in the same order.
    `hints` lets the CPU pool split the work into tiles.
    """
    _require("infer", infer, "a function", callable(infer))
    _require("cpu", cpu, "a function", cpu is None or callable(cpu))
    _require(
        "opencl", opencl, "a td.Kernel(source, name)", opencl is None or type(opencl) is Kernel
    )
    _require("hints", hints, "a td.Hints", hints is None or type(hints) is Hints)
    if cpu is None and opencl is None:
        raise ValidationError("a workload needs an implementation: give cpu=, opencl= or both")
    name = name or (opencl.name if opencl else getattr(cpu, "__name__", "workload"))
    functions = Functions(infer, cpu, opencl)
    return UserWorkload(Definition.of(str(name), functions, hints), functions)


def _require(option: str, value: object, wanted: str, fits: bool) -> None:
    if not fits:
        raise ValidationError(f"{option} must be {wanted}, not {value!r}")
