"""Commands that are enqueued together, run in order, and are waited for once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ....runtime.metrics import Event, Kind, now
from ...commands import Slots
from ..driver import cl, driver_errors
from ..program_cache import BuiltKernel, Sizes
from ..quirks.waiting import spin_until
from .hardware_queues import HardwareQueue, HardwareQueues

#: Enqueues some commands of a batch, on the memory of one run.
PreparedCommand: TypeAlias = Callable[["CommandBatch", Slots], object]
#: A command's name, kind and parameters in a profile.
Label: TypeAlias = tuple[str, Kind, Callable[[], Mapping[str, str]]]

_UNLISTED: Label = ("", "compute", dict)


class CommandBatch:
    """Leading copies go to the upload or download queue, and the rest follow on one compute queue.

    A short batch uses only the short queue. One thread enqueues a batch, any may poll it, and one
    must `finish` it.
    """

    __slots__ = (
        "_compute",
        "_driver_queue",
        "_error",
        "_is_short",
        "_queue",
        "_timed",
        "after_success",
        "event",
        "held",
        "on_finish",
        "queues",
    )

    def __init__(self, queues: HardwareQueues, is_short: bool) -> None:
        self.queues = queues
        #: What must outlast the commands.
        self.held: list[object] = []
        #: The host's copies out of staging memory.
        self.after_success: Sequence[Callable[[], object]] = ()
        self.on_finish: Callable[[], object] | None = None
        #: That of the last command.
        self.event: Any = None
        self._is_short = is_short
        self._compute = queues.short if is_short else None
        self._queue: HardwareQueue | None = None
        self._driver_queue: Any = None
        self._error: BaseException | None = None
        #: For a profile: each command's event, queue, label and the time by which it was enqueued.
        self._timed: list[tuple[Any, Any, Label, float]] | None = (
            [] if queues.metrics.listeners else None
        )

    def enqueue(self, commands: Sequence[PreparedCommand], slots: Slots) -> None:
        """An error is kept for `finish`, as the commands before it may be running."""
        try:
            try:
                for command in commands:
                    command(self, slots)
            finally:
                if self._driver_queue is not None:
                    self._driver_queue.flush()
        except BaseException as error:
            self._error = error

    def launch(
        self,
        kernel: BuiltKernel,
        numbers: tuple[Any, ...],
        buffers: tuple[Any, ...],
        sizes: Sizes,
        label: Label,
    ) -> None:
        after = self._switch_queue()
        self._note(kernel.enqueue(self._driver_queue, numbers, buffers, sizes, after), label)

    def mark_user_kernel(self) -> None:
        """Says that the next launch may run for any time."""
        self._compute = self._compute or self.queues.take()
        self.queues.user_kernels[self] = self._compute

    def upload(self, array: Any, buffer: Any, offset: int, label: Label) -> None:
        self._copy(self.queues.upload, buffer, array, label, dst_offset=offset, is_blocking=False)
        self._driver_queue.flush()

    def download(self, buffer: Any, offset: int, array: Any, label: Label) -> None:
        self._copy(self.queues.download, array, buffer, label, src_offset=offset, is_blocking=False)

    def move(
        self, source: tuple[Any, int], target: tuple[Any, int], size: int, label: Label
    ) -> None:
        """Copies between buffers, each given with an offset."""
        self.held += (source, target)
        extent = {"byte_count": size, "src_offset": source[1], "dst_offset": target[1]}
        self._copy(None, target[0], source[0], label, **extent)

    def clear(self, buffer: Any, nbytes: int) -> None:
        self.held.append(buffer)
        zeros = bytes((lowest := nbytes | 4) & -lowest)
        after = self._switch_queue()
        with self.queues.enqueue_lock:
            event = cl.enqueue_fill_buffer(self._driver_queue, buffer, zeros, 0, nbytes, after)
        self._note(event, _UNLISTED)

    def write_back(self, buffer: Any, offset: int, nbytes: int) -> None:
        """Maps and unmaps part of a buffer over host memory, to bring that memory up to date."""
        after = self._switch_queue()
        part = buffer, cl.map_flags.READ, offset, (nbytes,), np.uint8
        with self.queues.enqueue_lock:
            queue = self._driver_queue
            mapped, _ = cl.enqueue_map_buffer(queue, *part, wait_for=after, is_blocking=False)
            self._note(mapped.base.release(queue), _UNLISTED)

    def ends_within(self, seconds: float) -> bool:
        """Polls for the end without sleeping, since waking takes as long as a short kernel."""
        try:
            return (event := self.event) is None or spin_until(event, seconds)
        except cl.Error:  # `finish` will meet it too
            return True

    def wait(self) -> None:
        """Blocks until all that was enqueued has ended. An error is kept for `finish`."""
        try:
            if (event := self.event) is not None:
                event.wait()
        except cl.Error as error:
            self._error = self._error or error

    def finish(self) -> None:
        """Waits, does what is left for the host, lets go of everything, and raises any error."""
        try:
            self.wait()
            if self._error is not None:
                raise self._error
            self.conclude()
        except cl.Error:
            with driver_errors(f"running on {self.queues.name}"):
                raise
        finally:
            self.event = self._error = self._timed = None
            self.after_success = ()
            self.held.clear()
            if self.on_finish is not None:
                self.on_finish()
            if self._compute is not None and not self._is_short:
                self.queues.user_kernels.pop(self, None)
                self.queues.give_back(self._compute)

    def conclude(self) -> None:
        if self._timed:
            self._report(self._timed)
        for action in self.after_success:
            action()

    def _copy(
        self, queue: HardwareQueue | None, target: Any, source: Any, label: Label, **extent: Any
    ) -> None:
        after = self._switch_queue(queue)
        with self.queues.enqueue_lock:
            event = cl.enqueue_copy(self._driver_queue, target, source, wait_for=after, **extent)
        self.held.append(event)  # dropped earlier, it would wait for its copy holding the GIL
        self._note(event, label)

    def _switch_queue(self, for_copies: HardwareQueue | None = None) -> list[Any] | None:
        """Moves to the queue for the next command, and returns the events that it must wait for."""
        after = None
        if (queue := self._queue) is not None:
            if queue is self._compute or queue is for_copies:
                return None
            self._driver_queue.flush()  # another queue may wait only for an event that was flushed
            after = self.event and [self.event]
        if (queue := for_copies) is None or after or self._is_short:
            queue = self._compute = self._compute or self.queues.take()
        self._queue = queue
        self._driver_queue = queue.untimed if self._timed is None else queue.timed
        return after

    def _note(self, event: Any, label: Label) -> None:
        self.event = event
        if self._timed is not None:
            self._timed.append((event, self._queue, label, now()))

    def _report(self, timed: list[tuple[Any, Any, Label, float]]) -> None:
        """Puts the device's timestamps on the host's clock.

        Each command was queued before its `at` and ended before now, which bounds the offset.
        """
        cl.wait_for_events([event for event, *_ in timed])  # or some have no times yet
        finished = now()
        offset = min(
            min(at - event.profile.queued * 1e-9, finished - event.profile.end * 1e-9)
            for event, _, _, at in timed
        )
        for event, queue, label, _ in timed:
            if label is not _UNLISTED:
                name, kind, parameters = label
                span = offset + event.profile.start * 1e-9, offset + event.profile.end * 1e-9
                self.queues.metrics.report(
                    Event(name, self.queues.name, kind, *span, queue.name, parameters())
                )
