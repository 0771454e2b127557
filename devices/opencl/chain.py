"""Commands that are enqueued together, linked by events, and waited for once."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...runtime.metrics import Event, Kind, Metrics, now
from ..commands import Slots
from .driver import cl, driver_errors, is_cpu
from .programs import BuiltKernel, Sizes
from .quirks.waiting import doze_until, spin_until


class Queue:
    def __init__(self, name: str, context: Any, device: Any) -> None:
        self.name = name
        self.chains = 0
        self._open = functools.partial(cl.CommandQueue, context, device)
        self.untimed = self._open()

    @functools.cached_property
    def timed(self) -> Any:
        """A twin for profiles, as taking times slows a GPU's commands down."""
        return self._open(cl.command_queue_properties.PROFILING_ENABLE)


class Queues:
    """A device's queues. The lock guards their counts of chains.

    Nothing on the upload and download queues ever waits for an event, so neither can stall.
    """

    def __init__(self, name: str, context: Any, device: Any, count: int, metrics: Metrics) -> None:
        self.name = name
        self.metrics = metrics
        self.wait_spins = not is_cpu(device)
        self.upload = Queue("upload", context, device)
        self.download = Queue("download", context, device)
        self._compute = [Queue(f"queue {index}", context, device) for index in range(count)]
        #: For brief chains, so that they don't wait behind a long kernel.
        self.express = Queue("express", context, device) if count > 1 else self._compute[0]
        self._lock = threading.Lock()
        #: The chains that may take long, which only a user's kernel does.
        self.open_ended: set[Chain] = set()

    def may_free(self) -> bool:
        """A GPU's driver frees memory only once its kernels end, and holds the GIL till then."""
        return not (self.wait_spins and self.open_ended)

    def take(self) -> Queue:
        with self._lock:
            queue = min(self._compute, key=lambda each: each.chains)
            queue.chains += 1
        return queue

    def give_back(self, queue: Queue) -> None:
        with self._lock:
            queue.chains -= 1


#: Adds some commands to a chain.
Link: TypeAlias = Callable[["Chain", Slots], object]
# Plain tuples, as every launch makes some: a command's name, kind and parameters for a profile,
Label: TypeAlias = tuple[str, Kind, Callable[[], Mapping[str, str]]]
# and its event, queue, label and the time by which it was enqueued.
_Enqueued: TypeAlias = tuple[Any, Any, Label, float]


class Chain:
    """Leading uploads go to the upload queue; the rest follow their event, on one compute queue.

    An express chain has the express queue alone. One thread makes it; any may wait for it, and one
    must `finish` it.
    """

    def __init__(
        self, queues: Queues, links: Sequence[Link], slots: Slots, is_express: bool = False
    ) -> None:
        """Enqueues the links. An error is kept for `finish`, as those before it may be running."""
        self.metrics = queues.metrics
        #: What must outlast the commands.
        self.held: list[object] = []
        #: What the host has left to do after them: if they succeed, and in any case.
        self.afterwards: list[Callable[[], object]] = []
        self.at_last: list[Callable[[], object]] = []
        self._queues = queues
        self._is_express = is_express
        self._is_timed = bool(self.metrics.listeners)
        self._compute = queues.express if is_express else queues.take()
        self._enqueued: list[_Enqueued] = []
        # The last command's event, its queue, and that queue in the driver.
        self._event: Any = None
        self._queue: Queue | None = None
        self._driven: Any = None
        self._error: BaseException | None = None
        self._slots = slots
        self._add(links)

    def launch(
        self,
        kernel: BuiltKernel,
        numbers: tuple[Any, ...],
        buffers: tuple[Any, ...],
        sizes: Sizes,
        label: Label,
    ) -> None:
        after = None if self._queue is self._compute else self._follow(self._compute)
        self._note(kernel.enqueue(self._driven, numbers, buffers, sizes, after), label)

    def upload(self, array: Any, buffer: Any, offset: int, label: Label) -> None:
        after = self._follow(self._queues.upload)
        event = cl.enqueue_copy(
            self._driven, buffer, array, dst_offset=offset, wait_for=after, is_blocking=False
        )
        self._note(event, label)
        self._driven.flush()

    def download(self, buffer: Any, offset: int, array: Any, label: Label) -> None:
        after = self._follow(self._queues.download)
        event = cl.enqueue_copy(
            self._driven, array, buffer, src_offset=offset, wait_for=after, is_blocking=False
        )
        self._note(event, label)

    def move(
        self, source: tuple[Any, int], target: tuple[Any, int], size: int, label: Label
    ) -> None:
        self.held += (source, target)
        after = self._follow(self._compute)
        extent = {"byte_count": size, "src_offset": source[1], "dst_offset": target[1]}
        event = cl.enqueue_copy(self._driven, target[0], source[0], wait_for=after, **extent)
        self._note(event, label)

    def clear(self, buffer: Any, offset: int, nbytes: int) -> None:
        self.held.append(buffer)
        width = (lowest := nbytes | offset | 4) & -lowest
        after = self._follow(self._compute)
        event = cl.enqueue_fill_buffer(self._driven, buffer, bytes(width), offset, nbytes, after)
        self._note(event, _UNLISTED)

    def write_back(self, buffer: Any, offset: int, nbytes: int) -> None:
        """Maps and unmaps part of a buffer over host memory, to bring that memory up to date."""
        after = self._follow(self._compute)
        mapped, _ = cl.enqueue_map_buffer(
            self._driven,
            buffer,
            cl.map_flags.READ,
            offset,
            (nbytes,),
            np.uint8,
            wait_for=after,
            is_blocking=False,
        )
        self._note(mapped.base.release(self._driven), _UNLISTED)

    def ends_within(self, seconds: float) -> bool:
        """Watches for the end without sleeping, since waking takes as long as a brief chain."""
        try:
            return (event := self._event) is None or spin_until(event, seconds)
        except cl.Error:  # `finish` will meet it too
            return True

    def wait(self) -> None:
        """Waits for all that was enqueued. An error is kept for `finish`."""
        queues = self._queues
        try:
            if (event := self._event) is None:
                return
            if queues.open_ended and queues.wait_spins:
                doze_until(event)
            else:
                event.wait()
        except cl.Error as error:
            self._error = self._error or error

    def finish(self, rest: Sequence[Link] = ()) -> None:
        """Enqueues any further links, waits, lets go of everything, and raises what went wrong."""
        try:
            if rest and self._error is None:
                self._add(rest)
            self.wait()
            if self._error is not None:
                raise self._error
            self.conclude()
        except cl.Error:
            with driver_errors(f"running on {self._queues.name}"):
                raise
        finally:
            while self.at_last:
                self.at_last.pop()()
            self._event = self._error = None
            self._enqueued.clear()
            self.held.clear()
            self.afterwards.clear()
            if not self._is_express:
                self._queues.open_ended.discard(self)
                self._queues.give_back(self._compute)

    def conclude(self) -> None:
        if self._is_timed and self._enqueued:
            self._report()
        for action in self.afterwards:
            action()

    def _add(self, links: Sequence[Link]) -> None:
        try:
            try:
                for link in links:
                    link(self, self._slots)
            finally:
                if self._driven is not None:
                    self._driven.flush()
        except BaseException as error:
            self._error = error

    def _follow(self, preferred: Queue) -> list[Any] | None:
        """Moves to the queue for the next command, and gives the event that it must wait for."""
        if self._queue is preferred or self._queue is self._compute:
            return None
        after = None
        if self._event is not None:
            self._driven.flush()  # an event that another queue waits for must have been flushed
            after = [self._event]
        queue = self._queue = self._compute if after or self._is_express else preferred
        self._driven = queue.timed if self._is_timed else queue.untimed
        return after

    def _note(self, event: Any, label: Label) -> None:
        # Each event is kept: one of a transfer would wait, holding the GIL, if it were dropped.
        self._event = event
        self._enqueued.append((event, self._queue, label, self._is_timed and now()))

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
                self.metrics.report(
                    Event(name, self._queues.name, kind, *span, queue.name, parameters())
                )


_UNLISTED: Label = ("", "compute", dict)
