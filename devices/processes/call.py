"""One call in a worker process, from the scheduler's side: packing it, and unpacking its reply."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ...errors import ValidationError
from ...memory.info import Array, is_array
from ...memory.sources.descriptor import Descriptor
from ...memory.sources.producers import is_producer, memory_of
from ...memory.sources.shared import SharedFile, file_behind
from ...memory.spans import Span, address_of
from ...runtime import pytree
from . import changes, functions, pickling
from .messages import MOST_FILES, Reply, SharedArray
from .segment_pool import SegmentPool, dense_like, retire

#: A smaller result is copied out of its segment, as users keep those by the thousand.
_SMALLEST_KEPT = 1 << 20
#: Arrays that share a segment keep their alignment, up to this.
_ALIGNMENT = 64


class RemoteCall:
    """It belongs to the thread that runs the job."""

    def __init__(
        self, name: str, segments: SegmentPool, copy: Callable[[Array, Array], None]
    ) -> None:
        self.name = name
        #: What goes with the pickle.
        self.files: list[Descriptor] = []
        self.arrays: list[SharedArray] = []
        self._segments, self._copy = segments, copy
        #: By id, each array that is attached: its index, itself, and its twin in shared memory.
        self._attached: dict[int, tuple[int, Array, Array]] = {}
        #: The written tensors that the function gets a copy of: in a segment, or in the pickle.
        self._staged: list[tuple[Array, Array]] = []
        self._pickled: list[Any] = []
        #: The objects that a reply can refer to: containers, their leaves, and classes.
        self._known: list[Any] = []
        self._results: list[Array] = []

    def pack(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[Any],
    ) -> bytes:
        containers: list[Any] = []
        try:
            if kwargs or not pytree.ATOMS.issuperset(map(type, args)):
                containers, leaves = _parts_of((*args, *kwargs.values()))
                self._known = [*containers, *leaves]
                self._place_written(leaves, written)
            data = functions.pickled(function)
            # `_known` goes last, as pickling the rest adds to it.
            task = data or function, args, kwargs, containers, self._pickled, self._known
            return pickling.dumps(task, self._attach, keeps_read_only=True)
        except (MemoryError, ValidationError):
            raise
        except Exception as error:
            raise ValidationError(
                f"{self.name} can't go to a worker process, as {_culprit(args, kwargs)} can't be"
                f" pickled: {error}. Pass plain data, and open files, locks and connections inside"
                " the function"
            ) from error

    def make_room(self, sizes: Sequence[int]) -> tuple[list[bool], list[int]]:
        """Whether each result of these sizes gets a segment, and the segments' descriptors."""
        granted: list[bool] = []
        for nbytes in sizes:
            granted.append(len(self._results) < MOST_FILES and self._segments.has_room_for(nbytes))
            if granted[-1]:
                self._results.append(self._segments.allocate(nbytes))
        return granted, [_file_of(each).descriptor.fileno() for each in self._results]

    def unpack(self, reply: Reply) -> Any:
        """Repeats the function's changes on the arguments, and returns or raises what it did."""
        for index in reply.retained:
            retire(self.files[index])
        attachments = [*self._known, *map(self._result, reply.arrays)]
        try:
            value, error, changed, contents = pickling.loads(reply.outcome, attachments)
        except Exception as cause:
            raise ValidationError(
                f"what {self.name} returned or raised in a worker process can't be unpickled:"
                f" {cause!r}"
            ) from cause
        for target, copy in self._staged:
            self._copy_back(target, copy)
        for tensor, copy in zip(self._pickled, contents, strict=False):  # a failure may have none
            self._copy_back(tensor if is_array(tensor) else memory_of(tensor), copy)
        for change in changed:
            changes.repeat(change)
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def retire_segments(self) -> None:
        """For a call whose worker was lost, with whatever processes that had started."""
        for file in (*self.files, *(_file_of(each).descriptor for each in self._results)):
            retire(file)

    def _place_written(self, leaves: list[Any], written: Sequence[Any]) -> None:
        for tensor in filter(is_producer, written):
            if memory_of(tensor) is None:
                raise ValidationError(
                    f"writes names a {type(tensor).__name__} that isn't in the host's memory, which"
                    " a worker process can't change"
                )
            self._pickled.append(tensor)
        arrays = list(filter(is_array, leaves))
        if not (targets := [each for each in arrays if each.flags.writeable]):
            return
        private = [each for each in arrays if pickling.is_plain(each) and not file_behind(each)]
        for group, low, high in _overlapping(private):
            if len(group) > 1 and any(each.flags.writeable for each in group):
                self._stage_together(group, low, high)
        for target in targets:
            if self._attach(target) is None:
                self._pickled.append(target)
            elif (twin := self._attached[id(target)][2]) is not target:
                self._staged.append((target, twin))

    def _stage_together(self, group: list[Array], low: int, high: int) -> None:
        """Copies arrays that may overlap as one, so that a write to one shows in the others."""
        if len(self.files) == MOST_FILES:
            raise ValidationError(
                f"{self.name} writes more than {MOST_FILES} separate sets of overlapping arrays,"
                " which is too many for a worker process: pass the arrays that they are views of"
            )
        start = low % _ALIGNMENT
        memory = self._segments.allocate(start + high - low)
        self._copy(memory[start:], np.asarray(Span(low, high - low, group)))
        for each in group:
            offset = start + address_of(each) - low
            self._add(each, np.ndarray(each.shape, each.dtype, memory, offset, each.strides))

    def _attach(self, obj: Any) -> int | None:
        if not is_array(obj):
            # Coming back by value, a class of a script would have its methods replaced by copies.
            self._known.append(obj)
            return None
        if (known := self._attached.get(id(obj))) is not None:
            return known[0]
        shared = file_behind(obj) if pickling.is_plain(obj) else None
        has_room = len(self.files) < MOST_FILES
        if shared is not None and (has_room or shared.descriptor in self.files):
            return self._add(obj, obj, shared)
        if has_room and pickling.is_large(obj) and self._segments.has_room_for(obj.nbytes):
            self._copy(twin := dense_like(obj, self._segments.allocate(obj.nbytes)), obj)
            return self._add(obj, twin)
        return None

    def _add(self, array: Array, twin: Array, shared: SharedFile | None = None) -> int:
        descriptor, offset = shared or _file_of(twin)
        if descriptor not in self.files:
            self.files.append(descriptor)
        file, index = self.files.index(descriptor), len(self.arrays)
        self.arrays.append(
            SharedArray(file, offset, twin.shape, twin.dtype, twin.strides, array.flags.writeable)
        )
        self._attached[id(array)] = index, array, twin
        return index

    def _result(self, sent: SharedArray | Array) -> Array:
        if not isinstance(sent, SharedArray):
            return sent
        memory = self._results[sent.file]
        array: Array = np.ndarray(sent.shape, sent.dtype, memory, sent.offset, sent.strides)
        if array.nbytes >= _SMALLEST_KEPT and not self._segments.are_scarce:
            return array
        self._copy(own := np.empty_like(array), array)
        return own

    def _copy_back(self, target: Any, copy: Array) -> None:
        if target.shape != copy.shape:
            raise ValidationError(f"{self.name} resized an argument in a worker process")
        self._copy(target, copy)


def _file_of(segment: Array) -> SharedFile:
    shared = file_behind(segment)
    assert shared is not None
    return shared


def _parts_of(tree: Any) -> tuple[list[Any], list[Any]]:
    """The mutable containers and the leaves that a tree's pickle has."""
    containers: list[Any] = []
    leaves: dict[int, Any] = {}
    walk = pytree.Walk(
        lambda leaf: leaves.setdefault(id(leaf), leaf), lambda each: bool(containers.append(each))
    )
    walk.map(tree)
    if any(pickling.chooses_its_state(pytree.kind_of(each)) for each, _ in walk.mapped.values()):
        kept = pickling.ids_in(tree)
        containers = [each for each in containers if id(each) in kept]
        leaves = {key: leaf for key, leaf in leaves.items() if key in kept}
    return containers, list(leaves.values())


def _overlapping(arrays: list[Array]) -> Iterator[tuple[list[Array], int, int]]:
    """Groups arrays whose ranges of addresses overlap, and gives each group's range."""
    group: list[Array] = []
    start = stop = 0
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array)
        if low >= stop:
            yield group, start, stop
            group, start = [], low
        group.append(array)
        stop = max(stop, high)
    yield group, start, stop


def _culprit(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    for key, value in (*enumerate(args, 1), *kwargs.items()):
        try:
            pickling.ids_in(value)
        except Exception:
            return f"its argument {key!r}, a {type(value).__name__},"
    return "the function, or something that it refers to,"
