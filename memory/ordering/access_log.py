"""The access log: it makes concurrent work on the same bytes behave as if it ran in order.

Jobs, maps, exports and closes each enter an `Access`. It waits for the earlier ones that write what
it touches or read what it writes, and for any explicit dependencies. Edges only point backwards, so
there is never a cycle. One lock guards the log and all edges; no callback runs under it.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

from ...runtime.priority import Priority
from .region import Private, Region
from .region_index import RegionIndex
from .shared_error import Failure

#: When a region is near more accesses than this, they merge into one barrier over all their bytes.
#: That may order disjoint work, but it keeps the cost of a submission constant.
_MERGE_THRESHOLD = 128
#: The most accesses that the first writer among readers may have to locate.
_MOST_UNLOCATED = 256


class _Poison:
    """A mark on bytes that a failure left half written. Accesses that inherit it share it."""

    __slots__ = ("failure", "is_overwritten")

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
        #: Set by an access that overwrote all the bytes. Earlier readers have ended by then.
        self.is_overwritten = False


class Access:
    """A node of the dependency graph: the regions that some work reads and writes."""

    __slots__ = ("__dict__", "is_over", "priority")

    # Most accesses never meet another, so these stay with the class until one is set.
    #: A region that is both read and written is in both.
    reads: Sequence[Region] = ()
    writes: Sequence[Region] = ()
    #: Whether it writes anything, which must be known before `locate`.
    is_writer = False
    awaited: "set[Access] | None" = None
    followers: "dict[Access, None] | None" = None
    #: The regions that its predecessors left half written.
    poisoned: dict[Region, _Poison] | None = None

    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        #: An access that ends before it begins stays in the graph until its predecessors leave.
        self.is_over = False

    def locate(self) -> None:
        """Sets `reads` and `writes`. Any thread may call, once they could meet other accesses'."""

    def begin(self) -> None:
        """Called once all predecessors have ended. `AccessLog.leave` must follow eventually."""

    def promoted(self) -> None:
        """Called when the access has inherited a higher priority from a follower."""

    def poisoned_input(self) -> Failure | None:
        """The failure that poisoned a region which this access reads, if there is one."""
        for region, poison in (self.poisoned or {}).items():
            if not poison.is_overwritten and any(region.overlaps(read) for read in self.reads):
                return poison.failure
        return None


class AccessLog:
    """The pending accesses, indexed by the regions that they read and write.

    Any thread may call. The lock guards both indexes, and the edges of every access in them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = RegionIndex[Access]()
        self._writers = RegionIndex[Access]()
        #: Accesses that can't conflict with any other so far: a lone writer, or any readers.
        self._unlocated: dict[Access, bool] = {}
        self.has_writers = False

    @property
    def is_empty(self) -> bool:
        return not (self.has_writers or self._readers.grids or self._unlocated)

    def enter(self, access: Access, after: Sequence[Access] = ()) -> bool:
        """Appends an access. If true, it may begin now; if not, `begin` will be called."""
        with self._lock:
            awaited = {other for other in after if not other.is_over} if after else None
            if access.is_writer:
                is_apart = not (self.has_writers or self._unlocated or self._readers.grids)
            else:
                is_apart = not self.has_writers and len(self._unlocated) < _MOST_UNLOCATED
            if is_apart:
                self._unlocated[access] = True
                self.has_writers = access.is_writer
            else:
                self._add_located(access, awaited := awaited or set())
            if not awaited:
                return True
            _link(access, awaited)
            promoted = _pass_priority_back(access) if access.priority else ()
        for other in promoted:
            other.promoted()
        return False

    def _add_located(self, access: Access, awaited: set[Access]) -> None:
        """Adds those that it conflicts with to `awaited`."""
        if access.is_writer or self.has_writers:
            self._locate_all()
        access.locate()
        for region in access.reads:
            if self._writers.grids and region not in access.writes:
                self._find_conflicts(self._writers, region, awaited, replace=False)
        for region in access.writes:
            self._find_conflicts(self._writers, region, awaited, replace=True)
            self._find_conflicts(self._readers, region, awaited, replace=True)
        self._index(access)

    def _locate_all(self) -> None:
        for access in self._unlocated:
            access.locate()
            self._index(access)
        self._unlocated.clear()

    def writes_only_private_memory(self) -> bool:
        with self._lock:
            if self.has_writers:
                self._locate_all()
            return {Private}.issuperset(map(type, self._writers.grids))

    def is_being_written(self, regions: Sequence[Region]) -> bool:
        with self._lock:
            if self.has_writers:
                self._locate_all()
            return any(
                region.overlaps(other)
                for region in regions
                for other, _ in self._writers.near(region)
            )

    def leave(
        self, access: Access, *, wrote: bool, failure: Failure | None = None
    ) -> list[Callable[[], object]]:
        """Ends an access, and returns the `begin` of each one that was waiting only for it.

        `wrote` says that it made all its writes. A `failure` poisons the regions that it writes.
        """
        with self._lock:
            access.is_over = True
            if self._unlocated.pop(access, False):
                self.has_writers = False  # or it would have been located
                if not (access.followers or access.awaited):
                    return []
                access.reads = access.writes = ()
            elif not (access.reads or access.writes or access.followers or access.awaited):
                return []
            if access.poisoned or failure:
                _update_poisoned(access, wrote, failure)
            ready: list[Callable[[], object]] = []
            if access.awaited and not (access.writes or access.followers):
                _unlink(access)  # nothing is ordered through it, so it can leave the graph now
            passing = [] if access.awaited else [access]
            while passing:
                self._pass(passing.pop(), passing, ready)
            return ready

    def held_up_by(self, accesses: Iterable[Access]) -> set[Access]:
        """Every access that can't begin until one of these has ended."""
        with self._lock:
            found: set[Access] = set()
            stack = list(accesses)
            while stack:
                fresh = set(stack.pop().followers or ()) - found
                found |= fresh
                stack.extend(fresh)
            return found

    def _index(self, access: Access) -> None:
        for region in access.reads:
            if region not in access.writes:
                self._readers.add(region, access)
        for region in access.writes:
            self._writers.add(region, access)
        self.has_writers = bool(self._writers.grids)

    def _pass(
        self, access: Access, passing: list[Access], ready: list[Callable[[], object]]
    ) -> None:
        for region in access.reads:
            self._readers.remove(region, access)
        for region in access.writes:
            self._writers.remove(region, access)
            self.has_writers = bool(self._writers.grids)
        # Readers of any other poisoned bytes wait for the failed access directly.
        poisoned = access.poisoned and {
            region: poison
            for region, poison in access.poisoned.items()
            if not poison.is_overwritten
            and any(region.overlaps(written) for written in access.writes)
        }
        for follower in access.followers or ():
            if poisoned:
                _inherit(follower, poisoned)
            assert follower.awaited is not None
            follower.awaited.remove(access)
            if not follower.awaited:
                if follower.is_over:
                    passing.append(follower)
                else:
                    ready.append(follower.begin)
        access.awaited = access.followers = access.poisoned = None
        access.reads = access.writes = ()

    def _find_conflicts(
        self, index: RegionIndex[Access], region: Region, awaited: set[Access], replace: bool
    ) -> None:
        """Adds the accesses that overlap a region to `awaited`.

        With `replace`, it drops the entries that the region covers, since waiting for the new
        writer implies waiting for those.
        """
        entries = index.near(region)
        if sum(len(accesses) for _, accesses in entries) > _MERGE_THRESHOLD:
            entries = [self._merge(index, entries)]
        for other, accesses in entries:
            if region.overlaps(other):
                awaited |= accesses
                if replace and region.covers(other):
                    index.remove(other)

    def _merge(
        self, index: RegionIndex[Access], entries: list[tuple[Region, set[Access]]]
    ) -> tuple[Region, set[Access]]:
        regions = [region for region, _ in entries]
        start, stop = min(r.start for r in regions), max(r.stop for r in regions)
        bounds = Region(regions[0].identity, start, stop)
        barrier = Access(Priority.LOW)
        barrier.is_over = True
        if index is self._writers:
            barrier.writes = (bounds,)
        else:
            barrier.reads = (bounds,)
        _link(barrier, {access for _, accesses in entries for access in accesses})
        for region in regions:
            index.remove(region)
        index.add(bounds, barrier)
        return bounds, {barrier}


def _link(access: Access, awaited: set[Access]) -> None:
    access.awaited = awaited
    for other in awaited:
        if other.followers is None:
            other.followers = {access: None}
        else:
            other.followers[access] = None


def _unlink(access: Access) -> None:
    for other in access.awaited or ():
        assert other.followers is not None
        del other.followers[access]
    access.awaited = None


def _pass_priority_back(access: Access) -> list[Access]:
    promoted: list[Access] = []
    stack = [access]
    while stack:
        for other in stack.pop().awaited or ():
            if other.priority < access.priority:
                other.priority = access.priority
                promoted.append(other)
                stack.append(other)
    return promoted


def _inherit(access: Access, poisoned: dict[Region, _Poison]) -> None:
    if access.poisoned is None:
        access.poisoned = {}
    for region, poison in poisoned.items():
        if region not in access.poisoned or access.poisoned[region].is_overwritten:
            access.poisoned[region] = poison


def _update_poisoned(access: Access, wrote: bool, failure: Failure | None) -> None:
    if failure is not None:
        fresh = {region: _Poison(failure) for region in access.writes}
        if access.awaited:  # a predecessor may yet overwrite the poison inherited so far
            access.poisoned = (access.poisoned or {}) | fresh
        else:
            _inherit(access, fresh)
    elif wrote and access.poisoned:
        for region, poison in access.poisoned.items():
            poison.is_overwritten |= any(written.covers(region) for written in access.writes)
