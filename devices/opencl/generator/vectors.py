"""What Clang is told about the vector loops of a CPU kernel."""

from ....workloads.fused import Compute, Value
from . import host, operations
from .kernel import Kernel
from .space import Space

MASKS = False


class Vectors:
    def __init__(self, kernel: Kernel, space: Space) -> None:
        self._kernel, self._space = kernel, space
        values = [space.values[index] for index in space.live]
        self._possible = all(map(self._vectorises, values))
        widest = max(operations.working(value.dtype).itemsize for value in values)
        self._lanes = host.VECTOR_BYTES // min(widest, 4)
        self._masks = MASKS

    def hint(self, copies: int = 1) -> str:
        """What goes before a loop, so that each turn does `copies` vectors."""
        masks = "enable" if self._masks else "disable"
        return f"VECTORIZE({self._lanes}, {copies}, {masks})" if self._possible else ""

    def sums(self, copies: int) -> str:
        """Among how many separate sums such a loop shares out what it adds."""
        return f"IF_VECTORS({self._lanes * copies})" if self._possible else "1"

    def _vectorises(self, value: Value) -> bool:
        if not isinstance(value, Compute) or not value.operation.opencl:
            return True
        given, arity = self._space.values[value.operands[-1]].dtype, len(value.operands)
        library = self._kernel.library
        return operations.function_of(
            library, value.operation, arity, given, value.dtype
        ).vectorises
