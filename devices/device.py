"""What the scheduler asks of a device. Nothing above this asks what kind of device it has."""

import abc
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs

from ..memory.allocation.memory_space import BlockView, JobContext, MemorySpace
from ..memory.kinds import MemorySource
from ..memory.system import MemorySystem
from ..runtime.completion import Completion
from ..workloads.ir.steps.program import Launchable
from .commands import Command, Slots

#: The `hardware` of every device that computes on the host's cores.
HOST_CORES = "host cores"


class Executable(Protocol):
    """A workload, made ready for one device."""

    @property
    def workload(self) -> Launchable: ...

    @property
    def scratch_bytes(self) -> int: ...

    def build(self) -> Completion[None]:
        """Starts whatever slow preparation is left. It must succeed before a launch."""
        ...


@attrs.frozen
class Speed:
    """A first guess, which placement corrects by measuring."""

    #: Seconds to get any work there and hear back, and for each further command.
    latency: float
    command: float
    bytes_per_second: float
    additions_per_second: float
    copied_bytes_per_second: float


class Device(abc.ABC):
    """Something that computes: one of `scheduler.devices`."""

    name: str
    description: str
    #: Where its working memory is.
    space: MemorySpace
    #: The sources that it uses in place, and those as which its memory can be given out.
    import_flags: MemorySource
    export_flags: MemorySource
    #: Equal for devices that compete for the same hardware.
    hardware: Hashable
    speed: Speed
    #: How many chunks of a streamed job keep it busy.
    chunks_in_flight: int
    #: Whether work that is cheaper than a hand-off may run on the caller's thread instead.
    allows_inline = True
    #: Whether the scheduler may choose it for a job that names no device.
    is_automatic = True
    #: The most bytes that one operand of a launch may span.
    largest_operand: float = math.inf
    #: Whether writing a tensor in host memory may also rewrite, with stale values, every other
    #: byte between its first element and its last.
    overwrites_gaps = False
    #: The kinds of built-in work that it refuses, in words.
    refused_work: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<{self.name}: {self.description}>"

    def reaches(self, space: MemorySpace) -> bool:
        """Whether it computes on memory there without a copy."""
        return space is self.space

    def uses_in_place(self, view: BlockView) -> bool:
        return self.reaches(view.block.space)

    def owns(self, space: MemorySpace) -> bool:
        """Whether copies to and from that space are this device's to make."""
        return False

    def estimate(self, workload: Launchable) -> float:
        speed = self.speed
        moving = workload.traffic / speed.bytes_per_second
        return speed.command + moving + workload.arithmetic / speed.additions_per_second

    @abc.abstractmethod
    def refusal(self, workload: Launchable) -> str | None:
        """Why it can't run this workload, if it can't."""

    @abc.abstractmethod
    def compile(self, workload: Launchable) -> Executable:
        """Takes a moment at most: the slow part is `Executable.build`."""

    def prepare(self, commands: Sequence[Command]) -> Any:
        """The task that `launch` takes for them. This is done once, when they have been built."""
        return commands

    @abc.abstractmethod
    def launch(
        self, task: Any, slots: Slots, job_context: JobContext, is_short: bool = False
    ) -> Completion[None]:
        """Runs a task's operations in order. If it ends within this call, its error may be raised.

        A short task is short-running, and nothing about its memory could block. So the calling
        thread may work on it for up to a millisecond, and it may pass long tasks.

        When the completion is done, it touches their memory no more, and holds none but `slots`.
        """

    def poll(self, job_context: JobContext) -> None:  # noqa: B027
        """A caller that is about to wait for the job lends its thread, for up to a millisecond."""

    def stop_at_exit(self) -> None:
        """Blocks until no thread is in a compiler or driver, which a dying process would abort."""
        self.close()

    @abc.abstractmethod
    def close(self) -> None:
        """Blocks until its threads have ended."""


class DeviceEntry(abc.ABC):
    """What users list in `open_scheduler(devices=[...])`."""

    @abc.abstractmethod
    def open(self, system: MemorySystem, earlier: Sequence[Device]) -> Device:
        """It may block. The earlier devices decide its name."""


def next_name(kind: str, earlier: Sequence[Device]) -> str:
    return f"{kind}:{sum(device.name.partition(':')[0] == kind for device in earlier)}"


class LeftOut(NamedTuple):
    """A device that was found, but isn't used."""

    description: str
    reason: str
