"""How a kernel treats the caches: stores are aligned to their lines, and large outputs bypass."""

from .....workloads.fused import Store
from ... import ir
from ...ir import Value
from ..points import Layouts
from ..space import Space
from .vectors import LINE_BYTES, LONGEST_STEP, VectorPoint

#: Work that moves more than this would only flush the caches, so its outputs bypass them.
_BYPASS_BYTES = 24 << 20
#: In a shorter run, a further partial step costs more than aligned stores save.
_SHORTEST_ALIGNED_BYTES = 1024


def exceeds_caches(space: Space) -> bool:
    return space.fused.traffic >= _BYPASS_BYTES


def bypasses(layouts: Layouts) -> Value:
    """Whether outputs bypass the caches. It is an argument, so that all sizes share a build."""
    return layouts.size("bypasses", exceeds_caches(layouts.space)) != 0


def distance_to_line(point: VectorPoint, store: Store, length: Value) -> Value:
    """How many points of a run come before the first that is stored at the start of a line."""
    kernel, space = point.kernel, point.space
    step = store.access.strides[space.along]
    if not 0 < step <= LONGEST_STEP:
        return kernel.as_index(0)
    size = step * space.values[store.value].dtype.itemsize
    even = min(size & -size, LINE_BYTES)
    gap = kernel.as_index(-kernel.address(point.pointer(store)) & LINE_BYTES - 1)
    points = (gap >> even.bit_length() - 1) * pow(size // even, -1, LINE_BYTES)
    is_worth_it = bypasses(point.layouts) | (length * size >= _SHORTEST_ALIGNED_BYTES)
    return ir.select(is_worth_it, points & LINE_BYTES // even - 1, 0)
