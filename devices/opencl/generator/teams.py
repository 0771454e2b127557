"""How a GPU's work-items share a space: the width of a chunk, and the size of a team."""

from ....workloads.fused import Compute
from .code import ceil_divide, power_of_two
from .recipe import Target
from .space import Space

#: Work-items that a compute unit needs in order to hide the latency of memory.
RESIDENT = 2048
#: Elements that a work-item sweeps, unless the device would be idle or the team is at its largest.
_ELEMENTS_EACH = 32
#: Beyond so many additions in a chunk, memory no longer sets the pace, and builds get slow.
_CHUNK_COST = 1000
#: Longer rows are quicker read again from the cache, in packs, than held in registers.
_LONGEST_HELD = 32


def group_size(target: Target) -> int:
    return min(256, power_of_two(target.max_group_size + 1) // 2)


class Teams:
    def __init__(self, space: Space, target: Target) -> None:
        group, length = group_size(target), space.shape[space.along]
        is_short = space.fused.row_length == length <= min(_LONGEST_HELD, group)
        #: Whether each work-item has one chunk, which stays in its registers from pass to pass.
        self.holds_rows = (
            is_short and space.along_row and not space.unrolled and len(space.passes) > 1
        )
        #: Elements in a chunk.
        self.width = 4 if self.holds_rows else _chunk_width(space)
        chunks = ceil_divide(length, self.width)
        self.slots = space.size(space.leading) * (1 if space.along_row else chunks)
        steps = space.size(space.reduced) * (chunks if space.along_row else 1)

        # Neighbouring work-items should together touch whole lines of memory.
        if space.along_row:
            size, largest = max(4, steps * self.width // _ELEMENTS_EACH), group
        else:
            size, largest = steps // _ELEMENTS_EACH, max(1, group // power_of_two(min(chunks, 16)))
        to_fill = ceil_divide(RESIDENT * target.compute_units, self.slots)
        self.size = min(power_of_two(min(max(size, to_fill), steps)), largest)
        if self.holds_rows:
            self.size = power_of_two(chunks)

        spare = RESIDENT * target.compute_units // (self.slots * self.size)
        shares = ceil_divide(steps, self.size) * self.width // _ELEMENTS_EACH
        #: How many parts of each row would keep the device busy.
        self.parts = max(8, min(spare, shares)) if spare >= 3 and shares >= 4 else 1


def _chunk_width(space: Space) -> int:
    moving = [stream for stream in space.streams if stream.access.strides[space.along]]
    # A load that takes two packs costs nothing extra. A store does, unless rows are long.
    wide_stores = any(stream.is_store and stream.dtype.itemsize > 2 for stream in moving)
    narrow = any(stream.dtype.itemsize <= 2 for stream in moving)
    width = 8 if space.along_row or (narrow and not wide_stores) else 4
    values = [space.values[index] for index in space.live]
    cost = sum(value.operation.cost for value in values if isinstance(value, Compute))
    points = space.size(space.unrolled)
    while width > 1 and (width * points > 32 or width * points * cost > _CHUNK_COST):
        width //= 2
    return width
