"""The schedule for CPU devices: each work-item takes some tiles, in long vector loops.

A tile is a stretch of the vector axis by a stretch of the next axis out.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ....workloads.fused import Fused, Load
from ....workloads.geometry import ceil_divide
from .code import Scope, Term, power_of_two, unravel
from .cpu_columns import WIDEST_SHARED, share, shared_values
from .cpu_flat import is_flat, write_flat
from .cpu_folds import AcrossRows, AlongRows, widest_columns
from .cpu_memory import exceeds_caches
from .cpu_rows import turned, widest_kept
from .folds import fold_unrolled
from .kernel import Kernel, ctype
from .points import Layouts, Point
from .recipe import Launch, Recipe, Target
from .space import Operands, Space
from .splitting import in_two_stages
from .vectors import Vectors

# What one core does in a microsecond, roughly.
_BYTES_PER_MICROSECOND = 16_000
_ADDITIONS_PER_MICROSECOND = 50_000
_ITEM_MICROSECONDS = 40
#: By those estimates, which a recent processor beats by half.
_LAUNCH_MICROSECONDS = 1000
#: Rows are split in parts if a tile would take longer.
_LONGEST_TILE_MICROSECONDS = 250
#: Tiles for each core, at least, so that the cores finish together.
_TILES_EACH = 4
#: Work-items for each core, in every launch: PoCL can abort if two of unlike sizes overlap.
_ITEMS_EACH = 16

_SECOND_LEVEL_CACHE_BYTES = 256 << 10
#: The width and height of a transposed tile. Memory needs longer runs than the caches do.
_SMALL_TILE, _LARGE_TILE = (256, 64), (1024, 128)
_MOST_TRANSPOSED = 3
#: It keeps a tile's rows from competing for the same sets of the cache.
_PADDING = 16


class _Span(NamedTuple):
    start: Term
    length: Term


def microseconds(traffic: float, arithmetic: float) -> float:
    """About how long one core takes."""
    return traffic / _BYTES_PER_MICROSECOND + arithmetic / _ADDITIONS_PER_MICROSECOND


def share_out(kernel: Kernel, units: int, duration: float) -> tuple[Launch, ...]:
    """Divides work that would take one core `duration` microseconds into items and launches."""
    cores = kernel.target.compute_units
    launches = math.ceil(duration / (_LAUNCH_MICROSECONDS * cores))
    per_launch = cores * ceil_divide(units, launches * cores)
    return kernel.launches(units, _ITEMS_EACH * cores, per_launch)


def generate(fused: Fused, operands: Operands, target: Target) -> Recipe:
    space = Space(fused, operands)
    if space.can_split:
        tiles, wanted = space.size(space.leading), _TILES_EACH * target.compute_units
        if not space.along_row:
            tiles *= ceil_divide(space.shape[space.along], widest_columns(space))
        tile = microseconds(fused.traffic, fused.arithmetic) / tiles
        if tile > (2 * _ITEM_MICROSECONDS if tiles < wanted else _LONGEST_TILE_MICROSECONDS):
            parts = max(wanted, int(2 * tile / _LONGEST_TILE_MICROSECONDS))
            return in_two_stages(space, parts, lambda stage: schedule(stage, target))
    return Recipe((schedule(space, target),))


def schedule(space: Space, target: Target) -> tuple[Launch, ...]:
    space = turned(space) or space
    kernel = Kernel(target, space.reach)
    duration = microseconds(space.fused.traffic, space.fused.arithmetic)
    steps = _tile_steps(space, duration, target.compute_units)
    vectors = Vectors(
        Layouts(kernel, space), steps.get(space.along, space.shape[space.along]), is_flat(space)
    )
    axes = space.leading if space.along_row else [*space.leading, space.along]
    counts = [ceil_divide(space.shape[axis], steps.get(axis, 1)) for axis in axes]

    with kernel.body.loop("first", "last") as unit:
        scope, point, spans = unit.scope, Point(vectors.layouts), dict[int, _Span]()
        for axis, at in zip(axes, unravel(unit, list(map(kernel.size, counts))), strict=True):
            if axis in steps:
                step = kernel.size(steps[axis])
                start = scope.define("Index", f"{at} * {step}", "start")
                rest = f"{vectors.layouts.length(axis)} - {start}"
                spans[axis] = _Span(
                    start, scope.define("Index", f"LESSER({step}, {rest})", "count")
                )
            else:
                point = point.at({axis: at})
        _write_tile(vectors, scope, point, spans)
    vectors.close()
    return share_out(kernel, math.prod(counts), duration)


def _tile_steps(space: Space, duration: float, cores: int) -> dict[int, int]:
    """A tile's lengths, on the axes where it is more than a point."""
    if space.across is not None:
        width, height = _transposed_tile(space, exceeds_caches(space))
        return {space.along: width, space.across: height}
    tiles = max(duration / _ITEM_MICROSECONDS, _TILES_EACH * cores)
    length = 1 if space.along_row else space.shape[space.along]
    all_rows = space.size(space.leading) * length
    rows = math.ceil(all_rows / tiles)
    steps = {axis: max(1, rows // length) for axis in space.leading[-1:]}
    if space.along_row:
        return steps
    each_core = max(512, all_rows // cores)
    width = min(widest_columns(space), each_core) if space.has_sweeps else max(1024, rows)
    if shared_values(space):
        width = min(width, WIDEST_SHARED)
        steps[space.leading[-1]] = max(1, rows // min(width, length))
    if space.has_sweeps and len(space.passes) > 1:
        cached = _SECOND_LEVEL_CACHE_BYTES * all_rows // space.fused.traffic
        width = min(width, max(64, min(cached, rows) // 64 * 64))
    width = min(width, widest_kept(space) or width)
    # Equal stretches of whole vectors.
    return steps | {space.along: 64 * ceil_divide(length, 64 * ceil_divide(length, width))}


def _transposed_loads(space: Space) -> list[tuple[int, Load]]:
    return list(space.transposed_loads.items())[:_MOST_TRANSPOSED]


def _transposed_tile(space: Space, is_large: bool) -> tuple[int, int]:
    width, height = _LARGE_TILE if is_large else _SMALL_TILE
    size = sum(load.dtype.itemsize for _, load in _transposed_loads(space))
    # Without a copy in a tile, each step along it keeps a line of the cache in use.
    if not size:
        return 64, _LARGE_TILE[1]
    return max(_SMALL_TILE[0], width // power_of_two(ceil_divide(size, 4))), height


def _write_tile(vectors: Vectors, scope: Scope, point: Point, spans: Mapping[int, _Span]) -> None:
    space = vectors.space
    if space.along_row:
        lone_row = _Span(Term("0", scope), Term("1", scope))
        rows = spans[space.leading[-1]] if space.leading else lone_row
        AlongRows(vectors, scope, point.rows()).write(*rows)
    elif not space.leading:
        _write_line(vectors, scope, point, spans[space.along], {})
    elif is_flat(space):
        write_flat(vectors, scope, point, *spans[space.leading[-1]])
    else:
        _write_lines(vectors, scope, point, spans)


def _write_lines(vectors: Vectors, scope: Scope, point: Point, spans: Mapping[int, _Span]) -> None:
    space = vectors.space
    pitch = vectors.kernel.size(_transposed_tile(space, exceeds_caches(space))[0] + _PADDING)
    tiles = _transpose(scope, point, spans, pitch)
    shared = share(vectors, scope, point, *spans[space.along])
    top, height = spans[space.leading[-1]]
    with scope.loop(0, height) as down:
        point = point.at({space.leading[-1]: down.scope.define("Index", f"{top} + {down}", "x")})
        lines = {index: f"({tile} + {down} * {pitch})" for index, tile in tiles.items()}
        _write_line(vectors, down.scope, point, spans[space.along], shared | lines)


def _write_line(
    vectors: Vectors, scope: Scope, point: Point, span: _Span, staged: Mapping[int, str]
) -> None:
    """A `span` of neighbouring rows. Some values may be `staged` in arrays."""
    if vectors.space.has_sweeps:
        AcrossRows(vectors, scope, point.rows(), *span).write()
    else:
        for lanes in vectors.run(scope, point.rows(), *span, vectors.space.fused.stores):
            for row, elements in zip(lanes.rows, lanes.elements, strict=True):
                for index, line in staged.items():
                    elements[0].take(index, f"{line}[{lanes.position}]", lanes.position.scope)
                fold_unrolled(row, elements)


def _transpose(
    scope: Scope, point: Point, spans: Mapping[int, _Span], pitch: str
) -> dict[int, str]:
    """Copies far-flung loads into arrays, where they lie along the vector axis."""
    kernel, space = point.layouts.kernel, point.layouts.space
    corner = point.at({axis: span.start for axis, span in spans.items()})
    tiles: dict[int, str] = {}
    width, height = _transposed_tile(space, is_large=True)
    for index, load in _transposed_loads(space):
        tiles[index] = scope.array(ctype(load.dtype), height * (width + _PADDING), "tile")
        stride = kernel.size(load.access.strides[space.along])
        lengths = [spans[axis].length for axis in (space.along, space.leading[-1])]
        arguments = [f"&{corner.element(load)}", stride, *lengths, tiles[index], pitch, 16]
        scope.add(kernel.call(f"fill_tile_{ctype(load.dtype)}", *arguments) + ";")
    return tiles
