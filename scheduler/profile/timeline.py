"""A profile as an SVG timeline: a row for each lane, and a colour for each workload.

An event that is wide enough to see is a bar. Narrower ones are summed into columns, as high as
the share of that time which they filled, so the picture's size doesn't grow with their number.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from ...runtime.metrics import Event
from .busy import BusyTime
from .names import lanes_by_device, legible

_WIDTH, _MARGIN, _LEFT = 960, 16, 170
_PLOT = _WIDTH - _LEFT - 2 * _MARGIN
_ROW, _BAR, _COLUMN = 22, 18, 2
_CHARACTER = 7  # a generous width, as the viewer chooses the font
_MOST_LANES = 20
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_INK, _FAINT, _GRID, _TRACK = "#1f2328", "#59636e", "#d8dee4", "#f3f5f7"

#: What a colour stands for: an event's kind and, for computing, its name.
_Topic = tuple[str, str]
_SHARED_COLOURS: dict[_Topic, str] = {
    ("other", "other workloads"): "#8c959f",
    ("copy", "copies"): "#3d444d",
    ("build", "kernel builds"): "#c9bfa8",
}
_OTHERS, _COPIES, _BUILDS = _SHARED_COLOURS
_DARK = {_COLOURS[0], _COLOURS[2], _COLOURS[5], _SHARED_COLOURS[_COPIES]}


def as_timeline(events: Sequence[Event], dropped: int) -> str:
    """`events` are in the order of their starts."""
    return _Timeline(events).draw(dropped)


class _Timeline:
    """Draws from the top down; `_y` is how far it has come."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._origin = events[0].start if events else 0.0
        self._seconds = max((event.end for event in events), default=0.0) - self._origin
        self._scale = _PLOT / (self._seconds or 1)
        computing = _seconds_by_name([event for event in events if event.kind == "compute"])
        largest = [("compute", name) for name in sorted(computing, key=lambda n: -computing[n])]
        self._colours = dict(zip(largest, _COLOURS, strict=False)) | _SHARED_COLOURS
        self._svg = Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._y = _MARGIN

    def draw(self, dropped: int) -> str:
        self._add("rect", width="100%", height="100%", fill="white")
        self._heading(dropped)
        grid, top = self._add("g", stroke=_GRID), self._y + 8
        for device, lanes in lanes_by_device(self._events).items():
            self._device(device, lanes)
        self._axis(grid, top)
        self._legend()
        height = self._y + _MARGIN
        self._svg.attrib |= {
            "width": str(_WIDTH),
            "height": str(height),
            "viewBox": f"0 0 {_WIDTH} {height}",
            "font-family": "system-ui, 'DejaVu Sans', sans-serif",
            "font-size": "12",
        }
        return tostring(self._svg, encoding="unicode")

    def _heading(self, dropped: int) -> None:
        count = len(self._events)
        events = f"The latest {count:,} of {count + dropped:,}" if dropped else f"{count:,}"
        self._y += 12
        heading = f"{events} events in {_duration(self._seconds)}" if count else "Nothing ran"
        self._text(_MARGIN, self._y, heading, font_size=15, font_weight="bold")

    def _device(self, device: str, lanes: dict[str, list[Event]]) -> None:
        busy = BusyTime()
        for event in self._events:
            if event.device == device and event.kind != "build":
                busy.add(event.start, event.end)
        self._y += 26
        share = busy.seconds / (self._seconds or 1)
        self._text(_MARGIN, self._y, f"{legible(device, 40)}, {share:.0%} busy", font_weight="bold")
        self._y += 6
        rows = list(lanes.items())
        if len(rows) > _MOST_LANES:
            rest = rows[_MOST_LANES - 1 :]
            together = [event for _, events in rest for event in events]
            rows[_MOST_LANES - 1 :] = [(f"{len(rest):,} more threads", together)]
        for lane, events in rows:
            self._lane(lane, events)
            self._y += _ROW

    def _lane(self, lane: str, events: list[Event]) -> None:
        self._text(_MARGIN + 10, self._y + 13, legible(lane, 18), fill=_FAINT)
        self._add("rect", x=_LEFT, y=self._y, width=_PLOT, height=_BAR, fill=_TRACK)
        filled = defaultdict[int, dict[_Topic, float]](lambda: defaultdict(float))
        drawn_to = 0.0
        for event in sorted(events, key=lambda event: event.start):
            left, right = self._x(event.start), self._x(event.end)
            if right - max(left, drawn_to) >= _COLUMN:
                self._bar(event, left, right - left)
                drawn_to = right
                continue
            left = min(max(left, drawn_to), right) / _COLUMN
            right /= _COLUMN
            for column in range(int(left), int(right) + 1):
                filled[column][self._topic(event)] += min(right, column + 1) - max(left, column)
        self._columns(filled)

    def _bar(self, event: Event, x: float, width: float) -> None:
        colour = self._colours[self._topic(event)]
        # A sliver is left out, so that events which follow each other can be counted.
        bar = self._add("rect", x=_LEFT + x, y=self._y, width=width - 0.5, height=_BAR, fill=colour)
        facts = [f"{event.name}: {_duration(event.end - event.start)}"]
        facts += [f"{name}: {value}" for name, value in event.parameters.items()]
        SubElement(bar, "title").text = "\n".join(legible(fact, 200) for fact in facts)
        if (room := int(width - 8) // _CHARACTER) >= min(len(event.name), 12):
            ink = "white" if colour in _DARK else _INK
            self._text(_LEFT + x + 4, self._y + 13, legible(event.name, room), fill=ink)

    def _columns(self, filled: dict[int, dict[_Topic, float]]) -> None:
        paths = defaultdict[str, list[str]](list)
        for column, shares in filled.items():
            total = sum(shares.values())
            full_height = min(max(total * _BAR, 2), _BAR)  # the briefest event still shows
            y = float(self._y + _BAR)
            for topic, colour in self._colours.items():
                if topic in shares:
                    height = full_height * (shares[topic] / total if total else 1 / len(shares))
                    y -= height
                    x = _LEFT + column * _COLUMN
                    paths[colour].append(f"M{x} {y:.1f}h{_COLUMN}v{height:.1f}h-{_COLUMN}z")
        for colour, outlines in paths.items():
            self._add("path", d="".join(outlines), fill=colour)

    def _axis(self, grid: Element, top: int) -> None:
        if self._seconds <= 0:
            return
        power = 10.0 ** math.floor(math.log10(self._seconds / 10))
        step = next(k * power for k in (1, 2, 5, 10, 20) if self._seconds / (k * power) <= 10)
        for tick in range(int(self._seconds / step) + 1):
            x = _LEFT + tick * step * self._scale
            SubElement(grid, "path", d=f"M{x:.1f} {top + 20}V{self._y + 2}")
            label = _duration(tick * step) if tick else "0"
            self._text(x, self._y + 16, label, fill=_FAINT, text_anchor="middle")
        self._y += 20

    def _legend(self) -> None:
        seconds = defaultdict[_Topic, float](float)
        for event in self._events:
            seconds[self._topic(event)] += event.end - event.start
        x = _WIDTH
        for topic, colour in self._colours.items():
            if topic in seconds:
                label = f"{legible(topic[1], 44)} ({_duration(seconds[topic])})"
                width = 18 + len(label) * _CHARACTER + 14
                if x + width > _WIDTH:
                    x, self._y = _LEFT, self._y + _ROW
                self._add("rect", x=x, y=self._y - 10, width=12, height=12, rx=2, fill=colour)
                self._text(x + 18, self._y, label)
                x += width

    def _topic(self, event: Event) -> _Topic:
        if event.kind != "compute":
            return _COPIES if event.kind == "copy" else _BUILDS
        topic = (event.kind, event.name)
        return topic if topic in self._colours else _OTHERS

    def _x(self, moment: float) -> float:
        return (moment - self._origin) * self._scale

    def _text(self, x: float, y: float, text: str, fill: str = _INK, **style: str | int) -> None:
        self._add("text", x=x, y=y, fill=fill, **style).text = text

    def _add(self, tag: str, **attributes: str | float) -> Element:
        spelled = {
            name.replace("_", "-"): f"{value:.1f}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return SubElement(self._svg, tag, spelled)


def _seconds_by_name(events: list[Event]) -> dict[str, float]:
    seconds = defaultdict[str, float](float)
    for event in events:
        seconds[event.name] += event.end - event.start
    return seconds


def _duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    unit, size = next(
        (pair for pair in (("s", 1.0), ("ms", 1e-3)) if seconds >= 0.9995 * pair[1]), ("µs", 1e-6)
    )
    return f"{seconds / size:.3g} {unit}"
