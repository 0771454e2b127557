"""Takes in a job's arguments: what it reads and writes, and which jobs it depends on."""

import contextlib
import copy
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from ..errors import ValidationError
from ..memory.foreign import address_of
from ..memory.handle import BaseHandle, ITensorHandle, extent_of
from ..memory.info import Tensor, TensorInfo, is_array, known_info
from ..memory.layout import overlaps_itself
from ..memory.region import Region, any_overlap, regions_of
from ..memory.system import MemorySystem
from .job import BaseJob, Job, follow, ticket_of
from .leaves import leaves_of, map_leaves, members_of
from .options import Options
from .tensors import Held, Pending
from .ticket import Ticket

_COMMON = frozenset([np.ndarray, Job, ITensorHandle])


class Intake:
    """After `take`, handles are `Held`, and a job is its result or `Pending` outputs, if known."""

    __slots__ = (
        "_system",
        "_unmatched",
        "_written",
        "has_imports",
        "is_known",
        "needs",
        "outs",
        "read",
        "written",
    )

    def __init__(self, system: MemorySystem, options: Options) -> None:
        self._system = system
        #: Arrays, and `Held` tensors.
        self.read: list[Any] = []
        self.written: list[Any] = []
        self.outs: Sequence[Any] = ()
        self.needs: list[Ticket] = []
        #: Whether the types of all the arguments are known yet.
        self.is_known = True
        self.has_imports = False
        self._written: set[Hashable] | None = None
        for job in options.after:
            if not isinstance(job, BaseJob):
                raise ValidationError(f"after must list jobs from submit, not {job!r}")
            self._depend_on(job)
        if options.writes:
            targets = [self._target("writes", each) for each in options.writes]
            self._written = {_layout_of(each) for each in targets}
            self._unmatched = set(self._written)
        if options.out is not None:
            self.outs = self._check_outs(options.out)

    def take(self, value: Any) -> Any:
        return map_leaves(value, self._take_member)

    def take_all(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        take = self._take_leaf
        return tuple([take(a) if type(a) in _COMMON else self.take(a) for a in args])

    def check_writes(self) -> None:
        if self._written and self._unmatched:
            raise ValidationError(
                "writes names an array or handle that is not among the arguments."
                " Closures are not tracked, so pass it as an argument"
            )

    def regions(self) -> tuple[list[Region], list[Region]]:
        reads = [region for tensor in self.read for region in regions(tensor)]
        writes = [region for tensor in (*self.written, *self.outs) for region in regions(tensor)]
        return reads, writes

    def _take_member(self, leaf: Any) -> Any:
        """A new object, so that its container is copied: the caller may refill theirs at once."""
        written_count = len(self.written)
        taken = self._take_leaf(leaf)
        if taken is not leaf or len(self.written) > written_count:
            return taken
        return leaf.view() if is_array(leaf) else copy.copy(leaf)

    def _take_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, BaseHandle):
            leaf = self._hold(leaf)
        elif isinstance(leaf, BaseJob):
            return self._take_job(leaf)
        self.read.append(leaf)
        if self._written and (layout := _layout_of(leaf)) in self._written:
            self._unmatched.discard(layout)
            self.written.append(leaf)
            if isinstance(leaf, Held):
                leaf.is_written = True
        return leaf

    def _hold(self, handle: BaseHandle, is_written: bool = False) -> Held:
        extent = extent_of(handle, self._system)
        self.has_imports |= extent.storage.borrowed is not None
        return Held(extent, is_written)

    def _take_job(self, job: BaseJob) -> Any:
        ticket, path = self._depend_on(job)
        if ticket.out is not None:
            return self.take(_pick(job, ticket.out, path))
        if ticket.is_delivered:
            return self.take(_pick(job, ticket.received, path))
        if ticket.preview is not None:
            with contextlib.suppress(TypeError):  # an index into an output has to wait for it
                outputs = _pick(job, ticket.preview, path)
                return map_leaves(outputs, lambda each: Pending(each.info, each.index, ticket))
        self.is_known = False
        return job

    def _depend_on(self, job: BaseJob) -> tuple[Ticket, tuple[Any, ...]]:
        ticket, path = ticket_of(job)
        if ticket.core.system is not self._system:
            raise ValidationError(f"{job!r} belongs to another scheduler: pass its result instead")
        self.needs.append(ticket)
        return ticket, path

    def _target(self, option: str, target: Any) -> Any:
        if isinstance(target, BaseHandle):
            tensor = self._hold(target, is_written=True)
            writable = tensor.extent.storage.writable
        elif is_array(target):
            tensor, writable = target, target.flags.writeable
        else:
            raise ValidationError(f"{option} takes arrays and handles, not {type(target).__name__}")
        if not writable:
            raise ValidationError(f"{option} names memory that is read-only")
        return tensor

    def _check_outs(self, out: Any) -> list[Any]:
        outs = [self._target("out", each) for each in _members(out)]
        taken: list[Region] = []
        for each in outs:
            if hasattr(each, "mask"):
                raise ValidationError("out can't be a masked array, whose mask would go stale")
            strides = each.extent.strides if isinstance(each, Held) else each.strides
            if overlaps_itself(info_of(each), strides):
                raise ValidationError("out has elements that share memory, as a broadcast's do")
            if len(outs) > 1:
                if any_overlap(own := regions(each), taken):
                    raise ValidationError("the arrays in out overlap each other")
                taken += own
        return outs


def info_of(tensor: Any) -> TensorInfo:
    return tensor.info if isinstance(tensor, Tensor) else known_info(tensor.shape, tensor.dtype)


def regions(tensor: Any) -> list[Region]:
    return tensor.extent.regions() if isinstance(tensor, Held) else regions_of(tensor)


def resolve(leaf: Any) -> Any:
    """What a leaf stands for, once the jobs that it depends on have succeeded."""
    if isinstance(leaf, Pending):
        assert leaf.ticket is not None
        return leaves_of(leaf.ticket.value)[leaf.index]
    if isinstance(leaf, BaseJob):
        ticket, path = ticket_of(leaf)
        return follow(ticket.value, path)
    return leaf


def match_outs(out: Any, outs: Sequence[Any], results: Any) -> list[Any]:
    """The tensors of `out` in the order of the results, each of which it must fit."""
    leaves = [results] if type(results) is Pending else leaves_of(results)
    if (given := _keys_of(out)) and (keys := _keys_of(results)):
        if set(given) != set(keys):
            raise ValidationError(f"out has keys {given}, but the result has {keys}")
        outs = [outs[given.index(key)] for key in keys]
    if len(outs) != len(leaves):
        raise ValidationError(f"out has {len(outs)} arrays, but the work returns {len(leaves)}")
    for target, result in zip(map(info_of, outs), map(info_of, leaves), strict=True):
        if target.shape != result.shape or not np.can_cast(result.dtype, target.dtype, "equiv"):
            raise ValidationError(f"out is {target}, but the result's shape and dtype are {result}")
    return list(outs)


def _members(out: Any) -> Iterable[Any]:
    several: Any = (dict, tuple, list)
    return members_of(out) if isinstance(out, several) else [out]


def _keys_of(value: Any) -> list[Any]:
    return list(cast("dict[Any, Any]", value)) if isinstance(value, dict) else []


def _pick(job: BaseJob, value: Any, path: tuple[Any, ...]) -> Any:
    try:
        return follow(value, path)
    except (IndexError, KeyError):
        raise ValidationError(f"{job!r} names an output that the job doesn't have") from None


def _layout_of(tensor: Any) -> Hashable:
    if isinstance(tensor, Held):
        return tensor.extent
    return address_of(tensor), tensor.shape, tensor.strides, tensor.dtype
