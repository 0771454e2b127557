"""Makes the plan of a whole dataflow from the plans of its parts, run one after another."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from ...devices.operations import Operation, Place
from ...memory.allocation.liveness import Allocation
from ...memory.allocation.memory_space import MemorySpace, is_dense
from ...memory.info import Strides, TensorInfo, dense_strides
from ...workloads.ir.dataflow import Dataflow
from .plan import Plan, Port, Task
from .windows import Windowing


class Part(NamedTuple):
    plan: Plan
    #: For each of its ports, the whole's slot, and the offset there in bytes.
    places: Sequence[tuple[int, int]]


def keeps_windows_apart(windowing: Windowing, ports: Sequence[Port]) -> bool:
    """Whether no window would overwrite what a later one reads."""
    return all(
        is_same and axis is not None and axis == windowing.axes[shared]
        for port, axis in zip(ports, windowing.axes, strict=True)
        for shared, is_same in port.overlaps
    )


def window_parts(
    windowing: Windowing,
    ports: Sequence[Port],
    count: int,
    plan: Callable[[Dataflow, Sequence[Port]], Plan],
) -> list[Part]:
    """The windows differ by one unit at most, so `plan` is called twice at most."""
    dataflow = windowing.dataflow
    infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
    described = [
        (port, info, port.strides or dense_strides(info.shape, info.dtype.itemsize), axis)
        for port, info, axis in zip(ports, infos, windowing.axes, strict=True)
    ]
    short, longer = divmod(windowing.units, count)
    lengths = [short + 1] * longer + [short] * (count - longer)
    plans = {
        length: plan(
            windowing.narrow(length),
            [
                _window_of(port, windowing.narrow_info(info, axis, length), strides)
                for port, info, strides, axis in described
            ],
        )
        for length in dict.fromkeys(lengths)
    }

    def offset(slot: int, number: int, start: int) -> int:
        _, info, strides, axis = described[slot]
        if axis is None:
            return 0
        if info.shape[axis] == 1:  # a fold along the axis: the windows' results are stacked
            return number * info.nbytes
        return strides[axis] * (info.shape[axis] * start // windowing.units)

    starts = itertools.accumulate(lengths, initial=0)
    return [
        Part(plans[length], [(slot, offset(slot, number, start)) for slot in range(len(ports))])
        for number, (length, start) in enumerate(zip(lengths, starts, strict=False))
    ]


def _window_of(port: Port, info: TensorInfo, strides: Strides) -> Port:
    return port._replace(strides=None if is_dense(info, strides) else strides)


def in_turn(
    parts: Sequence[Part], ports: Sequence[Port], input_count: int, link: Allocation | None = None
) -> Plan:
    """A `link` is memory that lasts from part to part. Its slot is the first after the ports."""
    bins: list[Allocation] = []
    bin_of: dict[int, int] = {}
    shifts: dict[Plan, int] = {}
    homes: dict[int, MemorySpace] = {}
    downloads: set[int] = set()
    for plan, places in {part.plan: part.places for part in parts}.items():
        shift = shifts[plan] = max(bin_of, default=len(ports))
        shared = _share_bins(plan.bins, bins)
        bin_of |= {slot + shift: shared[index] for slot, index in plan.bin_of.items()}
        homes |= {slot: home for (slot, _), home in zip(places, plan.homes, strict=True) if home}
        downloads |= {places[port][0] for port in plan.downloads}
    if link is not None:
        bin_of[len(ports)] = len(bins)
        bins.append(link)
    tasks: list[Task] = []
    previous = frozenset[int]()
    for plan, places in parts:
        first = len(tasks)
        for device, operations, after in plan.tasks:
            moved = tuple(_move(each, places, shifts[plan]) for each in operations)
            tasks.append(Task(device, moved, frozenset(first + n for n in after) or previous))
        previous = frozenset(first + n for n, others in enumerate(plan.followers) if not others)
    return attrs.evolve(
        parts[0].plan,
        tasks=tuple(tasks),
        input_count=input_count,
        homes=tuple(map(homes.get, range(len(ports)))),
        fetches=tuple(n for n, port in enumerate(ports) if port.needs_fetch(homes.get(n))),
        downloads=frozenset(downloads - {len(ports)}),
        bins=tuple(bins),
        bin_of=bin_of,
        piece_count=sum(plan.piece_count or 1 for plan, _ in parts),
        fallbacks=tuple(dict.fromkeys(why for plan in shifts for why in plan.fallbacks)),
        estimate=sum(plan.estimate for plan, _ in parts),
    )


def _share_bins(wanted: Sequence[Allocation], bins: list[Allocation]) -> dict[int, int]:
    """Finds each wanted bin a different one of `bins`, growing those as needed."""
    shared: dict[int, int] = {}
    free = sorted(range(len(bins)), key=lambda index: -bins[index].nbytes)
    for number, (space, nbytes) in sorted(enumerate(wanted), key=lambda item: -item[1].nbytes):
        index = shared[number] = next((n for n in free if bins[n].space is space), len(bins))
        if index == len(bins):
            bins.append(Allocation(space, nbytes))
        else:
            free.remove(index)
            bins[index] = Allocation(space, max(nbytes, bins[index].nbytes))
    return shared


def _move(operation: Operation, places: Sequence[tuple[int, int]], slot_shift: int) -> Operation:
    def move(place: Place) -> Place:
        if place.slot >= len(places):
            return place._replace(slot=place.slot + slot_shift)
        slot, offset = places[place.slot]
        return place._replace(slot=slot, offset=place.offset + offset)

    return operation.moved(move)
