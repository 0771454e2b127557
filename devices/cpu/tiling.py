"""The shape of a kernel's windows, and the order of NumPy's loops within one."""

import math

from ...memory.info import Strides
from ...workloads.ir.fused_step import Compute, Fused, Load, Position, Reduction
from ...workloads.ir.geometry import by_stride, ceil_divide, counting, touched
from ...workloads.ir.grid import Grid
from ...workloads.reference.numpy_costs import BYTE_COST, SINGLY_COST, element_cost, reduction_cost

#: Around this much is live in a window: small enough to stay in cache, and large enough that
#: each NumPy call outlasts the hand-over of the GIL.
WINDOW_BYTES = 8 << 20
#: In nanoseconds. Priorities and cancellation wait for a window.
WINDOW_TIME = 2_000_000
#: The nanoseconds that waking a thread costs the others, and each of its calls: they share the GIL.
_WAKING, _HANDOVER = 30_000, 4_000

#: An inner loop shorter than this costs NumPy more to enter than to run.
SHORT = 24
#: The least run along the contiguous direction of any operand, so that cache lines are used up.
_RUN = 256
#: A window folds at least so many elements of a row, which keeps the partial results small.
_LEAST_FOLDED = 64


def loop_order(kernel: Fused) -> list[int]:
    """The dimensions from the outermost loop to the innermost."""
    order = _memory_order(kernel)
    # Short dimensions, like a photo's channels, go outside the innermost long one.
    long = [dimension for dimension in order if kernel.shape[dimension] >= SHORT]
    if not order or _folds_dense_data(kernel, order):
        return order
    inner = long[-1] if long else max(reversed(order), key=kernel.shape.__getitem__)
    return [*[dimension for dimension in order if dimension != inner], inner]


def _folds_dense_data(kernel: Fused, order: list[int]) -> bool:
    """Then NumPy merges the loops of the elementwise work, and a fold copes with short ones."""
    if not kernel.reduced or kernel.is_multipass:
        return False
    dense = counting(kernel.shape, order)
    stores = [store for store in kernel.stores if not kernel.is_row_store(store)]
    strides = [each.access.strides for each in (*kernel.loads, *stores)]
    has_positions = any(isinstance(value, Position) for value in kernel.values)
    return not has_positions and all(each == dense or not any(each) for each in strides)


def tile(kernel: Fused, bytes_per_point: int, threads: int) -> Grid:
    shape, size = kernel.shape, math.prod(kernel.shape)
    windows = _window_count(kernel, bytes_per_point, threads)
    if windows == 1:
        return Grid(shape, shape)
    # With fewer than two, joining the parts of a fold would be no less work than the fold.
    points = max(2, ceil_divide(size, windows))

    block = [1] * len(shape)

    def grow(dimension: int, wanted: int) -> None:
        affordable = ceil_divide(points * block[dimension], math.prod(block))
        block[dimension] = max(block[dimension], min(wanted, affordable, shape[dimension]))

    order = _memory_order(kernel)
    reduced = [dimension for dimension in reversed(order) if dimension >= len(kernel.rows)]
    if kernel.is_multipass:
        block[len(kernel.rows) :] = shape[len(kernel.rows) :]
    runs = [by_stride(strides)[::-1] for strides in _large_layouts(kernel)]
    for dimensions, wanted in [(reduced, _LEAST_FOLDED), *[(run, _RUN) for run in runs]]:
        for dimension in dimensions:
            grow(dimension, wanted)
            wanted = ceil_divide(wanted, block[dimension])
    for dimension in reversed(order):
        grow(dimension, shape[dimension])
    return Grid(shape, block)


def _window_count(kernel: Fused, bytes_per_point: int, threads: int) -> int:
    inner = loop_order(kernel)[-1:]
    times = [_time_of(kernel, number, inner) for number in range(len(kernel.values))]
    time = sum(times) + BYTE_COST * kernel.traffic / 4
    # Shared by n threads it takes time / n + n * overhead, which is least at this n.
    overhead = _WAKING + _HANDOVER * sum(map(bool, times))
    useful = max(1, min(threads, round(math.sqrt(time / overhead))))
    needed = ceil_divide(math.prod(kernel.shape) * bytes_per_point, WINDOW_BYTES)
    windows = max(needed, math.ceil(time / WINDOW_TIME), useful)
    return windows + -windows % useful if windows < 4 * useful else windows


def _time_of(kernel: Fused, number: int, inner: list[int]) -> float:
    value = kernel.values[number]
    points = math.prod(kernel.shape[dimension] for dimension in kernel.varying[number])
    if isinstance(value, Compute):
        operand = kernel.values[value.operands[-1]].dtype
        return points * element_cost(value.operation, operand, value.dtype)
    if isinstance(value, Reduction):
        return math.prod(kernel.shape) * reduction_cost(value.dtype)
    if isinstance(value, Load):
        is_strided = any(value.access.strides[each] not in (0, 1) for each in inner)
        return points * SINGLY_COST * (is_strided or value.displacement is not None)
    return 0


def _large_layouts(kernel: Fused) -> list[Strides]:
    """The strides of the accesses that touch the most elements, loads first."""
    accesses = [each.access for each in (*kernel.loads, *kernel.stores)]
    layouts = dict.fromkeys(access.strides for access in accesses)
    most = max(touched(kernel.shape, strides) for strides in layouts)
    return [strides for strides in layouts if touched(kernel.shape, strides) == most]


def _memory_order(kernel: Fused) -> list[int]:
    """The dimensions from the slowest to the fastest, as the main access has them."""
    layouts = _large_layouts(kernel)
    stored = [store.access.strides for store in kernel.stores if store.access.strides in layouts]
    strides = (stored or layouts)[0]
    # Of a sliding window's two dimensions, the longer makes the better inner loop.
    moving = sorted(by_stride(strides), key=lambda each: (-abs(strides[each]), kernel.shape[each]))
    return [*[each for each in range(len(kernel.shape)) if each not in moving], *moving]
