"""Any order of submitting, finishing, failing, cancelling, mapping and closing, against a model.

The model replays the calls one at a time, in the order in which they took their places. NaN stands
for bytes that a failed job may have left in any state. `TREADLE_PROGRAMS` sets how many to try.

Most programs run with no threads: the pool's workers, its builder and three other devices are
stepped by hand. The rest run under trio: on the pool's own threads, or with worker processes that
are killed at random.
"""

import contextlib
import functools
import os
import random
from collections import Counter

import attrs
import numpy as np
import psutil
import pytest
import trio
import trio.testing

import treadle as td
from support.stepped import close_stepped, open_stepped
from treadle.devices.cpu.native import native_backend, team
from treadle.devices.cpu.native.native_step import NativeStep
from treadle.devices.cpu.reference import Reference
from treadle.runtime.completion import Completion, spawn
from treadle.scheduler.core import Core
from treadle.scheduler.frontends.on_trio import TrioFrontend
from treadle.scheduler.jobs.pipeline_job import PipelineJob

PROGRAMS = int(os.environ.get("TREADLE_PROGRAMS", "600"))
#: A scheduler's first programs meet NumPy's plans and builds, and its later ones short kernels.
PROGRAMS_A_SCHEDULER = 50
ACTIONS = 40
LENGTH = 8
NBYTES = LENGTH * 8
WHOLE = slice(None)
#: Parts of one length.
PARTS = [
    [WHOLE, WHOLE, slice(None, None, -1)],
    [slice(4), slice(4, 8), slice(2, 6), slice(1, 8, 2)],
]


def blend(a, b, offset):
    return (a + 3 * b + offset) % 1009


def fail(a, b, offset):
    raise td.DeviceError("injected")


blend_pipeline = td.pipeline(blend)


@attrs.define(eq=False)
class Call:
    #: Each is a tensor's number and a slice, or an earlier call.
    inputs: list
    out: tuple | None
    offset: int
    #: The task of a `run` or a map; or a job, and at the end the task that asks for its result.
    outcome: Completion | None = None
    job: td.Job | None = None
    #: For a map: what it saw, and what ends it.
    seen: np.ndarray | None = None
    release: Completion | None = None


class Program:
    """`start` makes a task of a coroutine, and `queue` has what can be stepped."""

    pipeline_share = 0.85

    def __init__(self, core, rng, start, queue):
        self.core, self.s, self.rng, self.start = core, td.Scheduler(core), rng, start
        self.queue, self.calls, self.tasks, self.closing = queue, [], [], []
        self.array = np.zeros(LENGTH)
        self.tensors = [self.s.memory.allocate(LENGTH, "f8") for _ in range(3)]
        self.tensors += [self.s.memory.import_(self.array), self.array]
        self.has_trouble = False
        self._weights = {self.submit: 6, self.step: 6, self.map: 2, self.unmap: 2, self.close: 0.2}
        if rng.random() < 0.6:
            self._weights |= {self.fail: 0.7, self.cancel: 0.7}
        #: The calls that wait for admission, by their offsets.
        self._unplaced = {}
        core.submit = self._take_place

    def __str__(self):
        def describe(call):
            inputs = [each.offset if isinstance(each, Call) else each for each in call.inputs]
            kind = "map" if call.release else "job"
            return f"{call.offset}: {kind} of {inputs} into {call.out}, {call.outcome.error!r}"

        return "\n".join(map(describe, self.calls))

    def act(self):
        self.rng.choices(list(self._weights), self._weights.values())[0]()

    def _take_place(self, work, args, *rest, **keywords):
        self.calls.append(call := self._unplaced.pop(args[2]))
        try:
            return Core.submit(self.core, work, args, *rest, **keywords)
        except td.ClosedError:
            self.calls.remove(call)
            raise

    def _part(self, group):
        return self.rng.randrange(5), self.rng.choice(PARTS[group])

    def _argument(self, source):
        if isinstance(source, Call):
            return source.job
        return source and self.tensors[source[0]][source[1]]

    def _some(self, items):
        return [self.rng.choice(items)] if items else []

    def devices_for(self, work):
        return [None, None, *self.s.devices] if work is blend_pipeline else [None]

    async def pause(self):
        await trio.lowlevel.checkpoint()

    def submit(self, work=None):
        rng, group = self.rng, self.rng.randrange(2)
        out = self._part(group) if rng.random() < 0.6 else None
        call = Call([self._part(group), self._part(group)], out, len(self.tasks))
        earlier = [c for c in self.calls if c.job and not c.out and c.inputs[1][1] in PARTS[group]]
        if earlier and rng.random() < 0.5:
            call.inputs[0] = rng.choice(earlier)
        work = work or (blend_pipeline if rng.random() < self.pipeline_share else blend)
        devices = self.devices_for(work)
        options = {"device": rng.choice(devices), "priority": rng.choice(list(td.Priority))}
        method = self.s.run if rng.random() < 0.3 else self.s.submit

        async def submit():
            first, second, target = map(self._argument, (*call.inputs, call.out))
            result = await method(work, first, second, call.offset, out=target, **options)
            call.job = result if isinstance(result, td.Job) else None
            return result

        self._unplaced[call.offset] = call
        call.outcome = self.start(submit())
        self.tasks.append(call.outcome)

    def step(self):
        for task in self._some(self.queue) * self.rng.randint(1, 6):
            if task in self.queue:
                task.step()

    def fail(self):
        self.has_trouble = True
        for task in self._some(self.queue):
            task.end(td.DeviceError("injected"))
        if self.rng.random() < 0.5:
            self.submit(fail)

    def cancel(self):
        self.has_trouble = True
        for job in self._some([call.job for call in self.calls if call.job and not call.job.done]):
            job.cancel()

    def map(self, place=None):
        write = place is None and self.rng.random() < 0.5
        number, part = place = place or self._part(self.rng.randrange(2))
        if number == 4 or number in self.closing:
            return
        call = Call([place], place if write else None, len(self.tasks), release=Completion())

        async def visit():
            self.calls.append(call)
            async with self.tensors[number][part].map("rw" if write else "r") as array:
                call.seen = array.copy()
                await self.core.frontend.wait(call.release)
                assert np.array_equal(array, call.seen), "a job wrote into an open map"
                if write:
                    array[:] = call.offset

        call.outcome = self.start(visit())
        self.tasks.append(call.outcome)

    def _open_maps(self):
        return [call for call in self.calls if call.release and not call.release.done]

    def unmap(self):
        for call in self._some(self._open_maps()):
            call.release.finish()

    def close(self):
        if not self.closing:
            self.closing.append(number := self.rng.randint(2, 3))
            self.tasks.append(self.start(self.tensors[number].aclose()))

    def endings(self):
        """Each yield is for all the tasks to end."""
        for number in range(4):
            self.map((number, WHOLE))
        yield
        for call in self.calls:
            if call.job:
                call.outcome = self.start(call.job.result())
                self.tasks.append(call.outcome)
        yield
        self.tasks += [self.start(handle.aclose()) for handle in self.tensors[:4]]
        yield
        self._compare()

    def run_dry(self):
        for call in self._open_maps():
            call.release.finish()
        while self.queue:
            self.queue[0].step()

    def _compare(self):
        allowed = (td.DeviceError, td.JobCancelled) * self.has_trouble
        allowed += (td.ClosedError,) * len(self.closing)
        placed = {call.outcome for call in self.calls}
        for task in self.tasks:
            assert task.done, "a call never ended"
            if task.error is not None and (
                not isinstance(task.error, allowed)
                or (isinstance(task.error, td.ClosedError) and task in placed)
            ):
                raise task.error
        model = [np.zeros(LENGTH) for _ in range(4)]
        model.append(model[3])
        values = {}
        for call in self.calls:
            if call.outcome.error is not None:
                if call.out and not call.release:
                    model[call.out[0]][call.out[1]] = np.nan
                continue
            inputs = [values[x] if isinstance(x, Call) else model[x[0]][x[1]] for x in call.inputs]
            if call.release:
                assert_agrees(call.seen, inputs[0])
            values[call] = call.offset if call.release else blend(*inputs, call.offset)
            if call.out:
                model[call.out[0]][call.out[1]] = values[call]
            elif not call.release:
                assert_agrees(call.outcome.value, values[call])
        assert_agrees(self.array, model[3])
        assert (self.s.stats().bytes_in_use, self.s.stats().jobs_pending) == (0, 0)


class ProcessProgram(Program):
    pipeline_share = 0.3

    def devices_for(self, work):
        return [None] if work is blend_pipeline else [None, "process", "process", "process"]

    async def pause(self):
        await trio.sleep(self.rng.random() / 2000)  # for kills to land at any point of a call

    def fail(self):
        super().fail()
        workers = psutil.Process().children()
        for worker in self._some(workers) if self.rng.random() < 0.5 else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "treadle.devices.processes" in " ".join(worker.cmdline()):
                    worker.kill()


def assert_agrees(actual, expected):
    assert ((actual == expected) | np.isnan(expected)).all(), f"{actual}, not {expected}"


def schedulers(programs):
    """For each: its memory limit, its `max_jobs`, and its programs' seeds."""
    for first in range(0, programs, PROGRAMS_A_SCHEDULER):
        number = first // PROGRAMS_A_SCHEDULER
        limit = [None, 3 * NBYTES, 4 * NBYTES, 100 * NBYTES][number % 4]
        yield limit, [100, 3, 1][number % 3], range(first, first + PROGRAMS_A_SCHEDULER)


def assert_within(s, limit, max_jobs):
    stats = s.stats()
    assert stats.jobs_pending <= max_jobs and (limit is None or stats.peak_bytes <= limit)


@pytest.fixture(autouse=True)
def each_kernel_is_built_once(monkeypatch):
    monkeypatch.setattr(
        native_backend, "load_code", functools.lru_cache(4096)(native_backend.load_code)
    )
    for name in "leader_loop", "print_llvm", "load_code":
        monkeypatch.setattr(team, name, functools.cache(getattr(team, name)))


@pytest.fixture
def assert_all_paths_were_taken(monkeypatch):
    counts = Counter()

    def count(owner, name, label):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([label]) or function(*args))

    count(NativeStep, "run", "short")
    count(NativeStep, "phases", "on a worker")
    count(Reference, "phases", "NumPy")
    count(PipelineJob, "locate", "located")
    count(PipelineJob, "let_go", "ended")

    def check():
        assert len(counts) == 5 and counts["located"] < counts["ended"], counts

    return check


@pytest.mark.timeout(300 + PROGRAMS // 10)
def test_stepped_by_hand(monkeypatch, assert_all_paths_were_taken):
    for limit, max_jobs, seeds in schedulers(PROGRAMS * 3 // 4):
        core = open_stepped(queue := [], limit, max_jobs, monkeypatch)
        try:
            for seed in seeds:
                program = Program(core, random.Random(seed), spawn, queue)
                for _ in range(ACTIONS):
                    program.act()
                    assert_within(program.s, limit, max_jobs)
                for _ in program.endings():
                    program.run_dry()
        except BaseException as error:
            error.add_note(f"in the program with seed {seed}:\n{program}")
            raise
        finally:
            core.cancel_all()
            program.run_dry()
            close_stepped(core)
    assert_all_paths_were_taken()


async def run_under_trio(nursery, kind, devices, settings):
    def start(coroutine):
        async def task():
            try:
                outcome.finish(await coroutine)
            except Exception as error:
                outcome.finish(error=error)

        outcome = Completion()
        nursery.start_soon(task)
        return outcome

    for limit, max_jobs, seeds in settings:
        core = Core(TrioFrontend(), devices, limit, max_jobs)
        try:
            for seed in seeds:
                program = kind(core, random.Random(seed), start, [])
                for _ in range(ACTIONS):
                    program.act()
                    await program.pause()
                    assert_within(program.s, limit, max_jobs)
                for _ in program.endings():
                    await trio.testing.wait_all_tasks_blocked()
                    program.run_dry()
                    with trio.fail_after(60):
                        for task in program.tasks:
                            await core.frontend.wait(task)
        except BaseException as error:
            error.add_note(f"in the program with seed {seed}:\n{program}")
            raise
        finally:
            program.run_dry()
            await core.close(after_error=True)


@pytest.mark.timeout(300 + PROGRAMS // 10)
async def test_under_trio_on_the_pools_threads(nursery, assert_all_paths_were_taken):
    await run_under_trio(nursery, Program, [td.Cpu(threads=2)], schedulers(PROGRAMS // 4))
    assert_all_paths_were_taken()


@pytest.mark.timeout(300 + PROGRAMS // 10)
async def test_under_trio_while_worker_processes_are_killed(nursery):
    """A scheduler has few programs, as each worker that is killed takes a while to replace."""
    settings = [(limit, jobs, seeds[:5]) for limit, jobs, seeds in schedulers(PROGRAMS // 6)]
    await run_under_trio(nursery, ProcessProgram, [td.Cpu(threads=2), td.Processes(2)], settings)
