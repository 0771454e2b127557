"""Rearranging the lanes of several vectors, with shuffles of two at a time."""

from collections.abc import Callable, Sequence

from .... import ir
from ....ir import Value

#: Shuffles that stay within blocks of so many bytes are the quickest on every processor.
_BLOCK_BYTES = 16


def concatenate(parts: Sequence[Value]) -> Value:
    """One vector of a power of two of equal parts."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = concatenate(parts[:half]), concatenate(parts[half:])
    return ir.shuffle(range(2 * first.lanes), first, second)


def split(value: Value, lanes: int) -> list[Value]:
    if value.lanes <= lanes:
        return [value]
    return [ir.shuffle(range(at, at + lanes), value) for at in range(0, value.lanes, lanes)]


def pick(sources: Sequence[Value], positions: Sequence[int]) -> Value:
    """As many lanes as one source has, from positions that count through them all."""
    lanes = sources[0].lanes
    first, *others = sorted({position // lanes for position in positions})
    result, places = sources[first], [position % lanes for position in positions]
    for other in others:
        chosen = [position // lanes == other for position in positions]
        picks = [
            lanes + p % lanes if c else q for c, p, q in zip(chosen, positions, places, strict=True)
        ]
        result, places = ir.shuffle(picks, result, sources[other]), list(range(lanes))
    return result if places == list(range(lanes)) else ir.shuffle(places, result)


def reduce_groups(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Of n vectors laid end to end, combines each n neighbouring lanes into one, pairwise."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    pair = reduce_groups(vectors[:half], combine), reduce_groups(vectors[half:], combine)
    even, odd = (ir.shuffle(range(first, 2 * pair[0].lanes, 2), *pair) for first in (0, 1))
    return combine(even, odd)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transposes each of the squares that lie side by side in a power of two of rows."""
    side = min(len(rows), max(1, _BLOCK_BYTES // rows[0].dtype.itemsize))
    rows = [row for at in range(0, len(rows), side) for row in _zip(rows[at : at + side], 1)]
    for first in range(side):
        rows[first::side] = _zip(rows[first::side], side)
    return rows


def _zip(rows: Sequence[Value], unit: int) -> list[Value]:
    """Transposes squares whose elements are `unit` lanes each, by rounds of interleaving."""
    count, lanes, group = len(rows), rows[0].lanes, unit * len(rows)
    lower = [
        at // group * group + at % group // (2 * unit) * unit + at % unit + at // unit % 2 * lanes
        for at in range(lanes)
    ]
    halves = lower, [position + group // 2 for position in lower]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [ir.shuffle(half, *pair) for pair in pairs for half in halves]
    return list(rows)
