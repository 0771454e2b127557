"""A CPU pool's settings, and their checks."""

import enum
import os
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import attrs

from ...errors import ValidationError
from ...runtime.limits import usable_cores
from ...runtime.validation import check_count


class SchedulerType(enum.Enum):
    """Presets of the one pool."""

    SINGLE = "single thread"
    THREADS = "thread pool"
    OPENMP = "OpenMP and BLAS threads"
    CUSTOM = "custom executor"

    def __str__(self) -> str:
        return self.value


def _as_cores(affinity: Iterable[int] | None) -> frozenset[int] | None:
    if affinity is None:
        return None
    allowed = os.sched_getaffinity(0)
    try:
        cores = frozenset(affinity)
    except TypeError:
        cores = frozenset[int]()
    if not cores or not cores <= allowed:
        raise ValidationError(f"affinity must be some of cores {sorted(allowed)}, not {affinity!r}")
    return cores


@attrs.frozen
class PoolSettings:
    """The fields of `td.Cpu`, which documents them."""

    type: SchedulerType = SchedulerType.THREADS
    threads: int | None = None
    affinity: frozenset[int] | None = attrs.field(default=None, converter=_as_cores)
    executor: Executor | None = None

    def __attrs_post_init__(self) -> None:
        kind: Any = self.type
        executor: Any = self.executor
        if executor is not None and kind is SchedulerType.THREADS:
            object.__setattr__(self, "type", kind := SchedulerType.CUSTOM)
        if not isinstance(kind, SchedulerType):
            raise ValidationError(f"type must be a td.SchedulerType, not {kind!r}")
        if self.threads is not None:
            check_count("threads", self.threads)
        if kind is SchedulerType.SINGLE and self.threads not in (None, 1):
            raise ValidationError(f"a SINGLE pool has one thread, not threads={self.threads}")
        if (kind is SchedulerType.CUSTOM) != (executor is not None):
            raise ValidationError("executor goes with type=CUSTOM, and CUSTOM needs an executor")
        if executor is not None:
            if not isinstance(executor, Executor) or "Process" in type(executor).__name__:
                raise ValidationError(
                    "executor must be a concurrent.futures.Executor whose workers are threads of"
                    f" this process, since jobs use memory in place; not {executor!r}"
                )
            if self.affinity is not None:
                raise ValidationError("affinity can't apply to the threads of your own executor")

    @property
    def cores(self) -> int:
        return min(len(self.affinity), usable_cores()) if self.affinity else usable_cores()

    @property
    def worker_count(self) -> int:
        if self.type in (SchedulerType.SINGLE, SchedulerType.OPENMP):
            return 1
        return self.threads or getattr(self.executor, "_max_workers", None) or self.cores

    @property
    def kernel_threads(self) -> int:
        """How many threads share a kernel's tiles."""
        is_openmp = self.type is SchedulerType.OPENMP
        return (self.threads or self.cores) if is_openmp else self.worker_count
