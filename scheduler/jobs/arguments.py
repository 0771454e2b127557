"""Takes in a job's arguments: what it reads and writes, and which jobs it depends on."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import ValidationError
from ...memory.handle import BaseHandle, extent_of
from ...memory.info import Array, Tensor, TensorInfo, is_array, known_info
from ...memory.layout import overlaps_itself
from ...memory.ordering.region import SOME_FILE, Region, any_overlap, export_behind, regions_of
from ...memory.sources import malloc
from ...memory.sources.producers import is_producer, memory_of, regions_of_producer
from ...memory.spans import address_of
from ...memory.system import MemorySystem
from ...runtime import pytree
from ..leaves import ATOMS, LEAVES, leaves_of, map_leaves
from ..options import Options
from ..tensors import Held, Pending
from .job import BaseJob, follow, state_of
from .snapshot import Snapshot
from .state import JobState

_ARRAY: Any = np.ndarray


class Arguments:
    """After `take`, handles are `Held`, and a job is its result or `Pending` outputs, if known."""

    __slots__ = ("__dict__", "_system", "args", "exports", "is_known", "kwargs", "needs", "read")

    # Most jobs never change these, so they stay with the class.
    #: Among `read`, those that `writes` names.
    written: Sequence[Any] = ()
    outs: Sequence[Any] = ()
    #: The option, in containers of its own.
    out: Any = None
    #: `None` if no argument is a container.
    snapshot: Snapshot | None = None
    _live: dict[int, Any] | tuple[()] = ()
    #: The layouts that `writes` names.
    _targets: set[Hashable] | None = None

    def __init__(
        self, system: MemorySystem, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> None:
        self._system, self.args, self.kwargs = system, args, kwargs
        #: Arrays, `Held` tensors, buffers and DLPack producers.
        self.read: list[Any] = []
        self.needs: list[JobState] = []
        #: They keep the buffers under its arrays from being closed.
        self.exports: list[memoryview] = []
        #: Whether the types of all the arguments are known yet.
        self.is_known = True
        if options.names_others:
            self._take_options(options)
        for value in args:
            if type(value) is _ARRAY and value.base is None and not options.writes:
                self.read.append(value)
            elif type(value) not in ATOMS:
                self.read.clear()
                self.args = tuple(map(self.take, args))
                break
        if kwargs:
            self.kwargs = {name: self.take(each) for name, each in kwargs.items()}
        if options.writes and self._unmatched:
            raise ValidationError(
                "writes names an array or handle that is not among the arguments."
                " Closures are not tracked, so pass it as an argument"
            )

    def take(self, value: Any) -> Any:
        if (kind := pytree.kind_of(value)) in ATOMS:
            return value
        if pytree.node_for(kind) is None:
            return self._take_leaf(value)
        if self.snapshot is None:
            self.snapshot = Snapshot(self._live)
        return self.snapshot.take(value, self._take_leaf)

    def add_read(self, tensor: Any) -> None:
        """Orders the job by a tensor that isn't among its arguments."""
        self.read.append(tensor)
        if is_array(tensor):
            self._hold_export(tensor)

    def regions(self) -> tuple[list[Region], list[Region]]:
        reads = [region for tensor in self.read for region in regions(tensor)]
        writes = [region for tensor in (*self.written, *self.outs) for region in regions(tensor)]
        return reads, writes

    def _take_options(self, options: Options) -> None:
        for job in options.after:
            if not isinstance(job, BaseJob):
                raise ValidationError(f"after must list jobs from submit, not {job!r}")
            self._depend_on(job)
        if options.writes:
            self._take_writes(options.writes)
        if (out := options.out) is None:
            return
        if pytree.node_for(pytree.kind_of(out)) is None:
            self.out, self.outs = out, [self._take_out(out)]
        else:
            self.out = pytree.copy_tree(out)
            self.outs = list(map(self._take_out, pytree.leaves_of(self.out) or [out]))
            _check_apart(self.outs)

    def _take_writes(self, writes: Sequence[Any]) -> None:
        """A container stands for all that it holds, and is passed itself."""
        walk = pytree.Walk(lambda leaf: leaf)
        targets: list[Any] = []
        for each in writes:
            if pytree.contents_of(walk.map(each)) is None:
                targets.append(each)
            else:
                targets += filter(_is_tensor, pytree.leaves_of(each))
        self._live = walk.mapped
        self._targets = {layout_of(self._target("writes", each)) for each in targets}
        self._unmatched = set(self._targets)
        self.written = self._written = list[Any]()

    def _take_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, _ARRAY):
            if leaf.base is not None:
                self._hold_export(leaf)
        elif isinstance(leaf, BaseHandle):
            leaf = Held(extent_of(leaf, self._system))
        elif isinstance(leaf, BaseJob):
            return self._take_job(leaf)
        elif not (isinstance(leaf, Held) or is_producer(leaf)):
            return leaf
        self.read.append(leaf)
        if self._targets and (layout := layout_of(leaf)) in self._targets:
            self._unmatched.discard(layout)
            self._written.append(leaf)
            if isinstance(leaf, Held):
                leaf.is_written = True
        return leaf

    def _hold_export(self, array: Array) -> None:
        if (export := export_behind(array)) is not None:
            self.exports.append(export)

    def _take_job(self, job: BaseJob) -> Any:
        job_state, path = self._depend_on(job)
        if job_state.out is not None:
            return self.take(_pick(job, job_state.out_at_submit, path))
        if job_state.is_delivered:
            return self.take(_pick(job, job_state.received, path))
        if job_state.preview is not None:
            with contextlib.suppress(TypeError):  # an index into an output has to wait for it
                outputs = _pick(job, job_state.preview, path)
                return map_leaves(outputs, lambda each: Pending(each.info, each.index, job_state))
        self.is_known = False
        return job

    def _depend_on(self, job: BaseJob) -> tuple[JobState, tuple[Any, ...]]:
        job_state, path = state_of(job)
        if job_state.core.system is not self._system:
            raise ValidationError(f"{job!r} belongs to another scheduler: pass its result instead")
        self.needs.append(job_state)
        return job_state, path

    def _target(self, option: str, target: Any) -> Any:
        if isinstance(target, BaseHandle):
            tensor = Held(extent_of(target, self._system), is_written=True)
            writable = tensor.extent.storage.writable
        elif isinstance(target, _ARRAY):
            if target.base is not None:
                self._hold_export(target)
            tensor, writable = target, target.flags.writeable
        elif is_producer(target) and option == "writes":
            memory = memory_of(target)
            tensor, writable = target, memory is None or memory.flags.writeable
        elif is_producer(target):
            return self._target(option, _imported(target, self._system))
        else:
            raise ValidationError(f"{option} takes arrays and handles, not {type(target).__name__}")
        if not writable:
            raise ValidationError(f"{option} names memory that is read-only")
        return tensor

    def _take_out(self, out: Any) -> Any:
        tensor = self._target("out", out)
        if type(tensor) is Held:
            is_shared = overlaps_itself(tensor.info, tensor.extent.strides)
        elif hasattr(tensor, "mask"):
            raise ValidationError("out can't be a masked array, whose mask would go stale")
        else:
            is_shared = not tensor.flags.forc and overlaps_itself(info_of(tensor), tensor.strides)
        if is_shared:
            raise ValidationError("out has elements that share memory, as a broadcast's do")
        return tensor


def _check_apart(outs: Sequence[Any]) -> None:
    taken: list[Region] = []
    for each in outs if len(outs) > 1 else ():
        own = [region for region in regions(each) if region.identity is not SOME_FILE]
        if any_overlap(own, taken):
            raise ValidationError("the arrays in out overlap each other")
        taken += own


def info_of(tensor: Any) -> TensorInfo:
    return tensor.info if isinstance(tensor, Tensor) else known_info(tensor.shape, tensor.dtype)


def regions(tensor: Any) -> list[Region]:
    if isinstance(tensor, Held):
        return tensor.extent.regions()
    return regions_of(tensor) if is_array(tensor) else regions_of_producer(tensor)


def resolve(leaf: Any) -> Any:
    """What a leaf stands for, once the jobs that it depends on have succeeded."""
    if isinstance(leaf, Pending):
        assert leaf.job_state is not None
        return leaves_of(leaf.job_state.value)[leaf.index]
    if isinstance(leaf, BaseJob):
        job_state, path = state_of(leaf)
        return follow(job_state.value, path)
    return leaf


def match_outs(out: Any, outs: Sequence[Any], results: Any) -> list[Any]:
    """The tensors of `out` in the order of the results, each of which it must fit."""
    leaves = [results] if type(results) is Pending else leaves_of(results)
    if len(outs) != len(leaves):
        raise ValidationError(f"out has {len(outs)} arrays, but the work returns {len(leaves)}")
    if pytree.node_for(pytree.kind_of(out)) is not None:
        places = dict(_pair(_numbered(results, LEAVES), _numbered(out, object)))
        outs = [outs[places.get(index, index)] for index in range(len(outs))]
    for each, leaf in zip(outs, leaves, strict=True):
        target, result = info_of(each), info_of(leaf)
        is_alike = target.dtype == result.dtype or np.can_cast(result.dtype, target.dtype, "equiv")
        if target.shape != result.shape or not is_alike:
            raise ValidationError(f"out is {target}, but the result's shape and dtype are {result}")
    return list(outs)


def _numbered(tree: Any, kinds: Any) -> Any:
    numbers = itertools.count()
    return pytree.map_leaves(
        tree, lambda leaf: pytree.Slot(next(numbers)) if isinstance(leaf, kinds) else None
    )


def _pair(result: Any, out: Any) -> Iterator[tuple[int, int]]:
    """The numbers of each result and its place: by name where both have names, else in order."""
    wanted, given = _parts(result), _parts(out)
    if isinstance(wanted, dict) and isinstance(given, dict):
        if wanted.keys() != given.keys():
            raise ValidationError(f"out has keys {list(given)}, but the result has {list(wanted)}")
        given = [given[key] for key in wanted]
    parts = [list(pytree.members_of(each or [])) for each in (wanted, given)]
    sizes = [[len(pytree.leaves_of(part)) for part in each] for each in parts]
    if sizes[0] and sizes[0] == sizes[1]:
        for pair in zip(*parts, strict=True):
            yield from _pair(*pair)
    elif isinstance(wanted, dict) and isinstance(_parts(out), dict):
        raise ValidationError(f"out and the result have different arrays under {list(wanted)}")
    else:
        for one, other in zip(pytree.leaves_of(result), pytree.leaves_of(out), strict=True):
            yield one.index, other.index


def _parts(tree: Any) -> pytree.Contents | None:
    """Those that hold a leaf."""
    untyped: Any = tree  # narrowing `tree` leaves the types of its members unknown
    parts = dict(untyped) if isinstance(tree, Mapping) else pytree.contents_of(tree)
    if isinstance(parts, dict):
        return {key: part for key, part in parts.items() if pytree.leaves_of(part)}
    return parts and [part for part in parts if pytree.leaves_of(part)]


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | BaseHandle) or is_producer(leaf)


def _imported(producer: Any, system: MemorySystem) -> Array:
    borrowed = malloc.borrow(system, producer, None)
    assert borrowed is not None and borrowed.view is not None
    return borrowed.view.array(borrowed.writable)


def _pick(job: BaseJob, value: Any, path: tuple[Any, ...]) -> Any:
    try:
        return follow(value, path)
    except (IndexError, KeyError):
        raise ValidationError(f"{job!r} names an output that the job doesn't have") from None


def layout_of(tensor: Any) -> Hashable:
    if isinstance(tensor, Held):
        return tensor.extent
    if not is_array(tensor):
        if (memory := memory_of(tensor)) is None:
            return id(tensor)
        tensor = memory
    return address_of(tensor), tensor.shape, tensor.strides, tensor.dtype
