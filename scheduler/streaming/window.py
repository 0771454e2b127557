"""The items that are under way in a run of stages, which ends where a stage flattens."""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from ...errors import ValidationError
from ...memory.ordering.shared_error import Failure
from ...runtime.completion import Completion, Notifier, drive
from ..core import Core
from ..tensors import Held
from .item import Item
from .limiter import Limiter
from .stage import BoundStage


class Window:
    """One writer puts items in, and one reader takes them out when they are done.

    Items end on any thread. The lock guards `dropped`, and all sets of them but `unplaced`.
    """

    def __init__(
        self,
        core: Core,
        stages: Sequence[BoundStage],
        ahead: int,
        is_ordered: bool,
        wake_consumer: Callable[[], None],
    ) -> None:
        self.stages = stages
        self.is_ordered = is_ordered
        self.wake_consumer = wake_consumer
        self.reads_source = self.is_fed_by_thread = False
        self.entrance: Limiter | None = None
        #: For the reader and for the writer.
        self.changed, self.room = Notifier(), Notifier()
        #: Whether the reader waits, and so is about to take whatever is done.
        self.is_awaited = False
        self.is_exhausted = self.is_closed = False
        self.dropped = 0
        #: Done once it is closed, and every item has ended.
        self.drained = Completion[None]()
        self._core = core
        self._ahead = ahead
        self._limiters = [stage.limiter for stage in stages if stage.limiter is not None]
        self._ordered_limiters = [each for each in self._limiters if each.is_ordered]
        self._lock = threading.Lock()
        self._items = dict[Item, None]()
        #: The order in which they are taken out: that in which they came, or in which they ended.
        self._leaving = deque[Item]()
        #: What `drained` waits for.
        self._unfinished: set[Item] = set()
        #: Items that wait for a slot, and so have no place in the order yet.
        self.unplaced: set[Item] = set()

    def count_room(self) -> int:
        return 0 if self.unplaced else self._ahead - len(self._items)

    @property
    def is_finished(self) -> bool:
        return self.is_exhausted and not self._items

    def items(self) -> list[Item]:
        with self._lock:
            return list(self._items)

    def wait_for_room(self) -> Completion[None] | None:
        """What the writer has to wait for before it looks again, or `None` if it may go on."""
        room = self.room.next()
        return None if self.count_room() > 0 or self.is_closed else room

    def put(self, item: Item) -> None:
        """It goes as far as it can on the calling thread."""
        with self._lock:
            if self.is_closed:
                item.decline()
                return
            self._items[item] = None
            if self.is_ordered:
                self._leaving.append(item)
        if item.failure is not None or not self.stages:
            self._end(item, None, None)
            return
        if self.entrance is not None:
            self.entrance.expect(item)
        for limiter in self._ordered_limiters:
            limiter.expect(item)
        drive(item.pass_through(self.stages, self), functools.partial(self._end, item))

    def exhaust(self) -> None:
        self.is_exhausted = True
        self.changed.notify()

    def take(self) -> Item | None:
        with self._lock:
            leaving = self._leaving
            if not (leaving and leaving[0].is_done):
                return None
            del self._items[item := leaving.popleft()]
        if self.entrance is not None:
            self.entrance.leave(item)
        self.room.notify()
        return item

    def drop_if_full(self) -> None:
        """Drops the oldest item that waits: for a stage, or with its result for a busy reader."""
        for item in self.items() if len(self._items) >= self._ahead else ():
            if not item.is_done:
                if item.drop():
                    return
            elif item.failure is None and not self.is_awaited and self._discard(item):
                return

    def pause(self, item: Item) -> None:
        self.unplaced.add(item)
        self.wake_consumer()

    def resume(self, item: Item) -> None:
        self.unplaced.discard(item)
        self.room.notify()

    def close(self) -> list[Item]:
        """Takes no more items, and returns those that have yet to end."""
        with self._lock:
            self.is_closed = True
            unfinished = [item for item in self._items if not item.is_done]
            self._unfinished = set(unfinished)
        if not unfinished:
            self.drained.finish()
        return unfinished

    def clear(self) -> None:
        """Declines the results that are left, and so their errors."""
        self.room.notify()
        self.changed.notify()
        with self._lock:
            items = list(self._items)
            self._items.clear()
            self._leaving.clear()
        for item in items:
            item.decline()

    def _discard(self, item: Item) -> bool:
        assert self.entrance is not None
        with self._lock:
            if item not in self._items:
                return False
            del self._items[item]
            if item in self._leaving:
                self._leaving.remove(item)
            self.dropped += 1
        self.entrance.leave(item)
        return True

    def _end(self, item: Item, _: None, error: BaseException | None) -> None:
        if error is not None:
            item.failure = Failure(error)
        if item.failure is not None:
            for limiter in self._limiters:
                limiter.leave(item)
            if item.is_dropped:
                self._discard(item)
        # Set before `is_closed` is read, as `close` does the reverse: one of them sees the other.
        item.is_done = True
        if not self.is_ordered:
            with self._lock:
                if item in self._items:
                    self._leaving.append(item)
        self.changed.notify()
        if self.is_closed:
            with self._lock:
                self._unfinished.discard(item)
                is_drained = not self._unfinished
            if is_drained:
                self.drained.finish()


async def flatten(core: Core, source: Window, target: Window) -> None:
    """Reads one window and writes the next: an item for each element of a result."""
    try:
        while not target.is_closed:
            changed = source.changed.next()
            if (parent := source.take()) is not None:
                for child in _children(core, parent):
                    while (room := target.wait_for_room()) is not None:
                        await room
                    target.put(child)
                    if target.is_closed:
                        break
            elif source.is_finished:
                break
            else:
                source.is_awaited = True
                await changed
                source.is_awaited = False
    finally:
        target.exhaust()


def _children(core: Core, parent: Item) -> Iterable[Item]:
    """If it has failed, or fails here, one of them carries the error on."""
    failure, parent.failure, value = parent.failure, None, parent.value
    try:
        if failure is None:
            if type(value) is Held and value.info.shape:
                value = map(value.__getitem__, range(value.info.shape[0]))
            if not isinstance(value, Iterable):
                kind = type(value).__name__
                raise ValidationError(f"a stage that flattens must return an iterable, not {kind}")
            for element in value:  # pyright: ignore[reportUnknownVariableType]
                yield Item(core, parent.source, element, parent.context.copy())
    except Exception as error:
        failure = Failure(error)
    if failure is not None:
        child = Item(core, parent.source, None, parent.context)
        child.failure, child.stage = failure, parent.stage
        yield child
