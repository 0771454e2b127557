"""The names in a profile, in order and fit to show."""

import re
from collections.abc import Sequence

from ...runtime.metrics import Event


def lanes_by_device(events: Sequence[Event]) -> dict[str, dict[str, list[Event]]]:
    """Devices and their lanes are in the order of their names, with "cpu 2" before "cpu 10"."""
    lanes: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        lanes.setdefault((event.device, event.lane), []).append(event)
    devices: dict[str, dict[str, list[Event]]] = {}
    for device, lane in sorted(lanes, key=lambda names: list(map(_with_padded_numbers, names))):
        devices.setdefault(device, {})[lane] = lanes[device, lane]
    return devices


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def legible(name: str, width: int) -> str:
    """A user's name, cut to fit, without the control characters that upset terminals and XML."""
    if len(name) > width:
        name = name[: width - 1] + "…"
    return "".join(character if character.isprintable() else "?" for character in name)
