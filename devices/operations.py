"""What a device is asked to do: operations over numbered slots, and the memory in those slots."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..memory.allocation.memory_space import Block, MemorySpace, View
from ..memory.info import DType, Strides, TensorInfo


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
    is_piece: bool = False
    #: Whether it is a piece whose place on the host should need no staging.
    is_pinned: bool = False

    @property
    def places(self) -> Sequence[Place]:
        return self.source, self.target

    def moved(self, move: Callable[[Place], Place]) -> "Transfer":
        return self._replace(source=move(self.source), target=move(self.target))


Operation: TypeAlias = Launch | Transfer


class Copy(NamedTuple):
    """A transfer, on the memory of one run."""

    source: View
    target: View
    reason: str


class Slots(dict[int, Block]):
    """The memory of one run. Ask for a slot only to use it, as a job's is allocated then."""

    __slots__ = ("offsets", "scalars", "swapped")

    def __init__(self, scalars: Sequence[Any] = ()) -> None:
        self.scalars = scalars
        #: Where a slot's first element is in its block, unless that is at the start.
        self.offsets: dict[int, int] = {}
        #: The dtypes of the slots whose bytes are in the other order.
        self.swapped: dict[int, DType] = {}

    def begin(self) -> None:
        """A device calls this as it starts work."""

    def hold(self, view: View) -> Place:
        """Puts a view in the next slot."""
        self[slot := len(self)] = view.block
        return Place(slot, view.block.space, view.offset, view.info, view.strides)

    def view(self, place: Place) -> View:
        slot, _, offset, info, strides = place
        if slot in self.swapped:
            info = TensorInfo(info.shape, self.swapped[slot])
        return View(self[slot], self.offsets.get(slot, 0) + offset, info, strides)

    def copy_for(self, transfer: Transfer) -> Copy:
        return Copy(self.view(transfer.source), self.view(transfer.target), transfer.reason)
