"""How long a device was busy, from any number of events, in bounded memory."""

import bisect
from operator import attrgetter
from typing import NamedTuple

_MOST_STRETCHES = 8192


class _Stretch(NamedTuple):
    start: float
    end: float
    #: How much of it was busy: 1, until it is merged with its neighbours and the gaps between.
    share: float = 1.0

    @property
    def seconds(self) -> float:
        return (self.end - self.start) * self.share


class BusyTime:
    """The length of the union of spans, which may arrive in any order.

    Old stretches are merged, keeping their busy time but not where in them it was. So the sum is
    exact, unless a span reaches back over thousands of gaps: then each of its ends can be off by
    one merged stretch, a thousandth of the time recorded.
    """

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []  # disjoint and in order

    @property
    def seconds(self) -> float:
        return sum(stretch.seconds for stretch in self._stretches)

    def add(self, start: float, end: float) -> None:
        if end <= start:
            return
        stretches = self._stretches
        first = bisect.bisect_right(stretches, start, key=_END)
        stop = bisect.bisect_left(stretches, end, first, key=_START)
        parts = [_Stretch(start, end)]
        if first < stop:
            if (left := stretches[first]).start < start:
                parts.insert(0, _Stretch(left.start, start, left.share))
            if (right := stretches[stop - 1]).end > end:
                parts.append(_Stretch(end, right.end, right.share))
        stretches[first:stop] = parts
        if len(stretches) > _MOST_STRETCHES:
            old = stretches[: _MOST_STRETCHES // 2]
            stretches[: len(old)] = _merged(old, (old[-1].end - old[0].start) / 1000)


_START, _END = attrgetter("start"), attrgetter("end")


def _merged(stretches: list[_Stretch], longest: float) -> list[_Stretch]:
    merged = stretches[:1]
    for stretch in stretches[1:]:
        last = merged[-1]
        if (length := stretch.end - last.start) <= longest:
            merged[-1] = _Stretch(
                last.start, stretch.end, (last.seconds + stretch.seconds) / length
            )
        else:
            merged.append(stretch)
    return merged
