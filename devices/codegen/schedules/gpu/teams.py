"""How a GPU's work-items share a space: the width of a chunk, and the size of a team."""

from .....workloads.ir.steps.fused_step import Compute
from .....workloads.ir.steps.geometry import ceil_divide
from ...target import Target
from ..points import power_of_two
from ..space import Space

#: Work-items that a compute unit needs in order to hide the latency of memory.
RESIDENT = 2048
#: Work-items that run in step, and whose accesses coalesce.
WARP = 32
#: Elements that a work-item sweeps, unless the device would be idle or the team is at its largest.
_ELEMENTS_EACH = 32
#: Beyond so many additions in a chunk, memory no longer sets the pace, and builds get slow.
_CHUNK_COST, _REDUCTION_COST = 1000, 7
#: Held rows take a build for each class of lengths, which only so much traffic repays.
_HOLDING_BYTES = 8 << 20
_MOST_HELD = 32


def group_size(target: Target) -> int:
    return min(256, power_of_two(target.max_group_size + 1) // 2)


class Teams:
    def __init__(self, space: Space, target: Target) -> None:
        group, length = group_size(target), space.shape[space.along]
        #: Whether each work-item has one chunk, which stays in its registers from pass to pass.
        self.holds_rows = _is_worth_holding(space, group)
        #: Elements in a chunk, and work-items in a team.
        self.width, self.size = _holders(length, group) if self.holds_rows else (_width(space), 1)
        chunks = ceil_divide(length, self.width)
        if chunks > 8 * WARP and not space.along_row:  # So that no warp has chunks of two forms.
            chunks = WARP * ceil_divide(chunks, WARP)
        #: For each point of the leading axes. The last few may lie beyond the vector axis's end.
        self.abreast = 1 if space.along_row else chunks
        self.slots = space.size(space.leading) * self.abreast
        #: How many parts of each row would keep the device busy.
        self.parts = 1
        if space.has_sweeps and not self.holds_rows:
            self._share_sweeps(space, chunks, group, RESIDENT * target.compute_units)

    def _share_sweeps(self, space: Space, chunks: int, group: int, wanted: int) -> None:
        steps = space.size(space.reduced) * (chunks if space.along_row else 1)
        # Neighbouring work-items should together touch whole lines, unless those are in the cache.
        if space.along_row:
            size, largest = max(4, steps * self.width // _ELEMENTS_EACH), group
        else:
            line = 1 if space.fused.joins_parts else power_of_two(min(chunks, WARP))
            size, largest = steps // _ELEMENTS_EACH, max(1, group // line)
        to_fill = ceil_divide(wanted, self.slots)
        if space.fused.joins_parts:
            to_fill = min(to_fill, ceil_divide(steps, 4))
        self.size = min(power_of_two(min(max(size, to_fill), steps)), largest)

        spare = wanted // (self.slots * self.size)
        shares = ceil_divide(steps, self.size) * self.width // _ELEMENTS_EACH
        if spare >= 3 and shares >= 4:
            # With their loads unrolled only half of them fit at once, and a second round is slow.
            self.parts = max(8, min(spare // 2, shares))


def band_width(space: Space, chunks: int, group: int) -> int:
    """How many chunks of a row one group takes. Its other work-items take those of the next rows.

    A warp to a row keeps a stencil's neighbours in one cache, but may leave too many idle.
    """
    rows = space.size(space.leading)

    def groups(width: int) -> int:
        return ceil_divide(chunks, width) * ceil_divide(rows, group // width)

    narrow, wide = min(WARP, group), min(chunks, group)
    return narrow if groups(narrow) <= 1.1 * groups(wide) else wide


def _is_worth_holding(space: Space, group: int) -> bool:
    fused, length = space.fused, space.shape[space.along]
    is_plain = space.along_row and not (space.unrolled or space.cut or fused.joins_parts)
    if not is_plain or fused.row_length != length or fused.traffic < _HOLDING_BYTES:
        return False
    return length <= _MOST_HELD * group and len(space.passes) > 1


def _holders(length: int, group: int) -> tuple[int, int]:
    """How many elements each work-item holds, and how many work-items hold a row."""
    size = power_of_two(ceil_divide(length, 8))
    size = min(max(4, size if size <= WARP else size // 2), group)
    each = ceil_divide(length, size)
    return 4 * ceil_divide(each, 4) if size <= 2 * WARP else power_of_two(each), size


def _width(space: Space) -> int:
    moving = [stream for stream in space.streams if stream.access.strides[space.along]]
    # A load that takes two packs costs nothing extra. A store does, unless rows are long.
    wide_stores = any(stream.is_store and stream.dtype.itemsize > 2 for stream in moving)
    narrow = any(stream.dtype.itemsize <= 2 for stream in moving)
    # A stencil's loads overlap, so fewer of its bytes are on their way at once.
    is_stencil = len({load.access.buffer for load in space.loads.values()}) < len(space.loads)
    width = 8 if space.along_row or is_stencil or (narrow and not wide_stores) else 4
    if space.along_row and all(stream.dtype.itemsize == 1 for stream in moving):
        width = 16
    return min(width, most_at_once(space, 32))


def most_at_once(space: Space, points: int) -> int:
    """How many steps along the vector axis fit in code for so many points: a power of two."""
    values = [space.values[index] for index in space.live]
    cost = sum(value.operation.cost for value in values if isinstance(value, Compute))
    cost += _REDUCTION_COST * len(space.reductions)
    most = min(points, _CHUNK_COST // max(cost, 1)) // space.size(space.unrolled)
    return max(1, power_of_two(most + 1) // 2)
