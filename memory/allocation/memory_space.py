"""Memory spaces, the blocks that they hand out, and tensors' views of those blocks."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from ...errors import JobCancelled
from ...runtime.completion import Completion
from ...runtime.priority import Priority
from ..info import Array, Strides, TensorInfo, dense_strides, known_info
from ..kinds import MemorySource
from ..spans import bytes_under

T = TypeVar("T")


class JobContext(Protocol):
    """The job that a task belongs to: its priority and its cancellation."""

    #: The seconds for which its tasks, once begun, have given way to other work. For reports only.
    gave_way: float

    @property
    def priority(self) -> Priority: ...

    @property
    def follower_count(self) -> int:
        """How many other accesses wait for the job to end."""
        ...

    @property
    def is_with_caller(self) -> bool:
        """Whether the thread that submitted it is the one that is running it just now."""
        ...

    @property
    def is_awaited(self) -> bool:
        """Whether, besides, that thread would only wait for it."""
        ...

    def watch(self, work: "Stoppable") -> None:
        """Passes the job's cancellation and priority changes on to `work`, until that is done."""


class Stoppable(Protocol):
    @property
    def completion(self) -> Completion[Any]: ...

    def stop(self) -> None:
        """Ends the work with `JobCancelled`, as soon as it touches no memory."""

    def promote(self) -> None:
        """Queues the work again, as its job's priority has risen."""


class Abandonable(Generic[T]):
    """A wait that can be cancelled at once, as the work behind it touches no memory of the job."""

    def __init__(self) -> None:
        self.completion = Completion[T]()

    def stop(self) -> None:
        self.completion.finish(error=JobCancelled("the job was cancelled"))

    def promote(self) -> None:
        pass


class _Housekeeping:
    priority = Priority.HIGH
    follower_count = 0
    is_with_caller = is_awaited = False
    gave_way = 0.0

    def watch(self, work: Stoppable) -> None:
        pass


#: The context of copies that several jobs may wait for, so that none of them can cancel one.
HOUSEKEEPING: JobContext = _Housekeeping()


class Block(NamedTuple):
    """Bytes in one space. Pooled memory returns to its pool when nothing refers to `memory`."""

    space: "MemorySpace"
    #: On the host, a flat array of bytes. Elsewhere, whatever the space uses.
    memory: Any


class BlockView(NamedTuple):
    """A tensor in a block. The offset of its first element, and its strides, are in bytes."""

    block: Block
    offset: int
    info: TensorInfo
    strides: Strides

    @classmethod
    def dense(cls, block: Block, info: TensorInfo, offset: int = 0) -> "BlockView":
        return cls(block, offset, info, dense_strides(info.shape, info.dtype.itemsize))

    @classmethod
    def of(cls, array: Array, host: "MemorySpace") -> "BlockView":
        memory, offset = bytes_under(array)
        return cls(Block(host, memory), offset, known_info(array.shape, array.dtype), array.strides)

    def array(self, writable: bool = True) -> Array:
        """The tensor as an array. Its block must be on the host."""
        info = self.info
        offset = self.offset if info.size else 0
        array = np.ndarray(info.shape, info.dtype, self.block.memory, offset, self.strides)
        if not writable:
            array.flags.writeable = False
        return array


def is_dense(info: TensorInfo, strides: Strides) -> bool:
    """Whether these byte strides are C order's, wherever a stride matters."""
    expected = dense_strides(info.shape, info.dtype.itemsize)
    return (
        strides == expected
        or not info.size
        or all(
            length == 1 or a == b
            for length, a, b in zip(info.shape, strides, expected, strict=True)
        )
    )


class MemorySpace(abc.ABC):
    """An address space that holds tensors. Devices that see the same memory share one."""

    name: str
    #: The most that working memory may take here, in bytes.
    capacity: int
    #: The most that one block may hold.
    largest_block: int

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Block:
        """Allocates uninitialised, aligned bytes.

        It may be slow: never call it on an event loop.
        """


#: An address space or file, and the offset of a block's first byte in it. A block may have several.
Name: TypeAlias = tuple[Hashable, int]


class Fence(Protocol):
    """The synchronisation around every access to some imported memory. Both calls may block."""

    def begin(self, write: bool) -> None: ...

    def end(self, write: bool) -> None: ...


class Borrowed(NamedTuple):
    """Memory that someone else owns, in the form that every kind of source gives it."""

    block: Block
    nbytes: int
    source: MemorySource
    writable: bool
    #: The tensor in the block, if its owner describes one.
    view: BlockView | None = None
    #: The names under which accesses are ordered. For host memory they can be found later instead.
    names: Sequence[Name] = ()
    fence: Fence | None = None
    #: Returns a new descriptor of the memory, and the block's offset in that.
    reopen: Callable[[], tuple[int, int]] | None = None
    #: A buffer export, which keeps the owner from closing the buffer under an array.
    export: memoryview | None = None


class DeviceSpace(MemorySpace):
    """A space that the host can't address."""

    #: Whether its device works on host memory in place, and so uses this space only when asked.
    shares_host: bool

    @abc.abstractmethod
    def copy(
        self, source: BlockView, target: BlockView, job_context: JobContext
    ) -> Completion[None]:
        """Copies between views of one shape, each of them here or on the host."""

    @abc.abstractmethod
    def allocate_pinned(self, nbytes: int) -> Array | None:
        """Allocates pinned host bytes, which transfer at full speed. `None` if there are none."""

    def would_pin(self, nbytes: int) -> bool:
        """Whether `allocate_pinned` would be slow just now."""
        return False

    @abc.abstractmethod
    def is_pinned(self, array: Array) -> bool:
        """Whether an array lies in bytes from `allocate_pinned`."""

    @abc.abstractmethod
    def allocate_to_give(self, nbytes: int) -> Borrowed:
        """Allocates bytes for an export. They aren't pooled, as a user will hold on to them."""

    @abc.abstractmethod
    def adopt(self, obj: object) -> Borrowed | None:
        """The memory behind `obj`, or `None` if that isn't memory of this space."""

    @abc.abstractmethod
    def expose(self, view: BlockView) -> object:
        """The driver's own object for a view's bytes, or `MemoryExportError`."""
