"""Commands that are enqueued together, linked by events, and waited for once."""

import contextlib
import threading
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeAlias

from ...meter import Event, Kind, Meter, now
from .driver import cl, doze_until, driver_errors, is_cpu
from .programs import Arguments, BuiltKernel


class Queue:
    def __init__(self, name: str, context: Any, device: Any) -> None:
        self.name = name
        timed = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(context, device, timed)
        self.chains = 0


class Queues:
    """A device's queues. The lock guards their counts of chains.

    Nothing on the upload and download queues ever waits for an event, so neither can stall.
    """

    def __init__(self, name: str, context: Any, device: Any, count: int, meter: Meter) -> None:
        self.name = name
        self.meter = meter
        self.wait_spins = not is_cpu(device)
        self.upload = Queue("upload", context, device)
        self.download = Queue("download", context, device)
        self.rehearsal = cl.CommandQueue(context, device)
        self._compute = [Queue(f"queue {index}", context, device) for index in range(count)]
        self._lock = threading.Lock()
        #: The chains that may take long, which only a user's kernel does.
        self.open_ended: set[Chain] = set()

    def may_free(self) -> bool:
        """A GPU's driver frees memory only once its kernels end, and holds the GIL till then."""
        return not (self.wait_spins and self.open_ended)

    @contextlib.contextmanager
    def chain(self) -> Generator["Chain"]:
        """Leaving waits for all that was enqueued, even after an error."""
        with self._lock:
            queue = min(self._compute, key=lambda each: each.chains)
            queue.chains += 1
        chain = Chain(self, queue)
        try:
            with driver_errors(f"running on {self.name}"):
                try:
                    yield chain
                finally:
                    chain.wait()
                chain.conclude()
        finally:
            chain.let_go()
            self.open_ended.discard(chain)
            with self._lock:
                queue.chains -= 1


# Plain tuples, as every launch makes some: a command's name, kind and parameters for a profile,
Label: TypeAlias = tuple[str, Kind, Callable[[], Mapping[str, str]]]
# and its event, queue, label and the time by which it was enqueued.
_Enqueued: TypeAlias = tuple[Any, Queue, Label, float]


class Chain:
    """Leading uploads go to the upload queue; the rest follow their event, on one compute queue."""

    def __init__(self, queues: Queues, compute: Queue) -> None:
        #: What must outlast the commands.
        self.held: list[object] = []
        #: What the host has left to do after them.
        self.afterwards: list[Callable[[], object]] = []
        self._queues = queues
        self._compute = compute
        self._enqueued: list[_Enqueued] = []

    def launch(
        self,
        kernel: BuiltKernel,
        arguments: Arguments,
        sizes: tuple[tuple[int, ...], tuple[int, ...] | None],
        label: Label,
    ) -> None:
        self.held.append(arguments)
        queue, after = self._follow(self._compute)
        self._note(kernel.enqueue(queue.queue, arguments, *sizes, after), queue, label)

    def upload(self, array: Any, buffer: Any, offset: int, label: Label) -> None:
        queue, after = self._follow(self._queues.upload)
        event = cl._enqueue_write_buffer(queue.queue, buffer, array, offset, after, False)
        queue.queue.flush()
        self._note(event, queue, label)

    def download(self, buffer: Any, offset: int, array: Any, label: Label) -> None:
        queue, after = self._follow(self._queues.download)
        event = cl._enqueue_read_buffer(queue.queue, buffer, array, offset, after, False)
        self._note(event, queue, label)

    def move(
        self, source: tuple[Any, int], target: tuple[Any, int], size: int, label: Label
    ) -> None:
        self.held += (source, target)
        queue, after = self._follow(self._compute)
        offsets = (source[1], target[1])
        event = cl._enqueue_copy_buffer(queue.queue, source[0], target[0], size, *offsets, after)
        self._note(event, queue, label)

    def clear(self, buffer: Any, offset: int, nbytes: int) -> None:
        self.held.append(buffer)
        width = (lowest := nbytes | offset | 4) & -lowest
        queue, after = self._follow(self._compute)
        event = cl._enqueue_fill_buffer(queue.queue, buffer, bytes(width), offset, nbytes, after)
        self._note(event, queue, _UNLISTED)

    def wait(self) -> None:
        if self._enqueued:
            event, queue, _, _ = self._enqueued[-1]
            queue.queue.flush()
            if self in self._queues.open_ended and self._queues.wait_spins:
                doze_until(event)
            else:
                event.wait()

    def conclude(self) -> None:
        if self._queues.meter.listeners and self._enqueued:
            self._report()
        for action in self.afterwards:
            action()

    def let_go(self) -> None:
        self._enqueued.clear()
        self.held.clear()
        self.afterwards.clear()

    def _follow(self, preferred: Queue) -> tuple[Queue, list[Any] | None]:
        """The queue for the next command, and the event there that it must wait for."""
        if not self._enqueued:
            return preferred, None
        event, queue, _, _ = self._enqueued[-1]
        if queue is preferred or queue is self._compute:
            return queue, None
        queue.queue.flush()  # an event that another queue waits for must have been flushed
        return self._compute, [event]

    def _note(self, event: Any, queue: Queue, label: Label) -> None:
        self._enqueued.append((event, queue, label, now()))

    def _report(self) -> None:
        """Puts the device's timestamps on the host's clock.

        Each command was queued before its `at` and ended before now, which bounds the offset.
        """
        cl.wait_for_events([event for event, *_ in self._enqueued])  # or some have no times yet
        finished = now()
        offset = min(
            min(at - event.profile.queued * 1e-9, finished - event.profile.end * 1e-9)
            for event, _, _, at in self._enqueued
        )
        for event, queue, label, _ in self._enqueued:
            if label is not _UNLISTED:
                name, kind, parameters = label
                span = offset + event.profile.start * 1e-9, offset + event.profile.end * 1e-9
                self._queues.meter.report(
                    Event(name, self._queues.name, kind, *span, queue.name, parameters())
                )


_UNLISTED: Label = ("", "compute", dict)
