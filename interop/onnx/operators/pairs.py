"""Products of pairs of bfloat16s, for `precision="bfloat16"`.

Each element of the first half of a product's inner axis is paired with one of the second half.
"""

from typing import Any

import numpy as np

from ....workloads.ir.dataflow import apply
from ....workloads.ir.primitives import Elementwise, MatMul
from ....workloads.reference.elementwise import PAIR
from ....workloads.tracing import Tracer
from ....workloads.tracing.tracer import fresh, node_of

_PAIR = Elementwise(PAIR, np.dtype(np.float32))


def paired(x: Any, axis: int) -> Any:
    low, high = np.split(x, 2, axis)
    return _computed(_PAIR, low, high)


def paired_matmul(a: Any, b: Any) -> Any:
    rank = max(a.ndim, b.ndim)
    a, b = (each.reshape((1,) * (rank - each.ndim) + each.shape) for each in (a, b))
    return _computed(MatMul(is_paired=True), a, b)


def _computed(workload: Elementwise | MatMul, *operands: Any) -> Any:
    if isinstance(operands[0], Tracer):
        return fresh(apply(workload, *map(node_of, operands)))
    return workload.evaluate(*operands)
