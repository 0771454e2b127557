"""The access log: it makes overlapping work behave as if it ran one piece at a time.

Jobs, maps, exports and closes each take a `Turn`. A turn waits for the earlier turns that write
what it touches or read what it writes, and for any that it names. Edges only point backwards, so
there is never a cycle. One lock guards the log and every turn's edges; no callback runs under it.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

from ..runtime.priority import Priority
from .failure import Failure
from .region import Region
from .region_index import RegionIndex

#: When one access meets more turns than this, they merge into one barrier over all their bytes.
#: That may order disjoint work, but it keeps the cost of a submission constant.
_CROWD = 128


class _Damage:
    """Bytes that a failure left half written. News of it reaches a turn by many paths."""

    __slots__ = ("failure", "is_mended")

    def __init__(self, failure: Failure) -> None:
        self.failure = failure
        #: Set by a turn that overwrote them all. Readers that came before it have ended by then.
        self.is_mended = False


class Turn:
    """A place in the order."""

    __slots__ = (
        "awaited",
        "followers",
        "is_over",
        "priority",
        "reads",
        "spoiled",
        "writes",
    )

    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        #: Bytes that it both reads and writes are in both.
        self.reads: Sequence[Region] = ()
        self.writes: Sequence[Region] = ()
        self.awaited: set[Turn] | None = None
        self.followers: dict[Turn, None] | None = None
        #: A turn that is over before it began keeps its place until its predecessors pass.
        self.is_over = False
        #: What its predecessors left half written.
        self.spoiled: dict[Region, _Damage] | None = None

    def begin(self) -> None:
        """Called once nothing is ahead of it. `AccessLog.leave` must follow, sooner or later."""

    def promoted(self) -> None:
        """Called when it has inherited a higher priority."""

    def spoiled_input(self) -> Failure | None:
        """The failure that left half written something that this turn reads."""
        for region, damage in (self.spoiled or {}).items():
            if not damage.is_mended and any(region.overlaps(read) for read in self.reads):
                return damage.failure
        return None


class _Barrier(Turn):
    __slots__ = ()


class AccessLog:
    """Any thread may call. The lock guards both indexes, and the edges of every turn in them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = RegionIndex[Turn]()
        self._writers = RegionIndex[Turn]()

    @property
    def is_empty(self) -> bool:
        return not (self._writers.grids or self._readers.grids)

    @property
    def has_writers(self) -> bool:
        return bool(self._writers.grids)

    def enter(self, turn: Turn, after: Iterable[Turn] = ()) -> bool:
        """Gives a turn its place. If true, it may begin now; if not, `begin` will be called."""
        with self._lock:
            awaited = {other for other in after if not other.is_over}
            for region in turn.reads:
                if self._writers.grids and region not in turn.writes:
                    self._find_conflicts(self._writers, region, awaited, replace=False)
            for region in turn.writes:
                self._find_conflicts(self._writers, region, awaited, replace=True)
                self._find_conflicts(self._readers, region, awaited, replace=True)
            self._index(turn)
            if not awaited:
                return True
            _link(turn, awaited)
            promoted = _pass_priority_back(turn) if turn.priority else ()
        for other in promoted:
            other.promoted()
        return False

    def enter_running(self, turn: Turn, reads: Sequence[Region], writes: Sequence[Region]) -> None:
        """Gives a place to a turn that began while the log was empty, unless it is over."""
        with self._lock:
            if not turn.is_over:
                turn.reads, turn.writes = reads, writes
                self._index(turn)

    def is_being_written(self, regions: Sequence[Region]) -> bool:
        with self._lock:
            return any(
                region.overlaps(other)
                for region in regions
                for other, _ in self._writers.near(region)
            )

    def leave(
        self, turn: Turn, *, wrote: bool, failure: Failure | None = None
    ) -> list[Callable[[], object]]:
        """Ends a turn, and returns the `begin` of each that was waiting only for it.

        `wrote` says that it made all its writes; a `failure`, that their bytes are not to be read.
        """
        with self._lock:
            turn.is_over = True
            if not (turn.reads or turn.writes or turn.followers or turn.awaited):
                return []
            if turn.spoiled or failure:
                _update_spoiled(turn, wrote, failure)
            ready: list[Callable[[], object]] = []
            if turn.awaited and not (turn.writes or turn.followers):
                _unlink(turn)  # nothing is ordered through it, so it needn't keep its place
            passing = [] if turn.awaited else [turn]
            while passing:
                self._pass(passing.pop(), passing, ready)
            return ready

    def held_up_by(self, turns: Iterable[Turn]) -> set[Turn]:
        """Every turn that can't begin until one of these has ended."""
        with self._lock:
            found: set[Turn] = set()
            stack = list(turns)
            while stack:
                fresh = set(stack.pop().followers or ()) - found
                found |= fresh
                stack.extend(fresh)
            return found

    def _index(self, turn: Turn) -> None:
        for region in turn.reads:
            if region not in turn.writes:
                self._readers.add(region, turn)
        for region in turn.writes:
            self._writers.add(region, turn)

    def _pass(self, turn: Turn, passing: list[Turn], ready: list[Callable[[], object]]) -> None:
        for region in turn.reads:
            self._readers.remove(region, turn)
        for region in turn.writes:
            self._writers.remove(region, turn)
        # Readers of any other spoiled bytes wait for the culprit directly.
        spoiled = turn.spoiled and {
            region: damage
            for region, damage in turn.spoiled.items()
            if not damage.is_mended and any(region.overlaps(written) for written in turn.writes)
        }
        for follower in turn.followers or ():
            if spoiled:
                _inherit(follower, spoiled)
            assert follower.awaited is not None
            follower.awaited.remove(turn)
            if not follower.awaited:
                if follower.is_over:
                    passing.append(follower)
                else:
                    ready.append(follower.begin)
        turn.awaited = turn.followers = turn.spoiled = None
        turn.reads = turn.writes = ()

    def _find_conflicts(
        self, index: RegionIndex[Turn], region: Region, awaited: set[Turn], replace: bool
    ) -> None:
        """With `replace`, drops what the region covers: waiting for its writer implies those."""
        entries = index.near(region)
        if sum(len(turns) for _, turns in entries) > _CROWD:
            entries = [self._merge(index, entries)]
        for other, turns in entries:
            if region.overlaps(other):
                awaited |= turns
                if replace and region.covers(other):
                    index.remove(other)

    def _merge(
        self, index: RegionIndex[Turn], entries: list[tuple[Region, set[Turn]]]
    ) -> tuple[Region, set[Turn]]:
        regions = [region for region, _ in entries]
        start, stop = min(r.start for r in regions), max(r.stop for r in regions)
        bounds = Region(regions[0].identity, start, stop)
        barrier = _Barrier(Priority.LOW)
        barrier.is_over = True
        if index is self._writers:
            barrier.writes = (bounds,)
        else:
            barrier.reads = (bounds,)
        _link(barrier, {turn for _, turns in entries for turn in turns})
        for region in regions:
            index.remove(region)
        index.add(bounds, barrier)
        return bounds, {barrier}


def _link(turn: Turn, awaited: set[Turn]) -> None:
    turn.awaited = awaited
    for other in awaited:
        if other.followers is None:
            other.followers = {turn: None}
        else:
            other.followers[turn] = None


def _unlink(turn: Turn) -> None:
    for other in turn.awaited or ():
        assert other.followers is not None
        del other.followers[turn]
    turn.awaited = None


def _pass_priority_back(turn: Turn) -> list[Turn]:
    promoted: list[Turn] = []
    stack = [turn]
    while stack:
        for other in stack.pop().awaited or ():
            if other.priority < turn.priority:
                other.priority = turn.priority
                promoted.append(other)
                stack.append(other)
    return promoted


def _inherit(turn: Turn, spoiled: dict[Region, _Damage]) -> None:
    if turn.spoiled is None:
        turn.spoiled = {}
    for region, damage in spoiled.items():
        if region not in turn.spoiled or turn.spoiled[region].is_mended:
            turn.spoiled[region] = damage


def _update_spoiled(turn: Turn, wrote: bool, failure: Failure | None) -> None:
    if failure is not None:
        fresh = {region: _Damage(failure) for region in turn.writes}
        if turn.awaited:  # one of those may yet mend what it has inherited so far
            turn.spoiled = (turn.spoiled or {}) | fresh
        else:
            _inherit(turn, fresh)
    elif wrote and turn.spoiled:
        for region, damage in turn.spoiled.items():
            damage.is_mended |= any(written.covers(region) for written in turn.writes)
