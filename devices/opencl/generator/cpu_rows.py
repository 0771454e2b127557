"""Rows that a CPU kernel keeps in arrays: for a later pass, or turned to lie across the lanes.

Along a short row, most of a vector would go to waste, and its lanes would have to be combined. So
neighbouring rows are transposed into a tile, in which each lane has a row of its own.
"""

from collections.abc import Sequence

from ....memory.info import DType
from ....workloads.fused import TINY, Compute, Load, Store
from .code import Scope, Term
from .kernel import ctype
from .points import Coordinate, Point
from .space import Pass, Space, needed
from .vectors import Lanes

#: A later pass recomputes a value that costs fewer additions.
_WORTH_KEEPING = 8
_MOST_KEPT, _KEPT_ELEMENTS = 4, 1 << 15
_FEWEST_TURNED, _LONGEST_TURNED = 32, 63
#: Tiles of about so many elements stay in the first-level cache.
_TILE_ELEMENTS = 2048
#: A tile has at least so many lines. As padding, it keeps them from sharing sets of the cache.
_SQUARE = 16


def turned(space: Space) -> Space | None:
    """The space with its vectors across the rows, if they are short runs and there are many."""
    fused, length = space.fused, space.shape[-1]
    if fused.reduced != 1 or space.cut or fused.joins_parts or not fused.rows:
        return None
    if not TINY < length <= _LONGEST_TURNED or fused.rows[-1] < _FEWEST_TURNED:
        return None
    loads, stores = _tiled_loads(space).values(), _tiled_stores(space)
    fits = (
        0 < len(loads) <= _MOST_KEPT - len(stores)
        and all(load.displacement is None for load in space.loads.values())
        and all(load.access.strides[-1] == 1 for load in loads)
        and all(abs(load.access.strides[-2]) > TINY for load in loads)
        and all(store.access.strides[-2:] == (length, 1) for store in stores)
    )
    return Space(fused, space.operands, along=len(fused.rows) - 1) if fits else None


def widest_kept(space: Space) -> int:
    """How many neighbouring rows can be kept at once: a multiple of 64, or 0 if none are."""
    length = max(space.fused.row_length, _SQUARE)
    if space.is_turned:
        return max(64, _TILE_ELEMENTS // length // 64 * 64)
    is_wanted = space.fused.reduced == 1 and len(space.passes) > 1
    return max(0, _KEPT_ELEMENTS // length - _SQUARE) // 64 * 64 if is_wanted else 0


def pitch_of(space: Space) -> int:
    """How far apart the elements of one row are, where neighbouring rows are kept."""
    return widest_kept(space) + _SQUARE


class Kept:
    """Values that passes share, with an array for each of the unrolled rows."""

    def __init__(self, space: Space, scope: Scope, rows: int) -> None:
        self._space, self._scope, self._rows = space, scope, rows
        self._arrays: dict[int, list[str]] = {}
        if space.along_row:
            fits = space.fused.row_length == space.shape[space.along] <= _KEPT_ELEMENTS
        else:
            fits = widest_kept(space) > 0
        self._wanted = {
            index: self._declare(index)
            for index in (_worth_keeping(space, rows) if fits and not space.cut else ())
        }

    def hold(self, index: int) -> list[str]:
        """Arrays for a value, which the caller fills before the first pass."""
        return self._arrays.setdefault(index, self._declare(index))

    def share(self, pass_: Pass, lanes: Lanes, at: str) -> None:
        """Reads what is kept already, and keeps what this pass is the first to compute."""
        space, scope = self._space, lanes.position.scope
        for index in needed(space.values, space.roots(pass_), space.folds):
            for array, (point,) in zip(self._arrays.get(index, ()), lanes.elements, strict=False):
                point.take(index, f"{array}[{at}]", scope)
        for index in self._new(pass_):
            for array, (point,) in zip(self._wanted[index], lanes.elements, strict=True):
                scope.add(f"{array}[{at}] = {point.value(index)};")

    def finish(self, pass_: Pass) -> None:
        """From now on, what the pass has kept is read."""
        self._arrays |= {index: self._wanted[index] for index in self._new(pass_)}

    def _new(self, pass_: Pass) -> list[int]:
        space = self._space
        computed = needed(space.values, space.roots(pass_), [*space.folds, *self._arrays])
        return [index for index in computed if index in self._wanted]

    def _declare(self, index: int) -> list[str]:
        element = ctype(self._space.values[index].dtype)
        return [self._scope.array(element, _KEPT_ELEMENTS, "kept") for _ in range(self._rows)]


class Tiles:
    """In a turned space, what `count` rows from a `corner` load and store. Otherwise nothing."""

    def __init__(self, scope: Scope, corner: Point, count: Term, pitch: str, kept: Kept) -> None:
        self._scope, self._count, self._pitch = scope, count, pitch
        self._layouts, space = corner.layouts, corner.layouts.space
        self._corner = corner.at({space.first_reduced: Coordinate(None)})
        self.stores = {
            store: scope.array(ctype(space.values[store.value].dtype), _KEPT_ELEMENTS, "tile")
            for store in (_tiled_stores(space) if space.is_turned else ())
        }
        lines = _SQUARE // 2 if space.fused.row_length <= _SQUARE // 2 else _SQUARE
        for index, load in _tiled_loads(space).items() if space.is_turned else ():
            stride = self._layouts.kernel.size(load.access.strides[space.along])
            self._copy(
                "fill_tile", load, load.dtype, stride, *self._into(kept.hold(index)[0]), lines
            )

    def write(self, pass_: Pass, lanes: Lanes, at: str) -> None:
        for store in filter(self.stores.__contains__, pass_.stores):
            value = lanes.elements[0][0].value(store.value)
            lanes.position.scope.add(f"{self.stores[store]}[{at}] = {value};")

    def empty(self) -> None:
        for store, tile in self.stores.items():
            dtype = self._layouts.space.values[store.value].dtype
            self._copy("empty_tile", store, dtype, *self._into(tile))

    def _into(self, tile: str) -> list[object]:
        length = self._layouts.length(self._layouts.space.first_reduced)
        return [self._count, length, tile, self._pitch]

    def _copy(self, function: str, target: Load | Store, dtype: DType, *arguments: object) -> None:
        name, place = f"{function}_{ctype(dtype)}", f"&{self._corner.element(target)}"
        self._scope.add(self._layouts.kernel.call(name, place, *arguments) + ";")


def _tiled_loads(space: Space) -> dict[int, Load]:
    """Those that differ both from row to row and along a row."""
    return {index: load for index, load in space.loads.items() if all(load.access.strides[-2:])}


def _tiled_stores(space: Space) -> list[Store]:
    return [store for store in space.fused.stores if store not in space.row_stores]


def _worth_keeping(space: Space, rows: int) -> list[int]:
    """Costly values that one pass computes and a later one needs."""
    varying, kept = space.fused.varying, list[int]()
    computed: set[int] = set()

    def steps(roots: Sequence[int]) -> list[int]:
        return needed(space.values, roots, [*space.folds, *kept])

    def cost(index: int) -> int:
        values = [space.values[i] for i in steps([index]) if space.first_reduced in varying[i]]
        return sum(value.operation.cost for value in values if isinstance(value, Compute))

    for pass_ in space.passes:
        roots = space.roots(pass_)
        while len(kept) < _MOST_KEPT // rows:
            again = (index for index in reversed(steps(roots)) if index in computed)
            index = next((index for index in again if cost(index) >= _WORTH_KEEPING), None)
            if index is None:
                break
            kept.append(index)
        computed.update(steps(roots))
    return kept
