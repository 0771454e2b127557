"""Custom workloads in the IR: calls of a user's CPU function or OpenCL kernel."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from ...errors import UnsupportedError, ValidationError
from ...memory.info import Array, Shape, TensorInfo, as_shape
from .dataflow import SCALARS, Workload
from .hints import Hints

WorkSize: TypeAlias = int | tuple[int, ...] | Callable[..., int | tuple[int, ...]] | None


def _as_work_size(name: str, size: Any, least: int) -> Shape:
    try:
        lengths = as_shape(size)
    except ValidationError:
        lengths = ()
    if not 1 <= len(lengths) <= 3 or min(lengths) < least:
        message = f"{name} must be one to three whole numbers of at least {least}, not {size!r}"
        raise ValidationError(message)
    return lengths


def _require_text(_: object, field: "attrs.Attribute[str]", value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValidationError(f"a kernel's {field.name} must be text, not {value!r}")


@attrs.frozen
class Kernel:
    """The kernel called `name` in OpenCL C `source`.

    It takes the workload's arguments, then its outputs, with arrays dense and in C order. A size
    is an int, a tuple, or a function of the same arguments as `infer`. By default there is one
    work-item for each element of the first output, in groups of the driver's choosing.
    """

    source: str = attrs.field(validator=_require_text, repr=False)
    name: str = attrs.field(validator=_require_text)
    global_size: WorkSize = attrs.field(default=None, kw_only=True)
    local_size: WorkSize = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name, least in (("global_size", 0), ("local_size", 1)):
            size = getattr(self, name)
            if size is not None and not callable(size):
                object.__setattr__(self, name, _as_work_size(name, size, least))

    def sizes(self, arguments: Sequence[Any], first: TensorInfo) -> tuple[Shape, Shape | None]:
        """The global and local size, given the arguments of `infer` and the first output."""
        whole, group = (
            size(*arguments) if callable(size) else size
            for size in (self.global_size, self.local_size)
        )
        whole = _as_work_size("global_size", first.size if whole is None else whole, 0)
        if group is None:
            return whole, None
        group = _as_work_size("local_size", group, 1)
        if len(group) != len(whole) or any(w % g for w, g in zip(whole, group, strict=True)):
            raise ValidationError(f"local_size {group} doesn't divide global_size {whole}")
        return whole, group


@attrs.frozen(eq=False)
class Functions:
    """The user's code behind a workload, with all that it closes over.

    It is passed among a call's scalars, so no cached node, plan or executable keeps it alive.
    """

    infer: Callable[..., Any]
    cpu: Callable[..., object] | None
    #: The kernel with its work sizes, which may be functions.
    opencl: Kernel | None


@attrs.frozen(eq=False)
class Definition:
    """What planning and building need to know about a workload. It holds no user's object."""

    name: str
    has_cpu: bool
    #: The kernel without its work sizes.
    opencl: Kernel | None
    has_sizes: bool
    hints: Hints | None

    @classmethod
    def of(cls, name: str, functions: Functions, hints: Hints | None) -> "Definition":
        kernel = functions.opencl
        bare = kernel and Kernel(kernel.source, kernel.name)
        return cls(name, functions.cpu is not None, bare, kernel != bare, hints)


@attrs.frozen
class TensorArgument:
    #: An index into the node's operands, which are the step's inputs.
    position: int


@attrs.frozen
class ScalarArgument:
    #: An index into `Call.scalars`, where the value is as the user passed it.
    index: int


@attrs.frozen(cache_hash=True)
class Custom(Workload):
    """A call of a custom workload. Its node has no value: `Result` nodes select the outputs."""

    definition: Definition
    #: The index of its `Functions` in `Call.scalars`.
    functions: int
    arguments: tuple[TensorArgument | ScalarArgument, ...]
    input_infos: tuple[TensorInfo, ...]
    output_infos: tuple[TensorInfo, ...]

    reads = (SCALARS,)

    def arrange(self, inputs: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """Interleaves the inputs and the call's scalars in the user's order of arguments."""
        return [
            inputs[each.position] if isinstance(each, TensorArgument) else scalars[each.index]
            for each in self.arguments
        ]

    def work_sizes(self, scalars: Sequence[Any]) -> tuple[Shape, Shape | None]:
        """The global and local size of the OpenCL kernel. This may call the user's functions."""
        arguments = self.arrange(self.input_infos, scalars)
        return scalars[self.functions].opencl.sizes(arguments, self.output_infos[0])

    def run_cpu(
        self, inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]
    ) -> None:
        scalars[self.functions].cpu(*self.arrange(inputs, scalars), *outputs)

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return TensorInfo((0,), np.uint8)

    def evaluate(self, *operands: Any) -> Any:
        if not self.definition.has_cpu:
            raise UnsupportedError(
                f"{self.name} has only an OpenCL kernel: run it on a scheduler, or give it cpu="
            )
        scalars, *arrays = operands
        inputs = [np.asarray(array).view() for array in arrays]
        for array in inputs:
            array.flags.writeable = False
        outputs = [np.zeros(info.shape, info.dtype) for info in self.output_infos]
        self.run_cpu(inputs, outputs, scalars)
        return outputs

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        return math.inf

    def shift_scalars(self, offset: int) -> Workload:
        shifted = tuple(
            ScalarArgument(each.index + offset) if isinstance(each, ScalarArgument) else each
            for each in self.arguments
        )
        return attrs.evolve(self, functions=self.functions + offset, arguments=shifted)

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def built_in(self) -> bool:
        return False

    @property
    def structure(self) -> Hashable:
        return self.definition

    @property
    def traffic(self) -> int:
        return sum(info.nbytes for info in (*self.input_infos, *self.output_infos))

    @property
    def arithmetic(self) -> int:
        return sum(info.size for info in self.output_infos)

    def may_share(self, input: int, output: int) -> bool:
        return False


@attrs.frozen
class Result(Workload):
    """One output of the `Custom` node that is its operand."""

    index: int
    info: TensorInfo

    def infer(self, *operands: TensorInfo) -> TensorInfo:
        return self.info

    def evaluate(self, *operands: Sequence[Array]) -> Array:
        return operands[0][self.index]
