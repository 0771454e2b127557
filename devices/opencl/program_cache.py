"""Builds kernels off the caller's thread, and keeps them in memory and in the kernel store."""

import contextlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...errors import ClosedError, DeviceError
from ...runtime.cache import Cache
from ...runtime.completion import Completion
from ...runtime.metrics import Metrics, now
from ...runtime.workers import Workers
from .. import kernel_store
from .driver import cl, driver_errors, identity_of
from .installed import driver_environment
from .quirks.concurrent_enqueues import enqueue_lock
from .quirks.division import allowed_options
from .quirks.pyopencl_private import (
    binary_of,
    build_program,
    create_kernel,
    set_buffers,
    set_numbers,
)

_KEPT = 512
#: The store's key doesn't cover the files that such a source reads.
_INCLUDE = re.compile(r"#\s*include")


#: A launch's global and local sizes.
Sizes: TypeAlias = tuple[tuple[int, ...], tuple[int, ...] | None]


def sort_arguments(values: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The numbers and the buffers, as `BuiltKernel.enqueue` takes them."""
    numbers, buffers = list[Any](), list[Any]()
    for position, value in enumerate(values):
        if isinstance(value, np.generic):
            numbers += (position, value.tobytes())
        else:
            (numbers if isinstance(value, bytes) else buffers).extend((position, value))
    return tuple(numbers), tuple(buffers)


class BuiltKernel:
    """A kernel's arguments are shared state, so setting them and enqueueing happen under a lock."""

    def __init__(self, kernel: Any, device: Any) -> None:
        self.kernel = kernel
        #: Less than the device's limit, if the kernel needs many registers.
        self.max_group_size: int = kernel.get_work_group_info(
            cl.kernel_work_group_info.WORK_GROUP_SIZE, device
        )
        self._lock = enqueue_lock(device) or threading.Lock()
        #: As they were last set. Buffers are always set, as remembering them would keep them alive.
        self._numbers: tuple[Any, ...] | None = None

    def enqueue(
        self,
        queue: Any,
        numbers: tuple[Any, ...],
        buffers: tuple[Any, ...],
        sizes: Sizes,
        wait_for: Sequence[Any] | None = None,
    ) -> Any:
        """The arguments are positions and values in turn, and each number is its bytes."""
        kernel = self.kernel
        with self._lock:
            if numbers != self._numbers:
                self._numbers = None  # in case only some are set
                set_numbers(kernel, numbers)
                self._numbers = numbers
            set_buffers(kernel, buffers)
            return cl.enqueue_nd_range_kernel(queue, kernel, sizes[0], sizes[1], None, wait_for)


class KernelSource(NamedTuple):
    text: str
    entry: str
    options: Sequence[str]
    #: Its name in profiles and errors.
    label: str
    #: Whether its parameters will be asked for. Some drivers' binaries leave them out.
    needs_signature: bool = False
    #: The last step of a build from source, before the binary is taken.
    warm_up: Callable[[BuiltKernel], object] | None = None


class ProgramCache:
    """A device's built kernels, by source. They build on one thread of its own."""

    def __init__(self, name: str, context: Any, device: Any, metrics: Metrics) -> None:
        self._name = name
        self._context = context
        self._device = device
        self._metrics = metrics
        self._identity = identity_of(device), driver_environment()
        self._builder = Workers(f"{name} build", 1)
        self._is_closed = False
        self._lock = threading.Lock()  # so that two callers don't start one build twice
        self._builds = Cache[tuple[str, str], Completion[BuiltKernel]](_KEPT)

    def kernel(self, source: KernelSource) -> Completion[BuiltKernel]:
        """The kernel, built once."""
        key = source.text, source.entry
        with self._lock:
            build = self._builds.get(key)
            if build is None or build.error is not None:  # it may have been a passing fault
                self._builds.pop(key, None)
                build = self._builds.put(key, self._builder.call(self._build, source))
            return build

    def close(self) -> None:
        self._is_closed = True
        self._builder.close()
        self._builds.clear()

    def _build(self, source: KernelSource) -> BuiltKernel:
        if self._is_closed:
            raise ClosedError(f"{self._name} closed before {source.label} was built")
        start = now()
        with driver_errors(f"building {source.label} on {self._name}"):
            options = [*allowed_options(self._device, source.options), "-cl-kernel-arg-info"]
            key = repr(("opencl", self._identity, options, source.entry, source.text))
            built = self._load(key, source, options) or self._compile(key, source, options)
        self._metrics.count_build()
        self._metrics.report_since(start, source.label, self._name, "build", {})
        return built

    def _load(self, key: str, source: KernelSource, options: list[str]) -> BuiltKernel | None:
        if not (binary := kernel_store.load(key)):
            return None
        try:
            program = build_program(self._context, self._device, binary, options)
            kernel = create_kernel(program, source.entry)
            if source.needs_signature and not kernel.get_arg_info(0, cl.kernel_arg_info.TYPE_NAME):
                return None
            return BuiltKernel(kernel, self._device)
        except (cl.Error, DeviceError):
            return None

    def _compile(self, key: str, source: KernelSource, options: list[str]) -> BuiltKernel:
        program = build_program(self._context, self._device, source.text, options)
        names = program.get_info(cl.program_info.KERNEL_NAMES).split(";")
        if source.entry not in names:
            found = ", ".join(filter(None, names)) or "none"
            raise DeviceError(f"the source has no kernel named {source.entry!r}; it has: {found}")
        built = BuiltKernel(create_kernel(program, source.entry), self._device)
        if source.warm_up is not None:
            source.warm_up(built)
        if not _INCLUDE.search(source.text):
            with contextlib.suppress(cl.Error):
                kernel_store.save(key, binary_of(program, self._device))
        return built
