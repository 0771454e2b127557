"""The unit in which every device's threads take work."""

from collections.abc import Callable
from typing import NamedTuple


class Phase(NamedTuple):
    """Tiles that may run in any order, on any threads. The next phase waits for them all."""

    tiles: int
    run: Callable[[int], object]


NO_PHASE = Phase(0, id)
