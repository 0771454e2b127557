"""Builds kernels off the caller's thread, and keeps the recent ones."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...errors import ClosedError, DeviceError
from ...runtime.completion import Completion
from ...runtime.metrics import Meter, now
from ...runtime.workers import Workers
from .caches import create_kernel
from .driver import build_program, cl, driver_errors
from .driver_threads import step_back

_KEPT = 512


#: A launch's global and local sizes.
Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None]


def sort_arguments(values: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The numbers and the buffers, as `BuiltKernel.enqueue` takes them."""
    numbers, buffers = list[Any](), list[Any]()
    for position, value in enumerate(values):
        kind = numbers if isinstance(value, np.generic | bytes) else buffers
        kind += (position, values[position])
    return tuple(numbers), tuple(buffers)


class BuiltKernel:
    """A kernel's arguments are shared state, so setting them and enqueueing happen under a lock."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._lock = threading.Lock()

    def enqueue(
        self,
        queue: Any,
        numbers: tuple[Any, ...],
        buffers: tuple[Any, ...],
        sizes: Sizes,
        wait_for: Sequence[Any] | None = None,
    ) -> Any:
        """The arguments are positions and values in turn, as pyopencl takes them all at once.

        Its `set_arg` learns that a number is no buffer from C++ exceptions, which takes 7 µs.
        """
        kernel = self.kernel
        with self._lock:
            kernel._set_arg_buf_multi(numbers)
            kernel._set_arg_multi(buffers)
            return cl.enqueue_nd_range_kernel(queue, kernel, sizes[0], sizes[1], None, wait_for)


class Programs:
    def __init__(self, name: str, context: Any, device: Any, meter: Meter) -> None:
        self._name = name
        self._context = context
        self._device = device
        self._meter = meter
        self._builder = Workers(f"{name} build", 1, step_back)  # the pool runs the job meanwhile
        self._is_closed = False
        self._lock = threading.Lock()  # so that two callers don't start one build twice
        self._entries = functools.lru_cache(_KEPT)(_empty_entry)

    def kernel(
        self,
        source: str,
        entry: str,
        options: Sequence[str],
        label: str,
        finish: Callable[[BuiltKernel], object] | None = None,
    ) -> Completion[BuiltKernel]:
        """The kernel, built once. `finish` is the last step of a fresh build."""
        with self._lock:
            builds = self._entries(source, entry)
            if not builds or builds[0].error is not None:  # it may have been a passing fault
                builds.clear()
                builds.append(
                    self._builder.call(self._build, source, entry, options, label, finish)
                )
            return builds[0]

    def has(self, source: str, entry: str) -> bool:
        return any(build.done and build.error is None for build in self._entries(source, entry))

    def close(self) -> None:
        self._is_closed = True
        self._builder.close()
        self._entries.cache_clear()

    def _build(
        self,
        source: str,
        entry: str,
        options: Sequence[str],
        label: str,
        finish: Callable[[BuiltKernel], object] | None,
    ) -> BuiltKernel:
        if self._is_closed:
            raise ClosedError(f"{self._name} closed before {label} was built")
        start = now()
        with driver_errors(f"building {label} on {self._name}"):
            options = [*options, "-cl-kernel-arg-info"]
            program = build_program(self._context, self._device, source, options)
            names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
            if entry not in names:
                found = ", ".join(filter(None, names)) or "none"
                raise DeviceError(f"the source has no kernel named {entry!r}; it has: {found}")
            built = BuiltKernel(create_kernel(program, entry))
            if finish is not None:
                finish(built)
        self._meter.count_build()
        self._meter.report_since(start, label, self._name, "build", {})
        return built


def _empty_entry(source: str, entry: str) -> list[Completion[BuiltKernel]]:
    return []
