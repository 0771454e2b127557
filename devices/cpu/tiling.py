"""The shape of a kernel's windows, and the order of NumPy's loops within one."""

import math

from ...memory.info import HALF_DTYPES, Strides
from ...workloads.fused import Fused, Load, Value, operands_of
from ...workloads.geometry import by_stride, ceil_divide, touched
from ...workloads.grid import Grid

#: Around this much is live in a window: small enough to stay in cache, and large enough that
#: each NumPy call outlasts the hand-over of the GIL.
WINDOW_BYTES = 4 << 20
#: In additions: about two milliseconds of NumPy.
WINDOW_WORK = 12_000_000
#: Less than this is not worth waking another thread for.
LEAST_WORK = 800_000
#: What a gather or a 16-bit float costs on top, as NumPy takes them one element at a time.
_SLOW_WORK = 12
#: With more threads than this, the GIL is scarcer than cache or arithmetic.
FEW_THREADS = 4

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
    if not order:
        return order
    inner = long[-1] if long else max(reversed(order), key=kernel.shape.__getitem__)
    return [*[dimension for dimension in order if dimension != inner], inner]


def tile(kernel: Fused, bytes_per_point: int, threads: int) -> Grid:
    shape, size = kernel.shape, math.prod(kernel.shape)
    slow = sum(map(_is_slow, kernel.values))
    work = kernel.arithmetic + kernel.traffic // 2 + slow * size * _SLOW_WORK
    room = WINDOW_BYTES * (1 if threads <= FEW_THREADS else 2)
    windows = max(
        ceil_divide(size * bytes_per_point, room),
        ceil_divide(work, WINDOW_WORK),
        min(threads, work // LEAST_WORK),
    )
    if windows <= 1:
        return Grid(shape, shape)
    if windows < 4 * threads and work >= threads * LEAST_WORK:
        windows += -windows % threads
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


def _is_slow(value: Value) -> bool:
    return bool(operands_of(value)) and (isinstance(value, Load) or value.dtype in HALF_DTYPES)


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
    moving = by_stride((stored or layouts)[0])
    return [*[each for each in range(len(kernel.shape)) if each not in moving], *moving]
