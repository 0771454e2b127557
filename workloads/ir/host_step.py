"""Host steps: calls of NumPy's own functions, such as a sort or an FFT, between fused kernels."""

import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import attrs
import numpy as np

from ...memory.info import Array, TensorInfo
from ..reference.numpy_costs import CALL_COST
from .dataflow import Workload
from .extern import Custom

#: NumPy's time for an element, in nanoseconds for each doubling of a row's length.
_ELEMENT_COST = 0.7
_ADDITIONS_A_NANOSECOND = 30


@attrs.frozen(cache_hash=True)
class HostStep(Custom):
    """A NumPy function on arrays whose first axis counts independent rows.

    Its results have that axis too, after any that the function puts in front.
    """

    function: Callable[..., Any]
    #: The pickled keywords, so that they compare exactly: 1 is not 1.0, nor a list a tuple.
    options: bytes
    #: How many axes precede the rows in what the function returns. Outputs have them last.
    leading: int

    reads = ()

    def evaluate(self, *operands: Any) -> Any:
        answer = self.function(*operands, **pickle.loads(self.options))
        results = cast("Sequence[Array]", answer if isinstance(answer, tuple) else (answer,))
        if not self.leading:
            return results
        first, last = range(self.leading), range(-self.leading, 0)
        return [np.moveaxis(result, first, last) for result in results]

    def run_cpu(
        self, inputs: Sequence[Array], outputs: Sequence[Array], scalars: Sequence[Any]
    ) -> None:
        for output, result in zip(outputs, self.evaluate(*inputs), strict=True):
            np.copyto(output, result)

    def cost(self, result: TensorInfo, *operands: TensorInfo) -> float:
        return 10 * CALL_COST + self.arithmetic / _ADDITIONS_A_NANOSECOND

    def shift_scalars(self, offset: int) -> Workload:
        return self

    @property
    def rows(self) -> int:
        return self.input_infos[0].shape[0]

    @property
    def built_in(self) -> bool:
        return True

    @property
    def structure(self) -> Hashable:
        return self.function

    @property
    def arithmetic(self) -> int:
        size, *_ = (info.size for info in self.input_infos)
        _, length, *columns = self.input_infos[0].shape
        each = _ELEMENT_COST * math.log2(length + 1) + length * bool(columns) / 10
        return int(_ADDITIONS_A_NANOSECOND * each * size)
