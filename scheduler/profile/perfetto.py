"""A profile in the Trace Event format: a process for each device, and a track for each lane."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from ...runtime.metrics import Event
from .names import lanes_by_device


def as_trace(events: Sequence[Event], dropped: int) -> str:
    """`events` are in the order of their starts."""
    trace = {"traceEvents": list(_records(events)), "otherData": {"dropped_events": dropped}}
    return json.dumps(trace)


def _records(events: Sequence[Event]) -> Iterator[dict[str, Any]]:
    devices = lanes_by_device(events)
    track_ids = itertools.count(len(devices) + 1)  # a track with its process's id is shown as main
    for pid, (device, lanes) in enumerate(devices.items(), 1):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": device}}
        for lane, in_lane in lanes.items():
            for track in _without_overlaps(in_lane):
                place = {"pid": pid, "tid": next(track_ids)}
                yield {"ph": "M", **place, "name": "thread_name", "args": {"name": lane}}
                for event in track:
                    yield {"ph": "X", **place, **_slice(event, events[0].start)}


def _slice(event: Event, origin: float) -> dict[str, Any]:
    start, end = (round((moment - origin) * 1e9) for moment in (event.start, event.end))
    times = {"ts": start / 1000, "dur": (end - start) / 1000}
    return {"name": event.name, "cat": event.kind, **times, "args": dict(event.parameters)}


def _without_overlaps(events: list[Event]) -> list[list[Event]]:
    """Perfetto drops slices that overlap on a track, as those of threads with one name can."""
    tracks: list[list[Event]] = []
    for event in events:
        free = next((track for track in tracks if track[-1].end <= event.start), None)
        if free is None:
            tracks.append([event])
        else:
            free.append(event)
    return tracks
