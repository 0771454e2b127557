"""The plans that could run a dataflow. This is pure, so its results are cached."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...devices.commands import Launch, Place
from ...devices.cpu.cpu_pool import CpuPool
from ...devices.cpu.reference import Reference
from ...devices.device import Device
from ...errors import OutOfMemoryError, TreadleError, UnsupportedError
from ...memory.allocation.budget import Budget
from ...memory.info import Strides, TensorInfo, dense_strides, reach
from ...memory.layout import element_strides
from ...workloads.ir.dataflow import Dataflow
from ...workloads.ir.foreign_call import ForeignCall
from ...workloads.ir.host_step import HostStep
from ...workloads.ir.loop import Repeat
from ...workloads.ir.steps.program import Program, Step
from ...workloads.passes.fusion import fuse
from .builder import Builder, Site, location_of, would_overwrite_gaps
from .loop_steps import add_loop, launched_by
from .plan import Plan, Task
from .port import Port
from .tiling.chunked_step import add_streamed
from .tiling.oversized import Oversized

# Smaller chunks cost more in calls than their overlap saves; larger ones overlap less.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16 << 20, 48 << 20
_CHUNKS_WANTED = 16
#: With nothing to stage, so many keep the link busy.
_PINNED_DEPTH = 4
_SMALLEST_FRUGAL_CHUNK = 4 << 10


class Preference(NamedTuple):
    """How to give each workload a device."""

    devices: tuple[Device, ...]
    #: The quickest for each workload, instead of the first that supports it.
    by_speed: bool = False


class _Style(NamedTuple):
    #: Cut steps into chunks of this many bytes, so many at a time.
    chunk_bytes: int | None = None
    depth: int = 0
    #: Save memory: overlap no branches, and keep nothing on a device that isn't there.
    is_serial: bool = False
    keeps: bool = True


def plan_candidates(
    site: Site,
    budget: Budget,
    dataflow: Dataflow,
    ports: Sequence[Port],
    preferences: Sequence[Preference],
) -> list[Plan]:
    """One plan for each preference that leads somewhere new, or the first one's error."""
    drafter = _Drafter(site, budget, dataflow, ports)
    rivals = dataflow.rival and plan_candidates(site, budget, dataflow.rival, ports, preferences)
    plans: dict[object, Plan] = {}
    errors: list[TreadleError] = []
    for preference in preferences:
        try:
            if (devices := drafter.assignment(preference)) not in plans:
                plans[devices] = drafter.plan(preference)
        except (UnsupportedError, OutOfMemoryError) as error:
            errors.append(error)
    if not (plans or rivals):
        raise errors[0]
    return [*(rivals or ()), *plans.values()]


def plan_reference(site: Site, dataflow: Dataflow, ports: Sequence[Port], pool: Device) -> Plan:
    """The plan whose one step is the whole dataflow in NumPy. It is quick to make, and built.

    It needs no copies: NumPy reads any layout, and overwrites no input until all is computed.
    """
    step = Reference(dataflow, overwrites=any(port.overlaps for port in ports))
    host, count = site.host, len(dataflow.inputs)
    infos = (*dataflow.inputs, *[root.info for root in dataflow.roots])
    places = [
        Place(slot, host, 0, info, port.strides or dense_strides(info.shape, info.dtype.itemsize))
        for slot, (port, info) in enumerate(zip(ports, infos, strict=True))
    ]
    launch = Launch(pool.compile(step), tuple(places[:count]), tuple(places[count:]), None)
    plan = Plan(
        tasks=(Task(pool, (launch,), frozenset()),),
        input_count=count,
        infos=infos,
        ports=ports,
        system=site.system,
        locations=(host,) * len(ports),
        fetches=tuple([n for n, port in enumerate(ports) if port.needs_fetch(host)]),
        estimate=pool.estimate(step),
        structure=step.structure,
        traffic=step.traffic,
    )
    plan.prepare()
    return plan


class _Drafter:
    """Tries ways to run one dataflow on its ports, until one fits in memory."""

    def __init__(
        self,
        site: Site,
        budget: Budget,
        dataflow: Dataflow,
        ports: Sequence[Port],
    ) -> None:
        self._site = site
        self._budget = budget
        self._dataflow = dataflow
        self._ports = ports
        self._infos = (*dataflow.inputs, *(root.info for root in dataflow.roots))
        self._fuse: Callable[[tuple[Strides | None, ...]], Program] = functools.cache(
            functools.partial(fuse, dataflow, aliases=_aliases(ports))
        )

    def assignment(self, preference: Preference) -> tuple[Device, ...]:
        return tuple(_assign(self._program(preference, _Style()), preference, self._site)[0])

    def plan(self, preference: Preference) -> Plan:
        def plan_steps(dataflow: Dataflow, ports: Sequence[Port]) -> Plan:
            is_whole = dataflow is self._dataflow and ports is self._ports
            part = self if is_whole else _Drafter(self._site, self._budget, dataflow, ports)
            return part._step_by_step(preference)

        # A tile leaves room for other jobs, and for copies that a streamed step doesn't make.
        tile_bytes = max(min(self._room(preference) // 4, _LARGEST_CHUNK), 1)
        oversized = Oversized(self._site.host, tile_bytes, plan_steps, self._fits)
        plans = oversized.plans(self._dataflow, self._ports)
        if self._fits(least := next(plans)):
            return least
        with contextlib.suppress(UnsupportedError):  # a user's kernel may not run on tiles
            for plan in plans:
                if self._fits(plan):
                    return plan
                least = min(least, plan, key=lambda each: each.total_bytes)
        needs = " and ".join(f"{n:,} bytes on {space.name}" for space, n in least.needs.items())
        limit = self._budget.limit
        bound = "the device can hold" if limit is None else f"memory_limit={limit:,}"
        raise OutOfMemoryError(f"the work needs {needs} at once, which is more than {bound}")

    def _fits(self, plan: Plan) -> bool:
        fits = all(nbytes <= space.largest_block for space, nbytes in plan.allocations)
        return fits and self._budget.could_hold(plan.needs)

    def _room(self, preference: Preference) -> int:
        capacity = preference.devices[0].space.capacity
        return min(capacity, self._budget.limit or capacity)

    def _step_by_step(self, preference: Preference) -> Plan:
        """The quickest style that fits in memory, or else the smallest."""
        plans: list[Plan] = []
        for style in self._styles(preference):
            plans.append(self.build(preference, style))
            if self._fits(plans[-1]):
                return plans[-1]
        return min(plans, key=lambda each: each.total_bytes)

    def _styles(self, preference: Preference) -> Iterator[_Style]:
        first, program = preference.devices[0], self._program(preference, _Style())
        if (
            len(program.steps) == 1
            and not program.overwrites
            and first.space is not self._site.host
        ):
            share = sum(info.nbytes for info in self._infos) // _CHUNKS_WANTED
            stages = any(port.needs_staging for port in self._ports)
            depth = first.chunks_in_flight if stages else min(first.chunks_in_flight, _PINNED_DEPTH)
            yield _Style(min(max(share, _SMALLEST_CHUNK), _LARGEST_CHUNK), depth)
        yield _Style()
        yield _Style(is_serial=True)
        room = self._room(preference)
        for depth, share in (3, 4), (1, 2), (1, 16):
            chunk_bytes = max(min(room // share, _LARGEST_CHUNK), _SMALLEST_FRUGAL_CHUNK)
            yield _Style(chunk_bytes, depth, is_serial=depth == 1, keeps=False)

    def build(self, preference: Preference, style: _Style) -> Plan:
        program = self._program(preference, style)
        devices, fallbacks = _assign(program, preference, self._site)
        ports = [
            port._replace(is_keepable=port.is_keepable and style.keeps) for port in self._ports
        ]
        builder = Builder(self._site, program, ports, devices)
        for step, device in zip(program.steps, devices, strict=True):
            if isinstance(step.workload, Repeat):
                add_loop(builder, step, device)
            elif style.chunk_bytes is None:
                builder.add_whole(step, device)
            else:
                add_streamed(builder, step, device, style.chunk_bytes, style.depth)
        return builder.finish(fallbacks, style.is_serial)

    def _program(self, preference: Preference, style: _Style) -> Program:
        device, streams = preference.devices[0], style.chunk_bytes is not None
        return self._fuse(tuple(self._layout(n, device, streams) for n in range(len(self._ports))))

    def _layout(self, number: int, device: Device, streams: bool) -> Strides | None:
        """The element strides that kernels will find the port in."""
        port, info = self._ports[number], self._infos[number]
        is_output = number >= len(self._dataflow.inputs)
        if port.strides is None:
            return None
        is_in_place = (
            not port.misfit
            and device.reaches(location_of(port, device, self._site.host))
            and all(is_same for _, is_same in port.overlaps)
            and not (is_output and would_overwrite_gaps(device, info, port.strides))
        )
        strides = element_strides(info, port.strides)
        if strides is not None and (
            is_in_place or (streams and info.nbytes > _SMALLEST_FRUGAL_CHUNK)
        ):
            return strides
        return _compact(info, port.strides)


def _aliases(ports: Sequence[Port]) -> list[tuple[int, int]]:
    """Each input with the output that is the same view, if no other port shares their bytes."""
    sharers = Counter(shared for port in ports for shared, _ in port.overlaps)
    return [
        (shared, output)
        for output, port in enumerate(ports)
        for shared, is_same in port.overlaps
        if is_same and len(port.overlaps) == sharers[shared] == 1
    ]


def _compact(info: TensorInfo, strides: Strides) -> Strides | None:
    """No gaps, but the same order of axes, so that staging transposes and repeats nothing."""
    axes = [axis for axis, stride in enumerate(strides) if stride or info.shape[axis] == 1]
    axes.sort(key=lambda axis: -abs(strides[axis]))
    packed = dict(zip(axes, dense_strides(tuple(info.shape[axis] for axis in axes)), strict=True))
    layout = tuple(packed.get(axis, 0) for axis in range(info.ndim))
    return None if layout == dense_strides(info.shape) else layout


def _assign(program: Program, preference: Preference, site: Site) -> tuple[list[Device], list[str]]:
    """A device for each step, and why any isn't the first choice."""
    devices: list[Device] = []
    fallbacks: dict[str, None] = {}
    for step in program.steps:
        workload = step.workload
        order = preference.devices
        if isinstance(workload, HostStep | ForeignCall):  # only a pool runs these
            order = [each for each in (*order, *site.devices) if isinstance(each, CpuPool)] or order
        elif preference.by_speed:
            order = sorted(order, key=lambda device: device.estimate(workload))
        refusals: list[str] = []
        for device in order:
            refusal = next(filter(None, map(device.refusal, launched_by(workload))), None)
            if (refusal := refusal or _too_large(program, step, device)) is None:
                devices.append(device)
                break
            refusals.append(f"{device.name} can't run {workload.name}: {refusal}")
        else:
            raise UnsupportedError("; ".join(refusals))
        fallbacks.update(dict.fromkeys(refusals))
    return devices, list(fallbacks)


def _too_large(program: Program, step: Step, device: Device) -> str | None:
    if device.owns(device.space):  # there it arrives in chunks
        return None
    for buffer in (program.buffers[index] for index in (*step.inputs, *step.outputs)):
        low, high = reach(buffer.info.shape, buffer.strides or dense_strides(buffer.info.shape))
        if (high - low) * buffer.info.dtype.itemsize > device.largest_operand:
            return f"{buffer.info} is larger than its largest buffer"
    return None
