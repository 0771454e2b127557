"""Builds one plan: it follows each buffer from space to space, and adds the copies needed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...devices.commands import Launch, Place, Transfer
from ...devices.device import Device
from ...memory.allocation.memory_space import MemorySpace
from ...memory.info import Strides, TensorInfo, dense_strides, reach
from ...memory.system import MemorySystem
from ...workloads.ir.steps.program import Launchable, Program, Step
from .plan import Plan
from .port import Port
from .sequence import Sequencer


class Site(NamedTuple):
    """What there is to plan for."""

    host: MemorySpace
    devices: Sequence[Device]
    system: MemorySystem


class Located(NamedTuple):
    """Where a buffer's bytes are. They are valid once these operations are done."""

    place: Place
    ready: frozenset[int] = frozenset()


class Builder:
    """Only the thread that is planning touches it."""

    def __init__(
        self, site: Site, program: Program, ports: Sequence[Port], devices: Sequence[Device]
    ) -> None:
        """`devices` has one entry for each step."""
        self.site = site
        self.program = program
        self.ports = ports
        self.devices = devices
        self.sequence = Sequencer(len(ports), program.overwrites)
        self.held: dict[int, list[Located]] = {}
        self.kept: dict[int, int] = {}
        self.chunk_count = 0
        self._locations: dict[int, MemorySpace] = {}
        self._downloads: set[int] = set()
        # Parts of one storage may be written in only one space at a time.
        self._is_mixed = len({device.space for device in devices}) > 1

    def add_whole(self, step: Step, device: Device) -> None:
        inputs = [self.readable(buffer, device) for buffer in step.inputs]
        outputs = [self.writable(buffer, step, device) for buffer in step.outputs]
        after = [index for each in (*inputs, *outputs) for index in each.ready]
        places = [tuple(each.place for each in group) for group in (inputs, outputs)]
        self.wrote(step.outputs, [self.launch(step.workload, device, *places, after=after)])

    def launch(
        self,
        workload: Launchable,
        device: Device,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        *,
        after: Iterable[int],
        chunk: int | None = None,
    ) -> int:
        executable = device.compile(workload)
        scratch = None
        if executable.scratch_bytes:
            scratch = self.sequence.new_place(
                device.space, TensorInfo(executable.scratch_bytes, "u1")
            )
        launch = Launch(executable, tuple(inputs), tuple(outputs), scratch)
        return self.sequence.add(device, launch, after, chunk)

    def wrote(self, buffers: Iterable[int], commands: Iterable[int]) -> None:
        for buffer in buffers:
            (held,) = self.held[buffer]
            earlier = () if self.program.overwrites else held.ready  # those run in turn anyway
            self.held[buffer] = [Located(held.place, frozenset([*earlier, *commands]))]

    def locate(self, buffer: int, device: Device) -> list[Located]:
        if buffer not in self.held:
            # Only an empty intermediate is read without having been written.
            find = self.port_place if self.is_port(buffer) else self.new_place_for
            self.held[buffer] = [Located(find(buffer, device))]
        return self.held[buffer]

    def usable(self, buffer: int, device: Device) -> Located | None:
        found = self.locate(buffer, device)
        return next((each for each in found if not self.obstacle(buffer, each.place, device)), None)

    def readable(self, buffer: int, device: Device) -> Located:
        if held := self.usable(buffer, device):
            return held
        source = self.locate(buffer, device)[-1]
        reason = self.obstacle(buffer, source.place, device) or ""
        target = self.new_place_for(buffer, device)
        self.held[buffer].append(held := self._copy(source, target, device, reason))
        return held

    def writable(self, buffer: int, step: Step, device: Device) -> Located:
        if buffer in self.held or buffer in self.program.updated:  # it has contents to keep
            self.held[buffer] = [held := self.readable(buffer, device)]
            return held
        if self.is_port(buffer) and not self.output_obstacle(buffer, step, device):
            place = self.port_place(buffer, device)
        else:
            place = self.new_place_for(buffer, device)
        self.held[buffer] = [held := Located(place)]
        return held

    def is_port(self, buffer: int) -> bool:
        return buffer < len(self.ports)

    def may_keep(self, buffer: int, space: MemorySpace) -> bool:
        return (
            self.is_port(buffer) and self.ports[buffer].is_keepable and space is not self.site.host
        )

    def new_place_for(self, buffer: int, device: Device) -> Place:
        info = self.program.buffers[buffer].info
        place = self.sequence.new_place(device.space, info, self.layout(buffer))
        if buffer < self.program.input_count and self.may_keep(buffer, device.space):
            self.kept.setdefault(buffer, place.slot)
        return place

    def layout(self, buffer: int) -> Strides:
        """The byte strides that the program's kernels expect."""
        info, strides = self.program.buffers[buffer].info, self.program.buffers[buffer].strides
        strides = dense_strides(info.shape) if strides is None else strides
        return tuple(stride * info.dtype.itemsize for stride in strides)

    def port_place(self, buffer: int, device: Device) -> Place:
        """The port itself, which the plan thereby uses."""
        place = self.peek(buffer, device)
        self._locations[buffer] = place.space
        return place

    def obstacle(self, buffer: int, place: Place, device: Device) -> str | None:
        """Why the device can't compute on the buffer at this place."""
        if not device.reaches(place.space):
            return f"{device.name} can't address {place.space.name} memory"
        if not self.is_port(place.slot):
            return None
        if misfit := self.ports[place.slot].misfit:
            return misfit
        is_output = buffer >= self.program.input_count and place.space is self.site.host
        if is_output and would_overwrite_gaps(device, place.info, place.strides):
            return f"{device.name} would overwrite the gaps between its elements"
        return None if self.has_layout(buffer, place) else "it is laid out for another device"

    def has_layout(self, buffer: int, place: Place) -> bool:
        pairs = zip(place.info.shape, place.strides, self.layout(buffer), strict=True)
        return not place.info.size or all(length == 1 or a == b for length, a, b in pairs)

    def output_obstacle(self, buffer: int, step: Step, device: Device) -> str | None:
        if reason := self.obstacle(buffer, self.peek(buffer, device), device):
            return reason
        return None if self.may_overwrite(buffer, step) else "it overlaps an input"

    def may_overwrite(self, output: int, step: Step) -> bool:
        """Whether the step may write a port while the inputs that share its bytes are in use."""
        for shared, is_same in self.ports[output].overlaps:
            users = [each for each in self.program.steps if shared in each.inputs]
            writers = [each for each in self.program.steps if output in each.outputs]
            if users and not (is_same and users == writers == [step]):
                return False
            pairs = [
                (i, o)
                for i, read in enumerate(step.inputs)
                for o, written in enumerate(step.outputs)
                if (read, written) == (shared, output)
            ]
            if not all(step.workload.may_share(*pair) for pair in pairs):
                return False
        return True

    def finish(self, fallbacks: Sequence[str], serial: bool) -> Plan:
        computed = range(len(self.sequence.entries))
        for buffer in range(self.program.input_count, len(self.ports)):
            self._deliver(buffer, computed)
        tasks, allocations, allocation_of = self.sequence.finish(self.kept.values(), serial)
        locations = tuple(self._locations.get(index) for index in range(len(self.ports)))
        fetches = tuple(n for n, port in enumerate(self.ports) if port.needs_fetch(locations[n]))
        estimate = self.sequence.seconds() + sum(self._fetch_seconds(index) for index in fetches)
        steps = zip(self.devices, self.program.steps, strict=True)
        structure = (
            tuple((device.description, step.workload.structure) for device, step in steps),
            tuple(port.spaces for port in self.ports),
        )
        return Plan(
            tasks=tasks,
            input_count=self.program.input_count,
            infos=tuple(buffer.info for buffer in self.program.buffers[: len(self.ports)]),
            ports=self.ports,
            system=self.site.system,
            locations=locations,
            fetches=fetches,
            kept=self.kept,
            downloads=frozenset(self._downloads),
            allocations=tuple(allocations),
            allocation_of=allocation_of,
            chunk_count=self.chunk_count,
            fallbacks=tuple(fallbacks),
            estimate=estimate,
            host_share=self.sequence.copying_share()
            * any(port.needs_staging for port in self.ports),
            structure=hash(structure),
            traffic=sum(step.workload.traffic for step in self.program.steps),
        )

    def transfer(
        self,
        transfer: Transfer,
        device: Device,
        after: Iterable[int],
        chunk: int | None = None,
    ) -> int:
        source, target = transfer.source, transfer.target
        if source.space is not self.site.host and self.is_port(target.slot):
            self._downloads.add(target.slot)
        owner = self._owner(source.space) or self._owner(target.space) or device
        return self.sequence.add(owner, transfer, after, chunk)

    def peek(self, buffer: int, device: Device) -> Place:
        port, info = self.ports[buffer], self.program.buffers[buffer].info
        space = self._locations.get(buffer) or location_of(
            port, device, self.site.host, self._is_mixed and buffer >= self.program.input_count
        )
        strides = port.strides or dense_strides(info.shape, info.dtype.itemsize)
        return Place(buffer, space, 0, info, strides)

    def _deliver(self, buffer: int, computed: range) -> None:
        """Gets an output from where it was computed to where it belongs."""
        found = self.held.get(buffer)
        if not found or found[0].place.slot == buffer:
            return
        held = found[0]
        if self.may_keep(buffer, held.place.space) and held.place.info.size:
            self.kept[buffer] = held.place.slot
            if buffer not in self.program.updated:
                self._locations.pop(buffer, None)
            return
        device = self.sequence.entries[max(held.ready)].device
        target = self.port_place(buffer, device)
        reason = self.obstacle(buffer, target, device) or "it overlaps an input"
        if self.ports[buffer].overlaps:
            held = Located(held.place, frozenset(computed))
        self._copy(held, target, device, reason)

    def _copy(self, source: Located, target: Place, device: Device, reason: str) -> Located:
        place, ready = source
        if not place.info.size:
            return Located(target, ready)
        spaces = {place.space, target.space}
        if len(spaces) == 2 and self.site.host not in spaces:
            stopover = self.sequence.new_place(self.site.host, place.info)
            place, ready = self._copy(source, stopover, device, reason)
        transfer = Transfer(*_in_memory_order(place, target, self.is_port(target.slot)), reason)
        return Located(target, frozenset([self.transfer(transfer, device, ready)]))

    def _owner(self, space: MemorySpace) -> Device | None:
        return next((device for device in self.site.devices if device.owns(space)), None)

    def _fetch_seconds(self, port: int) -> float:
        owners = filter(None, map(self._owner, self.ports[port].spaces))
        nbytes = self.program.buffers[port].info.nbytes
        return sum(d.speed.latency + nbytes / d.speed.copied_bytes_per_second for d in owners)


def would_overwrite_gaps(device: Device, info: TensorInfo, strides: Strides) -> bool:
    """Whether writing such a tensor in host memory would harm bytes that aren't its own."""
    low, high = reach(info.shape, strides, info.dtype.itemsize)
    return device.overwrites_gaps and high - low > info.nbytes


def location_of(
    port: Port, device: Device, host: MemorySpace, prefer_host: bool = False
) -> MemorySpace:
    """The space in which a device had best find a port."""
    if port.is_fresh or (port.is_movable and prefer_host):
        return host
    for space in (device.space, *port.spaces):
        if space in port.spaces and device.reaches(space):
            return space
    return host if port.is_movable else next(iter(port.spaces))


def _in_memory_order(source: Place, target: Place, lead_by_source: bool) -> tuple[Place, Place]:
    """The same copy, with its axes in the order in which our own side of it is dense."""
    shape, dtype = source.info.shape, source.info.dtype
    leader = source if lead_by_source else target
    axes = [axis for axis, stride in enumerate(target.strides) if stride and shape[axis] > 1]
    axes.sort(key=lambda axis: -abs(leader.strides[axis]))
    info = TensorInfo([shape[axis] for axis in axes], dtype)
    source, target = (
        place._replace(info=info, strides=tuple(place.strides[axis] for axis in axes))
        for place in (source, target)
    )
    return source, target
