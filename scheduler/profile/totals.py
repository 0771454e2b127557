"""Sums over any number of events, in bounded memory."""

import attrs

from ...runtime.metrics import Event
from .names import legible

_MOST_ROWS = 1000
_OTHERS = "(all other workloads)"


@attrs.define
class _Row:
    count: int = 0
    seconds: float = 0.0
    longest: float = 0.0


class Totals:
    """Time by workload, device and kind. Once there are many rows, new names share one."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, str], _Row] = {}

    def add(self, event: Event) -> None:
        key = (event.name, event.device, event.kind)
        if key not in self._rows and len(self._rows) >= _MOST_ROWS:
            key = (_OTHERS, event.device, event.kind)
        row = self._rows.get(key) or self._rows.setdefault(key, _Row())
        seconds = event.end - event.start
        row.count += 1
        row.seconds += seconds
        row.longest = max(row.longest, seconds)

    def table(self) -> list[str]:
        """Its lines, with the row that took longest first."""
        cells = [["workload", "device", "kind", "count", "total ms", "mean ms", "longest ms"]]
        for (name, *where), row in sorted(self._rows.items(), key=lambda item: -item[1].seconds):
            times = (row.seconds, row.seconds / row.count, row.longest)
            figures = [f"{row.count:,}", *(f"{seconds * 1e3:,.3f}" for seconds in times)]
            cells.append([legible(name, 48), *where, *figures])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        layout = "  ".join(f"{{:{a}{w}}}" for a, w in zip("<<<>>>>", widths, strict=True))
        return [layout.format(*line) for line in cells]
