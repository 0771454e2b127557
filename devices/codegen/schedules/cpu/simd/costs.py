"""Estimates of what a fused kernel costs a CPU."""

import math
from collections.abc import Iterable

from ......workloads.ir.steps.fused_step import TINY, Compute, Load, Store
from .... import symbolic
from ....target import Target
from ...space import MemoryStream, Space
from .vectors import LINE_BYTES, LONGEST_STEP, can_mask

#: The bytes that one core moves in a second, if they are at most so many.
_BANDWIDTHS = ((1 << 20, 110e9), (24 << 20, 75e9), (math.inf, 30e9))
#: For each byte of a vector register.
_ADDITIONS_PER_SECOND = 2.2e9
#: For an element that is moved on its own, one that is transposed, and a run along the vector axis.
_GATHER_SECONDS, _TRANSPOSE_SECONDS, _RUN_SECONDS = 0.3e-9, 0.07e-9, 1.0e-9
#: For each point.
_MOST_TRANSPOSED_BYTES = 32


def cost_of(space: Space, indices: Iterable[int]) -> int:
    """Of computing these values at one point, in additions."""
    values = [space.values[index] for index in indices]
    return sum(value.operation.cost if isinstance(value, Compute) else 1 for value in values)


def gathers_of(
    space: Space, target: Target, indices: Iterable[int], stores: Iterable[Store]
) -> int:
    """How many of these values and stores are moved a lane at a time."""
    loads = [space.loads[index] for index in indices if index in space.loads]
    return sum(_is_gathered(space, load) for load in loads) + sum(
        _is_scattered(space, target, store) for store in stores if store not in space.row_stores
    )


def transposed_loads(space: Space) -> dict[int, Load]:
    """The loads that are far apart along the vector axis, but a run across the lines."""
    found: dict[int, Load] = {}
    room = _MOST_TRANSPOSED_BYTES
    for index, load in space.loads.items() if space.across is not None else ():
        strides = load.access.strides
        step = abs(strides[space.leading[-1]])
        span = sum(abs(strides[axis]) * (space.shape[axis] - 1) for axis in space.unrolled)
        is_run = span < step <= TINY < abs(strides[space.along]) and load.displacement is None
        if is_run and (room := room - step * load.dtype.itemsize) >= 0:
            found[index] = load
    return found


def footprint(space: Space) -> int:
    """The bytes that pass through the caches."""
    streams = {(s.access.at_start, s.is_store): s for s in space.streams}.values()
    return symbolic.most(
        sum(_footprint(space, stream) for stream in streams), _displaced_bytes(space)
    )


def seconds_of(space: Space, target: Target, joined: int = 1) -> float:
    """About how long one core takes, if so many lines are `joined` in a run."""
    fused, nbytes, transposed = space.fused, footprint(space), transposed_loads(space).keys()
    gathers = gathers_of(space, target, space.loads.keys() - transposed, fused.stores)
    runs = max(1, len(space.passes)) / (
        space.shape[space.along] * space.size(space.unrolled) * joined
    )
    each = gathers * _GATHER_SECONDS + len(transposed) * _TRANSPOSE_SECONDS + runs * _RUN_SECONDS
    computing = fused.arithmetic / (_ADDITIONS_PER_SECOND * target.vector_bytes)
    return _moving_seconds(nbytes) + computing + each * math.prod(space.shape)


@symbolic.one_step
def _moving_seconds(nbytes: int) -> float:
    return nbytes / next(speed for most, speed in _BANDWIDTHS if nbytes <= most)


def _footprint(space: Space, stream: MemoryStream) -> int:
    """Short gaps count, since whole lines are moved, and overlapping windows count once."""
    nbytes = size = stream.dtype.itemsize
    for stride, length in sorted(zip(map(abs, stream.access.strides), space.shape, strict=True)):
        nbytes += (length - 1) * symbolic.least(stride * size, nbytes + LINE_BYTES)
    return nbytes


def _displaced_bytes(space: Space) -> int:
    """Strides don't say what a gather reaches, so each element counts."""
    return (
        space.fused.traffic if any(e.displacement is not None for e in space.loads.values()) else 0
    )


def _is_gathered(space: Space, load: Load) -> bool:
    if load.displacement is not None and space.along in space.fused.varying[load.displacement]:
        return True
    return abs(load.access.strides[space.along]) > LONGEST_STEP


def _is_scattered(space: Space, target: Target, store: Store) -> bool:
    step, dtype = store.access.strides[space.along], space.values[store.value].dtype
    has_gaps = step > space.size(space.unrolled) * len(space.fused.stores)
    return not 0 < step <= LONGEST_STEP or (has_gaps and not can_mask(target, dtype))
