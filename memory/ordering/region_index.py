"""A spatial index of regions, whose search time doesn't grow with their number."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from .region import Region

T = TypeVar("T")


class RegionIndex(Generic[T]):
    """Sets of items by region, in a hierarchy of grids.

    A region shorter than 2**level lies in the grid of that level, in the cell where it starts. So a
    search looks at few cells of each level. The index's owner must guard it.
    """

    def __init__(self) -> None:
        self.grids: dict[Hashable, dict[int, dict[int, dict[Region, set[T]]]]] = {}

    def add(self, region: Region, item: T) -> None:
        level = (region.stop - region.start).bit_length()
        grid = self.grids.setdefault(region.identity, {}).setdefault(level, {})
        grid.setdefault(region.start >> level, {}).setdefault(region, set()).add(item)

    def remove(self, region: Region, item: T | None = None) -> None:
        """Removes an item if it is still there or, given none, all of the region's."""
        level = (region.stop - region.start).bit_length()
        try:
            levels = self.grids[region.identity]
            grid = levels[level]
            cell = grid[region.start >> level]
            items = cell[region]
        except KeyError:
            return
        if item is not None:
            items.discard(item)
            if items:
                return
        del cell[region]
        if not cell:
            del grid[region.start >> level]
            if not grid:
                del levels[level]
                if not levels:
                    del self.grids[region.identity]

    def near(self, region: Region) -> list[tuple[Region, set[T]]]:
        """Every entry that overlaps the region, and some that only lie close to it."""
        found: list[tuple[Region, set[T]]] = []
        for level, grid in self.grids.get(region.identity, {}).items():
            numbers = range((region.start >> level) - 1, ((region.stop - 1) >> level) + 1)
            for number in numbers if len(numbers) <= len(grid) else grid:
                if number in numbers and (cell := grid.get(number)):
                    found.extend(cell.items())
        return found
