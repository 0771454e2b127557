"""A scheduler with no threads at work: a device and a front end that a test steps by hand."""

import functools

import attrs
import numpy as np

import treadle as td
from support.codegen import run_step
from treadle.devices.commands import Slots, Transfer
from treadle.devices.device import Device, DeviceEntry, Speed, next_name
from treadle.memory.allocation.memory_space import Block, DeviceSpace
from treadle.runtime.completion import Completion, finished
from treadle.runtime.workers import Workers
from treadle.scheduler.core import Core
from treadle.scheduler.frontends.on_threads import ThreadFrontend, complete


class SteppedFrontend(ThreadFrontend):
    """Its tasks are coroutines given to `spawn`."""

    async def wait(self, completion, cancel=None):
        arrived = Completion()
        completion.on_done(arrived.finish)
        await arrived

    def current_task(self):
        return object()


class _Space(DeviceSpace):
    shares_host = False
    capacity = largest_block = 1 << 30

    def __init__(self, device):
        self.name, self._device = device.name, device

    def allocate(self, nbytes):
        return Block(self, np.full(nbytes, 0x5A, np.uint8))

    def copy(self, source, target, job_context):
        slots = Slots(self._device.host)
        transfer = Transfer(slots.hold(source), slots.hold(target), "asked for")
        return self._device.launch([transfer], slots, job_context)

    def allocate_pinned(self, nbytes):
        return None

    def is_pinned(self, array):
        return False

    allocate_to_give = adopt = expose = None


@attrs.frozen(eq=False)
class _Executable:
    workload: object
    scratch_bytes = 0

    def build(self):
        return finished(None)


class Task:
    """Operations that run one at a time, when the test says so."""

    def __init__(self, queue, commands, slots, job_context):
        self.completion, self.job_context = Completion(), job_context
        self._queue, self._rest, self._slots = queue, iter(commands), slots
        queue.append(self)
        job_context.watch(self)

    def step(self):
        slots, command = self._slots, next(self._rest, None)
        slots.require(())
        if command is None:
            self.end(None)
        elif isinstance(command, Transfer):
            np.copyto(slots.view(command.target).array(), slots.view(command.source).array())
        else:
            arrays = [[slots.view(place).array() for place in group] for group in command[1:3]]
            run_step(command.executable.workload, *arrays, slots.scalars)

    def end(self, error):
        if self in self._queue:
            self._queue.remove(self)
            self._slots = None
            self.completion.finish(error=error)

    def stop(self):
        self.end(td.JobCancelled("stopped"))

    def promote(self):
        pass


class SteppedDevice(Device):
    description = "stepped by hand"
    speed = Speed(1e-4, 1e-5, 1e9, 1e9, 1e9)
    chunks_in_flight = 2

    def __init__(self, name, system, queue, separate):
        self.name = self.hardware = name
        self.host = system.host
        self.space = _Space(self) if separate else system.host
        self._queue, self._separate = queue, separate
        system.device_spaces += [self.space] * separate

    def owns(self, space):
        return self._separate and space is self.space

    def refusal(self, workload):
        return None

    def compile(self, workload):
        return _Executable(workload)

    def launch(self, task, slots, job_context, is_short=False):
        return Task(self._queue, task, slots, job_context).completion

    def close(self):
        pass


@attrs.frozen
class Stepped(DeviceEntry):
    queue: list
    separate: bool

    def open(self, system, earlier):
        return SteppedDevice(next_name("stepped", earlier), system, self.queue, self.separate)


class _Call:
    def __init__(self, queue, function):
        self._queue, self.function = queue, function

    def step(self):
        self._queue.remove(self)
        self.function()

    def end(self, error):
        """Workers don't fail."""


class SteppedWorkers(Workers):
    def __init__(self, queue, *args):
        super().__init__(*args)
        self._queue = queue

    def push(self, call, priority, resumed=False):
        self._queue.append(_Call(self._queue, call))


def open_stepped(queue, memory_limit, max_jobs, monkeypatch):
    """The pool, a device on the host's memory and two on their own. Work gathers in `queue`."""
    for module in "cpu_pool", "native.native_backend":
        workers = functools.partial(SteppedWorkers, queue)
        monkeypatch.setattr(f"treadle.devices.cpu.{module}.Workers", workers)
    entries = [td.Cpu(threads=2), *(Stepped(queue, separate) for separate in (False, True, True))]
    core = Core(SteppedFrontend(), entries, memory_limit, max_jobs)
    core.system.background.close()  # so that its work is done on the spot
    core.bodies.workers = SteppedWorkers(queue, "bodies", 1)
    core.bodies.start = lambda body, is_new: body() or True  # none of them breaks
    return core


def close_stepped(core):
    core.frontend = ThreadFrontend()
    complete(core.close(after_error=True))
