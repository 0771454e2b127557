"""A plan in words."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from ...devices.commands import Launch, LoopEnd, LoopStart, Place, Transfer
from ...devices.device import Device
from ...workloads.ir.foreign_call import ForeignCall
from ...workloads.ir.host_step import HostStep
from .plan import Plan


@attrs.frozen(repr=False)
class Explanation:
    """What `explain` returns. Print it."""

    name: str
    #: `None` for work that is one call on the pool.
    plan: Plan | None
    lines: Sequence[str]

    def __str__(self) -> str:
        return "\n".join([self.name, *(f"  {line}" for line in self.lines)])

    __repr__ = __str__


def explain_call(name: str, device: Device, why: str) -> Explanation:
    return Explanation(name, None, [f"on {device.name}: {why}", "working memory: none"])


def explain_plan(
    name: str, plan: Plan, why: str, rivals: Sequence[tuple[Plan, str]], pool: Device | None
) -> Explanation:
    lines = [f"on {_where(plan)}: {why}"]
    lines += [f"not on {_where(rival)}: {reason}" for rival, reason in rivals]
    lines += plan.fallbacks
    if plan.chunk_count:
        lines.append(f"streamed in {plan.chunk_count} chunks")
    lines += [f"fetch {_port(plan, port)} to the host, if a device has it" for port in plan.fetches]
    commands = _commands(plan, pool)
    runs = ((line, len(list(run))) for line, run in itertools.groupby(commands))
    repeats = Counter(commands).items() if plan.chunk_count else runs
    lines += [line + f" (x{count})" * (count > 1) for line, count in repeats]
    for port, slot in plan.kept.items():
        lines.append(
            f"{_port(plan, port)} stays on {plan.allocations[plan.allocation_of[slot]].space.name}"
        )
    needs = [f"{nbytes:,} bytes on {space.name}" for space, nbytes in plan.needs.items()]
    lines.append(f"working memory: {', '.join(needs) or 'none'}")
    return Explanation(name, plan, lines)


def _where(plan: Plan) -> str:
    devices = " and ".join(device.name for device in plan.devices)
    libraries = {x.workload.name for x in plan.executables if isinstance(x.workload, ForeignCall)}
    return " with ".join([devices, *sorted(libraries)]) or "no device, as nothing is computed"


def _port(plan: Plan, slot: int) -> str:
    if slot < plan.input_count:
        return f"input {slot}"
    return f"output {slot - plan.input_count}" if slot < len(plan.locations) else "a tensor"


def _commands(plan: Plan, pool: Device | None) -> Iterator[str]:
    """Each edge is direct (the device's own memory), export (another's, in place) or copy."""
    commands = [(task.device, each) for task in plan.tasks for each in task.commands]
    transfers = [each for _, each in commands if isinstance(each, Transfer)]
    uploaded = {each.target.slot for each in transfers}
    downloaded = {each.source.slot for each in transfers}
    makers: dict[int, Device] = {}

    def edge(place: Place, device: Device, copied: set[int]) -> str:
        maker = makers.get(place.slot, pool)
        is_direct = maker is device or device.owns(place.space)
        is_copied = place.slot in copied and place.slot >= len(plan.locations)
        return f"{place.info} ({'copy' if is_copied else 'direct' if is_direct else 'export'})"

    for device, command in commands:
        if isinstance(command, Launch):
            makers |= {
                each.slot: device for each in command.outputs if each.slot >= len(plan.locations)
            }
            inputs = ", ".join(edge(place, device, uploaded) for place in command.inputs)
            outputs = ", ".join(edge(place, device, downloaded) for place in command.outputs)
            workload = command.executable.workload
            kind = "host step" if isinstance(workload, HostStep | ForeignCall) else "kernel"
            yield f"{kind} {workload.name} on {device.name}: {inputs} -> {outputs}"
        elif isinstance(command, LoopStart):
            share = "pair of turns" if command.shift else "odd turn" if command.mask > 0 else "turn"
            yield f"for each {share} of a loop:"
        elif isinstance(command, LoopEnd):
            yield "end of the loop"
        else:
            source, target = command.source, command.target
            what = f"{_port(plan, min(source.slot, target.slot))}, {source.info.nbytes:,} bytes"
            yield f"copy {what}, {source.space.name} -> {target.space.name}: {command.reason}"
