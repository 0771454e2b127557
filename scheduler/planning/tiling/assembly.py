"""Makes the plan of a whole dataflow from the plans of its parts, run one after another."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from ....devices.commands import Command, Place
from ....memory.allocation.liveness import Allocation
from ....memory.allocation.memory_space import MemorySpace, is_dense
from ....memory.info import Strides, TensorInfo, dense_strides
from ....workloads.ir.dataflow import Dataflow
from ..plan import Plan, Task
from ..port import Port
from .axes import Tiling


class Subplan(NamedTuple):
    plan: Plan
    #: For each of its ports, the whole's slot, and the offset there in bytes.
    places: Sequence[tuple[int, int]]


def keeps_tiles_apart(tiling: Tiling, ports: Sequence[Port]) -> bool:
    """Whether no chunk would overwrite what a later one reads."""
    return all(
        is_same and axis is not None and axis == tiling.axes[shared]
        for port, axis in zip(ports, tiling.axes, strict=True)
        for shared, is_same in port.overlaps
    )


def tile_parts(
    tiling: Tiling,
    ports: Sequence[Port],
    count: int,
    plan: Callable[[Dataflow, Sequence[Port]], Plan],
) -> list[Subplan]:
    """The chunks differ by one unit at most, so `plan` is called twice at most."""
    dataflow = tiling.dataflow
    infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
    described = [
        (port, info, port.strides or dense_strides(info.shape, info.dtype.itemsize), axis)
        for port, info, axis in zip(ports, infos, tiling.axes, strict=True)
    ]
    short, longer = divmod(tiling.units, count)
    lengths = [short + 1] * longer + [short] * (count - longer)
    plans = {
        length: plan(
            tiling.narrow(length),
            [
                _tile_of(port, tiling.narrow_info(info, axis, length), strides)
                for port, info, strides, axis in described
            ],
        )
        for length in dict.fromkeys(lengths)
    }

    def offset(slot: int, number: int, start: int) -> int:
        _, info, strides, axis = described[slot]
        if axis is None:
            return 0
        if info.shape[axis] == 1:  # a reduction along the axis: the chunks' results are stacked
            return number * info.nbytes
        return strides[axis] * (info.shape[axis] * start // tiling.units)

    starts = itertools.accumulate(lengths, initial=0)
    return [
        Subplan(plans[length], [(slot, offset(slot, number, start)) for slot in range(len(ports))])
        for number, (length, start) in enumerate(zip(lengths, starts, strict=False))
    ]


def _tile_of(port: Port, info: TensorInfo, strides: Strides) -> Port:
    return port._replace(strides=None if is_dense(info, strides) else strides)


def in_turn(
    parts: Sequence[Subplan],
    dataflow: Dataflow,
    ports: Sequence[Port],
    link: Allocation | None = None,
) -> Plan:
    """A `link` is memory that lasts from part to part. Its slot is the first after the ports."""
    allocations: list[Allocation] = []
    allocation_of: dict[int, int] = {}
    shifts: dict[Plan, int] = {}
    locations: dict[int, MemorySpace] = {}
    downloads: set[int] = set()
    for plan, places in {part.plan: part.places for part in parts}.items():
        shift = shifts[plan] = max(allocation_of, default=len(ports))
        shared = _share_allocations(plan.allocations, allocations)
        allocation_of |= {slot + shift: shared[index] for slot, index in plan.allocation_of.items()}
        locations |= {
            slot: location
            for (slot, _), location in zip(places, plan.locations, strict=True)
            if location
        }
        downloads |= {places[port][0] for port in plan.downloads}
    if link is not None:
        allocation_of[len(ports)] = len(allocations)
        allocations.append(link)
    tasks: list[Task] = []
    previous = frozenset[int]()
    for plan, places in parts:
        first = len(tasks)
        for device, commands, after in plan.tasks:
            moved = tuple(_move(each, places, shifts[plan]) for each in commands)
            tasks.append(Task(device, moved, frozenset(first + n for n in after) or previous))
        previous = frozenset(first + n for n, others in enumerate(plan.followers) if not others)
    return attrs.evolve(
        parts[0].plan,
        tasks=tuple(tasks),
        input_count=len(dataflow.inputs),
        infos=(*dataflow.inputs, *(root.info for root in dataflow.roots)),
        ports=ports,
        traffic=sum(plan.traffic for plan, _ in parts),
        locations=tuple(map(locations.get, range(len(ports)))),
        fetches=tuple(n for n, port in enumerate(ports) if port.needs_fetch(locations.get(n))),
        downloads=frozenset(downloads - {len(ports)}),
        allocations=tuple(allocations),
        allocation_of=allocation_of,
        chunk_count=sum(plan.chunk_count or 1 for plan, _ in parts),
        fallbacks=tuple(dict.fromkeys(why for plan in shifts for why in plan.fallbacks)),
        estimate=sum(plan.estimate for plan, _ in parts),
    )


def _share_allocations(
    wanted: Sequence[Allocation], allocations: list[Allocation]
) -> dict[int, int]:
    """Gives each wanted allocation a different one of `allocations`, growing those as needed."""
    shared: dict[int, int] = {}
    free = sorted(range(len(allocations)), key=lambda index: -allocations[index].nbytes)
    for number, (space, nbytes) in sorted(enumerate(wanted), key=lambda item: -item[1].nbytes):
        index = shared[number] = next(
            (n for n in free if allocations[n].space is space), len(allocations)
        )
        if index == len(allocations):
            allocations.append(Allocation(space, nbytes))
        else:
            free.remove(index)
            allocations[index] = Allocation(space, max(nbytes, allocations[index].nbytes))
    return shared


def _move(command: Command, places: Sequence[tuple[int, int]], slot_shift: int) -> Command:
    def move(place: Place) -> Place:
        if place.slot >= len(places):
            return place._replace(slot=place.slot + slot_shift)
        slot, offset = places[place.slot]
        return place._replace(slot=slot, offset=place.offset + offset)

    return command.moved(move)
