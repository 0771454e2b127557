"""Short rows that lie end to end, which a CPU takes as one long run.

Only what is broadcast tells such rows apart, so that is first spread out in arrays.
"""

from ....workloads.fused import Load, Position
from .code import Scope, Term, blocks
from .kernel import ctype
from .points import Point
from .space import Space
from .vectors import Vectors

_LONGEST, _FEWEST_ROWS, _MOST_SPREAD = 64, 128, 4
#: With so many rows in a run, it has no tail. A row's one value is spread this many at a time.
_ROWS, _STROKE = 64, 16


def is_flat(space: Space) -> bool:
    if space.fused.reduced or space.unrolled or space.across is not None or not space.leading:
        return False
    spread = _spread_loads(space).values()
    return (
        space.shape[space.along] < _LONGEST
        and space.shape[space.leading[-1]] >= _FEWEST_ROWS
        and not any(isinstance(value, Position) for value in space.values)
        and all(load.displacement is None for load in space.loads.values())
        and all(_is_seamless(space, store.access.strides) for store in space.fused.stores)
        and len(spread) <= _MOST_SPREAD
        and not any(all(_steps(space, load.access.strides)) for load in spread)
    )


def write_flat(vectors: Vectors, scope: Scope, point: Point, top: Term, height: Term) -> None:
    """Does `height` whole rows from `top`."""
    space, length = vectors.space, vectors.layouts.length(vectors.space.along)
    arrays: dict[int, str] = {}
    with blocks(scope, height.text, _ROWS) as (first, rows):
        corner = first.scope.define("Index", f"{top} + {first}", "x")
        for index, load in _spread_loads(space).items():
            arrays[index] = scope.array(ctype(load.dtype), _ROWS * _LONGEST + _STROKE, "spread")
            _spread(point, index, arrays[index], corner, first, rows)
        start = Term("0", first.scope)
        count = first.scope.define("Index", f"{rows} * {length}", "count")
        row = point.at({space.leading[-1]: corner})
        for lanes in vectors.run(first.scope, [row], start, count, space.fused.stores):
            for index, array in arrays.items():
                element = f"{array}[{lanes.position}]"
                lanes.elements[0][0].take(index, element, lanes.position.scope)


def _spread(point: Point, index: int, array: str, corner: Term, first: Term, rows: Term) -> None:
    space, length = point.layouts.space, point.layouts.length(point.layouts.space.along)
    load, scope = space.loads[index], first.scope
    is_repeated = not _steps(space, load.access.strides)[0]
    with scope.loop(0, f"({first} ? 0 : {rows})" if is_repeated else rows, hint="SCALAR") as row:
        down = row.scope.define("Index", f"{corner} + {row}", "x")
        with row.scope.loop(0, length, 1 if is_repeated else _STROKE, "SCALAR") as at:
            value = point.at({space.leading[-1]: down, space.along: at}).value(index)
            place = f"{array} + {row} * {length} + {at}"
            if is_repeated:
                at.scope.add(f"*({place}) = {value};")
            else:
                with at.scope.loop(0, _STROKE, hint=f"VECTORIZE({_STROKE}, 1)") as lane:
                    lane.scope.add(f"({place})[{lane}] = {value};")


def _steps(space: Space, strides: tuple[int, ...]) -> tuple[int, int]:
    """From row to row, and along one."""
    return strides[space.leading[-1]], strides[space.along]


def _is_seamless(space: Space, strides: tuple[int, ...]) -> bool:
    down, along = _steps(space, strides)
    return down == along * space.shape[space.along]


def _spread_loads(space: Space) -> dict[int, Load]:
    loads = space.loads.items()
    return {index: load for index, load in loads if not _is_seamless(space, load.access.strides)}
