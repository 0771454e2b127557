"""A scheduler's metrics for Prometheus (the `prometheus` extra)."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..scheduler.api import SchedulerBase, core_of
from ..scheduler.observation import JobReport, as_text
from .extras import require

_SECONDS = [digit * 10.0**power for power in range(-5, 2) for digit in (1, 2.5, 5)]
_SIZES = [1 << power for power in range(11)]
#: Each name is a series that is kept for ever, so work with any further name counts as "other".
_MOST_NAMES = 256

#: The fields of `Stats`, as metrics.
_COUNTERS = {
    "launches": ("treadle_launches", "Functions called and kernels run."),
    "builds": ("treadle_builds", "Kernels built."),
    "copies": ("treadle_copies", "Copies of tensors."),
    "bytes_copied": ("treadle_copied_bytes", "Bytes in those copies."),
}
_GAUGES = {
    "jobs_pending": ("treadle_jobs_pending", "Jobs that are waiting or running."),
    "bytes_in_use": ("treadle_memory_bytes", "What counts against memory_limit."),
    "peak_bytes": ("treadle_memory_peak_bytes", "The most that has counted against memory_limit."),
}


class Collector:
    """For `registry.register`. It counts the jobs and batches from now until `close`.

    Any thread reports. The client's metrics guard themselves, and the lock guards the names.
    """

    def __init__(self, scheduler: SchedulerBase) -> None:
        client = require("prometheus_client", "prometheus")
        self._families = require("prometheus_client.core", "prometheus")
        # The core keeps this collector, which must not keep a dropped scheduler from closing.
        core = self._core = core_of(scheduler)
        self._lock = threading.Lock()
        self._names: set[str] = set()

        def histogram(name: str, meaning: str, labels: list[str], buckets: list[Any]) -> Any:
            rounded = [round(bound, 6) for bound in buckets]
            return client.Histogram(name, meaning, labels, buckets=rounded, registry=None)

        self._jobs = client.Counter(
            "treadle_jobs", "Jobs that have ended.", ["outcome"], registry=None
        )
        self._outcomes = {each: self._jobs.labels(each) for each in ("ok", "failed", "cancelled")}
        self._waits = histogram(
            "treadle_job_wait_seconds", "From a job's submission to its start.", ["work"], _SECONDS
        )
        self._runs = histogram(
            "treadle_job_run_seconds",
            "From a job's start to its end.",
            ["work", "device"],
            _SECONDS,
        )
        self._batches = histogram("treadle_batch_size", "The calls in a batch.", ["work"], _SIZES)
        core.observers.append(self._observe)
        core.system.metrics.batch_listeners.append(self._count_batch)

    def collect(self) -> Iterator[Any]:
        for metric in (self._jobs, self._waits, self._runs, self._batches):
            yield from metric.collect()
        stats, families = SchedulerBase(self._core).stats(), self._families
        for field, (name, meaning) in _COUNTERS.items():
            yield families.CounterMetricFamily(name, meaning, getattr(stats, field))
        for field, (name, meaning) in _GAUGES.items():
            yield families.GaugeMetricFamily(name, meaning, getattr(stats, field))

    describe = collect  # so that a registry refuses a second collector with these names

    def close(self) -> None:
        """Stops counting, so that later jobs pay nothing for it."""
        core = self._core
        if self._observe in core.observers:
            core.observers.remove(self._observe)
            core.system.metrics.batch_listeners.remove(self._count_batch)

    def _observe(self, name: str) -> Callable[[JobReport], None]:
        return self._count_job

    def _count_job(self, report: JobReport) -> None:
        self._outcomes[report.outcome].inc()
        self._waits.labels(work := self._label(report.name)).observe(report.waited)
        if report.ran is not None:
            self._runs.labels(work, report.device).observe(report.ran)

    def _count_batch(self, name: str, size: int) -> None:
        self._batches.labels(self._label(as_text(name))).observe(size)

    def _label(self, name: str) -> str:
        with self._lock:
            if len(self._names) < _MOST_NAMES:
                self._names.add(name)
            return name if name in self._names else "other"
