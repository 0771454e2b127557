"""A device's OpenCL command queues, and the choice among them."""

import contextlib
import functools
import threading
from typing import Any

from ....runtime.metrics import Metrics
from ..driver import cl, is_cpu
from ..quirks.concurrent_enqueues import enqueue_lock


class HardwareQueue:
    def __init__(self, name: str, context: Any, device: Any) -> None:
        self.name = name
        #: How many command batches are using it.
        self.load = 0
        self._open = functools.partial(cl.CommandQueue, context, device)
        self.untimed = self._open()

    @functools.cached_property
    def timed(self) -> Any:
        """A twin for profiles, as taking times slows a GPU's commands down."""
        return self._open(cl.command_queue_properties.PROFILING_ENABLE)


class HardwareQueues:
    """The lock guards the compute queues' loads; `user_kernels` changes by atomic calls.

    Nothing on the upload and download queues ever waits for an event, so neither can stall.
    """

    def __init__(self, name: str, context: Any, device: Any, count: int, metrics: Metrics) -> None:
        self.name = name
        self.metrics = metrics
        self.upload = HardwareQueue("upload", context, device)
        self.download = HardwareQueue("download", context, device)
        self._compute = [HardwareQueue(f"queue {n}", context, device) for n in range(count)]
        #: For short tasks, so that they don't wait behind a long kernel.
        self.short = HardwareQueue("short", context, device) if count > 1 else self._compute[0]
        #: Held while a copy is enqueued.
        self.enqueue_lock = enqueue_lock(device) or contextlib.nullcontext()
        #: The command batches with a user's kernel, which may run for any time, and their queues.
        self.user_kernels: dict[object, HardwareQueue] = {}
        self._is_cpu = is_cpu(device)
        self._lock = threading.Lock()

    def may_free(self) -> bool:
        """A GPU's driver frees memory only once its kernels end, and holds the GIL till then."""
        return self._is_cpu or not self.user_kernels

    def take(self) -> HardwareQueue:
        """The compute queue that should be free first."""
        blocked = self.user_kernels.copy().values()
        with self._lock:
            queue = min(self._compute, key=lambda each: (each in blocked, each.load))
            queue.load += 1
        return queue

    def give_back(self, queue: HardwareQueue) -> None:
        with self._lock:
            queue.load -= 1
