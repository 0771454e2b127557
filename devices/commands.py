"""What a device is asked to do: operations over numbered slots, and the memory in those slots."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..memory.allocation.memory_space import BlockView, MemorySpace
from ..memory.info import Array, Strides, TensorInfo


class Place(NamedTuple):
    """A tensor in a slot."""

    slot: int
    space: MemorySpace
    #: In bytes from the slot's first element, as are the strides.
    offset: int
    info: TensorInfo
    strides: Strides


class Launch(NamedTuple):
    #: What the device's `compile` made.
    executable: Any
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]
    scratch: Place | None

    @property
    def places(self) -> Sequence[Place]:
        return (*self.inputs, *self.outputs, *([self.scratch] if self.scratch else []))

    def moved(self, move: Callable[[Place], Place]) -> "Launch":
        inputs, outputs = tuple(map(move, self.inputs)), tuple(map(move, self.outputs))
        return Launch(self.executable, inputs, outputs, self.scratch and move(self.scratch))

    def describe(self) -> dict[str, str]:
        """Its parameters, for profiles."""
        return {
            "inputs": ", ".join(str(place.info) for place in self.inputs),
            "outputs": ", ".join(str(place.info) for place in self.outputs),
        }


class Transfer(NamedTuple):
    source: Place
    target: Place
    reason: str
    #: Whether it is part of a stream, which has been cut to size already.
    is_chunk: bool = False

    @property
    def places(self) -> Sequence[Place]:
        return self.source, self.target

    def moved(self, move: Callable[[Place], Place]) -> "Transfer":
        return self._replace(source=move(self.source), target=move(self.target))


class LoopStart(NamedTuple):
    """Repeats the commands up to its `LoopEnd`, in one task, `counter >> shift & mask` times."""

    #: An int64 on the host.
    counter: Place
    shift: int = 0
    mask: int = -1

    @property
    def places(self) -> Sequence[Place]:
        return (self.counter,)

    def moved(self, move: Callable[[Place], Place]) -> "LoopStart":
        return self._replace(counter=move(self.counter))


class LoopEnd(NamedTuple):
    #: Those whose contents must last from turn to turn.
    places: tuple[Place, ...]

    def moved(self, move: Callable[[Place], Place]) -> "LoopEnd":
        return LoopEnd(tuple(map(move, self.places)))


Command: TypeAlias = Launch | Transfer | LoopStart | LoopEnd


class Copy(NamedTuple):
    """A transfer, on the memory of one run."""

    source: BlockView
    target: BlockView
    reason: str


class Slots:
    """The memory of one run. Ask for a slot only to use it, as a job's is allocated then."""

    __slots__ = ("host", "memory", "scalars")

    def __init__(self, host: MemorySpace, scalars: Sequence[Any] = ()) -> None:
        self.host = host
        #: For each slot, what starts at its first element: a host array, or else a `BlockView`.
        self.memory: list[Any] = []
        self.scalars = scalars

    def require(self, slots: Collection[int]) -> None:
        """A device calls this as it starts work on these slots, before it reads `memory`."""

    def hold(self, view: BlockView) -> Place:
        """Puts a view in the next slot."""
        self.memory.append(view.array() if view.block.space is self.host else view)
        return Place(len(self.memory) - 1, view.block.space, 0, view.info, view.strides)

    def origin(self, slot: int) -> BlockView:
        self.require((slot,))
        memory = self.memory[slot]
        return memory if type(memory) is BlockView else BlockView.of(memory, self.host)

    def view(self, place: Place) -> BlockView:
        slot, _, offset, info, strides = place
        origin = self.origin(slot)
        if not origin.info.dtype.isnative:
            info = TensorInfo(info.shape, origin.info.dtype)
        return BlockView(origin.block, origin.offset + offset, info, strides)

    def array(self, place: Place, writable: bool) -> Array:
        slot, _, offset, info, strides = place
        self.require((slot,))
        whole = self.memory[slot]
        if offset or (whole.shape, whole.strides, whole.dtype) != (info.shape, strides, info.dtype):
            return self.view(place).array(writable)
        array = whole.view()
        array.flags.writeable = writable
        return array

    def copy_for(self, transfer: Transfer) -> Copy:
        return Copy(self.view(transfer.source), self.view(transfer.target), transfer.reason)
