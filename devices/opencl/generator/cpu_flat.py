"""Short rows that lie end to end, which a CPU takes as one long run.

Only what is broadcast tells such rows apart, so that is first spread out in arrays.
"""

from ....memory.info import Strides
from ....workloads.fused import Position
from .code import Scope, Term, blocks
from .cpu_columns import shared_values
from .cpu_gaps import gaps_of
from .kernel import ctype
from .points import Point
from .space import Space, needed
from .vectors import Vectors

_LONGEST, _FEWEST_ROWS, _MOST_SPREAD = 63, 128, 4
#: A run of so many rows has no tail.
_ROWS = 64
#: A row's one value is spread so many at a time. What spills, the next row overwrites.
_STROKE = 16


def is_flat(space: Space) -> bool:
    if space.fused.reduced or space.unrolled or space.across is not None or not space.leading:
        return False
    spread, axes = _spread_values(space), {space.leading[-1], space.along}
    return (
        space.shape[space.along] <= _LONGEST
        and space.shape[space.leading[-1]] >= _FEWEST_ROWS
        and not any(isinstance(value, Position) for value in space.values)
        and all(load.displacement is None for load in space.loads.values())
        and all(_is_seamless(space, store.access.strides) for store in space.fused.stores)
        and not any(gaps_of(space))
        and len(spread) <= _MOST_SPREAD
        and not any(axes <= space.fused.varying[index] for index in spread)
    )


def write_flat(vectors: Vectors, scope: Scope, point: Point, top: Term, height: Term) -> None:
    """Does `height` whole rows from `top`."""
    space, length = vectors.space, vectors.layouts.length(vectors.space.along)
    axis, capacity = space.leading[-1], _ROWS * _LONGEST + _STROKE
    arrays = {
        index: scope.array(ctype(space.values[index].dtype), capacity, "spread")
        for index in _spread_values(space)
    }
    with blocks(scope, height.text, _ROWS) as (first, rows):
        corner = first.scope.define("Index", f"{top} + {first}", "x")
        for index, array in arrays.items():
            if axis in space.fused.varying[index]:
                _spread_along_rows(point, index, array, corner, rows)
            else:
                _repeat_row(scope, point, index, array)
        start = Term("0", first.scope)
        count = first.scope.define("Index", f"{rows} * {length}", "count")
        row = point.at({axis: corner})
        for lanes in vectors.run(first.scope, [row], start, count, space.fused.stores):
            for index, array in arrays.items():
                lanes.elements[0][0].take(index, f"{array}[{lanes.position}]", lanes.position.scope)


def _repeat_row(scope: Scope, point: Point, index: int, array: str) -> None:
    along = point.layouts.space.along
    length = point.layouts.length(along)
    with scope.loop(0, length, hint="SCALAR") as column:
        value = point.at({along: column}).value(index)
        with column.scope.loop(column, f"{_ROWS} * {length}", length, "SCALAR") as at:
            at.scope.add(f"{array}[{at}] = {value};")


def _spread_along_rows(point: Point, index: int, array: str, top: Term, rows: Term) -> None:
    space = point.layouts.space
    length = point.layouts.length(space.along)
    with top.scope.loop(0, rows, hint="SCALAR") as row:
        down = row.scope.define("Index", f"{top} + {row}", "x")
        value = point.at({space.leading[-1]: down}).value(index)
        with (
            row.scope.loop(0, length, _STROKE, "SCALAR") as at,
            at.scope.loop(0, _STROKE, hint=f"VECTORIZE({_STROKE}, 1)") as lane,
        ):
            lane.scope.add(f"{array}[{row} * {length} + {at} + {lane}] = {value};")


def _is_seamless(space: Space, strides: Strides) -> bool:
    return strides[space.leading[-1]] == strides[space.along] * space.shape[space.along]


def _spread_values(space: Space) -> list[int]:
    shared = shared_values(space)
    rest = needed(space.values, [store.value for store in space.fused.stores], shared)
    loads = {index: space.loads[index].access for index in rest if index in space.loads}
    return shared + [i for i, access in loads.items() if not _is_seamless(space, access.strides)]
