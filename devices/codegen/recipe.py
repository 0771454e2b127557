"""What a schedule hands back: kernels in the loop IR, with their arguments and their sizes."""

from collections.abc import Hashable
from typing import TypeAlias

import attrs
import numpy as np

from ...memory.info import DType
from . import ir
from .symbolic import Symbol, settled
from .target import Target

#: A kernel's private arrays are on a thread's stack, so together they take no more than this.
MAX_PRIVATE_BYTES = 256 << 10


@attrs.frozen
class Pointer:
    """An argument: the address of an operand's first element, aligned to that and no further."""

    #: Counts the step's inputs, then its outputs, then the recipe's scratch memory, which is
    #: aligned to 64 bytes.
    operand: int


@attrs.frozen
class CallScalar:
    """An argument: the bytes of the call's scalar at `index`."""

    index: int


@attrs.frozen(eq=False)
class SizeArgument:
    """An argument that a template computes anew for each workload."""

    kind: type[np.generic]
    size: Symbol

    def item(self) -> int:
        return int(self.size)


Argument: TypeAlias = Pointer | CallScalar | np.generic
#: One that a template may have yet to fill in.
OpenArgument: TypeAlias = Argument | SizeArgument


class KernelFunction(ir.Function):
    """A function together with its arguments, so that the two can't disagree.

    Its text keys the build, so whatever varies from call to call is an argument.
    """

    def __init__(self, target: Target, reach: int) -> None:
        """`reach` bounds every count and position; a GPU uses 32-bit ones where that is enough."""
        is_wide = target.is_cpu or reach >= 2**31 - 2**20
        super().__init__(target, ir.I64 if is_wide else ir.I32)
        self.arguments: list[OpenArgument] = []
        self._shared: dict[Hashable, ir.Value] = {}

    def size(self, value: int) -> ir.Value:
        """A length, stride or offset, as a new argument."""
        return self._sized(value, self.index)

    def number(self, value: int, dtype: DType) -> ir.Value:
        return self._sized(value, ir.Type(dtype))

    def _sized(self, value: int, type_: ir.Type) -> ir.Value:
        kind, size = type_.dtype.type, settled(value)
        self.arguments.append(SizeArgument(kind, size) if type(size) is Symbol else kind(size))
        return self.parameter(type_)

    def scalar(self, index: int, dtype: DType) -> ir.Value:
        """One of the call's scalars, as it is stored."""
        return self._once(CallScalar(index), ir.Type(ir.stored(dtype)))

    def pointer(self, operand: int, dtype: DType, use: Hashable = None) -> ir.Value:
        """Each `use` of an operand has an argument of its own."""
        return self._once(Pointer(operand), ir.Type(ir.stored(dtype), space="global"), use)

    def _once(self, argument: Argument, type_: ir.Type, use: Hashable = None) -> ir.Value:
        if (key := (argument, type_, use)) not in self._shared:
            self.arguments.append(argument)
            self._shared[key] = self.parameter(type_)
        return self._shared[key]


@attrs.frozen(eq=False)
class KernelRun:
    """One run of a kernel over independent tiles: on a GPU, each is a work-group.

    On a CPU, the kernel does those in its `tile_range`. Threads claim ranges as they come, so no
    result may depend on where those end. Priorities and cancellation act between them.
    """

    kernel: KernelFunction
    tiles: int
    #: On a GPU, the work-items in a group.
    group_size: int = 1
    #: On a CPU, about how long one core takes for them all, which decides how many join in.
    seconds: float = 0.0


@attrs.frozen(eq=False)
class Recipe:
    """How to run one workload: each launch starts when the one before has ended."""

    launches: tuple[KernelRun, ...]
    scratch_bytes: int = 0
