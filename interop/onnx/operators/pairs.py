"""Products of pairs of bfloat16s, for `precision="bfloat16"`.

Each element of the first half of a product's inner axis is paired with one of the second half.
"""

import math
from typing import Any

import numpy as np

from ....workloads.functions.sliding_windows import Sliding
from ....workloads.ir.dataflow import apply
from ....workloads.ir.primitives import Elementwise, MatMul
from ....workloads.reference.elementwise import PAIR
from ....workloads.tracing import Tracer
from ....workloads.tracing.tracers.tracer import fresh, node_of

_PAIR = Elementwise(PAIR, np.dtype(np.float32))


def paired(x: Any, axis: int) -> Any:
    low, high = np.split(x, 2, axis)
    return _computed(_PAIR, low, high)


def paired_matmul(a: Any, b: Any) -> Any:
    return _computed(MatMul(is_paired=True), a, b)


def paired_convolution(x: Any, filters: Any, bias: Any, sliding: Sliding) -> Any:
    """Channels come last in `x` and the result. The filters are `(*size, pairs, count)`."""
    pairs, (*size, depth, count) = paired(x, -1), filters.shape
    if any(map(any, sliding.margins)):
        pairs = np.pad(pairs, [(0, 0), *sliding.margins, (0, 0)])
    windows = sliding._replace(margins=()).windows(np.moveaxis(pairs, -1, 1))
    places = len(x), *windows.shape[2 : 2 + len(size)]
    patches = np.moveaxis(windows, 1, -1).reshape(math.prod(places), math.prod(size) * depth)
    result = paired_matmul(patches, filters.reshape(-1, count)).reshape(*places, count)
    return result if bias is None else result + bias


def _computed(workload: Elementwise | MatMul, *operands: Any) -> Any:
    if isinstance(operands[0], Tracer):
        return fresh(apply(workload, *map(node_of, operands)))
    return workload.evaluate(*operands)
