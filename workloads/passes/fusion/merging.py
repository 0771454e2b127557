"""Fusing steps that iterate over the same memory, so that it is read once, or never written.

This is what joins the passes of a softmax, the outputs of one pipeline, and a product with the
work that follows it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence

import attrs

from ....memory.info import Shape
from ...ir.steps.fused_step import AffineAccess, Fused, Parameter
from ...ir.steps.geometry import by_stride, coalesce, counting, pick
from ...ir.steps.product_step import Product
from ...ir.steps.program import Step
from ..remapping import Expression, accesses_of, dtypes_of
from .index_maps import Index, IndexSpace, Layout
from .lowering import step_of
from .overwrites import Overwrite
from .thresholds import MAX_BUFFERS, MAX_COLUMN_LENGTH, MAX_PARAMETERS, MAX_ROW_LENGTH, MAX_VALUES

#: How many of a buffer's latest writers, and readers, are tried. It keeps merging linear.
_LOOK_BACK = 3


def merge(steps: Sequence[Step], first_intermediate: int) -> list[Step]:
    schedule = _Schedule(steps, first_intermediate)
    for step in steps:
        schedule.add(step)
    return list(schedule.steps.values())


class _Schedule:
    """The steps so far, keyed by their place: a number that rises in topological order."""

    def __init__(self, steps: Sequence[Step], first_intermediate: int) -> None:
        self.steps: dict[int, Step] = {}
        self._end = 0
        #: No step moves past this place, or it would keep an old version of a tensor alive.
        self._last_overwrite = 0
        self._first_intermediate = first_intermediate
        # Dicts as ordered sets of places.
        self._writers: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._readers: defaultdict[int, dict[int, None]] = defaultdict(dict)
        self._reads_to_come = Counter(buffer for step in steps for buffer in step.inputs)

    def add(self, step: Step) -> None:
        self._end += 1
        self._reads_to_come.subtract(step.inputs)
        if isinstance(step, Overwrite):
            self._last_overwrite = self._end
        elif isinstance(step.workload, Fused):
            for place in self._neighbours(step):
                if self._merge_into(place, step, step.workload):
                    return
        self._put(self._end, step)

    def _neighbours(self, step: Step) -> Iterator[int]:
        """The places of the steps to try merging with: producers, then readers of the same inputs.

        Producers come first, as merging with one saves a write as well as a read.
        """
        seen: set[int] = set()
        for users in self._writers, self._readers:
            places = {
                place
                for buffer in step.inputs
                for place in itertools.islice(reversed(users[buffer]), _LOOK_BACK)
            }
            yield from sorted(places - seen, reverse=True)
            seen |= places

    def _merge_into(self, place: int, step: Step, kernel: Fused) -> bool:
        earlier = self.steps[place]
        must_move = any(each > place for buffer in step.inputs for each in self._writers[buffer])
        if isinstance(earlier, Overwrite) or (must_move and place < self._last_overwrite):
            return False
        if must_move and any(self._readers[buffer] for buffer in earlier.outputs):
            return False
        unread = {
            buffer
            for buffer in earlier.outputs
            if buffer >= self._first_intermediate
            and not (self._reads_to_come[buffer] or self._readers[buffer])
        }
        merged: Fused | Product | None = None
        if isinstance(earlier.workload, Fused):
            merged = _join(earlier.workload, kernel, unread)
        elif isinstance(earlier.workload, Product) and set(earlier.outputs) & set(step.inputs):
            merged = _extend_epilogue(earlier.workload, kernel, unread)
        if merged is None:
            return False
        for buffer in earlier.inputs:
            self._readers[buffer].pop(place, None)
        for buffer in earlier.outputs:
            del self._writers[buffer][place]
        if must_move:
            del self.steps[place]
        self._put(self._end if must_move else place, step_of(merged))
        return True

    def _put(self, place: int, step: Step) -> None:
        self.steps[place] = step
        for buffer in step.inputs:
            self._readers[buffer][place] = None
        for buffer in step.outputs:
            self._writers[buffer][place] = None


def _extend_epilogue(product: Product, kernel: Fused, unread: Container[int]) -> Product | None:
    epilogue = None if kernel.reduced else _join(product.epilogue, kernel, unread)
    if epilogue is None or epilogue.shape != product.shape:
        return None
    return attrs.evolve(product, epilogue=epilogue)


def _join(first: Fused, second: Fused, unread: Container[int]) -> Fused | None:
    """Fuses two kernels, dropping the stores to `unread` buffers. `None` if they can't be fused."""
    anchors = _anchors(first, second)
    alignment = anchors and _align(first, second, *anchors)
    if not anchors or not alignment:
        return None
    shape, reduced, move_first, move_second = alignment

    expression = Expression()
    stores = expression.adopt(first.values, first.stores, move_first, move_first)
    expression.forwarded = {store.access: store.value for store in stores}
    written = {store.access.buffer for store in stores}
    stores = (
        *[store for store in stores if store.access.buffer not in unread],
        *expression.adopt(second.values, second.stores, move_second, move_second),
    )
    joined = Fused(shape, reduced, expression.values, stores, (), ())

    if any(load.access.buffer in written for load in joined.loads) or not _fits(joined):
        return None
    if joined.is_multipass and not (first.is_multipass or second.is_multipass):
        innermost = by_stride(move_first(anchors[0]).strides)[-1]
        longest = MAX_COLUMN_LENGTH if innermost < len(joined.rows) else MAX_ROW_LENGTH
        if joined.row_length > longest:
            return None
    return joined


def _fits(kernel: Fused) -> bool:
    read, written = dtypes_of(kernel.values, kernel.stores)
    return (
        len(kernel.values) + len(kernel.stores) <= MAX_VALUES
        and len(read) + len(written) <= MAX_BUFFERS
        and sum(isinstance(value, Parameter) for value in kernel.values) <= MAX_PARAMETERS
    )


def _anchors(first: Fused, second: Fused) -> tuple[AffineAccess, AffineAccess] | None:
    """An access from each kernel to the same elements, by which their spaces can be aligned.

    It pairs the second kernel's points with the first one's points, or with its rows.
    """
    loads = [load.access for load in second.loads if _is_unbroadcast(second.shape, load.access)]
    candidates = [store.access for store in first.stores] + [load.access for load in first.loads]
    for mine in candidates:
        for theirs in loads:
            if (mine.buffer, mine.offset) != (theirs.buffer, theirs.offset):
                continue
            by_row = not second.reduced and _is_by_row(first, mine)
            covers = by_row or _is_unbroadcast(first.shape, mine)
            if covers and _footprint(first.shape, mine) == _footprint(second.shape, theirs):
                return mine, theirs
    return None


def _is_by_row(kernel: Fused, access: AffineAccess) -> bool:
    return _is_unbroadcast(kernel.rows, access) and not any(access.strides[len(kernel.rows) :])


def _is_unbroadcast(shape: Shape, access: AffineAccess) -> bool:
    """Whether the access is broadcast along none of the leading dimensions in `shape`."""
    return all(stride or length == 1 for length, stride in zip(shape, access.strides, strict=False))


def _footprint(shape: Shape, access: AffineAccess) -> tuple[list[int], tuple[int, ...]]:
    lengths, kept = coalesce(shape, by_stride(access.strides), [access.strides])
    return lengths, pick(access.strides, kept)


def _align(
    first: Fused, second: Fused, mine: AffineAccess, theirs: AffineAccess
) -> (
    tuple[
        Shape, int, Callable[[AffineAccess], AffineAccess], Callable[[AffineAccess], AffineAccess]
    ]
    | None
):
    """A common iteration space: its shape, its reduced dimensions, and each kernel's remapping."""
    space = IndexSpace(first.shape)
    counter = Index(0, counting(first.shape, by_stride(mine.strides)))
    walk = by_stride(theirs.strides)
    their_row = counting(second.shape, range(len(second.rows)))
    moved: dict[tuple[int, ...], tuple[int, ...]] = {}
    for strides in dict.fromkeys([their_row, *[each.strides for each in accesses_of(second)]]):
        index = space.follow(counter, Layout.of(pick(second.shape, walk), 0, pick(strides, walk)))
        if index is None:
            return None
        moved[strides] = index.strides

    my_row = counting(first.shape, range(len(first.rows)))
    reduced_axes = {
        tuple(dimension for dimension, stride in enumerate(space.extend(row)) if not stride)
        for kernel, row in [(first, my_row), (second, moved[their_row])]
        if kernel.reduced
    }
    if len(reduced_axes) > 1:
        return None
    reduced = reduced_axes.pop() if reduced_axes else ()
    order = [*[each for each in range(len(space.lengths)) if each not in reduced], *reduced]

    def move_first(access: AffineAccess) -> AffineAccess:
        return AffineAccess(access.buffer, access.offset, pick(space.extend(access.strides), order))

    def move_second(access: AffineAccess) -> AffineAccess:
        return move_first(AffineAccess(access.buffer, access.offset, moved[access.strides]))

    return pick(space.lengths, order), len(reduced), move_first, move_second
