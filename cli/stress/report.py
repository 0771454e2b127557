"""What a stress run found, as a table or as JSON."""

from collections import defaultdict
from typing import Any, NamedTuple

import attrs
from rich.console import Console
from rich.table import Table


class Cell(NamedTuple):
    source: str
    alignment: str
    device: str


@attrs.define
class Tally:
    #: "in place", "copied" or "refused". Buffers of one source may differ.
    handling: set[str] = attrs.field(factory=set[str])
    operations: int = 0
    failures: int = 0


class Fault(NamedTuple):
    message: str
    #: The command that runs the same program again.
    repeat: str


@attrs.define
class Report:
    seed: int
    #: Descriptions, by name.
    devices: dict[str, str]
    cells: defaultdict[Cell, Tally] = attrs.field(factory=lambda: defaultdict[Cell, Tally](Tally))
    operations: int = 0
    seconds: float = 0.0
    leaks: dict[str, int] = attrs.field(
        factory=lambda: dict.fromkeys(["descriptors", "mappings", "threads", "bytes"], 0)
    )
    fault: Fault | None = None

    def as_json(self) -> dict[str, Any]:
        cells = [
            cell._asdict() | attrs.asdict(tally) | {"handling": " or ".join(sorted(tally.handling))}
            for cell, tally in sorted(self.cells.items())
            if tally.operations or tally.failures
        ]
        return {
            "ok": self.fault is None,
            "seed": self.seed,
            "operations": self.operations,
            "seconds": round(self.seconds, 3),
            "devices": self.devices,
            "cells": cells,
            "leaks": self.leaks,
            "failure": self.fault and self.fault._asdict(),
        }

    def print(self, console: Console) -> None:
        table = Table(*Cell._fields, "handling", box=None)
        for heading in "operations", "failures":
            table.add_column(heading, justify="right")
        for row in self.as_json()["cells"]:
            table.add_row(*map(str, row.values()), style="red" if row["failures"] else None)
        console.print(table)
        lines = ["", *(f"{name}: {description}" for name, description in self.devices.items())]
        lines.append("leaked: " + ", ".join(f"{n:,} {what}" for what, n in self.leaks.items()))
        lines.append(f"{self.operations:,} operations in {self.seconds:.1f} s, seed {self.seed}")
        if self.fault is None:
            lines.append("no wrong byte, no leak")
        else:
            lines += [f"FAILED: {self.fault.message}", f"repeat it with: {self.fault.repeat}"]
        console.print("\n".join(lines), markup=False, highlight=False, soft_wrap=True)
