"""What each stage of a stream has done, and which one holds the stream back."""

import threading
from collections.abc import Iterable, Iterator, Mapping

import attrs


@attrs.frozen
class StageStats:
    """One stage's counts, and its times in seconds summed over the items."""

    name: str
    #: Those that have left it, and those of them that failed there.
    items: int
    failed: int
    retries: int
    #: For its turn, a slot and a worker, and while its kernels gave way to other work.
    waited: float
    ran: float
    #: The share of the stream's time for which it ran as many items as it can at once.
    busy: float


class StageCounters:
    """Any thread adds to the counts, which the lock guards."""

    def __init__(self, name: str, capacity: int | None) -> None:
        """`capacity` is the most items that the stage can run at once, if it has a limit."""
        self._name = name
        self._capacity = capacity
        self._lock = threading.Lock()
        self._items = self._failed = self._retries = 0
        self._waited = self._ran = 0.0

    def add(self, waited: float, ran: float, retries: int, has_failed: bool) -> None:
        with self._lock:
            self._items += 1
            self._waited += waited
            self._ran += ran
            if has_failed or retries:
                self._failed += has_failed
                self._retries += retries

    def read(self, seconds: float, ahead: int) -> StageStats:
        available = seconds * min(self._capacity or ahead, ahead)
        with self._lock:
            counts = self._items, self._failed, self._retries
            return StageStats(self._name, *counts, self._waited, self._ran, self._ran / available)


class StreamStats(Mapping[str, StageStats]):
    """The stages by name, in their order. Print it for a table."""

    def __init__(self, stages: Iterable[StageStats]) -> None:
        self._stages = {stage.name: stage for stage in stages}

    @property
    def bottleneck(self) -> str | None:
        """The name of the busiest stage, once any has run."""
        busiest = max(self.values(), key=lambda stage: stage.busy)
        return busiest.name if busiest.busy else None

    def __getitem__(self, name: str) -> StageStats:
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        width, bottleneck = max(map(len, ["stage", *self])), self.bottleneck
        lines = [f"{'stage':<{width}}      items  failed  retries  wait, ms   run, ms  busy"]
        for each in self.values():
            to_mean = 1e3 / max(each.items, 1)
            lines.append(
                f"{each.name:<{width}}{each.items:>11,}{each.failed:>8,}{each.retries:>9,}"
                f"{each.waited * to_mean:>10.3f}{each.ran * to_mean:>10.3f}{each.busy:>6.0%}"
                + ("  <- bottleneck" if each.name == bottleneck else "")
            )
        return "\n".join(lines)
