"""Kernels that loop over no reduced axis: elementwise work, data movement and tiny windows."""

from .....memory.info import Strides
from .....workloads.ir.steps.fused_step import AffineAccess, Load, Position
from .....workloads.ir.steps.geometry import ceil_divide
from ... import ir, symbolic
from ...ir import Value
from ...recipe import KernelRun
from ..points import Layouts, writes_of
from ..reductions import reduce_unrolled
from ..space import Space, needed
from .simd.caches import Caches
from .simd.costs import cost_of
from .simd.runs import Run
from .simd.staging import StagedValues, bytes_of, frontier
from .simd.tiles import Rectangle, SpaceTiles, even_step
from .simd.transposes import Transposer
from .simd.vectors import LINE_BYTES

#: The most columns whose values are staged, and the most bytes of them to a column.
_STAGED_COLUMNS, _STAGED_BYTES = 1024, 32
#: In additions: a division or a root.
_WORTH_STAGING = 5
#: Lines up to so long are joined, if there are at least so many.
_LONGEST_JOINED, _FEWEST_JOINED = 127, 32


def schedule_map(layouts: Layouts) -> KernelRun:
    kernel, space = layouts.kernel, layouts.space
    length, stores = space.shape[space.along], space.fused.stores
    columns, is_joined = _column_values(space)
    #: How many lines make one run.
    joined = 1 << (_STAGED_COLUMNS // length).bit_length() - 1 if is_joined else 1
    transposer, tiling = Transposer(layouts), SpaceTiles(layouts, joined)
    points = tiling.points
    if space.across is not None:
        height, width = transposer.block_shape(points)
    else:
        most = symbolic.least(points, _STAGED_COLUMNS) if columns else points
        width = even_step(length, most, LINE_BYTES)
        width = length if is_joined else width
        height = even_step(tiling.lines, ceil_divide(points, symbolic.least(width, length)), joined)
    stage, known = StagedValues(layouts, _STAGED_COLUMNS), [*columns, *transposer.loads]
    run = Run(layouts, [store.value for store in stores], known, _STAGED_COLUMNS * is_joined)
    caches = Caches(layouts, symbolic.least(width, length), lines=joined)

    with tiling.blocks(height, width) as block:
        each = kernel.size(joined) if is_joined else kernel.as_index(1)
        if columns:
            _stage_columns(block, stage, columns, each)
        transposer.fill(block)
        with kernel.loop(0, block.height, each) as down:
            line, count = block.line(down), block.width
            count = count * ir.lesser(each, block.height - down) if is_joined else count
            head = caches.distance_to_line(line, block.left, count, stores[0])
            for step in run.steps(block.left, count, head):
                rows = step.of(line).rows()
                transposer.restore(rows, block, down, step.offset)
                stage.restore(rows, columns, step.offset)
                elements = [row.elements() for row in rows]
                caches.fetch([each for window in elements for each in window])
                for row, window in zip(rows, elements, strict=True):
                    reduce_unrolled(row, window)
                pairs = zip(rows, elements, strict=True)
                writes = [each for pair in pairs for each in writes_of(*pair, stores)]
                caches.write(writes, run.has_wide_steps)
    caches.fence()
    return tiling.launch()


def _column_values(space: Space) -> tuple[list[int], bool]:
    """The values to compute once for all of a block's lines, and whether to join the lines.

    Short lines that lie end to end are one long run, but for what only varies along them.
    """
    if space.fused.reduced or not space.leading or space.across is not None:
        return [], False
    down, varying = space.leading[-1], space.fused.varying
    roots = [store.value for store in space.fused.stores]
    columns = [index for index in frontier(space, roots, [down]) if space.along in varying[index]]
    if bytes_of(space, columns) * space.size(space.unrolled) > _STAGED_BYTES:
        return [], False

    def is_seamless(strides: Strides) -> bool:
        return strides[down] == strides[space.along] * space.shape[space.along]

    def cost(index: int) -> int:
        steps = needed(space.values, [index])
        return cost_of(space, [step for step in steps if space.along in varying[step]])

    rest = [space.values[index] for index in needed(space.values, roots, columns)]
    maps = [value.access if isinstance(value, Load) else value for value in rest]
    maps = [each for each in maps if isinstance(each, AffineAccess | Position)]
    maps += [store.access for store in space.fused.stores]
    if (
        space.shape[space.along] <= _LONGEST_JOINED
        and space.shape[down] >= _FEWEST_JOINED
        and all(is_seamless(each.strides) for each in maps)
    ):
        return columns, True
    return [index for index in columns if cost(index) >= _WORTH_STAGING], False


def _stage_columns(
    block: Rectangle, stage: StagedValues, columns: list[int], repeats: Value
) -> None:
    """Each repeat overwrites what the one before spilled."""
    layouts, line = block.corner.layouts, block.line(0)
    kernel, lanes = layouts.kernel, Run(layouts, columns).narrow
    with kernel.loop(0, block.width, lanes) as offset:
        point = line.at({layouts.space.along: block.left + offset})
        stage.save(point.spread(lanes, block.width - offset).rows(), columns, offset)
    if repeats.known == 1:
        return
    with (
        kernel.loop(block.width, repeats * block.width, block.width) as start,
        kernel.loop(0, block.width, lanes) as offset,
    ):
        points = line.spread(lanes).rows()
        stage.restore(points, columns, offset)
        stage.save(points, columns, start + offset)
