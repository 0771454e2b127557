"""Makes the plan of a whole dataflow from the plans of its windows, run one after another."""

import itertools
from collections.abc import Callable, Sequence

import attrs

from ...memory.info import Strides, TensorInfo, dense_strides
from ...memory.planner import Bin
from ...memory.space import is_dense
from ...workloads.dataflow import Dataflow
from .plan import Launch, Operation, Place, Plan, Port, Task
from .windows import Windowing


def keeps_windows_apart(windowing: Windowing, ports: Sequence[Port]) -> bool:
    """Whether no window would overwrite what a later one reads."""
    return all(
        is_same and axis is not None and axis == windowing.axes[shared]
        for port, axis in zip(ports, windowing.axes, strict=True)
        for shared, is_same in port.overlaps
    )


def plan_in_windows(
    windowing: Windowing,
    ports: Sequence[Port],
    count: int,
    plan: Callable[[Dataflow, Sequence[Port]], Plan],
) -> Plan:
    """The windows differ by one unit at most, so `plan` is called twice at most."""
    dataflow = windowing.dataflow
    infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
    layouts = [
        port.strides or dense_strides(info.shape, info.dtype.itemsize)
        for port, info in zip(ports, infos, strict=True)
    ]
    described = list(zip(ports, infos, layouts, windowing.axes, strict=True))
    unit_bytes = [
        0 if axis is None else strides[axis] * (info.shape[axis] // windowing.units)
        for _, info, strides, axis in described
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
    starts = itertools.accumulate(lengths[:-1], initial=0)
    offsets = [[start * nbytes for nbytes in unit_bytes] for start in starts]
    return _in_turn([plans[length] for length in lengths], offsets)


def _window_of(port: Port, info: TensorInfo, strides: Strides) -> Port:
    return port._replace(strides=None if is_dense(info, strides) else strides, is_keepable=False)


def _in_turn(windows: Sequence[Plan], offsets: Sequence[Sequence[int]]) -> Plan:
    """`offsets` has, for each window, where it starts in each port."""
    distinct = list(dict.fromkeys(windows))
    bins: list[Bin] = []
    bin_of: dict[int, int] = {}
    shifts: dict[Plan, int] = {}
    for plan in distinct:
        shift = shifts[plan] = max(bin_of, default=0)
        shared = _share_bins(plan.bins, bins)
        bin_of |= {slot + shift: shared[index] for slot, index in plan.bin_of.items()}
    tasks: list[Task] = []
    previous = frozenset[int]()
    for plan, starts in zip(windows, offsets, strict=True):
        first = len(tasks)
        for device, operations, after in plan.tasks:
            moved = tuple(_move(each, starts, shifts[plan]) for each in operations)
            tasks.append(Task(device, moved, frozenset(first + n for n in after) or previous))
        previous = frozenset(first + n for n, others in enumerate(plan.followers) if not others)
    return attrs.evolve(
        windows[0],
        tasks=tuple(tasks),
        bins=tuple(bins),
        bin_of=bin_of,
        piece_count=sum(plan.piece_count or 1 for plan in windows),
        estimate=sum(plan.estimate for plan in windows),
    )


def _share_bins(wanted: Sequence[Bin], bins: list[Bin]) -> dict[int, int]:
    """Finds each wanted bin a different one of `bins`, growing those as needed."""
    shared: dict[int, int] = {}
    free = sorted(range(len(bins)), key=lambda index: -bins[index].nbytes)
    for number, (space, nbytes) in sorted(enumerate(wanted), key=lambda item: -item[1].nbytes):
        index = shared[number] = next((n for n in free if bins[n].space is space), len(bins))
        if index == len(bins):
            bins.append(Bin(space, nbytes))
        else:
            free.remove(index)
            bins[index] = Bin(space, max(nbytes, bins[index].nbytes))
    return shared


def _move(operation: Operation, starts: Sequence[int], slot_shift: int) -> Operation:
    def move(place: Place) -> Place:
        if place.slot < len(starts):
            return place._replace(offset=place.offset + starts[place.slot])
        return place._replace(slot=place.slot + slot_shift)

    if isinstance(operation, Launch):
        executable, inputs, outputs, scratch = operation
        places = tuple(map(move, inputs)), tuple(map(move, outputs))
        return Launch(executable, *places, scratch and move(scratch))
    return operation._replace(source=move(operation.source), target=move(operation.target))
